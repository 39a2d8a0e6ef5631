"""A key into a MuJoCo model gives the model that its XML would, had that the value."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from helpers import assert_same_episodes
from simulators import box

import quickstudy as qs
from quickstudy.plants.checks.findings import try_out
from quickstudy.sampling.layout import Layout

USUAL = {
    "mass": 1,
    "stated": 2,
    "size": 0.1,
    "reach": 0.2,
    "friction": 0.3,
    "armature": 0.01,
    "g": -9.81,
}
XML = """
<mujoco><option gravity="0 0 {g}"/><worldbody>
  <geom name="floor" type="plane" size="9 9 1" friction="{friction}"/>
  <body name="ball" pos="0 0 0.35"><freejoint/>
    <geom name="ball" size="0.1" mass="{mass}" friction="0.01"/><site name="top" pos="0 0 0.1"/>
    <body name="arm" pos="{reach} 0 0"><joint name="elbow" axis="0 1 0" armature="{armature}"/>
      <geom name="hand" size="{size}" pos="0.2 0 0" friction="0.01"/>
      <body name="tool"><inertial pos="0 0.1 0" mass="{stated}" diaginertia="0.1 0.1 0.1"/></body>
    </body>
  </body></worldbody>
  <actuator><motor joint="elbow" gear="3"/><motor site="top" gear="9 0 0 0 0 0"/></actuator>
</mujoco>
"""


class Tumbler(gym.Env):
    observation_space, action_space, max_episode_steps = box(8), box(2, 1), 12

    def __init__(self, source=None, reloads=False):
        self.xml, self.reloads = XML.format(**USUAL | (source or {})), reloads
        self._load()

    def _load(self):
        self.model = mujoco.MjModel.from_xml_string(self.xml)
        self.data, self.weight = mujoco.MjData(self.model), self.model.body_mass[1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.reloads:
            self._load()
        mujoco.mj_resetData(self.model, self.data)
        self.data.qvel[:] = self.np_random.uniform(-1, 1, self.model.nv)
        return self.data.qpos.copy(), {}

    def step(self, action):
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data, 25)
        return self.data.qpos.copy(), self.weight, False, False, {}


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize(
    ("key", "field"),
    [
        ("model.body_mass[1]", "mass"),
        ("model.body(ball).mass", "mass"),
        ("model.body('tool').mass", "stated"),
        ("model.geom(hand).size[0]", "size"),
        ("model.body_pos[2,0]", "reach"),
        ("model.geom_friction[0][0]", "friction"),
        ("model.joint(elbow).armature", "armature"),
        ("model.opt.gravity[2]", "g"),
    ],
)
def test_it_equals_the_compiled_model(key, field, reloads):
    family = qs.tasks(Tumbler, vary={key: "scale(1.2,3)"}, env_args={"reloads": reloads})
    tasks = family.sample(np.random.default_rng(0), 3, "train")
    assert all(1.2 < np.sum(task[key]) / USUAL[field] < 3 for task in tasks)
    for _ in range(2):
        assert_same_episodes(family, tasks, lambda task: Tumbler({field: np.sum(task[key])}), 1e-5)
        assert try_out(family, Layout(workers=0)).keys[key].effect


def test_a_heavier_body_falls_no_faster():
    class Precompiled(Tumbler):
        def _load(self):
            self.model = mujoco.MjSpec.from_string(self.xml).compile()
            self.data, self.weight = mujoco.MjData(self.model), 0.0

    for env in (Tumbler, Precompiled):
        key = "model.body_mass[1]"
        live = qs.tasks(env, vary={key: qs.uniform(2, 5)}).open({key: 4.0}).env
        mujoco.mj_forward(live.model, live.data)
        assert live.data.qacc[2] == pytest.approx(-9.81)
        assert live.model.body_inertia[1] == pytest.approx(0.4 * 4 * 0.1**2)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.body(bal).mass", 2, r"Did you mean model\.body\(ball\)\.mass"),
        ("model.body_parentid[2]", 0, "real numbers"),
        ("model.body_mass[1]", -1, "above zero"),
        ("model.from_xml_path(x).body_mass", 2, "neither"),
    ],
)
def test_a_bad_one_is_refused(key, value, message):
    with pytest.raises(qs.InputError, match=message):
        qs.tasks(Tumbler, vary={key: qs.choice(value)})

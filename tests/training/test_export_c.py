"""Exported C against `agent.controller`."""

import dataclasses
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from c_controller import STRICT, CController, compiled
from export_cases import (
    CASES,
    TASKS,
    TORQUE,
    VECTOR,
    Case,
    agent_of,
    many_operations,
    own_controller,
    played,
    spec_of,
)
from gymnasium import spaces

import quickstudy as qs
from quickstudy.export import distilling
from quickstudy.export.c.header import c_file, header_file, identifier
from quickstudy.export.c.source import build_source
from quickstudy.export.model import build_model
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.exporting import wiring_of

pytestmark = pytest.mark.filterwarnings("ignore::quickstudy.QuickstudyWarning")

EXAMPLES = Path(__file__).parents[2] / "examples"
FIT = [k for k, x in CASES.items() if not x.team and "image" not in k and "nested" not in k]


def flat(space, value):
    if isinstance(space, spaces.Dict):
        return np.concatenate([flat(space[key], value[key]) for key in space])
    return np.ravel(value)


def exported(name, *flags, file="out.c"):
    case, agent = CASES[name], agent_of(CASES[name])
    options = {
        flag: f"--{flag}".replace("_", "-") in case.flags for flag in ("sample", "action_mask")
    }
    agent.export(file, skill=2 if "--skill" in case.flags else None, **options)
    return agent, CController(file, *flags)


def own_program(controller):
    source = build_source(wiring_of(controller, None, False), "own")
    about = {"env": "", "algorithm": "", "horizon": 5, "trained_on": {}, "adapted_stages": 0}
    about["safe_action"] = [0]
    Path("own.c").write_text(c_file(source, "own.h"))
    Path("own.h").write_text(header_file(source, "own", about))
    return CController("own.c")


@pytest.mark.parametrize("name", [name for name in FIT if "--sample" not in CASES[name].flags])
def test_it_acts_as_the_controller_does(name):
    case, (agent, program), told = CASES[name], exported(name), (0.0, True)
    assert program.call("self_test") == 0
    for (obs, others, *result), wanted in zip(*played(case, agent), strict=True):
        given = np.concatenate([flat(case.observation, obs), others.get("action_mask", [])])
        status, action = program.step(given, *told)
        np.testing.assert_allclose(action, np.ravel(wanted), rtol=0, atol=1e-4)
        assert status == 0
        if isinstance(case.action, spaces.Box):
            assert (
                (case.action.low.ravel() <= action) & (action <= case.action.high.ravel())
            ).all()
        told = result


@pytest.mark.parametrize("name", ["maml sampled", "rl2 sampled, discrete"])
def test_it_draws_as_the_controller_does(name):
    (agent, program), obs = exported(name), np.array([0.5, -1, 2], "f4")
    assert program.call("self_test") == 0
    controller, ours, theirs = agent.controller(), [], []
    for _ in range(2000):
        program.state[:-4] = 0  # the memory, and not the seed
        controller.reset()
        ours.append(program.step(obs, 0, True)[1][0])
        theirs.append(np.ravel(controller.act(obs))[0])
    for cut in (-0.5, 0.5):
        assert 0.05 < np.mean(np.less(theirs, cut)) < 0.95
        assert np.mean(np.less(ours, cut)) == pytest.approx(np.mean(np.less(theirs, cut)), abs=0.05)


def test_it_estimates_as_the_controller_does():
    agent, program = exported("belief")
    controller, rng = agent.controller(), np.random.default_rng(0)
    for step in range(8):
        mass, place, wiring = controller.estimate().values()
        mean, std = program.estimate()
        np.testing.assert_allclose(mean, [mass[0], *place[0], *wiring.values()], rtol=1e-4)
        np.testing.assert_allclose(std[:3], [mass[1], *place[1]], rtol=1e-4)
        assert program.call("unfamiliar", program.state) == controller.unfamiliar
        obs = rng.normal(size=3)
        program.step(obs, 0.5 * (step > 0), step == 0)
        controller.act(obs)
        controller.observe(0.5, False)


@pytest.mark.parametrize("name", ["maml sampled", "rl2", "rl2 sampled, discrete", "belief"])
@pytest.mark.parametrize("flags", ["-O2", "-Ofast"])
def test_a_bad_input_reaches_neither_state_nor_action(name, flags):
    program, last, rng = exported(name, flags)[1], 0, np.random.default_rng(0)
    for obs in rng.normal(size=(4, 3)):
        before = program.state.copy()
        for bad in (([0, np.nan, 0], 0), ([0, 0, -np.inf], 0), (obs, np.nan), (obs, np.inf)):
            status, action = program.step(*bad)
            assert (status, action) == (1, last)
        status, last = program.step(obs, 1)
        program.state = before
        assert (status, last) == program.step(obs, 1) and status == 0
    for huge in (3.4e38, -3.4e38, 1e20, 1):
        status, action = program.step([huge, -huge, huge], huge)
        assert status == 0 and abs(action) <= 2 and np.isfinite(program.state[:-4]).all()


@pytest.mark.parametrize("name", ["maml", "rl2", "belief"])
def test_the_python_controller_has_the_same_guards(name):
    agent, obs = agent_of(CASES[name]), np.array([0.5, -1, 2])
    troubled, clean = agent.controller(True), agent.controller(True)
    for _ in range(3):
        assert troubled.act(obs) == clean.act(obs)
        for bad in (np.nan, np.inf):
            with pytest.raises(qs.InputError, match="has not taken it in"):
                troubled.observe(bad, True)
            with pytest.raises(qs.InputError, match="NaN or infinity"):
                troubled.act([0, bad, 1e300])
        for each in (troubled, clean):
            each.observe(1, False)
    for huge in (1e300, -3.4e38, 1):
        assert abs(troubled.act(huge * np.array([1, -1, 1.0]))) <= 2
        troubled.observe(huge, False)


def test_python_c_and_onnx_refuse_the_same_step_and_keep_their_memory():
    def act(total, obs, key):
        return [jax.numpy.sqrt(obs[0]) + total], total + 1  # NaN for a negative reading

    controller = own_controller(act, np.float32(0))
    program = own_program(controller)
    model = build_model(wiring_of(controller, None, False), {}).SerializeToString()
    session, memory = onnxruntime.InferenceSession(model), np.zeros(6, "f4")
    for reading, wanted, refusal in [
        (4, 2, None),
        (-1, 2, "action is NaN"),
        (np.nan, 2, "observation holds NaN"),
        (9, 4, None),
    ]:
        obs = np.full(6, reading, "f4")
        action, memory, ok = session.run(None, {"observation": obs, "memory": memory})
        assert (not ok, action) == program.step(obs) == (bool(refusal), wanted)
        if refusal:
            with pytest.raises(qs.InputError, match=refusal):
                controller.act(obs)
        else:
            assert controller.act(obs) == wanted


def test_the_controller_refuses_masks_that_together_allow_nothing():
    controller = agent_of(CASES["a2c, a mask in the observation"]).controller()
    obs = {"observation": np.zeros(3), "action_mask": np.array([1, 0, 1])}
    assert controller.act(obs, [0, 1, 1]) == 1
    for given in ((obs, [0, 1, 0]), (obs | {"action_mask": np.zeros(3)},)):
        with pytest.raises(qs.InputError, match="allows no action"):
            controller.act(*given)


def test_any_actor_that_follows_the_protocol_gives_its_estimate():
    class Counter(NamedTuple):
        estimates, task_space, detects_unfamiliar = True, TASKS, True

        def initial_memory(self):
            return np.float32(0)

        def act(self, steps, percept, key):
            return percept.obs[:1], steps + 1, {}

        def posterior(self, steps):
            ones = jax.numpy.ones(3)
            return ones, ones / (1 + steps), jax.numpy.log(jax.numpy.array([0.25, 0.75]))

        def is_unfamiliar(self, steps):
            return steps > 1

    controller = qs.Controller(Counter(), spec_of(CASES["belief"]), jax.random.key(0))
    program = own_program(controller)
    for is_unfamiliar in (False, True):
        controller.act(np.zeros(3))
        program.step(np.zeros(3))
        assert program.call("unfamiliar", program.state) == controller.unfamiliar == is_unfamiliar
        mean, std = program.estimate()
        np.testing.assert_allclose((mean[0], std[0]), controller.estimate()["mass"], rtol=1e-4)


def test_at_rest_the_estimate_does_not_drift_and_a_change_moves_it():
    agent = agent_of(CASES["belief"])
    calibration = agent.state.calibration
    trust = calibration.trust._replace(floor=np.full(5, 0.7, "f4"))
    state = agent.state._replace(calibration=calibration._replace(trust=trust))
    actor, every = agent.algorithm.actor(state), state.features.dead_zone_steps
    memory = actor.initial_memory()._replace(is_pending=np.True_)
    old, seen = actor.posterior(memory), qs.Percept(np.ones(3, "f4"), np.float32(0), np.False_)

    def sums_after(steps, moved_by):
        posterior = old._replace(mean=old.mean + moved_by * old.std)
        anchor = memory.anchor._replace(sums=memory.sums + 5, posterior=posterior, steps=steps)
        return actor.perceived(memory._replace(anchor=anchor), seen).sums

    going_on = sums_after(every - 1, 0)
    assert np.array_equal(sums_after(every, 2.1), going_on)
    assert (sums_after(every, 1.9) > going_on + 3).all()


def test_rl2_never_runs_on_past_its_trained_horizon():
    (agent, program), obs = exported("rl2"), np.random.default_rng(0).normal(size=(60, 3))
    agent.export("out.onnx")
    file = runpy.run_path(str(EXAMPLES / "drive_onnx.py"))["OnnxController"]("out.onnx")
    endless, cut = agent.controller(True), agent.controller(True)
    for step, each in enumerate(obs):
        wanted = cut.act(each)
        found = endless.act(each), file.act(each), program.step(each, step > 0, step == 0)[1]
        np.testing.assert_allclose(found, [wanted] * 3, atol=1e-4)
        cut.observe(1, step % 6 == 5)  # the horizon is 5, and its last observation is taken too
        endless.observe(1, False)
        file.observe(1, False)


@pytest.mark.parametrize(("horizon", "counts"), [(100, True), (101, False)])
def test_an_episodes_last_step_is_evidence_only_if_training_went_on_from_one(horizon, counts):
    spec = dataclasses.replace(agent_of(CASES["belief"]).spec, horizon=horizon)
    actor = qs.Belief().actor(qs.Belief(buffer_size=1).init(spec, jax.random.key(0)))
    memory = actor.initial_memory()._replace(is_pending=np.True_)
    after = actor.perceived(memory, qs.Percept(np.ones(3, "f4"), np.float32(1), np.True_))
    assert after.sums.any() == counts


def test_a_wild_reading_is_no_evidence():
    controller = agent_of(CASES["belief"]).controller()
    for obs in np.random.default_rng(0).normal(size=(5, 3)):
        controller.act(obs)
    before = controller.estimate()["mass"]
    for obs, is_same in (([0, 1e6, 0], True), ([0, 0, 0], True), ([0, 1, 0], False)):
        controller.act(obs)
        assert (controller.estimate()["mass"] == before) == is_same


@pytest.mark.parametrize(
    "old,new", [(r"(weights\[\d+\] = \{\s+)\S+,", r"\g<1>0.123f,"), ("expf", "exp2f")]
)
def test_the_self_test_finds_a_damaged_build(old, new):
    exported("belief")
    damaged, count = re.subn(old, new, Path("out.c").read_text())
    assert count
    Path("bad.c").write_text(damaged)
    Path("bad.h").write_text(Path("out.h").read_text())
    assert CController("bad.c").call("self_test") == 1


def test_two_controllers_link_into_a_cpp_program_and_need_only_maths():
    for name, file in (("belief", "2 öfen-a.c"), ("rl2", "int.c")):
        exported(name, file=file)
        symbols = subprocess.check_output(["nm", Path(file).with_suffix(".o")], text=True)
        kinds = [line.split()[-2:] for line in symbols.splitlines()]
        assert {kind for kind, _ in kinds} <= set("TtrU"), "no writable data"
        maths = {
            "expf",
            "logf",
            "sqrtf",
            "tanhf",
            "memcpy",
            "memmove",
            "memset",
            "__stack_chk_fail",
        }
        assert {symbol for kind, symbol in kinds if kind == "U"} <= maths
    Path("main.cpp").write_text(
        '#include "2 öfen-a.h"\n#include "int.h"\n'
        "int main() { return controller_2_ofen_a_self_test() + int_self_test(); }\n"
    )
    compiled("c++", *STRICT, "main.cpp", "2 öfen-a.o", "int.o", "-o", "main")
    compiled("./main")
    compiled("c++", *STRICT, "-fsyntax-only", "-x", "c++", "int.c")


def test_the_header_is_the_manual_and_users_text_stays_text():
    nasty = "*/ int x; /* ??/\n\\\u202e"
    case = CASES["belief"]._replace(observation=spaces.Dict({nasty: spaces.Box(-1, 3.5, (2,))}))
    agent = agent_of(case)
    recipe = Recipe(None, vary={nasty: qs.uniform(600, 2400)})
    agent._config = dataclasses.replace(agent._config, env_name=nasty, recipe=recipe)
    agent.export("oven.c")
    assert CController("oven.c").call("self_test") == 0
    header = Path("oven.h").read_text()
    assert "int x" not in subprocess.check_output(["cc", "-E", "oven.h"], text=True)
    for wanted in (r"observation\[1\] .*int x.* -1 to 3.5", r"action\[0\]  -2 to 2", "kB of flash"):
        assert re.search(wanted, header)
    assert "uniform(600,2400)" in header and "mean[4]  wiring=wrong" in header


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-100, 100, (2,), np.int8),
        spaces.Box(0, 200, (2,), np.uint8),
        spaces.Box(1, 20_000_000, (2,), np.int64),
        spaces.Box(0, 1, (2,), bool),
    ],
    ids=lambda space: space.dtype.name,
)
def test_a_box_of_whole_numbers_gives_whole_numbers(space):
    agent = agent_of(Case("ppo", action=space))
    for file in ("out.c", "out.onnx"):
        agent.export(file)
    file = runpy.run_path(str(EXAMPLES / "drive_onnx.py"))["OnnxController"]("out.onnx")
    controller, program, seen = agent.controller(True), CController("out.c"), set()
    for obs in np.random.default_rng(0).normal(size=(20, 3)):
        wanted, in_c = controller.act(obs), program.step(obs)[1]
        assert wanted in space and file.act(obs) in space and not (in_c % 1).any()
        np.testing.assert_allclose(np.float64([in_c, file.act(obs)]), [1.0 * wanted] * 2, rtol=1e-5)
        seen.add(tuple(wanted))
    assert len(seen) > 1 and program.call("self_test") == 0
    low, high = int(space.low[1]), int(space.high[1])
    assert f"action[1]  a whole number, {low} to {high}\n" in Path("out.h").read_text()


@pytest.mark.parametrize(
    ("stem", "name"),
    [("Oven_2", "Oven_2"), ("my.oven", "my_oven"), ("_x", "x"), ("炉", "controller")],
)
def test_a_stem_becomes_an_identifier(stem, name):
    assert identifier(stem) == name


def test_c_needs_no_extra(monkeypatch):
    for module in ("onnx", "onnxruntime"):
        monkeypatch.setitem(sys.modules, module, None)
    for module in [x for x in sys.modules if re.match(r"quickstudy.(export|runs.exporting)", x)]:
        monkeypatch.delitem(sys.modules, module)
    assert exported("maml")[1].call("self_test") == 0


def test_a_users_own_actor_becomes_c():
    memory = (np.int32(-(2**30) - 1), np.zeros(6, bool))
    shapes = jax.eval_shape(many_operations, memory, np.zeros(6, "f4"), None)[0]
    controller = own_controller(many_operations, memory, sum(x.size for x in shapes))
    program = own_program(controller)
    for obs in np.random.default_rng(0).normal(size=(30, 6)).astype("f4"):
        np.testing.assert_allclose(program.step(obs)[1], controller.act(obs), atol=1e-4)


def test_the_c_example_closes_the_loop():
    crane = Case("belief", spaces.Box(-9, 9, (6,)), spaces.Box(-1, 1, (2,)), {"buffer_size": 9})
    agent_of(crane).export("crane.c")
    compiled("cc", *STRICT, "-I.", EXAMPLES / "crane_main.c", "crane.c", "-lm", "-o", "crane")
    lines = subprocess.check_output(["./crane", "2", "50"], text=True).splitlines()
    assert [int(line.split()[3]) for line in lines] == list(range(5, 51, 5))
    assert all(re.search(r"misses by \d.* payload at \d", line) for line in lines)


class Follower(gymnasium.Env):
    observation_space, action_space, max_episode_steps = VECTOR, TORQUE, 20

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=3).astype("f4"), {}

    def step(self, action):
        return self.np_random.normal(size=3).astype("f4"), -float(action[0] ** 2), False, False, {}


def test_a_distilled_controller_fits_and_acts_like_its_teacher(monkeypatch):
    monkeypatch.setattr(distilling, "_ROUND_STEPS", 800)
    monkeypatch.setattr(distilling, "_UPDATES", 150)
    agent, tasks = agent_of(Case("ppo", options={"hidden_sizes": (96, 96)})), qs.tasks(Follower)
    with pytest.raises(qs.InputError, match=r"fits. Give --max-kilobytes \d+ or more"):
        agent.export("out.c", max_kilobytes=1, tasks=tasks)
    assert "distilled" not in agent.export("whole.c", max_kilobytes=100, tasks=tasks)
    said = agent.export("out.c", max_kilobytes=12, tasks=tasks)
    assert "a loss of" in said and float(re.search(r"([\d.]+) kB of flash", said)[1]) <= 12

    program, teacher = CController("out.c"), agent.controller(True)
    seen = np.random.default_rng(5).normal(size=(200, 3))
    ours, wanted = np.array([(program.step(x)[1], teacher.act(x)) for x in seen]).T[0]
    assert np.std(ours - wanted) < 0.25 * np.std(wanted)

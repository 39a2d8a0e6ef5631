"""The stand-in for `mujoco.batch`, beside the real one."""

import sys

import numpy as np
import pytest
from helpers import assert_same, key

import quickstudy as qs
from quickstudy.extras.families.locomotion import AntDir


class Named(AntDir):
    def observe(self, data):
        parts = (
            data.body("torso").xpos,
            data.body("aux_1").cvel,
            data.geom("torso_geom").xmat,
            data.site("centre").xpos,
            data.joint("hip_2").qvel,
            data.actuator(3).force,
            data.actuator(3).ctrl,
            data.sensor(0).data,
            data.time[:, None],
        )
        return np.hstack([super().observe(data), *parts])


def test_it_gives_the_same_rollout(monkeypatch):
    def rollout():
        family = qs.tasks(Named, vary={"mass": qs.uniform(0.5, 2)}, horizon=5)
        with qs.Sampler(family) as sampler:
            tasks, actor = sampler.draw(2, key()), qs.RandomActor(family.spec)
            return sampler.episodes(actor, tasks, key(), slots=2, quota=2)

    pytest.importorskip("mujoco.batch")
    native = rollout()
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    assert_same(rollout(), native, atol=1e-6)

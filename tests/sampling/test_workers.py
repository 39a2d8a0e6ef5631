"""Worker processes: their pace, their failures, and what they leave behind."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import SIMULATORS, assert_same, is_running, key, line_tasks, run_script, wait_until
from simulators import Line, Noise

import quickstudy as qs

TASKS = [{"goal": 0.25}, {"goal": 0.25}]


def faulty_sampler(fault, **arguments):
    family = line_tasks("Faulty", fault=fault, trigger=str(Path("trigger").absolute()), **arguments)
    return qs.Sampler(family, workers=2, num_envs=4, worker_timeout=1)


def episodes(sampler):
    return sampler.episodes(qs.RandomActor(sampler.spec), TASKS, key(), slots=4)


def test_every_worker_works_every_time_without_jax():
    with qs.Sampler(qs.tasks(Noise), workers=4, num_envs=8) as sampler:
        for number in range(3):
            obs = sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(number), slots=8).obs
            assert len(set(obs[..., 1].ravel()) - {os.getpid()}) == 4
            assert not obs[..., 2].any()


def test_a_slow_environment_does_not_stall_other_workers():
    family = qs.tasks(Noise, vary={"delay": qs.choice(0.0)})
    with qs.Sampler(family, workers=2, num_envs=2, info={"time": ()}) as sampler:
        for slow in (0.0, 0.5):  # the first starts both workers
            tasks = [{"delay": slow}, {"delay": 0.0}]
            rollout = sampler.episodes(qs.RandomActor(sampler.spec), tasks, key(), slots=1)
    slow_times, fast_times = rollout.info["time"][:, 0]
    assert fast_times[-1] < slow_times[-2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["close", "error", "garbage"])
def test_nothing_is_left_behind(ending):
    def held():
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("memfd:quickstudy")
        return set(psutil.Process().children(recursive=True)), psutil.Process().num_fds(), maps

    before = held()
    sampler = faulty_sampler("raise")
    episodes(sampler)
    assert len(held()[0] - before[0]) == 2
    if ending == "error":
        Path("trigger").touch()
        with pytest.raises(qs.RunError):
            episodes(sampler)
    if ending != "garbage":
        sampler.close()
        assert held()[0] == before[0]
        with pytest.raises(qs.InputError, match="closed"):
            episodes(sampler)
    del sampler
    assert held() == before


@pytest.mark.parametrize(("fault", "words"), [("exit", "exit code 17"), ("hang", "hung")])
def test_a_lost_worker_is_replaced_and_its_work_repeated(fault, words):
    with faulty_sampler(fault, once=True) as sampler:
        expected = episodes(sampler)
        Path("trigger").touch()
        with pytest.warns(qs.QuickstudyWarning, match=f"{words}.*goal=0.25"):
            assert_same(episodes(sampler), expected)
        assert sampler.usage.worker_restarts == 1


def test_slow_but_steady_environments_are_not_taken_for_a_hang():
    family = qs.tasks(Noise, env_args={"delay": 0.3}, horizon=1)
    with qs.Sampler(family, workers=1, num_envs=8, worker_timeout=1) as sampler:
        sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=8)
        assert sampler.usage.worker_restarts == 0


@pytest.mark.filterwarnings("ignore::quickstudy.QuickstudyWarning")
def test_restarts_are_bounded_and_the_sampler_recovers():
    with faulty_sampler("exit") as sampler:
        expected = episodes(sampler)
        Path("trigger").touch()
        with pytest.raises(qs.RunError, match=r"Worker \d died with exit code 17.*goal=0.25"):
            episodes(sampler)
        Path("trigger").unlink()
        assert_same(episodes(sampler), expected)


def test_a_stream_is_truncated_at_its_last_good_row():
    Path("trigger").touch()
    with faulty_sampler("exit", once=True) as sampler, pytest.warns(qs.QuickstudyWarning):
        rollout = sampler.rows(qs.RandomActor(sampler.spec), TASKS, key(), slots=1, rows=10)
    assert rollout.valid.all()
    assert sorted(np.argmax(rollout.truncated[:, 0], axis=1)) == [5, 7]
    np.testing.assert_array_equal(rollout.first[..., 1:], rollout.truncated[..., :-1])
    np.testing.assert_allclose(rollout.final_obs - rollout.obs, 0.3 * rollout.action, atol=1e-6)


@pytest.mark.parametrize("fault", ["hang", "hang_with_gil"])
def test_workers_end_when_their_parent_is_killed(fault):
    if fault == "hang_with_gil" and sys.platform != "linux":
        pytest.skip("needs Linux's SIGIO")
    script = f"""
import jax, quickstudy as qs
family = qs.tasks({f"{SIMULATORS}:Faulty"!r}, env_args=dict(fault={fault!r}, trigger="trigger"))
sampler = qs.Sampler(family, workers=2, num_envs=2)
for _ in range(2):
    sampler.episodes(qs.RandomActor(sampler.spec), [{{}}], jax.random.key(0), slots=2)
    open("trigger", "w").close()
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            wait_until(Path("trigger" if fault == "hang" else "trigger.hung").exists)
            workers = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)), seconds=20)


def test_a_script_without_a_main_guard_can_use_workers():
    result = run_script("""
import gymnasium as gym, jax, quickstudy as qs
from simulators import Line

class Mine(Line):
    pass

class Forwarding:
    def __init__(self, env):
        self.env = env
    def __getattr__(self, name):
        return getattr(self.env, name)

print("script ran")
gym.register("Mine-v0", "__main__:Mine")
for env in (Mine, lambda: Forwarding(Mine()), "Mine-v0"):
    with qs.Sampler(qs.tasks(env), workers=2) as sampler:
        rollout = sampler.episodes(qs.RandomActor(sampler.spec), [{}], jax.random.key(0), slots=2)
    print(rollout.valid.sum())
""")
    assert result.stdout.split("\n") == ["script ran", "16", "16", "16", ""], result.stderr
    assert "fork" not in result.stderr


def test_a_factory_that_cannot_be_sent_names_the_fix():
    lock = threading.Lock()
    family = qs.tasks(lambda: lock and Line())
    with (
        qs.Sampler(family, workers=2) as sampler,
        pytest.raises(qs.InputError, match="--workers 0"),
    ):
        sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=2)
    with qs.Sampler(family) as sampler:
        assert sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=400).valid.all()

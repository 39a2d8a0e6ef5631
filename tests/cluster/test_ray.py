"""Collections on a real cluster of two nodes, with this process's own sampler as the oracle."""

import dataclasses
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    REPOSITORY,
    SMALL,
    SMALL_FLAGS,
    assert_same,
    key,
    line_tasks,
    read_metrics,
    start_command,
    wait_until,
)
from loopback_cluster import add_node, loopback_cluster, ray

import quickstudy as qs
from quickstudy.core.types import Steps
from quickstudy.learning.registry import ALGORITHMS, algorithm_class

SIMULATOR = """
import os, time
from pathlib import Path
import gymnasium as gym
import numpy as np
from parts.costs import cost

class Line(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    max_episode_steps = 6

    def __init__(self, goal=0.0, gate=""):
        self.goal, self.gate = goal, Path(gate)
        self.gain = float(Path(__file__).with_name("gain.txt").read_text())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.1, 0.1, 1)
        return self.position, {}

    def step(self, action):
        while self.gate.exists():
            (self.gate / str(os.getpid())).touch()
            time.sleep(0.05)
        self.position = self.position + self.gain * action
        return self.position, -cost(self.position, self.goal), False, False, {}
"""


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster(head_cpus=1) as started:
        add_node(started, 1)
        yield started


@pytest.fixture
def own_simulator():
    """A file that needs a package and a data file beside it."""
    Path("sim/parts").mkdir(parents=True)
    Path("sim/parts/costs.py").write_text("def cost(x, goal): return abs(x[0] - goal)")
    Path("sim/gain.txt").write_text("0.3")
    Path("sim/line.py").write_text(SIMULATOR)
    return "sim/line.py:Line"


class Both:
    """Collects on the cluster and here, and insists that they agree."""

    def __init__(self, family, address, **layout):
        self.remote, self.local = qs.Sampler(family, ray=address, **layout), qs.Sampler(family)
        self.spec, self.draw, self.calls = self.local.spec, self.local.draw, 0

    def __getattr__(self, method):
        getattr(self.local, method)  # an algorithm may ask whether there is one

        def collect(*arguments, **named):
            pair = [getattr(s, method)(*arguments, **named) for s in (self.remote, self.local)]
            assert_same(*pair, atol=1e-4)
            self.calls += 1
            return pair[0]

        return collect

    def close(self):
        self.remote.close()
        self.local.close()


def shard_processes(cluster):
    raylets = [node.all_processes["raylet"][0].process.pid for node in cluster.list_all_nodes()]
    found = psutil.process_iter(["ppid", "cmdline"])
    return [p for p in found if p.info["ppid"] in raylets and "Shard" in str(p.info["cmdline"])]


def test_a_run_goes_on_unchanged_when_a_node_is_killed(cluster, own_simulator):
    gate = Path("gate").absolute()
    tasks = qs.tasks(own_simulator, vary={"goal": qs.uniform(-1, 1)}, env_args={"gate": str(gate)})
    local = qs.train(qs.MAML(**SMALL), tasks, iterations=3, workers=0)

    def kill_the_second_node():
        wait_until(lambda: gate.exists() and len(list(gate.iterdir())) == 2)  # both are in a step
        shutil.rmtree("sim")  # so the new shard can only have the code from the driver
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        # The node's shard outlives it for a moment, and must not get to answer.
        wait_until(lambda: len(list(gate.iterdir())) > 2)
        gate.rename("opened")

    def close_the_gate(metrics):
        if metrics["iteration"] == 1:
            gate.mkdir()

    with ThreadPoolExecutor() as threads, pytest.warns(qs.QuickstudyWarning, match="Redoing"):
        killing = threads.submit(kill_the_second_node)
        options = {"ray": cluster.address, "workers": 2, "callback": close_the_gate}
        remote = qs.train(qs.MAML(**SMALL), tasks, iterations=3, out="run", **options)
        killing.result()
    assert_same(remote.state, local.state, atol=1e-3)
    assert [line["worker_restarts"] > 0 for line in read_metrics("run")] == [False, True, True]
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
    add_node(cluster, 1)


def test_a_data_file_that_was_not_sent_is_explained(cluster, own_simulator):
    Path("sim/line.py").write_text(SIMULATOR.replace('"gain.txt"', '"GAIN.TXT".lower()'))
    family = qs.tasks(own_simulator, env_args={"gate": "no gate"})
    with (
        qs.Sampler(family, ray=cluster.address, workers=1) as sampler,
        pytest.raises(qs.RunError, match=r"(?s)gain\.txt.*spells out its name"),
    ):
        sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=1)


def test_a_mujoco_stream_outlives_a_frozen_shard(cluster):
    family = qs.tasks(f"{REPOSITORY}/examples/puck.py:Puck", vary={"mass": qs.uniform(1, 2)})
    both = Both(family, cluster.address, workers=3, worker_timeout=5)  # more shards than CPUs
    actor, tasks = qs.RandomActor(family.spec), both.draw(1, key())
    both.rows(actor, tasks, key(0), slots=5, rows=7)
    frozen = shard_processes(cluster)[0]
    frozen.suspend()
    try:
        with pytest.warns(qs.QuickstudyWarning, match="no sign of life"):
            second = both.rows(actor, tasks, key(1), slots=5, rows=7)
    finally:
        if frozen.is_running():
            frozen.kill()
    assert not second.first.any()

    snapshots = [sampler._snapshot() for sampler in (both.remote, both.local)]
    both.episodes(actor, tasks, key(2), slots=5)
    for sampler, snapshot in zip((both.remote, both.local), snapshots, strict=True):
        sampler._restore(snapshot)
    assert not both.rows(actor, tasks, key(3), slots=5, rows=7).first.any()
    both.close()
    wait_until(lambda: not shard_processes(cluster))


def test_an_environments_failure_is_shown_and_its_crash_is_survived(cluster):
    trigger = Path("trigger").absolute()
    family = line_tasks("Faulty", trigger=str(trigger), once=True)
    tasks = [{"goal": 0.25, "fault": "exit"}]
    family.task_from(tasks[0])
    with qs.Sampler(family, ray=cluster.address, workers=1, num_envs=2) as sampler:
        actor = qs.RandomActor(sampler.spec)
        trigger.touch()
        with pytest.warns(qs.QuickstudyWarning, match="exit code 17"):
            assert sampler.episodes(actor, tasks, key(), slots=2).valid.all()
        assert sampler.usage.worker_restarts == 1
        trigger.touch()
        with pytest.raises(qs.RunError, match=r"(?s)Shard 0.*goal=0.5.*the gearbox broke"):
            sampler.episodes(actor, [{"goal": 0.5}], key(), slots=2)


def test_a_scheduler_can_end_the_command_and_the_run_opens_without_the_cluster(cluster, cli):
    flags = f"{SMALL_FLAGS} --horizon 6 --ray {cluster.address} --workers 1 --out run"
    with start_command("train maml navigation --minutes 4", flags) as command:
        wait_until(lambda: Path("run/metrics.jsonl").exists() and read_metrics("run"))
        command.send_signal(signal.SIGTERM)
        assert "The run is saved" in command.communicate(timeout=60)[1]
    assert command.returncode == 130
    wait_until(lambda: not shard_processes(cluster))
    assert np.isfinite(cli("eval run --tasks 4 --json").json["gain"]["mean"])


# Last, because its shards hold the CPUs until the module ends.
@pytest.fixture(scope="module")
def navigation(cluster):
    both = Both(qs.tasks("navigation", horizon=6), cluster.address)
    yield both
    both.close()


# Only the action space keeps DQN off navigation. It collects through the same code as SAC.
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "dqn"])
def test_every_algorithm_gets_the_same_rollouts(name, navigation):
    cls, calls = algorithm_class(name), navigation.calls
    sizes = SMALL | {"num_envs": 3, "rollout_steps": 4, "updates": 2, "recurrent": True}
    sizes |= {"iteration_steps": 12, "warmup_steps": 6, "batch_size": 4, "train_tasks": 4}
    sizes |= {"position": ("0",), "batch_episodes": 4, "period": 2, "skill_body": (1,)}
    names = {field.name for field in dataclasses.fields(cls)}
    algorithm = cls(**{option: size for option, size in sizes.items() if option in names})
    state, shown = algorithm.init(navigation.spec, key()), np.eye(4, 2, dtype=np.float32)
    navigation.demonstrations = Steps(shown, shown, np.arange(4))
    for iteration in range(2):
        state, _ = algorithm.iterate(state, navigation, key(iteration))
    assert navigation.calls >= calls + 2
    assert navigation.remote.usage.env_steps == navigation.local.usage.env_steps

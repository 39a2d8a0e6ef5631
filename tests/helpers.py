import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import quickstudy as qs
from quickstudy.belief.trials import Sample, as_steps
from quickstudy.learning.replay import Store
from quickstudy.plants.checks.findings import require_trainable
from quickstudy.plants.recipe import Recipe
from quickstudy.proof.held_out import fixed_agent
from quickstudy.runs.storage.config import Config
from quickstudy.sampling.request import host_seed, run_key, slot_streams

SIMULATORS = Path(__file__).with_name("simulators.py")
REPOSITORY = Path(__file__).parents[1]

# Tests share these sizes, and so their compiled programs.
SMALL = {"meta_batch_size": 4, "fast_batch_size": 5, "hidden_sizes": (8,)}
SMALL_FLAGS = "--meta-batch-size 4 --fast-batch-size 5 --hidden-sizes 8"
GOALS = "--vary goal=uniform(-1,1)"


def key(number=0):
    return run_key(number, "train")


def simulator(name):
    """As one word of a command, whatever is in the path."""
    return Path(f"{SIMULATORS}:{name}")


def line_tasks(name="Line", **arguments):
    return qs.tasks(str(simulator(name)), vary={"goal": qs.uniform(-1, 1)}, env_args=arguments)


def agent_on(family, actor=None):
    """An agent that only plays this actor."""
    config = Config("made up", {}, family.name, Recipe(None), family.spec)
    return fixed_agent(actor or qs.RandomActor(family.spec), config, family)


def problems_of(family, layout):
    """The warnings that a run on it gives, by topic. It raises if the run is refused."""
    return require_trainable(family, layout).problems


def arrays_of(tree):
    """Without a replay buffer's store, which is no array."""
    return jax.tree.map(lambda x: None if isinstance(x, Store) else x, tree)


def assert_same(first, second, atol=0.0):
    first, second = arrays_of(first), arrays_of(second)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=0, atol=atol)


def differ(first, second):
    """In their numbers. A store or a NaN would differ even from its own copy."""
    leaves = [jax.tree.leaves(arrays_of(tree)) for tree in (first, second)]
    assert not any(np.isnan(np.asarray(x, float)).any() for each in leaves for x in each)
    pairs = zip(*leaves, strict=False)
    return len(leaves[0]) != len(leaves[1]) or not all(np.array_equal(a, b) for a, b in pairs)


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def without_times(lines):
    """Also without the validation steps, of which a resume adds some."""
    return [
        {k: x for k, x in line.items() if "seconds" not in k and k != "validation_steps"}
        for line in lines
    ]


def start_command(*parts, **options):
    words = [w for p in parts for w in (p.split() if isinstance(p, str) else [str(p)])]
    return subprocess.Popen(
        [sys.executable, "-m", "quickstudy", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_script(source, *arguments):
    Path("script.py").write_text(source)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "script.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def played(family, tasks, quota=2, **layout):
    """One instance serves all the tasks, unless the layout has more."""
    with qs.Sampler(family, **{"workers": 0, "num_envs": 1} | layout) as sampler:
        return sampler.episodes(qs.RandomActor(sampler.spec), tasks, key(), slots=1, quota=quota)


def assert_same_episodes(family, tasks, by_hand, tolerance=0, **layout):
    """Replay the sampler's actions in a loop, on the simulator that `by_hand(task)` builds."""
    rollout, (seen, done) = played(family, tasks, **layout), family.spaces
    streams = slot_streams(key(), len(tasks), 1)
    for number, task in enumerate(tasks):
        own = jax.tree.map(lambda x: x[number, 0], rollout._replace(memory=None))  # noqa: B023
        env, seed, expected = by_hand(task), host_seed(streams[number, 0]), []
        for action, first in zip(own.action[own.valid], own.first[own.valid], strict=True):
            if first:
                env.reset(seed=seed)
                seed = None
            obs, reward, *_ = env.step(done.legal(action[None])[0])
            expected.append([*seen.flatten(obs), np.float32(reward)])
        found = np.column_stack([own.final_obs, own.reward])[own.valid]
        np.testing.assert_allclose(found, expected, tolerance, tolerance)


def replayed(replay, size, rng, features, *readers):
    """`belief`'s steps, and how many of them are distinct."""
    sample = Sample.of(replay, size, rng, features)
    return as_steps(sample.stored, sample.info, features, *readers), sample.rows

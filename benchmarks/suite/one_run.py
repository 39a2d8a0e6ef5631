"""Train one method on one plant, and score its checkpoints on the same held-out tasks."""

import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from plants import family

import quickstudy as qs
from quickstudy.core.episodes import by_episode
from quickstudy.plants.families import family_for
from quickstudy.proof.estimates import LastEstimates, has_estimates
from quickstudy.sampling.request import run_key

STEPS, RL2_STEPS, TASKS = 30_000, 500_000, 40
METHODS = {
    "belief": lambda **options: qs.Belief(**options),
    "oracle": lambda **options: qs.Belief(knows="truth", **options),
    "blind": lambda **options: qs.Belief(knows="nothing", **options),
    "rl2": lambda **options: qs.RL2(**options),
}
_MARKS = (1 / 6, 1 / 3, 2 / 3)  # of the budget


def one_on_each_core() -> ProcessPoolExecutor:
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    free = context.Queue()
    for core in cores:
        free.put(core)
    return ProcessPoolExecutor(len(cores), context, pin_to_a_core, (free,))


def pin_to_a_core(free) -> None:
    """Before JAX counts the cores. Runs side by side then do not slow each other."""
    os.sched_setaffinity(0, {free.get()})


def trials(agent, tasks, seed: int, count: int = TASKS, **more):
    """Two episodes on each of `count` test tasks. Every method gets the same tasks and starts."""
    with qs.Sampler(family_for(agent.algorithm, tasks), workers=0) as sampler:
        drawn = sampler.draw(count, run_key(seed, "evaluate", 0), "test")
        actor, key = agent.algorithm.actor(agent.state), run_key(seed, "evaluate", 1)
        return drawn, sampler.episodes(actor, drawn, key, **{"slots": 1, "quota": 2} | more)


def measure(plant: str, method: str, seed: int, folder: Path, steps: int = 0, **options) -> dict:
    steps = steps or (RL2_STEPS if method == "rl2" else STEPS)
    tasks, start, log = family(plant), time.process_time(), []
    final = qs.train(
        METHODS[method](**options),
        tasks,
        steps=steps,
        seed=seed,
        workers=0,
        out=folder,
        keep_every=1,
        callback=lambda metrics: log.append(metrics["env_steps"]),
    )
    result = {"cpu_seconds": time.process_time() - start, "curve": []}
    marks = sorted({max(np.searchsorted(log, share * steps, "right"), 1) for share in _MARKS})
    agents = [(log[i - 1], qs.load(folder, checkpoint=int(i))) for i in marks]
    for trained, agent in [*agents, (log[-1], final)]:
        drawn, rollout = trials(agent, tasks, 100 + seed)
        first, second = by_episode(rollout, 2)[0][:, 0].T
        result["curve"].append({"steps": trained, "first": first.mean(), "second": second.mean()})
    result["second_by_task"] = second.tolist()
    if has_estimates(final):
        last = LastEstimates(1)
        last.note(1, rollout, 1)
        result["estimates"] = {
            k: vars(x) for k, x in last.accuracies(final.spec.task, drawn).items()
        }
    for kept in (folder / "checkpoints").glob("[0-9]*"):
        kept.unlink()
    (folder / "scores.json").write_text(json.dumps(result))
    return result

"""Runs side by side, and their scoring on the same held-out tasks."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import quickstudy as qs
from quickstudy.plants.families import family_for
from quickstudy.sampling.request import run_key

STEPS = 30_000


def one_on_each_core() -> ProcessPoolExecutor:
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    free = context.Queue()
    for core in cores:
        free.put(core)
    return ProcessPoolExecutor(len(cores), context, pin_to_a_core, (free,))


def pin_to_a_core(free) -> None:
    """Before JAX counts the cores. Runs side by side then do not slow each other."""
    os.sched_setaffinity(0, {free.get()})


def trials(agent, tasks, seed: int, count: int, **more):
    """Two episodes on each of `count` test tasks. Every method gets the same tasks and starts."""
    with qs.Sampler(family_for(agent.algorithm, tasks), workers=0) as sampler:
        drawn = sampler.draw(count, run_key(seed, "evaluate", 0), "test")
        actor, key = agent.algorithm.actor(agent.state), run_key(seed, "evaluate", 1)
        return drawn, sampler.episodes(actor, drawn, key, **{"slots": 1, "quota": 2} | more)

"""How near `belief` comes to the best possible return on the demo's oven, and in how few steps.

python benchmarks/oven_gap.py [RUN ...]

Without a run, it trains on a simulator that takes 20 ms a step.
"""

import sys
import tempfile
import time
from functools import partial

import numpy as np
from common import SEEDS, print_header, print_row
from oven_racers import VARY, Oven, ovens, score
from pid import PI
from scipy.optimize import linprog

import quickstudy as qs

PLANNED, HELD = 90, 60  # steps that are planned for, and for which a set-point holds
TUNED = {"kp": 0.02232, "ki": 0.0009334, "bias": 0.2011}  # by `make demo`


class SlowOven(Oven):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def temperatures(plant: Oven, duties) -> np.ndarray:
    twin = Oven(plant.power, plant.loss)
    twin.reset(seed=0)
    twin.temperature, twin.element, twin.duties = (
        plant.temperature,
        plant.element,
        plant.duties.copy(),
    )
    return np.array([(twin.step([duty]), twin.temperature)[1] for duty in duties])


def optimum() -> float:
    """By linear programming. It knows the plant and its state, but not the next set-point."""
    returns, eye = [], np.eye(PLANNED)
    for plant, _ in ovens():
        returns.append(0.0)
        for _ in range(plant.max_episode_steps // HELD):
            free = temperatures(plant, np.zeros(PLANNED))
            pulse, miss = temperatures(plant, eye[0]) - free, plant.set_point - free
            gains = np.array([np.pad(pulse, (n, 0))[:PLANNED] for n in range(PLANNED)]).T
            bounds = [(0, 1)] * PLANNED + [(0, None)] * PLANNED
            errors = np.block([[gains, -eye], [-gains, -eye]]), np.append(miss, -miss)
            plan = linprog(np.repeat([0, 1], PLANNED), *errors, bounds=bounds).x
            returns[-1] += sum(plant.step([duty])[1] for duty in plan[:HELD])
    return float(np.mean(returns))


def pi():
    controller = PI(**TUNED)
    controller.reset()
    return controller.act


def fresh(agent):
    return agent.controller().act


def steps_to_beat(theirs: float, seed: int) -> int | None:
    tasks, log = qs.tasks(f"{__file__}:SlowOven", vary=VARY, hide_reward=True), []
    with tempfile.TemporaryDirectory() as run:
        given = {"seed": seed, "keep_every": 1, "callback": log.append, "out": run}
        qs.train(qs.Belief(), tasks, steps=6000, minutes=10, **given)
        agents = (qs.load(run, checkpoint=each["iteration"]) for each in log)
        is_behind = [score(partial(fresh, each)) <= theirs for each in agents]
    # From the checkpoint after which it stays ahead.
    return None if is_behind[-1] else log[np.flatnonzero([True, *is_behind])[-1]]["env_steps"]


if __name__ == "__main__":
    theirs = score(pi)
    if sys.argv[1:]:
        best = optimum()
        print_header("Run", "Return", "PI", "Optimum", "Gap closed")
        for run in sys.argv[1:]:
            ours = score(partial(fresh, qs.load(run)))
            share = f"{(ours - theirs) / (best - theirs):.0%}"
            print_row(run, f"{ours:.0f}", f"{theirs:.0f}", f"{best:.0f}", share)
    else:
        print(f"Steps to beat the PI's {theirs:.0f}:", [steps_to_beat(theirs, x) for x in SEEDS])

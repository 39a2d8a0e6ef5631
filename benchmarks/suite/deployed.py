"""The suite's `belief` runs as they would be deployed: with no reset, and out of their range."""

import argparse
import sys
from pathlib import Path

import numpy as np
from plants import EXAMPLES, family

import quickstudy as qs

sys.path += [str(EXAMPLES), str(EXAMPLES / "outside")]
HORIZONS, TASKS = 20, 10


def oven(task, seed, held, draught=0.0):
    """The plant, its first observation, its error, and the range of its set-points."""
    from oven import Oven

    plant = Oven(**task, set_point=held and 345.0, draught=draught)
    return plant, plant.reset(seed=seed)[0], lambda: plant.temperature - plant.set_point, 40


def reactor(task, seed, held):
    from pcgym.model_classes import cstr
    from reactor import Reactor

    plant = Reactor(cstr(**{key.removeprefix("model."): x for key, x in task.items()}))
    rests = []
    for coolant in (0.8, -0.8):
        plant.reset(seed=seed)
        for _ in range(55):
            plant.step(np.full(1, coolant))
        rests.append(plant.state[0])
    # It is held mid-way among the set-points of training that this reactor can reach, if any.
    low, high = max(rests[0], 0.82), min(rests[1], 0.9)
    reachable, obs = (low + high) / 2 if low < high else np.nan, plant.reset(seed=seed)[0]
    later = np.repeat(plant.np_random.uniform(0.82, 0.9, 3 * HORIZONS), 20)
    plant.SP = {"Ca": np.concatenate([plant.SP["Ca"], later])}
    if held and low < high:
        plant.SP["Ca"][1:] = reachable
    plant.N = len(plant.SP["Ca"])
    return plant, obs, lambda: plant.state[0] - reachable, 0.08


def run_on(agent, plant, obs, error, steps: int) -> np.ndarray:
    """For each step: the cost, the error, and the action's move as a share of its range."""
    controller, rows, last = agent.controller(), [], None
    width = plant.action_space.high - plant.action_space.low
    for _ in range(steps):
        action = controller.act(obs)
        obs, reward, *_ = plant.step(action)
        controller.observe(reward, False)
        rows.append([-reward, error(), 0 if last is None else np.max(abs(action - last) / width)])
        last = action
    return np.array(rows, float)


def regulation(name: str, agent, build, **more) -> str:
    horizon, rows = agent.spec.horizon, []
    for seed, task in enumerate(family(name).sample(np.random.default_rng(1), TASKS, "test")):
        *moving, _ = build(task, seed, None, **more)
        costs = run_on(agent, *moving, HORIZONS * horizon)[:, 0]
        trained = [
            run_on(agent, *build(task, 100 * seed + n, None, **more)[:3], horizon) for n in range(5)
        ]
        *held, span = build(task, seed, True, **more)
        at_rest = run_on(agent, *held, HORIZONS * horizon)[-5 * horizon :]
        offset = abs(at_rest[:, 1].mean()) / span
        move = np.nan if np.isnan(offset) else at_rest[:, 2].mean()
        rows.append([np.mean(trained, axis=(0, 1))[0], costs.mean(), offset, move])
    short, long, offset, move = np.nanmean(rows, axis=0)
    return (
        f"a step costs {short:.3g}, and {long:.3g} running on; offset {offset:.1%}; move {move:.1%}"
    )


def unfamiliar(agent) -> str:
    from crane import Crane

    def flagged(payload: float, seed: int) -> bool:
        controller, plant, flags = agent.controller(), Crane(payload), []
        obs = plant.reset(seed=seed)[0]
        for _ in range(plant.max_episode_steps):
            obs, reward, *_ = plant.step(controller.act(obs))
            controller.observe(reward, False)
            flags.append(controller.unfamiliar)
        return any(flags)

    inside = np.mean([flagged(x, n) for n, x in enumerate(np.linspace(1, 5, 200))])
    return f"flags {np.mean([flagged(15, n) for n in range(100)]):.0%} at 15 t, {inside:.1%} inside"


CHECKS = {
    "crane": unfamiliar,
    "oven": lambda agent: (
        f"{regulation('oven', agent, oven)}; "
        f"in a draught, {regulation('oven', agent, oven, draught=100)}"
    ),
    "reactor": lambda agent: regulation("reactor", agent, reactor),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the suite's")
    folder = parser.parse_args().folder
    for name, check in CHECKS.items():
        for scores in sorted(folder.glob(f"{name}/belief-*/scores.json")):
            print(f"{name}, {scores.parent.name}: {check(qs.load(scores.parent))}", flush=True)

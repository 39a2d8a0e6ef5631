"""`belief`'s defaults against `--route critic`, in equal CPU time, on continuous actions.

The critic route takes 30,000 steps, and the defaults then get as much time. Each run has one core.
Compiling is not counted. Finished races in the folder are kept, so the command can be repeated.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
from one_run import STEPS, one_on_each_core, trials
from plants import PLANTS, family

import quickstudy as qs
from quickstudy.core.episodes import by_episode
from quickstudy.core.intervals import Estimate
from quickstudy.proof.estimates import LastEstimates
from quickstudy.sampling.jax_setup import compile_seconds

SEEDS = (11, 12, 13)  # the defaults were tuned on seed 0
SHARES = 2.0 ** np.arange(-4, 1)  # of the time, at which the defaults are scored
NEEDS_REWARD = ("crane", "navigation", "cheetah-vel")
TASKS = 100


class TimeIsUp(Exception):
    pass


def second_episode_gain(agent, tasks, seed: int) -> list[float]:
    first, second = by_episode(trials(agent, tasks, 200 + seed, TASKS)[1], 2)[0][:, 0].T
    return (second - first).tolist()


def scores(agent, tasks, seed: int) -> dict:
    drawn, rollout = trials(agent, tasks, 100 + seed, TASKS, quota=1)
    last = LastEstimates(0)
    last.note(0, rollout, 0)
    moves = np.abs(np.diff(rollout.action, axis=2))[rollout.valid[:, :, 1:]] / 2
    return {
        "returns": by_episode(rollout, 1)[0].ravel().tolist(),
        "move": float(moves.mean()),
        "coverage": [x.coverage for x in last.accuracies(agent.spec.task, drawn).values()],
    }


def trained(tasks, seed: int, folder: str, route: str, **budget) -> tuple[list, dict]:
    """The CPU seconds at which each iteration ended, and the last one's metrics."""
    times, log, seconds = [], [], budget.pop("seconds", np.inf)

    def callback(metrics) -> None:
        log.append(metrics)
        times.append(time.process_time() - compile_seconds())
        if times[-1] - times[0] >= seconds:
            raise TimeIsUp

    with contextlib.suppress(TimeIsUp):
        given = {"seed": seed, "workers": 0, "keep_every": 1, "validate_every": 10**9}
        qs.train(qs.Belief(route=route), tasks, out=folder, callback=callback, **given, **budget)
    # The first iteration also checks the simulator and traces, so it counts as two usual ones.
    return np.subtract(times, times[0]) + 2 * np.median(np.diff(times[:6])), log[-1]


def race(plant: str, seed: int, file: Path) -> None:
    warnings.simplefilter("ignore")
    tasks = family(plant, hide_reward=plant not in NEEDS_REWARD)
    with tempfile.TemporaryDirectory() as folder:
        seconds = trained(tasks, seed, f"{folder}/critic", "critic", steps=STEPS)[0][-1]
        critic = scores(qs.load(f"{folder}/critic", checkpoint="last"), tasks, seed)
        times, last = trained(tasks, seed, f"{folder}/auto", "auto", minutes=60, seconds=seconds)
        marks = np.maximum(np.searchsorted(times, SHARES * seconds, "right"), 1)
        agents = [qs.load(f"{folder}/auto", checkpoint=int(x)) for x in marks]
    curve = [scores(agent, tasks, seed) for agent in agents]
    result = {"seconds": seconds, "critic": critic, "auto": curve, "won": last["uses_critic"]}
    result["second"] = second_episode_gain(agents[-1], tasks, seed)
    file.write_text(json.dumps(result))


def summarize(folder: Path) -> None:
    titles = ("Plant", "Seconds", "Critic route", "Defaults", "Lead", "Less time", "Critic chosen")
    titles += ("Moves", "Coverage", "Second episode's gain")
    print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
    savings = []
    for plant in PLANTS:
        runs = [json.loads(x.read_text()) for x in sorted(folder.glob(f"{plant}-[0-9]*.json"))]
        if not runs:
            continue
        theirs = np.array([x["critic"]["returns"] for x in runs])
        ours = np.array([[each["returns"] for each in x["auto"]] for x in runs])
        lead = Estimate.of(ours[:, -1] - theirs)
        # From the first mark after which the mean stays level or ahead.
        stays = np.logical_and.accumulate(ours.mean(axis=(0, 2))[::-1] >= theirs.mean())[::-1]
        savings.append(1 / SHARES[stays][0] if stays.any() else 0)
        moves = np.mean([(x["critic"]["move"], x["auto"][-1]["move"]) for x in runs], axis=0)
        coverage = np.mean([x["auto"][-1]["coverage"] for x in runs], axis=0)
        second = Estimate.of(np.array([x["second"] for x in runs]))
        cells = (
            plant,
            f"{np.mean([x['seconds'] for x in runs]):.0f}",
            f"{theirs.mean():.4g}",
            f"{ours[:, -1].mean():.4g}",
            f"{lead.mean:.3g} ({lead.low:.3g} to {lead.high:.3g})",
            f"{savings[-1]:.0f}×" if stays.any() else "not reached",
            f"{sum(x['won'] for x in runs):.0f} of {len(runs)}",
            ", ".join(f"{x:.1%}" for x in moves),
            ", ".join(f"{x:.0%}" for x in coverage),
            f"{second.mean:.2g} ({second.low:.2g} to {second.high:.2g})",
        )
        print("| " + " | ".join(cells) + " |")
    print(f"\nThe median is {statistics.median(savings):g}× less time, of {len(savings)} plants.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    continuous = [x for x in PLANTS if x != "cartpole"]
    parser.add_argument("--plants", nargs="*", choices=continuous, default=continuous)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    with one_on_each_core() as pool:
        files = {
            x: given.folder / f"{x[1]}-{x[0]}.json" for x in product(given.seeds, given.plants)
        }
        due = [(plant, seed, x) for (seed, plant), x in files.items() if not x.exists()]
        for each in [pool.submit(race, *arguments) for arguments in due]:
            each.result()
    summarize(given.folder)


if __name__ == "__main__":
    main()

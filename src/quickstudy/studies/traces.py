"""Single episodes, step by step: on a typical task, on the worst, and through a jump."""

import math
from collections.abc import Sequence

import numpy as np

from quickstudy.core.courses import at_start, conditions_at, with_course
from quickstudy.core.task_space import Category, TaskSpace
from quickstudy.core.types import Rollout, Task
from quickstudy.envs.real_plant.imperfections import for_simulator
from quickstudy.evaluation.results import task_words
from quickstudy.experiments.findings import Series, Trace
from quickstudy.storage.config import as_json_value
from quickstudy.studies.bench import Bench
from quickstudy.studies.names import Names

_MOST_OBSERVATIONS, _MOST_ACTIONS, _MOST_ESTIMATES, _MOST_POINTS = 8, 4, 8, 400


def traces(
    bench: Bench, names: Names, cases: dict[str, Task], streams: np.ndarray, jump: int | None = None
) -> list[Trace]:
    """`cases` has each task by its title. Without a baseline, the blind control stands in."""
    own, tasks = bench.only("belief", *["blind"] * (not bench.baselines)), list(cases.values())
    with own.playing() as play:
        played = play([tasks[n % len(tasks)] for n in range(len(streams))], streams)
    space, action = bench.agents["belief"].spec.task, bench.family.spaces[1]
    found = []
    for number, (title, task) in enumerate(cases.items()):
        columns: dict[str, Series] = {}
        steps = {k: _thinned(int(x.valid[number, 0].sum())) for k, x in played.items()}
        for who, rollout in played.items():
            rows = (number, 0, steps[who])
            actions = action.legal(rollout.action[rows]).reshape(len(steps[who]), -1)
            shown = [
                *zip(names.observation[:_MOST_OBSERVATIONS], rollout.obs[rows].T, strict=False),
                *zip(
                    (
                        f"{x} (action)" if x[:6] != "action" else x
                        for x in names.action[:_MOST_ACTIONS]
                    ),
                    actions.T,
                    strict=False,
                ),
                ("reward per step", rollout.reward[rows]),
            ]
            for name, values in shown:
                columns.setdefault(name, {})[who] = _rounded(values)
        estimates = _estimates(space, played["belief"], number, steps["belief"], task)
        moments = [task] if jump is None else [task, conditions_at(task, jump)]
        words = ", and then ".join(task_words(as_json_value(at_start(x))) for x in moments)
        found.append(
            Trace(title, words, {k: list(x) for k, x in steps.items()}, columns, estimates, jump)
        )
    return found


def jump_trace(
    bench: Bench, names: Names, tasks: Sequence[Task], start: Task, streams: np.ndarray
) -> Trace:
    """Half-way through, to the test task that is least like the start."""
    halfway, space = max(bench.family.spec.horizon // 2, 1), bench.agents["belief"].spec.task
    end = tasks[0] if tasks[0] is not start else tasks[-1]
    if space is not None:
        end = tasks[int(np.abs(space.vectors(tasks) - space.vectors([start])).sum(axis=1).argmax())]
    jumping = bench.on_a_plant(redraw_every=halfway, drift=None)
    later = [for_simulator(end, bench.family.recipe)] * 2
    task = with_course(at_start(start), later, halfway, glides=False)
    return traces(jumping, names, {"Through a jump": task}, streams, halfway)[0]


def _estimates(
    space: TaskSpace | None, rollout: Rollout, number: int, steps: range, task: Task
) -> dict[str, Series]:
    if space is None:
        return {}
    said = [rollout.extras[name][number, 0, steps] for name in ("mean", "std", "log_probs")]
    moments = [space.flat_moments(a, b, np.exp(c), np) for a, b, c in zip(*said, strict=True)]
    truths = []
    for values in (space.values(conditions_at(task, step)) for step in steps):
        parts = (
            x.encoded(values[x.name]) if isinstance(x, Category) else np.ravel(values[x.name])
            for x in space.parts
        )
        truths.append(np.concatenate(list(parts)))
    (means, stds), names = (
        np.moveaxis(np.array(moments), 0, -1),
        space.entry_names[:_MOST_ESTIMATES],
    )
    return {
        name: {"mean": _rounded(mean), "std": _rounded(std), "truth": _rounded(truth)}
        for name, mean, std, truth in zip(names, means, stds, np.transpose(truths), strict=False)
    }


def _thinned(steps: int) -> range:
    return range(0, steps, math.ceil(steps / _MOST_POINTS))


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]

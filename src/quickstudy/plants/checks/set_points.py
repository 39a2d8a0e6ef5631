"""Find set-points in trial episodes, and the usual mistakes with them."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile

import numpy as np

from quickstudy.core.errors import RunError, shell_word
from quickstudy.core.family import Family
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.types import SLOW_SECONDS, Rollout
from quickstudy.plants.column_names import column_names
from quickstudy.plants.keys.parameters import numbers_in
from quickstudy.plants.recording import Player, trial_tasks, usual_trial
from quickstudy.sampling.layout import Layout

_MOST_COLUMNS, _MOST_ROWS = 64, 5000
_HELD = 0.8  # a set-point holds still in at least this share of the steps
_CORRELATION = 0.5  # of the reward with an error, for that error to be what it measures
_SURE = 0.8  # the same, to call a missing set-point a mistake
_UNEXPLAINED = 0.8  # of what a constant leaves of the reward's variance, at most
_EPISODES, _STEPS, _SECONDS = 24, 20, 0.5


def tracking_findings(
    family: Family, rollout: Rollout, layout: Layout
) -> Iterator[tuple[bool, str]]:
    """Whether all is well, and what to say."""
    if family.team is not None or rollout.obs.shape[-1] > _MOST_COLUMNS:
        return
    obs, after, reward = (
        x[rollout.valid][:_MOST_ROWS] for x in (rollout.obs, rollout.final_obs, rollout.reward)
    )
    is_held, found = (obs == after).mean(axis=0) > _HELD, {}
    for set_point in np.flatnonzero(is_held & (np.ptp(obs, axis=0) > 0)):
        fits = _fits(after, obs[:, set_point], reward) * ~is_held
        if np.abs(fits).max() > _CORRELATION:
            found[int(np.abs(fits).argmax()), int(set_point)] = fits[np.abs(fits).argmax()]
    can_look = family.has_instances and family.cost().fixed_seconds < SLOW_SECONDS
    hidden = layout.probed(_hidden_set_point, family.plain) if can_look and not found else None
    if not (found or hidden or family.set_points):
        return
    names = column_names(family).observation
    pairs = [pair for pair, fit in found.items() if fit < 0]
    if pairs:
        column, wanted = (names[x] for x in pairs[0])
        text = f"The reward rises as {column} moves away from {wanted}, so the controller would"
        yield False, f"{text} learn to avoid it. A reward is minus the cost: check its sign."
    elif hidden:
        text = (
            f"The reward follows how near {names[hidden[1]]} is to {hidden[0]}, which changes but"
        )
        yield False, f"{text} is not in the observation, so no controller can follow it. Add it."
    elif family.set_points:
        text = ", ".join(f"{names[a]} follows {names[b]}" for a, b in family.set_points)
        yield True, f"{text}, with integral action."
    else:
        flags = " ".join(f"--track {shell_word(f'{names[a]}={names[b]}')}" for a, b in found)
        yield True, f"A column looks like a set-point. For integral action, give study {flags}."


def _fits(columns: np.ndarray, wanted: np.ndarray, reward: np.ndarray) -> np.ndarray:
    """The correlation of the reward with each column's nearness to `wanted`.

    It is 0 where nearness to one constant explains the reward about as well.
    """
    with np.errstate(all="ignore"):  # a constant has no correlation
        fits, alone = (
            np.nan_to_num(np.corrcoef(-np.abs(columns - x).T, reward)[-1, :-1])
            for x in (wanted[:, None], wanted.mean())
        )
    return fits * (1 - fits**2 < _UNEXPLAINED * (1 - alone**2))


def _hidden_set_point(family: Family) -> tuple[str, int] | None:
    """An attribute that acts as a set-point and is not observed, and the column that follows it.

    All episodes have one task, since a goal that belongs to the task is hidden by design.
    """
    rows, numbers, deadline = [], [], time.monotonic() + _SECONDS
    # A run reports a failing step better.
    with suppress(RunError), seeded_globals(0), Player(family, trial_tasks(family)[0]) as player:
        for seed in takewhile(lambda _: time.monotonic() < deadline, range(_EPISODES)):
            for row in islice(
                player.rows(usual_trial(seed), min(_STEPS, family.spec.horizon)), 1, None
            ):
                own = numbers_in(player.core, private=True).items()
                arrays = ((k, np.asarray(x)) for k, x in own if not isinstance(x, list | tuple))
                numbers.append({k: float(x.item()) for k, x in arrays if x.size == 1})
                rows.append(row)
                if time.monotonic() > deadline:
                    break
    if len(rows) < 2 * _STEPS:
        return None
    obs, reward = np.array([x.obs for x in rows], float), np.array([x.reward for x in rows])
    for name in [x for x in numbers[0] if all(x in each for each in numbers)]:
        values = np.array([each[name] for each in numbers])
        if len(set(values)) > 1 and (np.diff(values) == 0).mean() > _HELD:
            fits = _fits(obs, values, reward)
            if fits.max() > _SURE and not _is_shown(values, obs):
                return name, int(fits.argmax())
    return None


def _is_shown(values: np.ndarray, obs: np.ndarray) -> bool:
    """Whether it follows from the observation, which may hold it scaled, or as an error."""
    known = np.column_stack([obs, np.ones(len(obs))])
    return bool((values - known @ np.linalg.lstsq(known, values)[0]).std() < 0.4 * values.std())

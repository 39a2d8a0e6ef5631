"""What would make a study's verdict false: an ending that pays, or a key only the reward shows."""

from collections.abc import Sequence

import numpy as np

from quickstudy.core.errors import InputError, listed
from quickstudy.core.family import Family
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.tasks import Task, task_id
from quickstudy.plants.adapters.host.comparing import seeded_entropy
from quickstudy.plants.checks.fingerprint import Fingerprint
from quickstudy.plants.recording import USUAL_SECONDS, Episode, record, usual_episodes, usual_trial

_GLANCE = 10  # steps that settle most keys
_SECONDS, _LONGEST_SECONDS = 0.25, 5.0  # for an episode; and for one on which a refusal would rest


def require_fair(family: Family, needs_no_reward: bool) -> Fingerprint:
    """Refuse an unfair simulator. The same recording gives its fingerprint, which is returned."""
    fingerprint, episodes = Fingerprint.recorded(family, USUAL_SECONDS)
    if problem := ending_that_pays(family, episodes):
        raise InputError(problem)
    if needs_no_reward and (keys := only_in_reward(family)):
        raise InputError(
            f"{listed(keys, 'and')} show{'s' * (len(keys) == 1)} only in {family.name}'s reward. A "
            "study hides that from the controller, since a baseline and a real plant have none. "
            "Put it in the observation, or if your plant reports a reward, give --give-reward."
        )
    return fingerprint


def ending_that_pays(family: Family, episodes: list[Episode] | None = None) -> str | None:
    """What to do, if a random episode was better off for terminating than it would be going on."""
    if family.recipe.on_end in ("success", "natural") or family.team is not None:
        return None
    with seeded_entropy():
        episodes = episodes or usual_episodes(family)
    if any(each.reports_success for each in episodes):
        return None
    if step := _truncated_by_actions(family, episodes):
        return (
            f"{family.name} reported truncated at step {step} of {family.spec.horizon}, and with "
            "other actions it did not. That is no time limit. If it is a trip, report it as "
            "terminated and give --on-end failure. If it does no harm, give --on-end natural."
        )
    if family.recipe.on_end is not None:
        return None
    going_on = np.concatenate([[], *(x.ongoing_rewards for x in episodes)])
    for each in episodes:
        left = family.spec.horizon - each.steps
        usual = going_on.mean() if going_on.size else each.rewards[-1]
        if each.terminated and left and each.rewards[-1] > usual * (left + 1):
            return (
                f"{family.name} can terminate early, and that pays: a trial episode ended at step "
                f"{each.steps} of {family.spec.horizon}, where a step gives {usual:.3g}. "
                "Say what that means. --on-end failure charges it, as for a trip. --on-end "
                "success and --on-end natural leave it free."
            )
    return None


def _truncated_by_actions(family: Family, episodes: list[Episode]) -> int | None:
    """The length of an episode that is truncated under its actions, and goes on under others."""
    if not any(x.truncated and x.steps < family.spec.horizon for x in episodes):
        return None
    with seeded_entropy():
        replays = [usual_episodes(family, other=other) for other in (False, True)]
    triples = list(zip(episodes, *replays, strict=False))
    if any(x.truncated and y.truncated and x.steps != y.steps for x, y, _ in triples):
        return None  # the episodes do not repeat, so chance may set their length
    pairs = (pair for first, _, other in triples for pair in ((first, other), (other, first)))
    shorter = (x for x, y in pairs if x.truncated and x.steps < y.steps)
    return next((x.steps for x in shorter if not x.terminated), None)


def only_in_reward(family: Family, counts_last: bool = True) -> list[str]:
    """The keys that change a reward and no observation. An episode's last reward may not count."""
    drawn = family.sample(np.random.default_rng(0), 64, "train")
    keys = [key for key in drawn[0] if key not in family.label_keys] if family.has_keys else []
    pairs = {key: _pair(drawn, key) for key in keys} or {"The task": drawn[:2]}
    # Keys of an unseeded simulator seem to show everywhere, and so are never refused.
    with seeded_entropy(), seeded_globals(0):
        glanced = {k: x for k, x in pairs.items() if not _shows(family, x, [0], _GLANCE)[0]}
        found = {k: _shows(family, x, range(4), np.inf, counts_last) for k, x in glanced.items()}
    return [key for key, shows in found.items() if shows == (False, True)]


def _pair(drawn: list[Task], key: str) -> list[Task]:
    """Two tasks that differ in this key alone, by as much as the draws allow."""
    values = sorted((task[key] for task in drawn), key=_rank)
    return [{**drawn[0], key: value} for value in (values[0], values[-1])]


def _rank(value: object) -> float:
    is_numeric = isinstance(value, int | float | np.ndarray)
    return float(np.sum(value)) if is_numeric else task_id(value)  # type: ignore[call-overload]


def _shows(
    family: Family,
    pair: Sequence[Task],
    seeds: Sequence[int],
    steps: float,
    counts_last: bool = True,
) -> tuple[bool, bool]:
    """Whether the two tasks give other observations, and other rewards."""
    in_reward, is_whole = False, False
    for trial in map(usual_trial, seeds):
        # A key may reach the observation late, behind a dead time.
        seconds = _LONGEST_SECONDS if in_reward and not is_whole else _SECONDS
        played = [x for task in pair for x in record(family, [(task, trial)], seconds, steps)]
        if len(played) < 2:
            continue
        first, second = played
        rows = min(len(first.obs), len(second.obs))
        if not np.array_equal(first.obs[:rows], second.obs[:rows]):
            return True, in_reward
        paid = rows - (not counts_last)
        in_reward |= not np.array_equal(first.rewards[:paid], second.rewards[:paid])
        is_whole |= any(each.ends_within(family.spec.horizon) for each in played)
        if seconds == _LONGEST_SECONDS and not is_whole:
            break
    return False, in_reward and is_whole

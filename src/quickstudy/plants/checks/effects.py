"""Tell whether a key or an action changes a simulator's episodes, despite its own randomness."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, cycle, islice
from typing import NamedTuple, Protocol

import numpy as np

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.spaces import Box
from quickstudy.core.tasks import Task, task_id
from quickstudy.plants.adapters.host.comparing import seeded_entropy
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.recording import Episode, Script, Trial, alike

GLANCE = 4  # steps, which are enough for most keys and actions

# Held actions reach the speeds, limits and thresholds that jittering ones never do.
_TRIALS = (
    Trial(0, 0),
    Trial(1, level=1.0, to=-1.0),
    Trial(2, level=-1.0, to=1.0),
    Trial(3, 3, hold=10, to=1.0),
    Trial(4, 4, hold=100, to=-1.0),
    Trial(5, level=0.0, to=1.0),
)
_SECONDS, _FEWEST_PAIRS, _MOST_PAIRS, _AMPLE_STEPS = 4.0, 3, 200, 2000  # for one key or action
_EPISODE_SECONDS, _PROBE_STEP_SECONDS, _MOST_FLOATS = 10.0, 5e-5, 10_000_000
_DRAWS, _VALUES_PER_KEY, _BASES, _KEPT_EPISODES = 256, 8, 3, 16
_NOISY_STEPS, _NOISY_ACTION_STEPS = 50, 200
_REPEATS = (8, 24, 96)  # episodes of each of two cases, at each look
_SHUFFLES = 1999
_ALPHA = 0.001  # the significance level of each look
_SMALL, _LARGE = (1.0, 10.0), (30.0, 1000.0)  # sizes of an action that lacks a bound

# None if no effect was seen, but the episodes were too short or too noisy to rule one out.
Effect = bool | None


class Case(NamedTuple):
    task: Task
    trial: Trial


class Play(Protocol):
    def __call__(self, case: Case, steps: int, reference: Episode | None = None, /) -> Episode:
        """An episode. It may stop at the first step that differs from the reference."""


class EffectTest:
    """With `is_slow`, a difference is not confirmed by a replay, since a reset costs too much."""

    def __init__(
        self,
        family: Family,
        play: Play,
        task: Task,
        step_seconds: float = 0.0,
        glance: int = GLANCE,
        is_slow: bool = False,
    ) -> None:
        self._family, self._play, self._task, self._is_slow = family, play, task, is_slow
        self._horizon = family.spec.horizon
        affordable = _EPISODE_SECONDS / (step_seconds + _PROBE_STEP_SECONDS)
        affordable = min(affordable, _MOST_FLOATS / family.spaces[0].size)
        self._reach = min(max(int(affordable), glance), self._horizon)
        self._glance = min(glance, self._horizon)
        self._kept: dict[tuple[int, Trial, int], Episode] = {}
        self.is_noisy = False

    def keep(self, case: Case, steps: int, episode: Episode) -> None:
        if len(self._kept) == _KEPT_EPISODES:
            del self._kept[next(iter(self._kept))]
        self._kept[task_id(case.task), case.trial, steps] = episode

    def episode(self, case: Case, steps: int) -> Episode:
        if (episode := self._kept.get((task_id(case.task), case.trial, steps))) is None:
            self.keep(case, steps, episode := self._play(case, steps))
        return episode

    def look_for_noise(self) -> None:
        """Find whether episodes repeat under `seeded_entropy`, as most simulators' do."""
        case, steps = Case(self._task, _TRIALS[0]), min(self._reach, _NOISY_STEPS)
        with seeded_entropy():
            first = self._play(case, steps)
            self.is_noisy = not all(alike(first, self._play(case, steps)) for _ in range(3))

    def of_key(self, groups: Sequence[Sequence[Task]]) -> Effect:
        """A group's tasks differ in one key alone, and its first two differ most."""
        low, high, *_ = groups[0]
        if task_id(low) == task_id(high):
            return None
        middle = [(low, task) for task in groups[0][2:]]
        tasks = cycle([*((x[0], x[1]) for x in islice(cycle(groups), len(_TRIALS))), *middle])
        pairs = ((Case(a, t), Case(b, t)) for (a, b), t in zip(tasks, _trials(), strict=False))
        # The first look is against the episode that all keys and actions share.
        other = low if task_id(high) == task_id(self._task) else high
        glance = Case(self._task, _TRIALS[0]), Case(other, _TRIALS[0])
        with suppress(_Noise):
            return self._differ_exactly(glance, pairs)
        held = Trial(1, 1, hold=10)
        return self._differ_beyond_noise(Case(low, held), Case(high, held), _NOISY_STEPS) or None

    def of_action(self, columns: tuple[int, ...], tasks: Sequence[Task]) -> Effect:
        """True as well where masks or bounds leave these columns of the action no choice."""

        def pair(task: Task, trial: Trial) -> tuple[Case, Case]:
            return Case(task, trial), Case(task, trial._replace(moved=columns))

        pairs = map(pair, cycle(tasks), _trials())
        try:
            effect = self._differ_exactly(pair(self._task, _TRIALS[0]), pairs)
        except _Noise:
            effect = self._differ_beyond_noise(*pair(self._task, _TRIALS[1]), _NOISY_ACTION_STEPS)
        return effect if effect or self._has_choice(*pair(self._task, _TRIALS[0])) else True

    def needs_large_actions(self, column: int) -> bool:
        """Whether holding an action far beyond a policy's range of ±1 gives the best return."""

        def best(sizes: Sequence[float], fewest_steps: int) -> tuple[float, int]:
            found = [(-np.inf, 0)]
            for value in (sign * size for size in sizes for sign in (1, -1)):
                case = Case(self._task, Trial(0, level=0.0, moved=(column,), to=value))
                with suppress(RunError), seeded_entropy(), np.errstate(all="ignore"):
                    played = self._play(case, max(self._glance, min(self._reach, _NOISY_STEPS)))
                    if played.steps >= fewest_steps:  # a shorter one may only save costs
                        found.append((played.rewards.astype("f4").sum(dtype=float), played.steps))
            return max(found)

        if self.is_noisy:
            return False
        small, steps = best(_SMALL, 0)
        return best(_LARGE, steps)[0] > small

    def _has_choice(self, usual: Case, moved: Case) -> bool:
        first, second = (Script(self._family, case.trial) for case in (usual, moved))
        seen = self.episode(usual, self._reach).obs[:-1]
        return not all(np.array_equal(first.legal(obs), second.legal(obs)) for obs in seen)

    def _differ_exactly(
        self, glance: tuple[Case, Case], pairs: Iterable[tuple[Case, Case]]
    ) -> Effect:
        if self.is_noisy:
            raise _Noise
        deadline, steps, is_whole = time.monotonic() + _SECONDS, 0, True
        if self._differs(*glance, self._glance):
            return True
        for number, (usual, other) in enumerate(islice(pairs, _MOST_PAIRS), 1):
            if self._differs(usual, other, self._reach):
                return True
            length = self.episode(usual, self._reach).steps
            steps += length + 1
            is_whole &= self._reach == self._horizon or length < self._reach
            is_ample = steps > _AMPLE_STEPS and number >= len(_TRIALS) + _VALUES_PER_KEY
            if is_ample or (number >= _FEWEST_PAIRS and time.monotonic() > deadline):
                break
        return False if is_whole else None

    def _differs(self, usual: Case, other: Case, steps: int) -> bool:
        with seeded_entropy():
            reference = self.episode(usual, steps)
            episode = self._play(other, steps, reference)
            step = reference.first_difference(episode)
            if step is not None and not self._is_slow:  # rare noise may pass for an effect
                played = ((usual, reference), (other, episode))
                if not all(alike(own, self._play(case, max(step, 1))) for case, own in played):
                    raise _Noise
        return step is not None

    def _differ_beyond_noise(self, usual: Case, other: Case, most_steps: int) -> Effect:
        """Play both many times, and try to tell their episodes apart."""
        deadline, steps = time.monotonic() + _SECONDS, min(self._reach, most_steps)
        episodes: list[Episode] = []
        for repeats in _REPEATS:
            start = time.monotonic()
            while len(episodes) < 2 * repeats:
                episodes += [self._play(case, steps) for case in (usual, other)]
            if _permutation_p_value(_features(episodes)) <= _ALPHA:
                return True
            if repeats < _REPEATS[-1] and 4 * time.monotonic() - 3 * start > deadline:
                return None
        return False if steps == self._horizon else None


class _Noise(Exception):
    """The same case has given two different episodes."""


def key_groups(family: Family, key: str, drawn: Sequence[Task]) -> list[list[Task]]:
    """A few tasks, each with several values of the key: the lowest and the highest first."""
    values = [task[key] for task in drawn if key in task]
    rng = np.random.default_rng(0)
    for varied in (family.variation.usual, family.variation.ood):
        values += [varied[key].sample(rng) for _ in range(_DRAWS if key in varied else 0)]
    values = list({task_id(value): value for value in values}.values())
    if all(map(is_numeric, values)):
        ends = [pick(values, key=np.sum) for pick in (min, max)]
        values = [*ends, *(value for value in values if all(value is not end for end in ends))]
    values = values[:_VALUES_PER_KEY] if len(values) > 1 else values * 2
    return [[{**base, key: value} for value in values] for base in drawn[:_BASES]]


def action_effects(family: Family, test: EffectTest, tasks: Sequence[Task]) -> dict[str, Effect]:
    """The effect of each action, by its name. An action that needs bounds is refused."""
    team, space = family.team, family.spaces[1]
    width = space.policy_action[0][0]
    if team is not None and not team.solo:  # an agent may have no part in some episodes
        return {"the agents' actions": test.of_action(tuple(range(width)), tasks)}
    space, effects = space if team is None else team.agents[0].action, {}
    unbounded = unbounded_columns(space)
    for column in range(width):
        name = f"action[{column}]"
        if column in unbounded and test.needs_large_actions(column):
            raise needs_bounds(family, f"its {name} has to be far larger than a policy's ±1")
        effects[name] = test.of_action((column,), tasks)
        if isinstance(space, Box) and column in unbounded and not family.recipe.allow_no_effect:
            low, high = (bound[column] for bound in space.policy_bounds)
            if effects[name] is False or low >= 1 or high <= -1:
                raise needs_bounds(family, f"its {name} changes nothing within a policy's ±1")
    return effects


def unbounded_columns(action: object) -> list[int]:
    if not isinstance(action, Box):
        return []
    return np.flatnonzero(np.abs(action.policy_bounds).max(axis=0) > 1.001).tolist()


def needs_bounds(family: Family, reason: str) -> InputError:
    return InputError(
        f"{family.name}'s actions lack a bound, and {reason}. Give each action the actuator's "
        "lowest and highest value, as in action_space = Box(0, 2000, (1,))."
    )


def _trials() -> Iterator[Trial]:
    yield from _TRIALS
    yield from (Trial(n, n, hold=1 + n % 2 * 9) for n in count(len(_TRIALS)))


def _features(episodes: list[Episode]) -> np.ndarray:
    """[episodes, features]: the values, and their changes, which depend less on the start."""
    lengths = [[len(each.obs)] for each in episodes]
    (shortest,) = min(lengths)
    values = np.array([np.c_[x.obs[:shortest, :256], x.rewards[:shortest]] for x in episodes])
    parts = [values[:, :: max(shortest // 10, 1)], values.mean(axis=1)]
    for order in range(1, min(shortest, 3)):
        changes = np.diff(values, order, axis=1)
        parts += [changes, changes.mean(axis=1), np.abs(changes).mean(axis=1)]
    if shortest > 1 and 2 * values.shape[2] < len(episodes):
        parts.append(_residuals(values))
    return np.hstack([lengths, *(part.reshape(len(episodes), -1) for part in parts)])


def _residuals(values: np.ndarray) -> np.ndarray:
    """What a linear fit over all episodes leaves of each step, so that a random start drops out."""
    steps = np.swapaxes(values - values.mean(axis=0), 0, 1).astype(float)
    seen = steps[:-1, :, :-1]  # without the reward
    fitted = seen @ (np.linalg.pinv(seen, 1e-5) @ steps[1:])
    return np.swapaxes(steps[1:] - fitted, 0, 1)


def _permutation_p_value(features: np.ndarray) -> float:
    """A permutation test of even rows against odd ones, on the feature that separates them most."""
    features = features[:, np.ptp(features, axis=0) > 0]
    if not features.size:
        return 1.0
    standard = (features - features.mean(axis=0)) / features.std(axis=0)
    signs = np.resize([1.0, -1.0], len(features))
    shuffled = np.random.default_rng(0).permuted(np.tile(signs, (_SHUFFLES, 1)), axis=1)
    gaps = np.abs(np.vstack([signs, shuffled]) @ standard).max(axis=1)
    return float(np.mean(gaps >= gaps[0] - 1e-9))

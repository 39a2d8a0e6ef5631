"""Play trial episodes with scripted actions on one live simulator, and record them.

A probe records `Episode`s through a `Player`, whatever the back end, and then analyses them. This
needs no sampler, so on the host it needs no JAX either. The `usual_episodes` give the worst reward,
the endings that pay, and the fingerprint.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from quickstudy.core.episodes import one_number, success_flag
from quickstudy.core.errors import ON_FAILURE, InputError, RunError, raised_by_user_code
from quickstudy.core.family import Family
from quickstudy.core.masks import flag_span
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.spaces import Box, SpaceMismatch, unflattened
from quickstudy.core.tasks import Task, describe_task
from quickstudy.core.teams import Member
from quickstudy.core.types import FAILED, NO_SUCCESS_FLAG
from quickstudy.core.watchdog import Watched
from quickstudy.plants.wrappers import unwrapped

FEWEST_STEPS = 3  # of an episode, however short the time is
USUAL_SECONDS = 2.0

_HOLDS = (1, 10, 1, 100)  # steps for which an action is held, since held ones go farther astray
_EPISODES, _TRIAL_TASKS = 16, 64
_LARGEST = float(np.finfo(np.float32).max)

_drawn: WeakKeyDictionary[Family, list[Task]] = WeakKeyDictionary()


class Trial(NamedTuple):
    """How one episode is started and driven."""

    seed: int | None  # of the reset
    actions: int = 0  # the seed of the random actions
    hold: int = 1  # steps for which each action is held
    level: float | None = None  # a constant action in place of random ones, from -1 to 1
    moved: tuple[int, ...] = ()  # columns of the action that are moved away from the others
    to: float | None = None  # the level of those; by default half the range from their usual one


class Script:
    """A trial's actions. Masks do not change what it draws, so two episodes stay comparable."""

    def __init__(self, family: Family, trial: Trial) -> None:
        team, self._space = family.team, family.spaces[1]
        self._trial, self._rng, self._steps = trial, np.random.default_rng(trial.actions), 0
        seats = [Member(None, *family.spaces)] if team is None else team.seats
        # Of each discrete column: its choices, and where their flags are in the observation.
        self._choices: dict[int, tuple[int, int | None]] = {}
        column = 0
        for seat, start in zip(seats, [0] if team is None else team.starts, strict=False):
            if not isinstance(seat.action, Box):
                span, counts = flag_span(seat.observation, seat.action), seat.action.counts
                for part, count in enumerate(counts):
                    flags = None if span is None else start + span[0] + sum(counts[:part])
                    self._choices[column + part] = count, flags
            column += seat.action_width

    def act(self, obs: np.ndarray, first: bool = False, info: Any = None) -> np.ndarray:
        """From a flat observation to an action as a policy gives it."""
        trial, (shape, dtype) = self._trial, self._space.policy_action
        if self._steps % trial.hold == 0:
            drawn = self._rng.uniform(-1, 1, shape)
            self._levels = levels = drawn if trial.level is None else np.full(shape, trial.level)
            for column in trial.moved:
                levels[column] = levels[column] % 2 - 1 if trial.to is None else trial.to
        self._steps += 1
        action = self._levels.copy()
        for column, (count, flags) in self._choices.items():
            allowed = () if flags is None else np.flatnonzero(obs[flags : flags + count])
            choices: Any = allowed if len(allowed) else range(count)
            place = int((action[column] + 1) / 2 * len(choices))
            action[column] = choices[min(place, len(choices) - 1)]
        return action.astype(dtype)

    def legal(self, obs: np.ndarray) -> Any:
        """The next action in the simulator's own units."""
        return self._space.legal(self.act(obs)[None])[0]

    def observe(self, reward: float, done: bool) -> None:
        """The sampler calls this, and a script needs no feedback."""


class Row(NamedTuple):
    """The outcome of a reset or of a step, while an episode is played."""

    obs: np.ndarray  # flat
    reward: float
    terminated: bool
    truncated: bool
    info: Any
    seconds: float  # spent in the simulator


class Episode(NamedTuple):
    """The record of a trial episode. Its first row is the reset, whose reward is 0."""

    obs: np.ndarray  # [steps + 1, size]
    rewards: np.ndarray  # [steps + 1]
    terminated: bool
    truncated: bool  # by the simulator, and not for want of time
    failed: bool = False  # as `--on-failure end` reports it
    reports_success: bool = False
    error: BaseException | None = None  # that cut it short

    @classmethod
    def of(cls, played: Iterable[Row]) -> Self:
        obs, rewards, terminated, truncated, infos, _ = zip(*played, strict=True)
        reports = any(success_flag(info) is not None for info in infos)
        ending = terminated[-1], truncated[-1], infos[-1] is FAILED
        return cls(np.array(obs), np.array(rewards), *ending, reports)

    @property
    def steps(self) -> int:
        return len(self.rewards) - 1

    @property
    def ongoing_rewards(self) -> np.ndarray:
        """Without that of a step that terminates, which may hold a penalty that is paid once."""
        return self.rewards[1 : len(self.rewards) - self.terminated]

    def ends_within(self, horizon: int) -> bool:
        """Whether the episode was played to its end."""
        return self.terminated or self.truncated or self.steps == horizon

    def first_difference(self, other: "Episode") -> int | None:
        """The step at which the two differ, in the single precision that a rollout has."""
        rows = min(self.steps, other.steps) + 1
        differs = (self.obs[:rows] != other.obs[:rows]).any(axis=1)
        differs |= self.rewards[:rows].astype("f4") != other.rewards[:rows].astype("f4")
        endings = {x[2:5] if x.steps < rows else (False,) * 3 for x in (self, other)}
        differs[-1] |= len(endings) > 1
        return int(differs.argmax()) if differs.any() else None


def alike(first: Episode, second: Episode) -> bool:
    return first.first_difference(second) is None


@contextmanager
def blamed(family: Family, task: Task, doing: str = "while starting") -> Iterator[None]:
    """Watch a call into the simulator, and report its exception with the task."""
    try:
        with Watched(_subject(family, task), starting=doing == "while starting"):
            yield
    except (InputError, RunError):
        raise
    except (Exception, SystemExit) as error:
        unexpected = isinstance(error, TypeError) and "unexpected keyword" in str(error)
        if unexpected and any(repr(key) in str(error) for key in family.recipe.env_args):
            raise InputError(f"{family.name} refused an --env-arg: {error}.") from error
        where = f"{family.name} failed {doing} on {describe_task(task)}"
        raise raised_by_user_code(where, error) from error


class Player:
    """One live simulator. Whatever goes wrong in it is a RunError that names the task and step."""

    def __init__(self, family: Family, task: Task) -> None:
        self.family, self.task, start = family, task, time.perf_counter()
        with blamed(family, task):
            self.instance: Any = (
                BatchOfOne(family, task) if family.has_threads else family.open(task)
            )
        self.build_seconds = time.perf_counter() - start

    @classmethod
    def seeded(cls, family: Family, task: Task) -> Self:
        """Build it with the global generators seeded, since a constructor may draw from them."""
        with seeded_globals(0):
            return cls(family, task)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.instance.close()

    @property
    def core(self) -> Any:
        """The user's environment, inside its wrappers."""
        return unwrapped(self.instance.env)

    def assign(self, task: Task) -> None:
        self.task = task
        with blamed(self.family, task, "while changing task"):
            self.instance.assign(task)

    def play(self, trial: Trial, limit: int, reference: Episode | None = None) -> Episode:
        """A seeded episode. It stops at the first step that differs from the reference's."""
        rows = []
        expected = zip(reference.obs, reference.rewards, strict=True) if reference else iter(())
        with seeded_globals(trial.seed or 0):
            for row in self.rows(trial, limit):
                rows.append(row)
                obs, reward = next(expected, row[:2])
                if (obs != row.obs).any() or np.float32(reward) != np.float32(row.reward):
                    break
        return Episode.of(rows)

    def rows(self, trial: Trial, limit: int) -> Iterator[Row]:
        """The reset, and then up to `limit` steps. The caller seeds the global generators."""
        script, watched = Script(self.family, trial), Watched(_subject(self.family, self.task))
        row = None
        for step in range(limit + 1):
            try:
                with watched, np.errstate(over="ignore"):
                    row = self._advance(script, trial.seed, row)
            except (InputError, RunError):
                raise
            except (Exception, SystemExit) as error:
                raise self._failure(step, error) from error
            yield row
            if row.terminated or row.truncated:
                return

    def _advance(self, script: Script, seed: int | None, last: Row | None) -> Row:
        action, start = last and script.legal(last.obs), time.perf_counter()
        obs, reward, terminated, truncated, info = (
            self.instance.step(action) if last else (self.instance.reset(seed), 0, 0, 0, {})
        )
        seconds, family = time.perf_counter() - start, self.family
        family.check_info(info)
        obs, reward = family.spaces[0].flatten(obs).copy(), one_number(reward, family.name)
        if not is_usable(obs, reward):
            raise _NotFinite("step gave NaN or infinity")
        return Row(obs, reward, bool(terminated), bool(truncated), info, seconds)

    def _failure(self, step: int, error: BaseException) -> RunError:
        name, advice = self.family.name, ON_FAILURE if step and self.family.has_instances else ""
        place = f"{f'at step {step}' if step else 'in reset'} on {describe_task(self.task)}"
        if isinstance(error, SpaceMismatch):
            problem = f"an observation that does not fit its space: {error}."
        elif isinstance(error, _NotFinite):
            problem = f"NaN or infinity. {advice}".rstrip()
        else:
            return raised_by_user_code(f"{name} failed {place}", error, advice)
        return RunError(f"{name} {place} gave {problem}")


def is_usable(obs: np.ndarray, reward: float) -> bool:
    """Whether both are finite in single precision, as a rollout holds them."""
    return abs(reward) < _LARGEST and bool(np.isfinite(obs).all())


class _NotFinite(FloatingPointError):
    pass


def _subject(family: Family, task: Task) -> str:
    """The start of the message if the simulator hangs or crashes."""
    return f"On {describe_task(task)}, {family.name}"


class BatchOfOne:
    """A batch of one simulation with the interface of an instance, for a `Player`."""

    def __init__(self, family: Family, task: Task) -> None:
        self.batch: Any = family.open_batch(1, 1)
        self._space, self._lane = family.spaces[0], np.zeros(1, int)
        self.step: Callable[[Any], Any] = self._step
        self.seed(0)
        self.assign(task)

    def assign(self, task: Task) -> None:
        self.batch.assign([task])

    def seed(self, seed: int) -> None:
        self._stream = np.random.default_rng(seed)

    def reset(self, seed: int | None) -> Any:
        seeds = np.array([self._stream.integers(2**31) if seed is None else seed], np.uint64)
        return unflattened(self._space, self.batch.reset(self._lane, seeds)[0])

    def close(self) -> None:
        """A batch closes when it is dropped."""

    def _step(self, action: Any) -> tuple[Any, ...]:
        self.batch.advance(self._lane, np.asarray(action)[None])
        obs, reward, terminated, diverged, truncated, success = self.batch.outcome()
        if diverged[0]:
            raise FloatingPointError("the simulation diverged")
        info = {} if np.all(success == NO_SUCCESS_FLAG) else {"success": success[0]}
        return unflattened(self._space, obs[0]), reward[0], terminated[0], np.any(truncated), info


def trial_tasks(family: Family) -> list[Task]:
    """One draw for all probes, since a simulator's own tasks cost a build and a reset."""
    if family not in _drawn:
        _drawn[family] = family.sample(np.random.default_rng(0), _TRIAL_TASKS, "train")
    return _drawn[family]


def usual_trial(seed: int, other_actions: bool = False) -> Trial:
    return Trial(seed, seed + _EPISODES * other_actions, _HOLDS[seed % len(_HOLDS)])


def usual_tasks(family: Family) -> list[Task]:
    return family.sample(np.random.default_rng(0), _EPISODES, "train")


def usual_episodes(
    family: Family, seconds: float = USUAL_SECONDS, steps: float = math.inf, other: bool = False
) -> list[Episode]:
    """Random episodes, or the same starts with `other` actions. Stored fingerprints hold them."""
    cases = [(task, usual_trial(seed, other)) for seed, task in enumerate(usual_tasks(family))]
    return record(family, cases, seconds, steps)


def record(
    family: Family, cases: Iterable[tuple[Task, Trial]], seconds: float, steps: float = math.inf
) -> list[Episode]:
    """An episode for each case, until the seconds or the steps run out.

    A failing step only ends its episode: a run that meets the failure reports it better.
    """
    episodes, player, deadline = [], None, time.monotonic() + seconds
    try:
        for task, trial in cases:
            rows, error = list[Row](), None
            with seeded_globals(trial.seed or 0):
                try:
                    if player is not None:
                        player.assign(task)
                    player = player or Player(family, task)
                    for row in player.rows(trial, family.spec.horizon):
                        if row.info is FAILED:
                            raise RunError from player.instance.error
                        rows.append(row)
                        steps -= 1
                        if len(rows) > FEWEST_STEPS and (time.monotonic() > deadline or steps < 0):
                            break
                except RunError as failure:
                    error, broken, player = failure.__cause__ or failure, player, None
                    with suppress(Exception):  # its solver may be left in any state
                        if broken is not None:
                            broken.instance.close()
            if rows:
                episodes.append(Episode.of(rows)._replace(error=error))
            if time.monotonic() > deadline or steps < 0:
                break
    finally:
        if player is not None:
            player.instance.close()
    return episodes


def worst_reward(family: Family) -> float:
    """The lowest reward of a step in the usual episodes, or 0 if that is lower.

    Rewards before a failure are often absurd already. They, and the rewards of steps that
    terminate, count only if there are no others.
    """
    episodes = usual_episodes(family)
    usual = [each.ongoing_rewards for each in episodes if each.error is None]
    for choice in (usual, [each.rewards[1:] for each in episodes]):
        if (rewards := np.concatenate([[], *choice])).size:
            return min(float(rewards.min()), 0.0)
    if episodes and (error := episodes[-1].error):
        raise raised_by_user_code(f"{family.name} failed at the first step of every episode", error)
    return 0.0

"""A task family with `--sensor-noise`, `--action-delay`, `--redraw-every` or `--drift`."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.options import checked_value, flag
from quickstudy.core.protocols import Instance, Simulations
from quickstudy.core.randomness import keyed_bits, keyed_normal
from quickstudy.core.spaces import unflattened
from quickstudy.core.tasks import (
    LATER,
    LATER_DRAWS,
    Task,
    changes_at,
    conditions_at,
    task_id,
    with_course,
)
from quickstudy.core.types import BatchStep, Split
from quickstudy.plants.adapters.host.changing import find_live_routes
from quickstudy.plants.distributions import Distribution, plain
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.transforms.imperfections import DELAY, NOISE, Imperfections, for_simulator
from quickstudy.plants.transforms.wrapped import Wrapped

# A real plant's imperfections, around a batch of simulations.


class RealSimulations:
    def __init__(
        self, family: Family, imperfections: Imperfections, num_envs: int, threads: int
    ) -> None:
        self._recipe, self._inner = family.recipe, family.open_batch(num_envs, threads)
        self._imperfections, self._columns = imperfections, list(imperfections.columns)
        action = family.spaces[1]
        self._idle = action.legal(np.array([imperfections.idle], np.float32))[0]
        self._sent = np.zeros(
            (num_envs, imperfections.longest_delay + 1, *action.shape), action.dtype
        )
        self._steps, self._seeds = np.zeros(num_envs, np.int64), np.zeros(num_envs, np.uint64)
        self.state = [*self._inner.state, self._sent, self._steps, self._seeds]

    def assign(self, tasks: Sequence[Task]) -> None:
        noises, delays = zip(*map(self._imperfections.of_task, tasks), strict=True)
        self._noises = np.array([np.broadcast_to(x, len(self._columns)) for x in noises])
        self._tasks, self._delays = tasks, np.array(delays, int)
        self._legs: np.ndarray | None = None
        self._follow_courses()

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        self._sent[env_ids], self._steps[env_ids], self._seeds[env_ids] = self._idle, 0, seeds
        self._follow_courses()
        return self._sensed(self._inner.reset(env_ids, seeds))

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        self._follow_courses()  # which has work only after `state` was written back
        self._sent[:, 1:] = self._sent[:, :-1]
        self._sent[:, 0] = actions
        self._steps[env_ids] += 1
        self._inner.advance(env_ids, self._sent[np.arange(len(actions)), self._delays])

    def outcome(self) -> BatchStep:
        result = self._inner.outcome()
        result = result._replace(obs=self._sensed(result.obs))
        self._follow_courses()
        return result

    def _follow_courses(self) -> None:
        course = self._tasks[0].get(LATER)
        legs = (
            self._steps // (1 if course["glides"] else course["steps"])
            if course
            else 0 * self._steps
        )
        if not np.array_equal(legs, self._legs):  # type: ignore[arg-type]
            self.conditions = [*map(conditions_at, self._tasks, self._steps.tolist())]
            self._inner.assign([for_simulator(each, self._recipe) for each in self.conditions])
            self._legs = legs

    def _sensed(self, obs: np.ndarray) -> np.ndarray:
        obs = obs.astype(float)
        draws = keyed_normal(keyed_bits(self._seeds, self._steps), len(self._columns))
        obs[:, self._columns] += self._noises * draws
        return obs


# A real plant's imperfections, around one live environment.


class RealInstance:
    def __init__(self, family: Family, imperfections: Imperfections, task: Task) -> None:
        self._recipe, (self._observation, action) = family.recipe, family.spaces
        self._imperfections, self._columns = imperfections, list(imperfections.columns)
        self._idle = action.legal(np.array([imperfections.idle], action.policy_action[1]))[0]
        self._stream = np.random.default_rng(0)
        self._task = self.conditions = task  # the second are those of the next step
        self._inner: Any = family.open(for_simulator(task, self._recipe))
        self.step: Any = self._step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def assign(self, task: Task) -> None:
        self._change(self._task)  # an environment that is kept must be as it was built
        self._inner.assign(for_simulator(task, self._recipe))
        self._task = self.conditions = task

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self._stream = np.random.default_rng([seed, 1])  # apart from the simulator's own
        self._change(self._task)
        self._noise, delay = self._imperfections.of_task(self._task)
        self._steps, self._on_their_way = 0, deque(self._idle.copy() for _ in range(delay))
        return self._sensed(self._inner.reset(seed))

    def _step(self, action: Any) -> tuple[Any, ...]:
        self._on_their_way.append(action)
        obs, *rest = self._inner.step(self._on_their_way.popleft())
        sensed, self._steps = self._sensed(obs), self._steps + 1
        if changes_at(self._task, self._steps):
            self._change(conditions_at(self._task, self._steps))
        return sensed, *rest

    def _change(self, conditions: Task) -> None:
        if conditions is not self.conditions:
            self._inner.change(for_simulator(conditions, self._recipe))
            self.conditions = conditions

    def _sensed(self, obs: Any) -> Any:
        if not self._columns:
            return obs
        flat = self._observation.flatten(obs).copy()
        flat[self._columns] += self._stream.standard_normal(len(self._columns)) * self._noise
        return unflattened(self._observation, flat)


# A task family with `--sensor-noise`, `--action-delay`, `--redraw-every` or `--drift`.

_EXAMPLES = 16


class RealPlant(Wrapped):
    def __init__(self, inner: Family, recipe: Recipe) -> None:
        super().__init__(inner)
        self.recipe = recipe
        if inner.team is not None:
            raise InputError(
                f"{flag(min(recipe.real_plant))} is for one agent, with no --discount-rate."
            )
        self.imperfections = Imperfections.of(recipe, inner)
        self._drawn = {k: x for k, x in recipe.real_plant.items() if isinstance(x, Distribution)}
        self._steps, self._glides = recipe.redraw_every or recipe.drift, bool(recipe.drift)
        if self._drawn or self._steps:
            self._add_conditions(recipe)
        if inner.backend == "compiled":
            from quickstudy.plants.transforms.real_dynamics import (
                RealDynamics,  # a worker has no JAX
            )

            ours = tuple(self._drawn)
            self.dynamics = RealDynamics(inner.dynamics, self.imperfections, ours, self.spec)

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        """The simulator's own keys are drawn first, so they are those of the plain family."""
        tasks = self.inner.sample(rng, count, split)
        if self._steps:
            later = self.inner.sample(rng, count * LATER_DRAWS, split)
            tasks = [
                with_course(task, later[n::count], self._steps, self._glides)
                for n, task in enumerate(tasks)
            ]
        return [
            {**task, **{key: _whole(key, x.sample(rng)) for key, x in self._drawn.items()}}
            for task in tasks
        ]

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """It keeps its conditions. A drawn noise or delay that it leaves out is 0."""
        given = {key: plain(values.get(key, 0)) for key in self._drawn}
        Imperfections.of(dataclasses.replace(self.recipe, **given), self.inner)  # which checks them
        if DELAY in given:
            longest = self.imperfections.longest_delay
            checked_value("A task's action_delay", given[DELAY], int, at_most=longest)
        own = self.inner.task_from({k: x for k, x in values.items() if k not in given})
        return {**own, **{key: _whole(key, value) for key, value in given.items()}}

    def distinct_tasks(self, split: Split) -> int | None:
        return None if self._drawn else self.inner.distinct_tasks(split)

    def open(self, task: Task) -> Instance:
        return RealInstance(self.inner, self.imperfections, task)

    def open_batch(self, num_envs: int, threads: int) -> Simulations:
        return RealSimulations(self.inner, self.imperfections, num_envs, threads)

    def _add_conditions(self, recipe: Recipe) -> None:
        inner, option = self.inner, "--drift" if self._glides else "--redraw-every"
        if not inner.has_keys:
            raise InputError(
                f"{inner.name}'s tasks are a benchmark's own, so it takes only a fixed "
                "--sensor-noise and --action-delay."
            )
        if clash := [key for key in (NOISE, DELAY) if key in self._drawn.keys() & recipe.vary]:
            raise InputError(f"{clash[0]} is given by both --vary and {flag(clash[0])}. Drop one.")
        drawn = {**inner.variation.drawn, **self._drawn}
        self.variation = dataclasses.replace(inner.variation, drawn=drawn)
        self.varies = inner.varies or bool(self._drawn)
        if not self._steps:
            return
        if not inner.varies:
            raise InputError(f"Nothing varies in {inner.name}, so {option} needs a --vary.")
        if inner.backend == "vector":
            raise InputError(
                f"{inner.name} is a vector environment, so {', '.join(inner.variation.usual)} "
                f"cannot change in mid-episode. For {option}, name a single one."
            )
        self.label_keys = inner.label_keys | {LATER}
        splits: list[Split] = ["train", "ood"] if inner.variation.ood else ["train"]
        for split in splits:
            examples = inner.sample(np.random.default_rng(0), _EXAMPLES, split)
            if self._glides:
                _require_real_numbers(inner, examples)
            if inner.backend == "host":
                find_live_routes(inner.plain, examples, option)


def _whole(key: str, value: Any) -> Any:
    return round(value) if key == DELAY else np.asarray(value, float)[()]


def _require_real_numbers(family: Family, examples: list[Task]) -> None:
    listed = {k for k, x in family.variation.drawn.items() if x.kind == "choice"}
    for key, value in examples[0].items():
        is_real = isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f"
        is_measured = key in family.variation.usual and isinstance(value, int | float)
        has_one_value = len({task_id(task[key]) for task in examples}) == 1
        if not (is_real or is_measured) or (key in listed and not has_one_value):
            raise InputError(
                f"{key} cannot --drift, since nothing lies between its values. Give it a range, or "
                "use --redraw-every."
            )

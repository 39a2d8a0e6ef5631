"""Try a host environment for the habits that would silently spoil a run."""

import copy
import dataclasses
import re
import time
from contextlib import suppress
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from gymnasium.vector import SyncVectorEnv

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import SLOW_SECONDS, Traits
from quickstudy.plants.adapters.host import files, probes
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.adapters.host.comparing import same, seeded_entropy
from quickstudy.plants.adapters.host.probes import Live, Row, Trial, alike
from quickstudy.plants.keys.parameters import numbers_in, seed_inner_generators
from quickstudy.plants.keys.routes import needs_constructor
from quickstudy.plants.keys.writing import private_copy
from quickstudy.plants.random_play import worst_reward
from quickstudy.plants.wrappers import layers, unwrapped

BRIEF = 3  # steps of each episode, where nothing is about to be trained

_SEEDS, _SEED_SECONDS = 10, 0.5
_STATISTIC = re.compile(r"(^|[._])(mean|var|variance|std|rms|mu|sigma|m2|min|max)($|[._])", re.I)


class Examination(NamedTuple):
    traits: Traits
    reproducible: bool
    reseeds: bool  # reset seeds itself with a constant
    episodes: tuple[list[Row], ...]  # of the first trial task, with the seeds 0 and 1


def examine(
    family: BlueprintFamily, side_by_side: bool, steps: int, pulse: probes.Pulse, long: int = 0
) -> Examination:
    """`side_by_side` says that a process may hold more than one instance.

    A value that is kept from an earlier task may matter only late, so it gets `long` steps.
    """
    first, *others = probes.trial_tasks(family)
    other = next((task for task in others if task_id(task) != task_id(first)), first)
    bench = _Bench(family, first, other, min(steps, family.spec.horizon), pulse)
    with files.FileWatch(family) as watch:
        found, is_disturbed = _habits(bench, side_by_side, long)
    if watch.reads.versions:
        bench.require_no_shared_files()
    if is_disturbed:
        bench.require_parted_by_processes()
    is_charged = family.recipe.on_failure == "end" or family.recipe.on_end == "failure"
    worst = worst_reward(family, pulse) if is_charged else 0.0
    traits = dataclasses.replace(found.traits, worst_reward=worst)
    return found._replace(traits=traits)


def _habits(bench: "_Bench", side_by_side: bool, long: int) -> tuple[Examination, bool]:
    """Also whether a second instance changes an episode that otherwise repeats."""
    family, known, start = bench.family, bench.family.blueprint.traits, time.monotonic()
    with bench.open() as instance:
        declared = bool(getattr(unwrapped(instance.env), "one_per_process", False))
        usual, following = bench.play_two(instance, 0)
        reseeded = bench.play_two(instance, 1)
        normalizer, repeated = bench.play_watching_wrappers(instance)
        cost, seconds = family.known_cost, (time.monotonic() - start) / 5  # for each episode
        is_slow = (cost.fixed_seconds if cost else seconds) > SLOW_SECONDS
        compounds = known.rebuilds or bench.compounds(instance)

    tries_two = side_by_side and not (declared or known.one_per_process)
    is_disturbed = tries_two and bench.disturbed(usual)
    reproducible = goes_on = True  # for a slow simulator, an undisturbed episode is proof enough
    if is_disturbed or not (tries_two and is_slow):
        with bench.open() as instance:
            reproducible, goes_on = map(alike, (usual, following), bench.play_two(instance, 0))
    remembers = reproducible and not alike(usual, repeated)
    if remembers:  # unless that was rare noise
        reproducible = remembers = bench.remembers_twice()
    if normalizer and (remembers or not (reproducible or bench.wrappers_repeat())):
        raise running_statistics(family.name, normalizer)
    if remembers and (known.remembers or family.backend == "vector" or bench.counts_resets()):
        raise InputError(
            f"An episode of {family.name} depends on the ones before it, even with the same seed, "
            "so controllers would be compared on different plants. Have reset clear all its state, "
            "and draw what should differ from self.np_random."
        )
    if remembers:  # so look again, with a new instance for each episode
        traits = dataclasses.replace(known, remembers=True)
        family.blueprint = dataclasses.replace(family.blueprint, traits=traits)
        return _habits(bench, side_by_side, long)

    one_start = reseeds = seeds_every_reset = False
    if reproducible and family.recipe.reset_seed is None:
        one_start, stalls = map(alike, (usual, following), reseeded)
        if (one_start or stalls) and not is_slow:
            with bench.open() as instance:
                one_start, stalls = bench.ignores_seed(instance, usual, following)
                reseeds = one_start and bench.reseeds(instance)
        seeds_every_reset = not one_start and (stalls or not goes_on)
    if not reproducible:
        is_disturbed = is_disturbed and bench.disturbed(None)
        with seeded_entropy():
            compounds = bench._replace(seeds=True).compounds_without_noise() or compounds
    elif bench.in_place and not compounds:
        longer, fresh = bench._replace(steps=max(long, bench.steps)), usual
        if long > bench.steps:
            with longer.open() as instance:
                fresh = longer.play(instance, Trial(0))
        compounds = not alike(fresh, longer.after_other_task(play=True))

    traits = dataclasses.replace(
        known,
        one_per_process=declared or known.one_per_process or is_disturbed,
        rebuilds=compounds,
        seeds_every_reset=seeds_every_reset or known.seeds_every_reset,
        one_start=one_start,
    )
    found = Examination(traits, reproducible, reseeds, (usual, reseeded[0]))
    return found, is_disturbed and reproducible


def running_statistics(name: str, wrapper: str) -> InputError:
    return InputError(
        f"{name} is wrapped in {wrapper}, whose running statistics differ between instances and "
        "would be in no checkpoint or export. Remove it: quickstudy normalizes observations and "
        "rewards by itself."
    )


class _Bench(NamedTuple):
    family: BlueprintFamily
    task: Task
    other: Task
    steps: int
    pulse: probes.Pulse
    seeds: bool = False  # its generators by hand, since reset does not

    @property
    def in_place(self) -> Task:
        """The other task's values, where they differ and need no new instance."""
        route = self.family.blueprint.route
        other = {k: x for k, x in self.other.items() if not same(x, self.task.get(k))}
        return {k: x for k, x in other.items() if not needs_constructor(route(k))}

    def open(self, task: Task | None = None) -> Any:
        with seeded_globals(0):
            return probes.open_instance(
                self.family, self.task if task is None else task, self.pulse
            )

    def rows(self, instance: Live, trial: Trial, task: Task | None = None) -> Any:
        task = self.task if task is None else task
        return probes.episode(self.family, instance, task, trial, self.steps, self.pulse)

    def play(self, instance: Live, trial: Trial, task: Task | None = None) -> list[Row]:
        with seeded_globals(trial.seed or 0):
            if self.seeds:
                instance.seed(0)
            return list(self.rows(instance, trial, task))

    def play_two(self, instance: Live, seed: int) -> tuple[list[Row], list[Row]]:
        """A seeded episode, and the one after it."""
        with seeded_globals(seed):
            return list(self.rows(instance, Trial(seed))), list(self.rows(instance, Trial(None)))

    def assign(self, instance: Live, task: Task) -> None:
        self.pulse(task, 0)
        with seeded_globals(0), self.family.blame(task, "while changing task"):
            instance.seed(0)
            instance.assign(task)

    def play_watching_wrappers(self, instance: Live) -> tuple[str | None, list[Row]]:
        wrappers = _stack(instance.env)[:-1]
        before = [_statistics(wrapper) for wrapper in wrappers]
        rows = self.play(instance, Trial(0))
        changed = (w for w, was in zip(wrappers, before, strict=True) if _statistics(w) != was)
        return next((type(wrapper).__name__ for wrapper in changed), None), rows

    def wrappers_repeat(self) -> bool:
        """Whether they give one episode twice, when a noisy simulator's results are replayed."""
        with self.open() as instance:
            core, results = _stack(instance.env)[-1], []

            def recorded(method: Any) -> Any:
                def call(*arguments: Any, **named: Any) -> Any:
                    results.append(private_copy(result := method(*arguments, **named)))
                    return result

                return call

            def replayed(*arguments: Any, **named: Any) -> Any:
                return results.pop(0)

            with mock.patch.multiple(core, reset=recorded(core.reset), step=recorded(core.step)):
                first = self.play(instance, Trial(0))
            with mock.patch.multiple(core, reset=replayed, step=replayed), suppress(RunError):
                return alike(first, self.play(instance, Trial(0)))
        return False

    def compounds_without_noise(self) -> bool:
        """As far as its noise can be stilled. What builds up across instances is refused."""
        with self.open() as instance:
            usual, again = self.play(instance, Trial(0)), self.play(instance, Trial(0))
        with self.open() as instance:
            repeats = alike(usual, self.play(instance, Trial(0)))
        if repeats:
            return not alike(usual, self.after_other_task(play=alike(usual, again)))
        with self.open() as instance:
            core = unwrapped(instance.env)
        before = numbers_in(core) | numbers_in(core, private=True)
        with self.open():
            pass
        after = numbers_in(core) | numbers_in(core, private=True)
        for key, value in before.items():
            is_count = isinstance(value, int)
            if not is_count and not same(value, after.get(key, value)):
                raise InputError(
                    f"All instances of {self.family.name} share {key}, and each new one changes it "
                    "further, so no task would stay the same. Copy it before changing it."
                )
        return False

    def compounds(self, instance: Live) -> bool:
        """Whether tasks A, B, A leave other numbers in it than A did. Noise cannot hide that."""
        self.assign(instance, self.task)
        numbers = _state(instance)
        self.assign(instance, {**self.task, **self.in_place})
        self.assign(instance, self.task)
        return bool(self.in_place) and _state(instance) != numbers

    def after_other_task(self, play: bool) -> list[Row]:
        other = {**self.task, **self.in_place}
        with self.open(other) as instance:
            if play:
                self.play(instance, Trial(1, 1), other)
            self.assign(instance, self.task)
            return self.play(instance, Trial(0))

    def remembers_twice(self) -> bool:
        """Whether earlier episodes change one in the very same way on two instances."""
        episodes = []
        for _ in range(2):
            with seeded_entropy(), self.open() as instance:
                first, _ = self.play_two(instance, 0)
                self.play_two(instance, 1)
                episodes.append((first, self.play(instance, Trial(0))))
        return not alike(*episodes[0]) and all(map(alike, *episodes))

    def counts_resets(self) -> bool:
        """Whether each reset moves it on, as to the next day of a data file.

        With a new instance for each episode, it would never get past the first day.
        """
        episodes = []
        for resets in (1, 2):
            with seeded_entropy(), self.open() as instance:
                for _ in range(resets):
                    self._replace(steps=0).play(instance, Trial(0))
                self.assign(instance, self.task)  # a value that drifts from its task is no count
                seed_inner_generators(instance.env, 0)
                episodes.append(self.play(instance, Trial(0)))
        return not alike(*episodes)

    def elsewhere(self, task: Task, trial: Trial) -> files.Reads:
        return files.reads_elsewhere(self.family, task, trial, self.steps, self.pulse)

    def require_no_shared_files(self) -> None:
        if (first := self.elsewhere(self.other, Trial(1, 1))).versions:
            files.require_no_shared_files(self.family, first, self.elsewhere(self.task, Trial(0)))

    def require_parted_by_processes(self) -> None:
        """A process for each instance must cure what disturbs them."""

        def played(beside_another: bool) -> list[Row]:
            with seeded_entropy(), self.open() as instance, seeded_globals(0):
                episode = self.rows(instance, Trial(0))
                rows = [next(episode)]
                if beside_another:
                    self.elsewhere(self.other, Trial(1, 1))
                return [*rows, *episode]

        # Noise would not change it in the same way twice.
        if not alike(played(False), rows := played(True)) and alike(rows, played(True)):
            raise InputError(
                f"Instances of {self.family.name} change each other's episodes even from separate "
                "processes, so they share a file, a server or a device. Give each its own."
            )

    def ignores_seed(self, instance: Live, *usual: list[Row]) -> list[bool]:
        """Whether a seeded episode does, and the one after it. Two seeds may agree by chance."""
        deadline, same = time.monotonic() + _SEED_SECONDS, [True, True]
        for seed in range(1, _SEEDS):
            found = map(alike, usual, self.play_two(instance, seed))
            same = [before and now for before, now in zip(same, found, strict=True)]
            if not any(same) or time.monotonic() > deadline:
                break
        return same

    def reseeds(self, instance: Live) -> bool:
        """Whether a generator is in one state after a reset, whatever the seed was."""
        states = []
        for seed in (0, 1):
            with seeded_globals(seed), self.family.blame(self.task, "in reset"):
                instance.reset(seed)
                own = vars(unwrapped(instance.env)).values()
                kinds = (np.random.Generator, np.random.RandomState)
                generators = [np.random, *(copy.deepcopy(x) for x in own if isinstance(x, kinds))]
                states.append([generator.random() for generator in generators])
        return any(first == second for first, second in zip(*states, strict=False))

    def disturbed(self, alone: list[Row] | None) -> bool:
        """Whether an instance acts otherwise while a second one runs, with other actions."""
        with self.open() as instance:
            try:
                with self.open(self.other) as second, seeded_globals(0):
                    if unwrapped(second.env) is unwrapped(instance.env):
                        return True
                    rows, theirs = [], self.rows(second, Trial(1, 1), self.other)
                    for row in self.rows(instance, Trial(0)):
                        rows.append(row)
                        # Where episodes never repeat, only its own numbers can tell.
                        watched = alone is None and len(rows) <= 3
                        numbers = watched and _state(instance)
                        with seeded_globals(len(rows)):
                            next(theirs, None)
                        if watched and _state(instance) != numbers:
                            return True
            except (InputError, RunError):  # as when a port or a licence is taken
                rows = []
        if not rows:  # unless the other task fails by itself too
            with self.open(self.other) as second:
                self.play(second, Trial(1, 1), self.other)
            return True
        return alone is not None and not alike(alone, rows)


def _stack(env: Any) -> list[Any]:
    """Its layers, and then those of the first member of a `SyncVectorEnv`."""
    *wrappers, core = layers(env)
    return [*wrappers, *(layers(core.envs[0]) if isinstance(core, SyncVectorEnv) else [core])]


def _state(instance: Live) -> int:
    return task_id(numbers_in(unwrapped(instance.env), private=True))


def _statistics(wrapper: Any) -> int:
    own = {name: x for name, x in vars(wrapper).items() if name not in ("env", "aec_env")}
    named_so = "norm" in type(wrapper).__name__.lower()
    numbers = numbers_in(own, private=True).items()
    return task_id({key: value for key, value in numbers if named_so or _STATISTIC.search(key)})

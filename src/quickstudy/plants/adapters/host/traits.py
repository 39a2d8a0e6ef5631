"""Find a Python simulator's traits: the habits that would silently spoil a run.

Each test plays short episodes that should be equal, and compares them.
"""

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
from quickstudy.plants.adapters.host import files
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.adapters.host.comparing import same, seeded_entropy
from quickstudy.plants.keys.parameters import numbers_in, seed_inner_generators
from quickstudy.plants.keys.routes import needs_constructor
from quickstudy.plants.keys.writing import private_copy
from quickstudy.plants.recording import (
    FEWEST_STEPS,
    Episode,
    Player,
    Trial,
    alike,
    trial_tasks,
    worst_reward,
)
from quickstudy.plants.wrappers import layers

_USUAL, _OTHER = Trial(0), Trial(1, 1)
_SEEDS, _SEED_SECONDS = 10, 0.5
_STATISTIC = re.compile(r"(^|[._])(mean|var|variance|std|rms|mu|sigma|m2|min|max)($|[._])", re.I)


class Examination(NamedTuple):
    traits: Traits
    reproducible: bool
    reseeds: bool  # reset seeds itself with a constant
    episodes: tuple[Episode, ...]  # of the first trial task, with the seeds 0 and 1


def examine(
    family: BlueprintFamily, side_by_side: bool, steps: int = FEWEST_STEPS, long: int = 0
) -> Examination:
    """`side_by_side` says that a process may hold more than one instance.

    A value that is kept from an earlier task may matter only late, so it gets `long` steps.
    """
    first, *others = trial_tasks(family)
    other = next((task for task in others if task_id(task) != task_id(first)), first)
    bench = _Bench(family, first, other, min(steps, family.spec.horizon))
    with files.FileWatch(family) as watch:
        found, is_disturbed = _habits(bench, side_by_side, long)
    if watch.reads.versions:
        bench.require_no_shared_files()
    if is_disturbed:
        bench.require_isolated_by_processes()
    is_charged = family.recipe.on_failure == "end" or family.recipe.on_end == "failure"
    worst = worst_reward(family) if is_charged else 0.0
    traits = dataclasses.replace(found.traits, worst_reward=worst)
    return found._replace(traits=traits)


def _habits(bench: "_Bench", side_by_side: bool, long: int) -> tuple[Examination, bool]:
    """The findings, and whether a second instance changes an episode that otherwise repeats."""
    family, known, start = bench.family, bench.family.blueprint.traits, time.monotonic()
    with bench.open() as player:
        declared = bool(getattr(player.core, "one_per_process", False))
        usual, following = bench.play_two(player, 0)
        reseeded = bench.play_two(player, 1)
        normalizer, repeated = bench.play_watching_wrappers(player)
        cost, seconds = family.known_cost, (time.monotonic() - start) / 5  # for each episode
        is_slow = (cost.fixed_seconds if cost else seconds) > SLOW_SECONDS
        compounds = known.rebuilds or bench.compounds(player)

    tries_two = side_by_side and not (declared or known.one_per_process)
    is_disturbed = tries_two and bench.disturbed(usual)
    reproducible = goes_on = True  # for a slow simulator, an undisturbed episode is proof enough
    if is_disturbed or not (tries_two and is_slow):
        with bench.open() as player:
            reproducible, goes_on = map(alike, (usual, following), bench.play_two(player, 0))
    remembers = reproducible and not alike(usual, repeated)
    if remembers:  # unless that was rare noise
        reproducible = remembers = bench.remembers_twice()
    if normalizer and (remembers or not (reproducible or bench.wrappers_repeat())):
        raise running_statistics(family.name, normalizer)
    if remembers and (known.remembers or family.has_lanes or bench.counts_resets()):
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
            with bench.open() as player:
                one_start, stalls = bench.ignores_seed(player, usual, following)
                reseeds = one_start and bench.reseeds(player)
        seeds_every_reset = not one_start and (stalls or not goes_on)
    if not reproducible:
        is_disturbed = is_disturbed and bench.disturbed(None)
        with seeded_entropy():
            compounds = bench._replace(seeds=True).compounds_without_noise() or compounds
    elif bench.in_place and not compounds:
        longer = bench._replace(steps=max(long, bench.steps))
        fresh = longer.on_new_instance() if long > bench.steps else usual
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
    """Plays episodes of `steps` steps, on one task and on another that differs from it."""

    family: BlueprintFamily
    task: Task
    other: Task
    steps: int
    seeds: bool = False  # the generators by hand, for a simulator whose reset does not

    @property
    def in_place(self) -> Task:
        """The other task's values, where they differ and need no new instance."""
        route = self.family.blueprint.route
        other = {k: x for k, x in self.other.items() if not same(x, self.task.get(k))}
        return {k: x for k, x in other.items() if not needs_constructor(route(k))}

    def open(self, task: Task | None = None) -> Player:
        return Player.seeded(self.family, self.task if task is None else task)

    def play(self, player: Player, trial: Trial = _USUAL) -> Episode:
        with seeded_globals(trial.seed or 0):
            if self.seeds:
                player.instance.seed(0)
            return Episode.of(player.rows(trial, self.steps))

    def on_new_instance(self) -> Episode:
        with self.open() as player:
            return self.play(player)

    def play_two(self, player: Player, seed: int) -> list[Episode]:
        """A seeded episode, and the one after it."""
        with seeded_globals(seed):
            return [Episode.of(player.rows(Trial(each), self.steps)) for each in (seed, None)]

    def assign(self, player: Player, task: Task) -> None:
        with seeded_globals(0):
            with self.family.blame(task, "while changing task"):
                player.instance.seed(0)
            player.assign(task)

    def play_watching_wrappers(self, player: Player) -> tuple[str | None, Episode]:
        wrappers = _stack(player.instance.env)[:-1]
        before = [_statistics(wrapper) for wrapper in wrappers]
        episode = self.play(player)
        changed = (w for w, was in zip(wrappers, before, strict=True) if _statistics(w) != was)
        return next((type(wrapper).__name__ for wrapper in changed), None), episode

    def wrappers_repeat(self) -> bool:
        """Whether the wrappers give one episode twice, on a noisy simulator's replayed results."""
        with self.open() as player:
            core, results = _stack(player.instance.env)[-1], []

            def recorded(method: Any) -> Any:
                def call(*arguments: Any, **named: Any) -> Any:
                    results.append(private_copy(result := method(*arguments, **named)))
                    return result

                return call

            def replayed(*arguments: Any, **named: Any) -> Any:
                return results.pop(0)

            with mock.patch.multiple(core, reset=recorded(core.reset), step=recorded(core.step)):
                first = self.play(player)
            with mock.patch.multiple(core, reset=replayed, step=replayed), suppress(RunError):
                return alike(first, self.play(player))
        return False

    def compounds_without_noise(self) -> bool:
        """Whether a task leaves a trace in a noisy simulator, once its generators are seeded."""
        with self.open() as player:
            usual, again = self.play(player), self.play(player)
        if alike(usual, self.on_new_instance()):
            return not alike(usual, self.after_other_task(play=alike(usual, again)))
        # Episodes cannot tell, so look for a number that each new instance changes further.
        with self.open() as player:
            core = player.core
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

    def compounds(self, player: Player) -> bool:
        """Whether tasks A, B, A leave other numbers in the instance than A did, despite noise."""
        self.assign(player, self.task)
        numbers = _state(player)
        self.assign(player, {**self.task, **self.in_place})
        self.assign(player, self.task)
        return bool(self.in_place) and _state(player) != numbers

    def after_other_task(self, play: bool) -> Episode:
        other = {**self.task, **self.in_place}
        with self.open(other) as player:
            if play:
                self.play(player, _OTHER)
            self.assign(player, self.task)
            return self.play(player)

    def remembers_twice(self) -> bool:
        """Whether earlier episodes change a later one in the very same way on two instances."""
        episodes = []
        for _ in range(2):
            with seeded_entropy(), self.open() as player:
                first, _ = self.play_two(player, 0)
                self.play_two(player, 1)
                episodes.append((first, self.play(player)))
        return not alike(*episodes[0]) and all(map(alike, *episodes))

    def counts_resets(self) -> bool:
        """Whether each reset moves the simulator on, as to the next day of a data file.

        With a new instance for each episode, it would never get past the first day.
        """
        episodes = []
        for resets in (1, 2):
            with seeded_entropy(), self.open() as player:
                for _ in range(resets):
                    self._replace(steps=0).play(player)
                self.assign(player, self.task)  # which restores a value that has drifted
                seed_inner_generators(player.instance.env, 0)
                episodes.append(self.play(player))
        return not alike(*episodes)

    def elsewhere(self, task: Task, trial: Trial) -> files.Reads:
        return files.reads_elsewhere(self.family, task, trial, self.steps)

    def require_no_shared_files(self) -> None:
        if (first := self.elsewhere(self.other, _OTHER)).versions:
            files.require_no_shared_files(self.family, first, self.elsewhere(self.task, _USUAL))

    def require_isolated_by_processes(self) -> None:
        """Refuse instances that disturb each other even when each has its own process."""

        def played(beside_another: bool) -> Episode:
            with seeded_entropy(), self.open() as player, seeded_globals(0):
                rows = player.rows(_USUAL, self.steps)
                reset = next(rows)
                if beside_another:
                    self.elsewhere(self.other, _OTHER)
                return Episode.of([reset, *rows])

        # Noise would not change the episode in the same way twice.
        if not alike(played(False), beside := played(True)) and alike(beside, played(True)):
            raise InputError(
                f"Instances of {self.family.name} change each other's episodes even from separate "
                "processes, so they share a file, a server or a device. Give each its own."
            )

    def ignores_seed(self, player: Player, *usual: Episode) -> list[bool]:
        """Whether the seed changes nothing in its episode, and in the next, over many seeds."""
        deadline, same = time.monotonic() + _SEED_SECONDS, [True, True]
        for seed in range(1, _SEEDS):
            found = map(alike, usual, self.play_two(player, seed))
            same = [before and now for before, now in zip(same, found, strict=True)]
            if not any(same) or time.monotonic() > deadline:
                break
        return same

    def reseeds(self, player: Player) -> bool:
        """Whether a generator is in one state after a reset, whatever the seed was."""
        states = []
        for seed in (0, 1):
            with seeded_globals(seed), self.family.blame(self.task, "in reset"):
                player.instance.reset(seed)
                own = vars(player.core).values()
                kinds = (np.random.Generator, np.random.RandomState)
                generators = [np.random, *(copy.deepcopy(x) for x in own if isinstance(x, kinds))]
                states.append([generator.random() for generator in generators])
        return any(first == second for first, second in zip(*states, strict=False))

    def disturbed(self, alone: Episode | None) -> bool:
        """Whether an instance acts otherwise while a second one runs, with other actions."""
        with self.open() as player:
            try:
                with self.open(self.other) as second, seeded_globals(0):
                    if second.core is player.core:
                        return True
                    rows, theirs = [], second.rows(_OTHER, self.steps)
                    for row in player.rows(_USUAL, self.steps):
                        rows.append(row)
                        # Where episodes never repeat, only the instance's numbers can tell.
                        watched = alone is None and len(rows) <= 3
                        numbers = watched and _state(player)
                        with seeded_globals(len(rows)):
                            next(theirs, None)
                        if watched and _state(player) != numbers:
                            return True
            except (InputError, RunError):  # as when a port or a licence is taken
                rows = []
        if not rows:  # unless the other task fails by itself too
            with self.open(self.other) as second:
                self.play(second, _OTHER)
            return True
        return alone is not None and not alike(alone, Episode.of(rows))


def _stack(env: Any) -> list[Any]:
    """The environment's layers, and then those of the first member of a `SyncVectorEnv`."""
    *wrappers, core = layers(env)
    return [*wrappers, *(layers(core.envs[0]) if isinstance(core, SyncVectorEnv) else [core])]


def _state(player: Player) -> int:
    return task_id(numbers_in(player.core, private=True))


def _statistics(wrapper: Any) -> int:
    own = {name: x for name, x in vars(wrapper).items() if name not in ("env", "aec_env")}
    named_so = "norm" in type(wrapper).__name__.lower()
    numbers = numbers_in(own, private=True).items()
    return task_id({key: value for key, value in numbers if named_so or _STATISTIC.search(key)})

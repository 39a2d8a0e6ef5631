"""Play logged actions through a simulator, from a chosen state, in this process or in workers."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core import watchdog
from quickstudy.core.errors import RunError
from quickstudy.core.family import Family
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.spaces import vector_shape
from quickstudy.core.tasks import Task, describe_task
from quickstudy.plants.adapters.declared import DeclaredEnv
from quickstudy.plants.keys.parameters import numbers_in
from quickstudy.plants.keys.paths import assigned, parse_path, read
from quickstudy.plants.recording import Player
from quickstudy.sampling import process

_MOST_STATES = 32


class State(NamedTuple):
    """One number of a simulator's state: a key, or an entry of an attribute."""

    name: str
    entry: int | None  # None for a key
    usual: float


class Episode(NamedTuple):
    start: dict[State, float]
    actions: np.ndarray  # [steps, actions]


class Job(NamedTuple):
    task: Task
    episodes: list[Episode]
    seed: int = 0
    rebuilds: bool = False  # for each episode, as the simulator remembers the last


class Played(NamedTuple):
    observations: list[np.ndarray]  # [steps + 1, size] for each episode; NaN from a failure on
    error: str


class Replayer:
    """Neither the time limit nor `terminated` ends an episode, since the plant went on."""

    def __init__(self, family: Family, task: Task) -> None:
        self._family, self._player = family, Player.seeded(family, task)

    def play(self, job: Job) -> Played:
        found, error = [], ""
        for start, actions in job.episodes:
            found.append(rows := np.full((len(actions) + 1, self._family.spaces[0].size), np.nan))
            try:
                with seeded_globals(job.seed), np.errstate(all="ignore"):
                    for _ in self._steps(job, start, actions, rows):
                        pass
            except RunError:  # such as an FMU that may not be called again
                raise
            except Exception as raised:  # a search tries values that no plant has
                step = int(np.isfinite(rows[1:, 0]).sum()) + 1
                error = f"at step {step} on {describe_task(job.task)}: {raised!r}"
        return Played(found, error)

    def states(self, task: Task, actions: Sequence[np.ndarray]) -> dict[State, np.ndarray]:
        """What can be set of its state, with each number's course under the first actions.

        A declared class names its states, and their course is unknown. Of another, the state is
        the real-valued attributes that depend on the actions.
        """
        if not self._family.has_instances:
            return {}
        if isinstance(core := self._player.core, DeclaredEnv):
            named = core.named_parameters()
            free = [
                x for x in core.named_states() if x not in {**task, **self._family.recipe.env_args}
            ]
            sizes = {x: np.shape(named[x]) for x in free if x in named}
            keys = [x for x in named if x.partition("[")[0] in sizes or x in sizes]
            return {State(x, None, named[x]): np.zeros(0) for x in keys if not np.ndim(named[x])}
        first, second = (self._numbers(task, each) for each in actions)
        found: dict[State, np.ndarray] = {}
        for name in sorted(first.keys() & second.keys(), key=lambda x: (first[x].shape[1], x)):
            course, shared = first[name], min(len(first[name]), len(second[name]))
            is_driven = (course[:shared] != second[name][:shared]).any()
            if is_driven and len(found) + course.shape[1] <= _MOST_STATES:
                found |= {State(name, n, x[0]): x for n, x in enumerate(course.T)}
        return found

    def close(self) -> None:
        self._player.instance.close()

    def _numbers(self, task: Task, actions: np.ndarray) -> dict[str, np.ndarray]:
        """[steps, entries] of each attribute of real numbers, after each step."""
        rows, seen = np.zeros((len(actions) + 1, self._family.spaces[0].size)), []
        with seeded_globals(0), np.errstate(all="ignore"):
            try:
                for _ in self._steps(Job(task, []), {}, actions, rows):
                    seen.append(numbers_in(self._player.core, private=True))
            except RunError:
                raise
            except Exception:
                seen = seen[:-1]  # an unstable plant is absurd just before it fails
        courses = {name: [np.ravel(x.get(name, ())) for x in seen] for name in (seen or [{}])[-1]}
        return {
            name: np.array(course)
            for name, course in courses.items()
            if course[-1].dtype.kind == "f" and len(set(map(len, course))) == 1 and "<" not in name
        }

    def _steps(
        self, job: Job, start: dict[State, float], actions: np.ndarray, rows: np.ndarray
    ) -> Iterator[None]:
        """It fills in the rows, and yields after each step."""
        family, instance = self._family, self._player.instance
        watched = watchdog.Watched(f"On {describe_task(job.task)}, {family.name}")
        seen, space = family.spaces
        flatten, shape = seen.flatten, vector_shape(seen)
        with watchdog.Watched(family.name, starting=True):
            instance.assign(job.task)
            if job.rebuilds:
                instance.rebuild()
            if keys := {x.name: value for x, value in start.items() if x.entry is None}:
                self._player.core.set_parameters(keys)
            first = instance.reset(job.seed)
        # `flatten` rounds to single precision, which would blur the finite differences.
        rows[0] = first if shape else flatten(first)
        for state, value in start.items():
            if state.entry is not None:
                _set_entry(self._player.core, state, value)
                rows[0] = np.nan  # reset has shown another state
        for row, action in enumerate(actions.astype(space.dtype).reshape(-1, *space.shape), 1):
            with watched:
                obs, _, terminated, truncated, _ = instance.step(action)
            rows[row] = obs if shape else flatten(obs)
            if family.has_lanes and (terminated or truncated) and row < len(actions):
                raise ValueError("a vector environment restarts at the end of its episode")
            yield


def _set_entry(core: Any, state: State, value: float) -> None:
    *inside, last = parse_path(state.name)
    own = read(owner := read(core, tuple(inside)), (last,))
    entries = np.array(own, own.dtype if getattr(own, "dtype", int) in ("f4", "f8") else float)
    entries.flat[state.entry or 0] = value
    is_listed = type(own) in (list, tuple)
    assigned(owner, last, type(own)(entries.tolist()) if is_listed else entries[()])


class Pool:
    """Plays jobs side by side. The results do not depend on the number of workers."""

    def __init__(self, own: Replayer, children: list[process.Child]) -> None:
        self.own, self._children = own, children

    def play(self, jobs: Sequence[Job]) -> list[Played]:
        if not self._children:
            return list(map(self.own.play, jobs))
        waiting, idle = list(enumerate(jobs))[::-1], list(self._children)
        busy: dict[Any, tuple[process.Child, int]] = {}
        found: dict[int, Played] = {}
        while waiting or busy:
            while waiting and idle:
                child, (number, job) = idle.pop(), waiting.pop()
                child.send(process.pack(job))
                busy[child.connection] = child, number
            for connection in wait(list(busy), timeout=watchdog.POLL_SECONDS):
                child, number = busy.pop(connection)
                try:
                    found[number] = child.receive()
                except process.WorkerLost as lost:
                    fix = "To debug it in this process, give --workers 0."
                    raise RunError(
                        child.page.crash(str(lost)) or f"A worker {lost}. {fix}"
                    ) from None
                idle.append(child)
            for child, _ in busy.values():
                if hang := child.page.hang():
                    raise RunError(hang)
        return [found[number] for number in range(len(jobs))]


@contextmanager
def pool_for(family: Family, task: Task, workers: int) -> Iterator[Pool]:
    with ExitStack() as stack:
        children = []
        for _ in range(workers):
            children.append(process.Child(_serve, family, task, watchdog.patience.get()))
            stack.callback(children[-1].stop)
        for child in children:  # so that they all end at once
            stack.callback(child.ask_to_stop)
        yield Pool(stack.enter_context(closing(Replayer(family, task))), children)


def _serve(connection: Connection, family: Family, task: Task, patience: watchdog.Patience) -> None:
    watchdog.patience.set(patience)
    with closing(Replayer(family, task)) as replayer:
        while True:
            job = pickle.loads(connection.recv_bytes())
            try:
                connection.send(replayer.play(job))
            except RunError as error:
                connection.send(error)

"""What the rest of quickstudy may ask of a task family. Each kind overrides what it can do."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, cast

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Dynamics, Instance, Simulations, TaskFamily
from quickstudy.core.spaces import ActionSpace, Space
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.tasks import Task
from quickstudy.core.teams import Team
from quickstudy.core.types import Cost, Spec, Split, Traits

_EXAMPLE_TASKS = 1000


class Family:
    name: str
    spaces: tuple[Space, ActionSpace]
    varies: bool
    recipe: Any  # the `Recipe` that it was made from
    # Python steps a host environment, an engine steps a native batch, and JAX a compiled one.
    # A vector environment is a batch that Python steps.
    backend: Literal["host", "native", "compiled", "vector"]

    team: Team | None = None  # unlike `spec.team`, this never costs a trial episode
    known_horizon: int | None = None
    is_builtin = False
    has_keys = False  # a user can say what varies
    variation: Any  # what does, where it has keys
    reveals_task = False
    env: Any = None  # the one object that all slots share, unless the host steps them

    # A benchmark may have rules for scoring.
    scored_episodes: int | None = None  # of a task, at each stage
    label_keys: frozenset[str] = frozenset()  # a task's keys that only number it

    @property
    def spec(self) -> Spec:
        assert self.known_horizon is not None
        return Spec(*self.spaces, self.known_horizon, self.team)

    @property
    def has_instances(self) -> bool:
        """Each slot is a Python object from `open`, which can be timed and has a default task."""
        return self.backend == "host"

    @property
    def has_lanes(self) -> bool:
        """It is a user's vector environment, which resets its lanes and limits their time."""
        return self.backend == "vector"

    @property
    def is_compiled(self) -> bool:
        """It has pure `dynamics`, whose state can be copied and drawn."""
        return self.backend == "compiled"

    @property
    def plain(self) -> Any:
        """The family whose observations are the environment's own."""
        return self

    @property
    def env_class(self) -> Any:
        """Or the function that builds the environment."""
        return None

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        raise NotImplementedError

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """The task that a user has described."""
        raise NotImplementedError

    def task_space(self) -> TaskSpace | None:
        """Of the training tasks."""
        examples = self.sample(np.random.default_rng(0), _EXAMPLE_TASKS, "train")
        examples = [{k: x for k, x in t.items() if k not in self.label_keys} for t in examples]
        return TaskSpace.of(examples, self.variation.drawn if self.has_keys else {})

    def parameters(self) -> dict[str, Any]:
        """The numbers that keys can name, with their values."""
        return {}

    def observed(self, obs: Any, task: Task) -> Any:
        """What an agent sees of a raw observation of the plain family."""
        return obs

    def task_fields(self, task: Task) -> dict[str, np.ndarray] | None:
        """What `--reveal-task` shows, if that is not simply the task's numbers."""
        return None

    def distinct_tasks(self, split: Split) -> int | None:
        """The size of a split, if it is fixed."""
        return None

    def scored_tasks(self, split: Split) -> int | None:
        """How many a benchmark's rules ask for."""
        return None

    def departures(self) -> list[str] | None:
        """How its settings depart from a benchmark's rules. None if it has no such rules."""
        return None

    def worst_reward(self) -> float:
        """What a failure is charged for each step that its episode had left."""
        return self.traits.worst_reward

    # Of the compiled back end.

    dynamics: Dynamics

    # Of the native and the vector back end.

    def open_batch(self, num_envs: int, threads: int) -> Simulations:
        raise NotImplementedError

    # Of the host back end.

    def open(self, task: Task) -> Instance:
        raise NotImplementedError

    def open_to_render(self, task: Task) -> Any:
        return self.open(task)

    @property
    def known_cost(self) -> Cost | None:
        return None

    def cost(self) -> Cost:
        """Unless it is known, this steps the environment."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        """As far as they are known."""
        return Traits()

    @property
    def is_examined(self) -> bool:
        return True

    def examine(self, side_by_side: bool, pulse: Callable[[Task, int], None]) -> Traits:
        """Find its traits. A child process may do that, so they hold only once adopted."""
        raise NotImplementedError

    def adopt(self, found: Traits) -> None:
        raise NotImplementedError

    def recall(self, horizon: int, traits: Traits) -> None:
        """What a run has found out: its step limit, if none is declared, and how it must be run."""

    def cut_short(self, seconds: float) -> AbstractContextManager[None]:
        """Inside the block, a slow simulator's episodes end after about so long."""
        return nullcontext()


class _Outside(Family):
    """A user's own `TaskFamily`, with the defaults for all that it does not have."""

    def __init__(self, own: Any) -> None:
        self._own = own
        names = ("name", "spaces", "varies", "recipe", "team", "sample", "task_from")
        for name in (*names, "open", "cost", "open_batch", "dynamics"):
            if hasattr(own, name):
                setattr(self, name, getattr(own, name))
        on_host, is_native = hasattr(own, "open"), hasattr(own, "open_batch")
        self.backend = "host" if on_host else "native" if is_native else "compiled"

    @property
    def spec(self) -> Spec:
        return self._own.spec


def as_family(tasks: TaskFamily) -> Family:
    """What a user has passed as `tasks`."""
    if hasattr(tasks, "is_examined"):  # ours, or a wrapper that passes everything on to one
        return cast(Family, tasks)
    if not hasattr(tasks, "sample"):
        raise InputError(f"{tasks!r} is not a task family. Make one with qs.tasks(...).")
    return _Outside(tasks)

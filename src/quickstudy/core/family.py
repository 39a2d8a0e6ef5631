"""The base class of task families: all that the rest of quickstudy may ask of a simulator."""

from collections.abc import Mapping
from typing import Any, Literal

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
    """Each kind of simulator has a subclass, which overrides what that kind can do."""

    name: str
    spaces: tuple[Space, ActionSpace]
    varies: bool
    recipe: Any  # the `Recipe` that it was made from
    # Python steps a host environment, an engine steps a native batch, and JAX a compiled one. A
    # vector environment is a batch that Python steps. Only the sampler's dispatch reads this.
    backend: Literal["host", "native", "compiled", "vector"]

    team: Team | None = None  # unlike `spec.team`, this never costs a trial episode
    known_horizon: int | None = None
    is_builtin = False
    has_keys = False  # a user can say what varies
    variation: Any  # the `Variation` of those keys
    reveals_task = False
    set_points: tuple[tuple[int, int], ...] = ()  # a column, and the one that it should follow
    env: Any = None  # the one object that all slots of a compiled or native family share
    dynamics: Dynamics  # of a compiled family

    scored_episodes: int | None = None  # for each task and stage, by a benchmark's rules
    label_keys: frozenset[str] = frozenset()  # a task's keys that only number it
    reward_only: tuple[str, ...] = ()  # entries of a benchmark's tasks that it does not observe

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
        """Whether it is a vector environment, which resets its lanes and limits their time."""
        return self.backend == "vector"

    @property
    def has_threads(self) -> bool:
        """A native engine steps its batch, in as many threads as there are workers."""
        return self.backend == "native"

    @property
    def is_compiled(self) -> bool:
        """Whether the family has pure `dynamics`, whose state can be copied and drawn."""
        return self.backend == "compiled"

    @property
    def has_info(self) -> bool:
        """Fields of its `info` can be recorded."""
        return self.has_instances or self.is_compiled

    @property
    def plain(self) -> Any:
        """The simulator's own family, without transforms."""
        return self

    @property
    def env_class(self) -> Any:
        """The class or the function that builds the environment."""
        return None

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]:
        raise NotImplementedError

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """The task that a user has described."""
        raise NotImplementedError

    def task_space(self) -> TaskSpace | None:
        """The space of the training tasks."""
        examples = self.sample(np.random.default_rng(0), _EXAMPLE_TASKS, "train")
        examples = [{k: x for k, x in t.items() if k not in self.label_keys} for t in examples]
        return TaskSpace.of(examples, self.variation.drawn if self.has_keys else {})

    def parameters(self) -> dict[str, Any]:
        """The numbers that keys can name, with their values."""
        return {}

    def route_of(self, key: str) -> str:
        """How a key reaches the simulator, in words."""
        return "a field of the task"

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
        """How many tasks a benchmark's rules ask for."""
        return None

    def departures(self) -> list[str] | None:
        """How its settings depart from a benchmark's rules. None if it has no such rules."""
        return None

    def worst_reward(self) -> float:
        """What a failure is charged for each step that its episode had left."""
        return self.traits.worst_reward

    def open(self, task: Task) -> Instance:
        """One live simulator. A compiled or a vector family gives one only for trial episodes."""
        raise NotImplementedError

    def open_to_render(self, task: Task) -> Any:
        return self.open(task)

    def open_batch(self, num_envs: int, threads: int) -> Simulations:
        """A batch of simulations, from a family that has lanes or threads."""
        raise NotImplementedError

    def check_info(self, info: Any) -> None:
        """Refuse a trial step's `info`, if it holds something that a run would ignore."""

    @property
    def known_cost(self) -> Cost | None:
        return None

    def cost(self) -> Cost:
        """The cost of one instance. Unless that is known, this steps the simulator."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def is_examined(self) -> bool:
        return True

    def examine(self, side_by_side: bool) -> Traits:
        """Find its traits. A child process may do that, so they hold only once adopted."""
        raise NotImplementedError

    def adopt(self, found: Traits) -> None:
        raise NotImplementedError

    def recall(self, horizon: int, traits: Traits) -> None:
        """Take over what an earlier run found: the step limit, if none is declared, and traits."""


def as_family(tasks: TaskFamily) -> Family:
    """Check what a user has passed as `tasks`."""
    if not isinstance(tasks, Family):
        raise InputError(f"{tasks!r} is not a task family. Make one with qs.tasks(...).")
    return tasks

"""The class that a compiled environment derives from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.core.types import Split, Task


class CompiledEnv(ABC):
    """A task family written as pure JAX functions of one episode.

    It also has `observation_space` and `action_space` (Gymnasium's) and a `horizon`. Its
    attributes are compiled in as constants; whatever differs between tasks belongs in the task.
    """

    observation_space: Any
    action_space: Any
    horizon: int

    @abstractmethod
    def sample_task(self, rng: np.random.Generator) -> Task:
        """A dict of numbers and NumPy arrays, with the same shapes every time."""

    def task_sets(self) -> Mapping[Split, Sequence[Task]]:
        """Fixed tasks for some splits. The other splits draw from `sample_task`."""
        return {}

    @abstractmethod
    def reset(self, task: Task, key: PRNGKeyArray) -> tuple[Any, Any]:
        """The first state and observation."""

    @abstractmethod
    def step(
        self, task: Task, state: Any, action: Array, key: PRNGKeyArray
    ) -> tuple[Any, Any, Float[Array, ""], Bool[Array, ""], dict[str, Array]]:
        """The next state, observation, reward, terminated and info. The action is a legal one."""

"""One instance of Meta-World. Each class is a simulator of its own, so instances trade them."""

import pickle
from collections.abc import Callable
from typing import Any

from quickstudy.core.types import Task
from quickstudy.envs.adapters.meta_world.goals import import_metaworld

_MOST_SPARES = 8  # each holds about 60 MB, and takes about 250 steps' time to build


class Shelf:
    """The simulators of one process that no instance is using, the oldest first."""

    def __init__(self, reward_function_version: str) -> None:
        self._version = reward_function_version
        self._spares: list[Any] = []

    def take(self, cls: type) -> Any:
        for index, env in enumerate(self._spares):
            if type(env) is cls:
                return self._spares.pop(index)
        return cls(reward_function_version=self._version)

    def put(self, env: Any) -> None:
        self._spares.append(env)
        if len(self._spares) > _MOST_SPARES:
            self._spares.pop(0).close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self._version,)


class MetaWorldInstance:
    step: Callable[[Any], Any]

    def __init__(self, shelf: Shelf, task: Task) -> None:
        self._shelf = shelf
        self.env: Any = None
        self.assign(task)

    def assign(self, task: Task) -> None:
        metaworld = import_metaworld(task["name"])
        cls = metaworld.env_dict.ALL_V3_ENVIRONMENTS[task["name"]]
        if type(self.env) is not cls:
            earlier, self.env = self.env, self._shelf.take(cls)
            self.step = self.env.step
            if earlier is not None:
                self._shelf.put(earlier)
        data = {"env_cls": cls, "rand_vec": task["positions"], "partially_observable": True}
        self._task = metaworld.Task(task["name"], pickle.dumps(data))

    def reset(self, seed: int | None) -> Any:
        """The goal fixes the start, and nothing after it is random."""
        self.env.set_task(self._task)
        return self.env.reset()[0]

    def close(self) -> None:
        self.env.close()

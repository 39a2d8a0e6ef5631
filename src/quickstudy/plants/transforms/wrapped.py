"""The base of a task family that is another one with something changed."""

from dataclasses import dataclass, replace
from typing import Any

from quickstudy.core.family import Family
from quickstudy.core.protocols import Dynamics, Instance
from quickstudy.core.tasks import Task
from quickstudy.core.types import Cost, Spec, Traits

_FORWARDED = (
    *("name", "recipe", "varies", "variation", "backend", "is_builtin", "has_keys", "spaces"),
    *("sample", "task_from", "parameters", "distinct_tasks", "task_fields", "observed"),
    *("scored_tasks", "scored_episodes", "departures", "label_keys", "team", "env"),
    *("cost", "examine", "adopt", "recall", "cut_short", "open", "open_batch", "reveals_task"),
    "worst_reward",
)


class Wrapped(Family):
    """All that a subclass does not define is the inner family's."""

    def __init__(self, inner: Family) -> None:
        self.inner = inner
        for name in _FORWARDED:
            if hasattr(inner, name) and name not in vars(type(self)):
                setattr(self, name, getattr(inner, name))

    @property
    def plain(self) -> Any:
        return self.inner.plain

    @property
    def spec(self) -> Spec:
        return Spec(*self.spaces, self.inner.spec.horizon, self.team)

    @property
    def env_class(self) -> Any:
        return self.inner.env_class

    @property
    def known_cost(self) -> Cost | None:
        return self.inner.known_cost

    @property
    def traits(self) -> Traits:
        return self.inner.traits

    @property
    def is_examined(self) -> bool:
        return self.inner.is_examined


# A task family whose episodes go on past the simulator's time limit.


class Endless(Wrapped):
    def __init__(self, inner: Family, steps: int) -> None:
        super().__init__(inner)
        self._steps = steps
        if inner.backend == "compiled":
            self.dynamics = _Dynamics(inner.dynamics, self.spec)

    @property
    def spec(self) -> Spec:
        return replace(self.inner.spec, horizon=self._steps)

    def open(self, task: Task) -> Instance:
        return _Instance(self.inner.open(task))


class _Instance:
    def __init__(self, inner: Instance) -> None:
        self._inner, self.assign, self.reset, self.close = (
            inner,
            inner.assign,
            inner.reset,
            inner.close,
        )
        self.step: Any = self._step

    def _step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, _, info = self._inner.step(action)
        return obs, reward, terminated, False, info


@dataclass(frozen=True)
class _Dynamics:
    inner: Dynamics
    spec: Spec

    def reset(self, task: Task, key: Any) -> Any:
        return self.inner.reset(task, key)

    def step(self, task: Task, state: Any, action: Any, key: Any) -> Any:
        return self.inner.step(task, state, action, key)

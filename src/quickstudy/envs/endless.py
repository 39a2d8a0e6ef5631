"""A task family whose episodes go on past the simulator's time limit."""

from dataclasses import dataclass, replace
from typing import Any

from quickstudy.core.family import Family
from quickstudy.core.protocols import Dynamics, Instance
from quickstudy.core.types import Spec, Task
from quickstudy.envs.wrapped import Wrapped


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

"""Task families that add a rule to another family: the base, `--on-end failure` and `--run-for`."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.protocols import Dynamics, Instance, Simulations
from quickstudy.core.tasks import Task
from quickstudy.core.types import Cost, Spec, Traits
from quickstudy.plants.recording import worst_reward
from quickstudy.plants.transforms.rules import Rules
from quickstudy.plants.transforms.stepping import TransformedBatch, TransformedInstance

_FORWARDED = (
    *("name", "recipe", "varies", "variation", "backend", "is_builtin", "has_keys", "spaces"),
    *("sample", "task_from", "parameters", "distinct_tasks", "task_fields", "observed"),
    *("scored_tasks", "scored_episodes", "departures", "label_keys", "team", "env", "set_points"),
    *("cost", "examine", "adopt", "recall", "reveals_task", "worst_reward", "with_task"),
)


class Wrapped(Family):
    """All that a subclass does not define is the inner family's."""

    def __init__(self, inner: Family, **rules: Any) -> None:
        self.inner = inner
        self.rules: Rules = replace(inner.rules if isinstance(inner, Wrapped) else Rules(), **rules)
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

    def open(self, task: Task) -> Instance:
        return TransformedInstance(self, task)

    def open_batch(self, num_envs: int, threads: int) -> Simulations:
        return TransformedBatch(self, num_envs, threads)

    @cached_property
    def dynamics(self) -> Dynamics:  # type: ignore[override]
        from quickstudy.plants.transforms.dynamics import TransformedDynamics  # a worker has no JAX

        worst = self.worst_reward() if self.rules.charges else 0.0
        return TransformedDynamics(self.plain.dynamics, self.rules, self.spec, worst)


class Charged(Wrapped):
    """An episode that terminates without success pays for the steps that it had left.

    Where rewards are costs, ending early would otherwise pay. Each step costs the worst reward
    seen: in random episodes before the run, or earlier in this episode.
    """

    def __init__(self, inner: Family) -> None:
        if inner.team is not None:
            raise InputError("--on-end failure is for one agent, with no --discount-rate.")
        super().__init__(inner, charges=True)
        # A host simulator's is among its traits, which a child process may find.
        self._worst = None if inner.has_instances else worst_reward(inner)

    def worst_reward(self) -> float:
        return self.inner.worst_reward() if self._worst is None else self._worst


class Endless(Wrapped):
    """Episodes go on past the simulator's time limit, for `steps` steps."""

    def __init__(self, inner: Family, steps: int) -> None:
        super().__init__(inner, is_endless=True)
        self._steps = steps

    @property
    def spec(self) -> Spec:
        return replace(self.inner.spec, horizon=self._steps)

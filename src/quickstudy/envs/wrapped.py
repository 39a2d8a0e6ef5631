"""The base of a task family that is another one with something changed."""

from typing import Any

from quickstudy.core.family import Family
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

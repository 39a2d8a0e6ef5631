"""A task family's description, as a user gives it and a run records it."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.options import checked_value, flag
from quickstudy.core.tasks import Task
from quickstudy.core.teams import Mode
from quickstudy.core.types import Setter, Split
from quickstudy.core.user_code import pin_reference
from quickstudy.plants.conditions import Conditions
from quickstudy.plants.distributions import (
    Distribution,
    choice,
    parse_distribution,
    parse_literal,
    plain,
)
from quickstudy.plants.names import ALIASES

OnFailure = Literal["stop", "end"]
OnEnd = Literal["failure", "success", "natural"]

REAL_PLANT = ("sensor_noise", "action_delay", "redraw_every", "drift")

_LONGEST_HORIZON, _LONGEST_DELAY = 1_000_000, 1000


@dataclass(frozen=True)
class Recipe:
    """`env` is a name, or from Python a class, a factory or a live environment."""

    env: Any
    env_args: Mapping[str, Any] = field(default_factory=dict)
    vary: Mapping[str, Distribution] = field(default_factory=dict)
    vary_ood: Mapping[str, Distribution] = field(default_factory=dict)
    horizon: int | None = None
    reset_seed: int | None = None
    setter: Setter | None = None
    import_path: str | None = None
    reveal_task: bool = False
    multi_agent: Mode | None = None
    discount_rate: float | None = None
    conditions: Conditions | None = None
    on_failure: OnFailure | None = None  # None stops too, but gives way to a run's own setting
    allow_no_effect: bool = False
    hide_reward: bool = False
    # For these, None gives way to a run's own setting, and 0 turns that off.
    sensor_noise: Any = None  # a number, one for each column, or a distribution of either
    action_delay: Any = None  # a number of steps, or a distribution
    redraw_every: int | None = None
    drift: int | None = None
    on_end: OnEnd | None = None  # what `terminated` means

    def __post_init__(self) -> None:
        for name in ("vary", "vary_ood"):
            given = getattr(self, name)
            object.__setattr__(self, name, {key: _distribution(key, given[key]) for key in given})
        if clash := sorted(self.env_args.keys() & _replacing(self.vary)):
            raise InputError(f"{clash[0]} is both fixed by --env-arg and varied. Drop one of them.")
        for name in ("reveal_task", "allow_no_effect", "hide_reward"):
            checked_value(name, getattr(self, name), bool)
        for name, kind, bounds in (
            ("horizon", int, {"at_least": 1, "at_most": _LONGEST_HORIZON}),
            ("reset_seed", int, {"at_least": 0, "at_most": 2**31 - 1}),
            ("multi_agent", Mode, {}),
            ("discount_rate", float, {"at_least": 0}),
            ("on_failure", OnFailure, {}),
            ("on_end", OnEnd, {}),
            ("redraw_every", int, {"at_least": 0, "at_most": _LONGEST_HORIZON}),
            ("drift", int, {"at_least": 0, "at_most": _LONGEST_HORIZON}),
        ):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_value(name, value, kind, **bounds))
        for name in ("sensor_noise", "action_delay"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _imperfection(name, value))
        if self.redraw_every and self.drift:
            raise InputError("Conditions either jump or glide. Drop --redraw-every or --drift.")

    @property
    def real_plant(self) -> dict[str, Any]:
        """Those of these options that are on."""
        return {name: getattr(self, name) for name in REAL_PLANT if getattr(self, name)}

    @property
    def label(self) -> str:
        if isinstance(self.env, str):
            return self.env.rpartition("/")[2] if ".py:" in self.env else self.env
        registered = getattr(getattr(self.env, "spec", None), "id", None)
        return registered or getattr(self.env, "__name__", type(self.env).__name__)

    def overlaid(self, top: "Recipe") -> "Recipe":
        """This recipe with whatever `top` sets, key by key. Fixing a key stops it varying."""
        named = self if top.env is None else top
        measured = top.conditions.columns if top.conditions else {}
        conditions = self.conditions and self.conditions.without([*top.env_args, *top.vary])
        changing = self if top.redraw_every is None and top.drift is None else top
        return Recipe(
            env=named.env,
            env_args={
                **_without(self.env_args, {*_replacing(top.vary), *measured}),
                **top.env_args,
            },
            vary={**_without(self.vary, {*top.env_args, *measured}), **top.vary},
            vary_ood={**self.vary_ood, **top.vary_ood},
            horizon=top.horizon or self.horizon,
            reset_seed=self.reset_seed if top.reset_seed is None else top.reset_seed,
            import_path=named.import_path,
            reveal_task=self.reveal_task or top.reveal_task,
            multi_agent=top.multi_agent or self.multi_agent,
            discount_rate=self.discount_rate if top.discount_rate is None else top.discount_rate,
            conditions=top.conditions or conditions,
            on_failure=top.on_failure or self.on_failure,
            allow_no_effect=self.allow_no_effect or top.allow_no_effect,
            hide_reward=self.hide_reward or top.hide_reward,
            sensor_noise=self.sensor_noise if top.sensor_noise is None else top.sensor_noise,
            action_delay=self.action_delay if top.action_delay is None else top.action_delay,
            redraw_every=changing.redraw_every,
            drift=changing.drift,
            on_end=top.on_end or self.on_end,
        )

    def pinned(self) -> "Recipe":
        """With the name as a user gave it resolved: aliases, and paths from the current folder."""
        if not isinstance(self.env, str):
            return self
        name, implied = ALIASES.get(self.env, (self.env, {}))
        env, import_path = pin_reference(name)
        env_args = {**implied, **self.env_args}
        return dataclasses.replace(self, env=env, env_args=env_args, import_path=import_path)


def recipe_of(family: Any) -> Recipe:
    if not hasattr(family, "recipe"):
        raise InputError(f"{family!r} is not a task family. Make one with qs.tasks(...).")
    return family.recipe


def values_of(given: Any) -> tuple[Any, ...]:
    """A value itself, or a distribution's bounds or choices."""
    return given.arguments if isinstance(given, Distribution) else (given,)


def _imperfection(name: str, given: Any) -> Any:
    if isinstance(given, str):
        given = parse_distribution(given) if given[:1].isalpha() else parse_literal(given)
    if isinstance(given, Distribution) and given.kind in ("normal", "scale"):
        raise InputError(f"{flag(name)} needs bounds: give uniform, loguniform or choice.")
    checked: list[Any] = []
    for value in map(plain, values_of(given)):
        if name == "action_delay":
            checked.append(checked_value(name, value, int, at_least=0, at_most=_LONGEST_DELAY))
        else:
            kind: Any = tuple[float, ...] if isinstance(value, list | tuple) else float
            checked.append(checked_value(name, value, kind, at_least=0))
    return given if isinstance(given, Distribution) else checked[0]


def _replacing(vary: Mapping[str, Distribution]) -> set[str]:
    """The others are scaled, about what --env-arg gives."""
    return {key for key, each in vary.items() if each.kind != "scale"}


def _without(values: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _distribution(key: str, given: Any) -> Distribution:
    if isinstance(given, str):
        return parse_distribution(given)
    if not isinstance(given, Distribution):
        raise InputError(f"To vary {key}, give a distribution such as uniform(1,2), not {given!r}.")
    return given


# What is drawn for each task: from distributions, and from a table of measured units.


@dataclass(frozen=True)
class Variation:
    """The ood split redraws the keys that it names."""

    drawn: Mapping[str, Distribution]
    ood: Mapping[str, Distribution]
    units: Mapping[Split, list[Task]]  # the table's rows, if there is one

    @classmethod
    def of(
        cls, recipe: Recipe, columns: Collection[str], nominal: Callable[[str], Any]
    ) -> "Variation":
        """`columns` are those of the table that are keys. `nominal` gives a key's own value."""
        if clash := [key for key in columns if key in recipe.vary or key in recipe.env_args]:
            option = "--vary" if clash[0] in recipe.vary else "--env-arg"
            raise InputError(f"{clash[0]} is given by both --conditions and {option}. Drop one.")
        drawn, ood = (
            {key: x.around(key, nominal(key)) if x.kind == "scale" else x for key, x in own.items()}
            for own in (recipe.vary, recipe.vary_ood)
        )
        return cls(drawn, ood, recipe.conditions.split(columns) if recipe.conditions else {})

    @property
    def usual(self) -> dict[str, Distribution]:
        """Each key that varies outside the ood split, with the values that it takes."""
        rows = [row for rows in self.units.values() for row in rows]
        measured = {key: choice(*(row[key] for row in rows)) for key in (rows[0] if rows else ())}
        return {**measured, **self.drawn}

    def tasks(self, rng: np.random.Generator, split: Split) -> Iterator[dict[str, Any]]:
        if split == "ood" and not self.ood:
            raise InputError(
                "These tasks have no ood split. Define one, as in --vary-ood 'KEY=uniform(5,8)'."
            )
        # Sorted, so that the order of the flags does not change the tasks.
        drawn = sorted({**self.drawn, **(self.ood if split == "ood" else {})}.items())
        rows = (
            shuffled(self.units["test" if split == "ood" else split], rng) if self.units else None
        )
        while True:
            yield {**(next(rows) if rows else {}), **{key: x.sample(rng) for key, x in drawn}}

    def distinct_tasks(self, split: Split) -> int | None:
        """The number of a split's units, unless more is drawn on top of them."""
        return len(self.units[split]) if split in self.units and not self.drawn else None


def shuffled(tasks: Sequence[Task], rng: np.random.Generator) -> Iterator[Task]:
    """Without replacement, and begun again once they are used up."""
    while True:
        yield from (tasks[index] for index in rng.permutation(len(tasks)))

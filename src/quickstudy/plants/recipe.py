"""A task family's description, as a user gives it and a run records it, and the draws from it.

To add an environment option, give `Recipe` a field, and `families.tasks` an argument of that name.
Its flag, its TOML key, its stored JSON and a report's command all follow from the field.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.options import (
    check_options,
    checked_value,
    derived,
    flag,
    flagged_fields,
    keyed_option,
    option,
)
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

IMPERFECTIONS = ("sensor_noise", "action_delay", "action_lag", "sensor_bias")
REAL_PLANT = (*IMPERFECTIONS, "redraw_every", "drift")

_MOST_STEPS, _LONGEST_DELAY = 1_000_000, 1000

_period = partial(option, None, at_least=0, at_most=_MOST_STEPS)


@dataclass(frozen=True)
class Recipe:
    """`env` is a name, or from Python a class, a factory or a live environment.

    In `overlaid`, None or False keeps a stored run's value, and 0 turns a `REAL_PLANT` option off.
    """

    env: Any = dataclasses.field(metadata={"derived": True})  # each command declares it itself
    env_args: Mapping[str, Any] = keyed_option(
        "KEY=VALUE", "a fixed value, for any key that --vary takes", parse_literal, flag="env_arg"
    )
    vary: Mapping[str, Distribution] = keyed_option(
        "KEY=DIST",
        "a constructor argument, an attribute, a path inside either, or reset.KEY, to draw for "
        "each task from uniform(a,b), loguniform(a,b), normal(m,s), choice(a,b,...) or "
        "scale(a,b), which multiplies its own value",
        parse_distribution,
    )
    vary_ood: Mapping[str, Distribution] = keyed_option(
        "KEY=DIST", "the same, for the ood split", parse_distribution
    )
    conditions: Conditions | None = option(
        None,
        "measured units: a CSV file with a row for each, and a column for each key",
        metavar="FILE",
    )
    allow_no_effect: bool = option(
        False, "train although an action, or every key, had no effect in trial episodes"
    )
    on_failure: OnFailure | None = option(
        None,
        "what an exception or NaN from step does: stop the run (the default), or end the episode",
    )
    on_end: OnEnd | None = option(
        None,
        "what terminated means; a failure is charged the worst reward for each step that is left",
    )
    horizon: int | None = option(None, "most steps in an episode", at_least=1, at_most=_MOST_STEPS)
    reset_seed: int | None = option(
        None, "start every episode from the same state", at_least=0, at_most=2**31 - 1
    )
    reveal_task: bool = option(False, "add the task's values to each observation")
    hide_reward: bool = option(
        False, "never give the controller the reward; training still uses it"
    )
    sensor_noise: Any = option(
        None,
        "the standard deviation of noise on the observation, in its own units: a number, a list "
        "with one for each column, or a distribution",
        metavar="X",
    )
    action_delay: Any = option(
        None, "steps until an action reaches the plant, or a distribution", metavar="N"
    )
    action_lag: Any = option(
        None, "a first-order lag of the actuator, in steps, or a distribution", metavar="X"
    )
    sensor_bias: Any = option(
        None, "a constant error of the observation, given as --sensor-noise is", metavar="X"
    )
    redraw_every: int | None = _period(
        "inside an episode, the conditions jump to a new draw so often"
    )
    drift: int | None = _period("inside an episode, they glide to a new draw over so many steps")
    multi_agent: Mode | None = option(
        None, "one joint policy, one that all share (the default, where spaces agree), or one each"
    )
    discount_rate: float | None = option(
        None, "discount by exp(-R × elapsed time), in place of --gamma", at_least=0, metavar="R"
    )
    setter: Setter | None = derived(None)
    import_path: str | None = derived(None)

    def __post_init__(self) -> None:
        for name in ("vary", "vary_ood"):
            given = getattr(self, name)
            object.__setattr__(self, name, {key: _distribution(key, given[key]) for key in given})
        if clash := sorted(self.env_args.keys() & _replacing(self.vary)):
            raise InputError(f"{clash[0]} is both fixed by --env-arg and varied. Drop one of them.")
        check_options(self)
        for name in IMPERFECTIONS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _imperfection(name, value))
        if self.redraw_every and self.drift:
            raise InputError("Conditions either jump or glide. Drop --redraw-every or --drift.")

    @property
    def real_plant(self) -> dict[str, Any]:
        """The options of `REAL_PLANT` that are on."""
        return {name: getattr(self, name) for name in REAL_PLANT if getattr(self, name)}

    @property
    def label(self) -> str:
        if isinstance(self.env, str):
            return self.env.rpartition("/")[2] if ".py:" in self.env else self.env
        registered = getattr(getattr(self.env, "spec", None), "id", None)
        return registered or getattr(self.env, "__name__", type(self.env).__name__)

    def chosen(self) -> dict[str, Any]:
        """The options that are set, by their fields' names."""
        values = ((x, getattr(self, x.name)) for x in flagged_fields(self).values())
        return {x.name: value for x, value in values if value is not x.default and value != {}}

    def overlaid(self, top: "Recipe") -> "Recipe":
        """This recipe with whatever `top` sets, key by key. Fixing a key stops it varying."""
        measured = top.conditions.columns if top.conditions else {}
        values: dict[str, Any] = vars(self) | {
            "env_args": _without(self.env_args, {*_replacing(top.vary), *measured}),
            "vary": _without(self.vary, {*top.env_args, *measured}),
            "conditions": self.conditions and self.conditions.without([*top.env_args, *top.vary]),
        }
        if top.env is not None:
            values |= {"env": top.env, "import_path": top.import_path}
        if top.redraw_every is not None or top.drift is not None:  # the two exclude each other
            values |= {"redraw_every": None, "drift": None}
        for name, value in top.chosen().items():
            values[name] = {**values[name], **value} if isinstance(value, Mapping) else value
        return Recipe(**values)

    def pinned(self) -> "Recipe":
        """The recipe with an alias resolved and a file's path made absolute, ready to be stored."""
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
    """Parse and check one of the `IMPERFECTIONS`, which may be a distribution."""
    if isinstance(given, str):
        given = parse_distribution(given) if given[:1].isalpha() else parse_literal(given)
    if isinstance(given, Distribution) and given.kind in ("normal", "scale"):
        raise InputError(f"{flag(name)} needs bounds: give uniform, loguniform or choice.")
    checked: list[Any] = []
    for value in map(plain, values_of(given)):
        if name == "action_delay":
            checked.append(checked_value(name, value, int, at_least=0, at_most=_LONGEST_DELAY))
        elif name == "action_lag":
            checked.append(checked_value(name, value, float, at_least=0, at_most=_LONGEST_DELAY))
        else:
            least = 0 if name == "sensor_noise" else None
            kind: Any = tuple[float, ...] if isinstance(value, list | tuple) else float
            checked.append(checked_value(name, value, kind, at_least=least))
    return given if isinstance(given, Distribution) else checked[0]


def _replacing(vary: Mapping[str, Distribution]) -> set[str]:
    """The keys whose draws replace a value. A `scale` multiplies what --env-arg gives."""
    return {key for key, each in vary.items() if each.kind != "scale"}


def _without(values: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _distribution(key: str, given: Any) -> Distribution:
    if isinstance(given, str):
        return parse_distribution(given)
    if not isinstance(given, Distribution):
        raise InputError(f"To vary {key}, give a distribution such as uniform(1,2), not {given!r}.")
    return given


@dataclass(frozen=True)
class Variation:
    """What is drawn for each task: from distributions, and from a table of measured units."""

    drawn: Mapping[str, Distribution]
    ood: Mapping[str, Distribution]  # in the ood split, these replace those of `drawn`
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
        """The number of a split's units, or None if --vary makes the tasks countless."""
        return len(self.units[split]) if split in self.units and not self.drawn else None


def shuffled(tasks: Sequence[Task], rng: np.random.Generator) -> Iterator[Task]:
    """Yield the tasks in random order, and reshuffle whenever they are used up."""
    while True:
        yield from (tasks[index] for index in rng.permutation(len(tasks)))

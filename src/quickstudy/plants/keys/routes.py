"""The ways in which a key can reach a simulator. `str` says each in words."""

from dataclasses import dataclass
from typing import Any

from quickstudy.plants.keys.constants import dependents
from quickstudy.plants.keys.models import is_geometry
from quickstudy.plants.keys.paths import Path


@dataclass(frozen=True)
class Argument:
    """A constructor argument, or a place inside one."""

    path: Path
    default: Any = None  # what the place is merged into, unless --env-arg gives the argument
    filling: Any = None  # the simulator's own entries, where it does not fill them in itself
    is_declared: bool = False  # by the constructor's signature, or by the argument's own entries
    also: "Attribute | None" = None  # that it lands in, perhaps after others were derived

    def __str__(self) -> str:
        if len(self.path) == 1:
            return "a constructor argument"
        return f"merged into a copy of the constructor argument {self.path[0]}"


@dataclass(frozen=True)
class ResetOption:
    path: Path

    def __str__(self) -> str:
        return "an option of reset, in every episode"


@dataclass(frozen=True)
class NamedParameter:
    """Of a simulator that lists and sets its own, as an FMU does."""

    def __str__(self) -> str:
        return "a parameter of the model, set before it is initialized"


@dataclass(frozen=True)
class BySetter:
    def __str__(self) -> str:
        return "passed to the setter"


@dataclass(frozen=True)
class Origin:
    """Which of the objects of its class an object is, in the order in which they are made."""

    cls: type
    in_constructor: int | None
    in_reset: int | None


@dataclass(frozen=True)
class Attribute:
    """A place inside an attribute, `name`, of the object that `owner` leads to."""

    owner: Path
    name: str
    inside: Path = ()
    origin: Origin | None = None  # None if the owner's constructor cannot be watched
    shared: bool = False  # other instances have the same object
    at_source: bool = False  # the constructor may derive other values from it
    in_reset: bool = False  # reset assigns it again
    goes_on: bool = False  # and then changes it
    through_class: bool = False  # a constant that is also read as `Cart.MASS`
    is_cached: bool = False  # an object on its path keeps what it has once worked out
    also: "Attribute | None" = None  # where a property keeps its value

    @property
    def path(self) -> Path:
        return (*self.owner, self.name, *self.inside)

    @property
    def is_opaque(self) -> bool:
        """A property that keeps its value out of sight, as in an engine."""
        usual = self.origin and getattr(self.origin.cls, self.name, None)
        return isinstance(usual, property) and self.also is None

    @property
    def may_outlive(self) -> bool:
        return self.origin is None or self.is_opaque

    def __str__(self) -> str:
        if self.through_class:
            return "a constant, changed in its class, so derived values follow"
        runs = ["the constructor"] * needs_constructor(self) + ["reset"] * self.in_reset
        if self.origin is None:
            return "an attribute, set in place on an object whose constructor cannot be watched"
        if not runs:
            return "an attribute, set in place"
        text = f"an attribute, substituted in {' and in '.join(runs)}, so derived values follow"
        constants = dependents(self.origin.cls, self.name)
        return f"{text}, such as {', '.join(constants)}" if constants else text


@dataclass(frozen=True)
class ModelField:
    """A place inside the MuJoCo model that `owner` leads to."""

    owner: Path
    inside: Path
    loaded: int | None = None  # which of the models that the constructor loads from XML it is
    stated_inertias: tuple[int, ...] = ()
    at_source: bool = False
    in_reset: bool = False  # reset loads the model again

    @property
    def path(self) -> Path:
        return (*self.owner, *self.inside)

    @property
    def may_outlive(self) -> bool:
        return self.loaded is None

    def __str__(self) -> str:
        if self.loaded is not None and is_geometry(self.inside):
            return "a MuJoCo model, compiled again with the value"
        return "a MuJoCo model, with its derived constants recomputed"


Route = Argument | ResetOption | NamedParameter | BySetter | Attribute | ModelField


def needs_constructor(route: Route | None) -> bool:
    if isinstance(route, Attribute):
        own = route.at_source or route.through_class or route.is_cached
        return own or needs_constructor(route.also)
    return isinstance(route, Argument) or getattr(route, "at_source", False)

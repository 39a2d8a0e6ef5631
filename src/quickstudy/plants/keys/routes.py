"""The routes by which a key can reach a simulator, and how one into its objects is traced.

`str(route)` is what `quickstudy check` prints.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.tasks import task_id
from quickstudy.plants.keys import models
from quickstudy.plants.keys.constants import dependents, is_read_through_class
from quickstudy.plants.keys.overrides import collecting, is_patchable
from quickstudy.plants.keys.parameters import is_numeric, numbers_in
from quickstudy.plants.keys.paths import (
    MISSING,
    Path,
    along,
    assigned,
    is_mujoco_model,
    parse_path,
    read,
)
from quickstudy.plants.keys.records import has_cache
from quickstudy.plants.keys.writing import is_immutable
from quickstudy.plants.wrappers import unwrapped

Build = Callable[[], AbstractContextManager[Any]]  # opens a `HostInstance`
Reset = Callable[[Any], None]


@dataclass(frozen=True)
class Argument:
    """A constructor argument, or a place inside one."""

    path: Path
    default: Any = None  # the argument to merge the value into, unless --env-arg gives one
    fallback: Any = None  # the dict's other entries, if the simulator does not fill them in
    is_declared: bool = False  # by the signature, or by the argument's own entries
    also: "Attribute | None" = None  # where **kwargs stores it, perhaps after others were derived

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
    """Through the simulator's `named_parameters` and `set_parameters`, as an FMU has."""

    def __str__(self) -> str:
        return "a parameter of the model, set before it is initialized"


@dataclass(frozen=True)
class BySetter:
    def __str__(self) -> str:
        return "passed to the setter"


@dataclass(frozen=True)
class Origin:
    """An object, by its index among those of its class that the constructor or reset makes."""

    cls: type
    in_constructor: int | None
    in_reset: int | None


@dataclass(frozen=True)
class Attribute:
    """A place inside the attribute `name` of the object that `owner` leads to."""

    owner: Path
    name: str
    inside: Path = ()
    origin: Origin | None = None  # None if the owner was not seen being constructed
    shared: bool = False  # the place is in an object that other instances hold too
    at_source: bool = False  # override it in the constructor, which may derive values from it
    in_reset: bool = False  # override it in reset, which assigns it again
    reset_modifies: bool = False  # reset then changes it, so override only its first assignment
    through_class: bool = False  # a class constant that is also read as `Cart.MASS`
    is_cached: bool = False  # an object on the path has a cached property or method
    also: "Attribute | None" = None  # where a property stores its value

    @property
    def path(self) -> Path:
        return (*self.owner, self.name, *self.inside)

    @property
    def is_opaque(self) -> bool:
        """Whether it is a property whose storage was not found, as in a C engine."""
        member = self.origin and getattr(self.origin.cls, self.name, None)
        return isinstance(member, property) and self.also is None

    @property
    def may_outlive(self) -> bool:
        """Whether a value that is set here may still be there after the instance is closed."""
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
    load_index: int | None = None  # among the models that are loaded from XML; None if it is not
    stated_inertias: tuple[int, ...] = ()
    at_source: bool = False  # edit the model as the constructor loads it
    in_reset: bool = False  # edit the model as reset loads it again

    @property
    def path(self) -> Path:
        return (*self.owner, *self.inside)

    @property
    def may_outlive(self) -> bool:
        return self.load_index is None

    def __str__(self) -> str:
        if self.load_index is not None and models.is_geometry(self.inside):
            return "a MuJoCo model, compiled again with the value"
        return "a MuJoCo model, with its derived constants recomputed"


Route = Argument | ResetOption | NamedParameter | BySetter | Attribute | ModelField


def needs_constructor(route: Route | None) -> bool:
    """Whether a new value on this route takes a new instance of the simulator."""
    if isinstance(route, Attribute):
        own = route.at_source or route.through_class or route.is_cached
        return own or needs_constructor(route.also)
    return isinstance(route, Argument) or getattr(route, "at_source", False)


def trace_attribute(build: Build, reset: Reset, path: Path, other: list[Any]) -> Attribute:
    """Build an instance, and find the innermost object on the path that it constructs itself.

    `other` has the objects along the path in another instance, which shows what they share.
    """
    classes = {type(each) for each in other[:-1] if _takes_overrides(each)}
    with ExitStack() as stack:
        made = {cls: stack.enter_context(collecting(cls, [])) for cls in classes}
        instance = stack.enter_context(build())
        core, counts = unwrapped(instance.env), {cls: len(own) for cls, own in made.items()}
        built = along(core, path)
        reset(instance)
        started = along(core, path)

    def origin_at(depth: int) -> Origin | None:
        cls = type(other[depth])
        own, count = made.get(cls, []), counts.get(cls, 0)
        indices = _index_of(built[depth], own[:count]), _index_of(started[depth], own[count:])
        return None if indices == (None, None) else Origin(cls, *indices)

    depth = max(filter(origin_at, range(len(path))), default=0)
    chain = started if built[-1] is MISSING else built
    pairs = zip(other[depth + 1 : -1], chain[depth + 1 : -1], strict=True)
    origin, name = origin_at(depth), path[depth]
    return Attribute(
        path[:depth],
        name,
        path[depth + 1 :],
        origin,
        shared=core is not other[0] and any(_is_shared(*pair) for pair in pairs),
        at_source=origin is not None and origin.in_constructor is not None,
        in_reset=built[-1] is MISSING,
        through_class=bool(origin) and is_read_through_class(type(chain[depth]), name, type(core)),
        is_cached=bool(origin) and any(map(has_cache, chain[:-1])),
    )


def trace_model(build: Build, reset: Reset, path: Path, other: list[Any]) -> ModelField:
    """Build an instance, and find when it loads the MuJoCo model on the path from XML."""
    depth = next(depth for depth, each in enumerate(other) if is_mujoco_model(each))
    owner, inside, loaded, specs = path[:depth], path[depth:], [], []

    def load(load_model: Callable[[], Any], load_spec: Callable[[], Any]) -> Any:
        loaded.append(load_model())
        specs.append(load_spec())  # now, since the XML may be in a temporary file
        return loaded[-1]

    with models.intercepting_loads(load), build() as instance:
        index = _index_of(read(unwrapped(instance.env), owner), loaded)
        if in_reset := index is None:
            del loaded[:], specs[:]
            reset(instance)
            index = _index_of(read(unwrapped(instance.env), owner), loaded)
    if index is None:
        return ModelField(owner, inside)
    stated = models.stated_inertias(specs[index])
    return ModelField(owner, inside, index, stated, not in_reset, in_reset)


def storage_behind(core: Any, path: Path) -> Path | None:
    """Where a number is stored, if a property or `__getattr__` on the path only forwards it.

    Each equal number in the simulator is changed for a moment, to see whether the path follows.
    """
    chain = along(core, path)
    depth = next((depth for depth, each in enumerate(chain) if is_numeric(each)), 0)
    if not any(map(_forwards, chain[:depth], path)):
        return None
    marker = np.add(chain[depth], 1).tolist()
    for key, value in numbers_in(core, private=True).items():
        *_, owner, original = along(core, place := parse_path(key))
        if task_id(value) == task_id(chain[depth]) and original is not MISSING:
            assign: Any = object.__setattr__ if is_immutable(owner) else assigned
            with suppress(AttributeError, TypeError):  # a tuple cannot be assigned to
                assign(owner, place[-1], marker)
                follows = task_id(read(core, path[:depth])) == task_id(marker)
                assign(owner, place[-1], original)
                if follows:
                    return None if place == path[:depth] else (*place, *path[depth:])
    return None


def _takes_overrides(value: Any) -> bool:
    is_data = isinstance(value, Mapping | Sequence) or is_immutable(value)
    return not is_data and is_patchable(type(value))


def _index_of(wanted: Any, objects: list[Any]) -> int | None:
    return next((index for index, each in enumerate(objects) if each is wanted), None)


def _forwards(owner: Any, name: str) -> bool:
    member = inspect.getattr_static(owner, name, MISSING)
    is_data = isinstance(owner, Mapping | Sequence)
    return not is_data and (member is MISSING or isinstance(member, property))


def _is_shared(first: Any, second: Any) -> bool:
    are_arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return first is second or (are_arrays and np.may_share_memory(first, second))

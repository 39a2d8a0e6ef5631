"""Watch a simulator being built, to learn where the object that holds a value comes from."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import numpy as np

from quickstudy.core.tasks import task_id
from quickstudy.plants.keys import models
from quickstudy.plants.keys.constants import is_read_through_class
from quickstudy.plants.keys.holding import can_be_watched, watching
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
from quickstudy.plants.keys.routes import Attribute, ModelField, Origin
from quickstudy.plants.keys.writing import is_immutable
from quickstudy.plants.wrappers import unwrapped

Open = Callable[[], AbstractContextManager[Any]]
Start = Callable[[Any], None]


def attribute_route(opened: Open, start: Start, path: Path, earlier: list[Any]) -> Attribute:
    """`earlier` is what the path led through in another instance."""
    classes = {type(each) for each in earlier[:-1] if _has_attributes(each)}
    with ExitStack() as stack:
        made = {cls: stack.enter_context(watching(cls, [])) for cls in classes}
        instance = stack.enter_context(opened())
        core, counts = unwrapped(instance.env), {cls: len(own) for cls, own in made.items()}
        built = along(core, path)
        start(instance)
        started = along(core, path)

        def origin(depth: int) -> Origin | None:
            cls = type(earlier[depth])
            own, count = made.get(cls, []), counts.get(cls, 0)
            numbers = _position(built[depth], own[:count]), _position(started[depth], own[count:])
            return None if numbers == (None, None) else Origin(cls, *numbers)

        depth = max((depth for depth in range(len(path)) if origin(depth)), default=0)
        places = started if built[-1] is MISSING else built
    pairs = zip(earlier[depth + 1 : -1], places[depth + 1 : -1], strict=True)
    found, name = origin(depth), path[depth]
    return Attribute(
        path[:depth],
        name,
        path[depth + 1 :],
        found,
        shared=core is not earlier[0] and any(_is_shared(*pair) for pair in pairs),
        at_source=found is not None and found.in_constructor is not None,
        in_reset=built[-1] is MISSING,
        through_class=bool(found) and is_read_through_class(type(places[depth]), name, type(core)),
        is_cached=bool(found) and any(map(has_cache, places[:-1])),
    )


def stored_at(core: Any, path: Path) -> Path | None:
    """Where the number is kept, if a property or `__getattr__` only passes it on."""
    places = along(core, path)
    depth = next((depth for depth, each in enumerate(places) if is_numeric(each)), 0)
    if not any(map(_is_passed_on, places[:depth], path)):
        return None
    other = np.add(places[depth], 1).tolist()
    for key, value in numbers_in(core, private=True).items():
        *_, owner, kept = along(core, place := parse_path(key))
        if task_id(value) == task_id(places[depth]) and kept is not MISSING:
            assign: Any = object.__setattr__ if is_immutable(owner) else assigned
            with suppress(AttributeError, TypeError):  # a tuple's
                assign(owner, place[-1], other)
                follows = task_id(read(core, path[:depth])) == task_id(other)
                assign(owner, place[-1], kept)
                if follows:
                    return None if place == path[:depth] else (*place, *path[depth:])
    return None


def model_route(opened: Open, start: Start, path: Path, earlier: list[Any]) -> ModelField:
    depth = next(depth for depth, each in enumerate(earlier) if is_mujoco_model(each))
    loaded, specs = [], []

    def load(usual: Callable[[], Any], spec: Callable[[], Any]) -> Any:
        loaded.append(usual())
        specs.append(spec())  # now, since its file may be a temporary one
        return loaded[-1]

    with models.loading(load), opened() as instance:
        number = _position(read(unwrapped(instance.env), path[:depth]), loaded)
        if in_reset := number is None:
            count = len(loaded)
            start(instance)
            number = _position(read(unwrapped(instance.env), path[:depth]), loaded[count:])
            specs = specs[count:]
    if number is None:
        return ModelField(path[:depth], path[depth:])
    stated = models.stated_inertias(specs[number])
    return ModelField(path[:depth], path[depth:], number, stated, not in_reset, in_reset)


def _has_attributes(value: Any) -> bool:
    is_data = isinstance(value, Mapping | Sequence) or is_immutable(value)
    return not is_data and can_be_watched(type(value))


def _position(wanted: Any, objects: list[Any]) -> int | None:
    return next((number for number, each in enumerate(objects) if each is wanted), None)


def _is_passed_on(owner: Any, name: str) -> bool:
    usual = inspect.getattr_static(owner, name, MISSING)
    is_data = isinstance(owner, Mapping | Sequence)
    return not is_data and (usual is MISSING or isinstance(usual, property))


def _is_shared(first: Any, second: Any) -> bool:
    are_arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return first is second or (are_arrays and np.may_share_memory(first, second))

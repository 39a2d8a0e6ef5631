"""Watch a simulator being built, to learn where the object that holds a value comes from."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from quickstudy.core.tasks import task_id
from quickstudy.envs.keys import models
from quickstudy.envs.keys.holding import can_be_watched, watching
from quickstudy.envs.keys.paths import MISSING, Path, along, is_immutable, is_mujoco_model, read
from quickstudy.envs.keys.routes import Attribute, ModelField, Origin
from quickstudy.envs.wrappers import unwrapped

Open = Callable[[], AbstractContextManager[Any]]
Start = Callable[[Any], None]


def attribute_route(opened: Open, start: Start, path: Path, earlier: list[Any]) -> Attribute:
    """`earlier` is what the path led through in another instance."""
    classes = {type(each) for each in earlier[:-1] if _has_attributes(each)}
    with ExitStack() as stack:
        made = {cls: stack.enter_context(watching(cls)) for cls in classes}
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
        name, backing = _names(places[depth], path[depth])
    pairs = zip(earlier[depth + 1 : -1], places[depth + 1 : -1], strict=True)
    shared = core is not earlier[0] and any(first is second for first, second in pairs)
    found = origin(depth)
    at_source = found is not None and found.in_constructor is not None
    in_reset = built[-1] is MISSING
    return Attribute(
        path[:depth], name, path[depth + 1 :], backing, found, shared, at_source, in_reset
    )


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


def _names(owner: Any, name: str) -> tuple[str, str | None]:
    """The name to set, and another that the constructor may use: a property's `_name`."""
    usual, kept = getattr(type(owner), name, None), read(owner, (f"_{name}",))
    if not isinstance(usual, property) or task_id(kept) != task_id(read(owner, (name,))):
        return name, None
    return (f"_{name}", None) if usual.fset is None else (name, f"_{name}")

"""Find out, by building a simulator and looking at it, how each key can reach its physics."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.global_random import seeded_globals
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Task
from quickstudy.envs.adapters.host.instance import Blueprint, HostInstance, reset_takes
from quickstudy.envs.adapters.host.sources import Source
from quickstudy.envs.keys.parameters import is_numeric, listed, numbers_in
from quickstudy.envs.keys.paths import MISSING, Path, along, is_mujoco_model, parse_path, put, read
from quickstudy.envs.keys.places import attribute_route, model_route
from quickstudy.envs.keys.routes import (
    Argument,
    Attribute,
    BySetter,
    ModelField,
    NamedParameter,
    ResetOption,
    Route,
)
from quickstudy.envs.wrappers import find_in_layers, unwrapped

_NUDGE = 1.0625
_STEPS_THAT_SHOW_STATE = 3
_NO_PARAMETER = re.compile(r"(_IDX|_INDEX)$|screen_|^max_episode_steps$", re.IGNORECASE)

Blame = Callable[[Task], AbstractContextManager[None]]


class Router:
    """Adds to a blueprint the route of each key. An example value is MISSING if none is known."""

    def __init__(self, name: str, blueprint: Blueprint, examples: Task, blame: Blame) -> None:
        build = blueprint.build
        self.blueprint, self._name, self._examples, self._blame = blueprint, name, examples, blame
        self._source = build if isinstance(build, Source) else Source(build, name, None)
        self._refusals: dict[str, str] = {}

    @property
    def needed(self) -> Task:
        """A varied argument may be a required one, so every instance gets an example of each."""
        routes = self.blueprint.routes
        return {k: x for k, x in self._examples.items() if isinstance(routes.get(k), Argument)}

    def add(self, fixed: Task, examples: Task, columns: Task) -> None:
        """The values of --env-arg, and examples of a task's keys and of a table's columns.

        A column that names nothing is a label, and gets no route.
        """
        named, takes_any = self._source.signature
        passed = {k: x for k, x in fixed.items() if k in named or (takes_any and k.isidentifier())}
        self._change(arguments={**self.blueprint.arguments, **passed})
        others = {key: value for key, value in fixed.items() if key not in passed}
        waiting = {**columns, **examples, **others}
        if self.blueprint.setter is not None:
            self._change(routes=dict.fromkeys(waiting, BySetter()) | dict(self.blueprint.routes))
            self._change(routes={k: x for k, x in self.blueprint.routes.items() if k not in others})
        for key in waiting.keys() - self.blueprint.routes.keys():
            self._adopt(key, self._declared_argument(parse_path(key)), others)
        for key in sorted(passed.keys() - named.keys()):
            if not self._takes_fixed(key):
                others[key] = waiting[key] = passed[key]
                self._change(arguments=_without(self.blueprint.arguments, key))
        for key, value in waiting.items():
            if key not in self.blueprint.routes:
                may_be_label = key not in examples and key not in others
                self._adopt(key, self._route(key, value, may_be_label), others)

    def require_arguments(self, task: Task, blueprint: Blueprint | None = None) -> None:
        blueprint = blueprint or self.blueprint
        routes = (blueprint.route(key) for key in [*task, *blueprint.fixed])
        roots = [route.path[0] for route in routes if isinstance(route, Argument)]
        self._source.check_arguments([*blueprint.arguments, *roots])

    @contextmanager
    def opened(
        self, task: Task | None = None, seed: int = 0, **changes: Any
    ) -> Iterator[HostInstance]:
        """An instance with the values that it needs, and these. Its errors are the caller's."""
        blueprint = dataclasses.replace(self.blueprint, **changes)
        task = {**self.needed, **(task or {})}
        self.require_arguments(task, blueprint)
        with seeded_globals(seed), closing(HostInstance(blueprint, task)) as instance:
            yield instance

    @contextmanager
    def plain(self) -> Iterator[HostInstance]:
        with self._blame(self.needed), self.opened() as instance:
            yield instance

    def nominal(self, key: str) -> Any:
        """The simulator's own value."""
        route, path = self.blueprint.route(key), parse_path(key)
        value = self.blueprint.fixed.get(key, MISSING)
        if value is MISSING and isinstance(route, Argument):
            value = read(self._given(path[0]), path[1:])
        unvaried = Router(self._name, self.blueprint, _without(self._examples, key), self._blame)
        if not is_numeric(value):
            value = unvaried._present(key, route)
        if not is_numeric(value) and isinstance(route, Argument | ResetOption):
            value = unvaried._traced(key)
        if not is_numeric(value):
            raise InputError(
                f"Cannot find a number for {self._name}'s own {key}, so it cannot be scaled. "
                f"Give it with --env-arg {key}=VALUE, or give a range such as uniform(1,3)."
            )
        return value

    def parameters(self) -> dict[str, Any]:
        """The numbers that keys can name, with their present values. State is left out."""
        arguments = {name: self._given(name) for name in self._source.signature[0]}
        needed = {k: x for k, x in self.needed.items() if self._lacks_default(parse_path(k)[0])}
        with Router(self._name, self.blueprint, needed, self._blame).plain() as instance:
            core = unwrapped(instance.env)
            if named := _named_parameters(core):
                own = {k: x for k, x in numbers_in(core).items() if k.isidentifier()}
                return {k: x for k, x in (named | own).items() if is_numeric(x)}
            start(instance)
            before = numbers_in(core)
            with suppress(Exception):  # which the trial episodes report
                instance.reset(1)
                instance.env.action_space.seed(0)
                for _ in range(_STEPS_THAT_SHOW_STATE):
                    instance.step(instance.env.action_space.sample())
            after = numbers_in(core)
        steady = {k: x for k, x in before.items() if task_id(x) == task_id(after.get(k))}
        found = steady | numbers_in(arguments)
        return {key: value for key, value in found.items() if not _NO_PARAMETER.search(key)}

    def known_keys(self) -> dict[str, Any]:
        """The parameters, and the arguments that are not numbers."""
        return dict.fromkeys(self._source.signature[0]) | self.parameters()

    def _change(self, **changes: Any) -> None:
        self.blueprint = dataclasses.replace(self.blueprint, **changes)

    def _adopt(self, key: str, route: Route | None, fixed: Task) -> None:
        if route is not None:
            self.blueprint = self.blueprint.with_route(key, route)
            if key in fixed:
                self._change(fixed={**self.blueprint.fixed, key: fixed[key]})

    def _given(self, name: str) -> Any:
        """What the constructor gets for an argument: None if nothing."""
        usual = self._source.signature[0].get(name) or self._source.inherited_argument(name)
        default = None if usual is None or usual.default is usual.empty else usual.default
        return self.blueprint.arguments.get(name, default)

    def _lacks_default(self, name: str) -> bool:
        """As far as can be told: **kwargs may hide one that is required."""
        usual = self._source.signature[0].get(name)
        return usual is None or (usual.default is usual.empty and self._given(name) is None)

    def _declared_argument(self, path: Path) -> Argument | None:
        """A route that the constructor's signature settles."""
        named, whole = self._source.signature[0], self._given(path[0])
        if len(path) == 1:
            return Argument(path, is_declared=True) if path[0] in named else None
        places = along(whole, path[1:])
        if (
            whole is not None
            and places[-1] is not MISSING
            and not any(map(is_mujoco_model, places))
        ):
            return Argument(path, whole, is_declared=True)
        is_required = path[0] in named and named[path[0]].default is inspect.Parameter.empty
        if is_required and whole is None:
            return Argument(path, _declared_record(self._source, path[0]))
        return None

    def _route(self, key: str, value: Any, may_be_label: bool) -> Route | None:
        path, (named, takes_any) = parse_path(key), self._source.signature
        with self.plain() as instance:
            core = unwrapped(instance.env)
            if key in _named_parameters(core):
                return NamedParameter()
            if path[0] == "reset" and len(path) > 1:
                return self._reset_option(instance, key)
            places = along(core, path)
            holder = _holder(core, path)
            before = task_id(places[-1])
            start(instance)
            if places[-1] is MISSING:
                places = along(core, path)
        present = places[-1]
        if value is MISSING or task_id(value) == task_id(present):
            value = np.multiply(present, _NUDGE).tolist() if is_numeric(present) else value
        value = _NUDGE if value is MISSING else value

        if any(map(is_mujoco_model, places[:-1])):
            find: Any = model_route
        elif len(path) == 1 and takes_any and self._passes_on(key, value, before, may_be_label):
            return Argument(path)
        elif (
            len(path) > 1
            and (path[0] in named or takes_any)
            and (route := self._inside_argument(key, value, holder, present, may_be_label))
        ):
            return route
        else:
            find = attribute_route
        if may_be_label and not (is_numeric(present) or isinstance(present, bool | str)):
            return None
        if present is MISSING or callable(present):
            raise self._unknown(key)
        return self._tried(key, find(self.opened, start, path, places), value)

    def _reset_option(self, instance: HostInstance, key: str) -> ResetOption:
        if not reset_takes(instance.env, "options"):
            raise InputError(
                f"{key} would go to reset(options=...), and {self._name}'s reset takes no options. "
                "Add that argument, or name an attribute."
            )
        return ResetOption(parse_path(key)[1:])

    def _passes_on(self, key: str, value: Any, usual: int, needs_sign: bool) -> bool:
        """A constructor with **kwargs may pass a key on, reject it or swallow it."""
        routes = {**self.blueprint.routes, key: Argument((key,))}
        if needs_sign and isinstance(value, float):  # a measured value may be the default
            value *= _NUDGE
        with self._blame({**self.needed, key: value}):
            try:
                with self.opened({key: value}, routes=routes) as instance:
                    core = unwrapped(instance.env)
                    result, numbers = task_id(read(core, (key,))), numbers_in(core)
            except Exception as error:
                if needs_sign or (isinstance(error, TypeError | InputError) and key in str(error)):
                    return False
                raise
        if result != usual or result == task_id(value):
            return True
        if usual != task_id(MISSING):
            return False
        if needs_sign:
            with self.plain() as instance:
                usual_numbers = numbers_in(unwrapped(instance.env))
            return any(task_id(x) != task_id(numbers.get(k)) for k, x in usual_numbers.items())
        return True

    def _takes_fixed(self, key: str) -> bool:
        """Whether an --env-arg that goes to **kwargs is used there, or is at least no attribute."""
        arguments = self.blueprint.arguments
        try:
            with self.opened() as instance:
                kept = read(unwrapped(instance.env), (key,))
            if not is_numeric(kept) or task_id(kept) == task_id(arguments[key]):
                return True
            with self.opened(arguments=_without(arguments, key)) as instance:
                return task_id(read(unwrapped(instance.env), (key,))) != task_id(kept)
        except Exception as error:  # any other is reported when the simulator is next built
            return not (isinstance(error, TypeError) and f"keyword argument {key!r}" in str(error))

    def _inside_argument(
        self, key: str, value: Any, holder: Any, present: Any, is_label: bool
    ) -> Argument | None:
        """An argument that lacks the place: it is None by default, or a dict of a few entries."""
        path = parse_path(key)
        given, inside = self._given(path[0]), path[1:]
        if given is not None and not isinstance(given, Mapping):
            return None
        if holder is None and present is not MISSING:
            return None  # an object of its own, whose constructor can be watched
        bare = given if given is not None else _declared_record(self._source, path[0])
        if holder is None:
            route = Argument(path, bare)
            is_known = given is not None or path[0] in self._source.signature[0] or not is_label
            return route if is_known and self._builds(key, route, value) else None
        # A few entries are best, if the simulator fills in the rest as it does by default.
        own = read(holder, inside)
        default, filling = (bare, holder) if isinstance(holder, dict) else (holder, None)
        for route in (Argument(path, bare, None, True), Argument(path, default, filling, True)):
            if self._builds(key, route, own, like=holder):
                return route
        return None

    def _builds(self, key: str, route: Argument, value: Any, like: Any = None) -> bool:
        try:
            with self.opened(
                {key: value}, routes={**self.blueprint.routes, key: route}
            ) as instance:
                return like is None or task_id(like) == task_id(
                    _holder(unwrapped(instance.env), route.path)
                )
        except Exception as error:
            reason = str(error).partition(" was raised from")[0]  # Gymnasium's addition
            self._refusals[key] = f" The constructor refused it inside {route.path[0]}: {reason}."
            return False

    def _tried(self, key: str, route: Attribute | ModelField, value: Any) -> Route:
        """Set the value, and see whether the constructor reads it and whether reset replaces it."""
        with self.plain() as instance:
            start(instance)
            usual = task_id(read(unwrapped(instance.env), route.path))
        task, routes = {key: value}, {**self.blueprint.routes, key: route}
        with self._blame({**self.needed, **task}):
            try:
                with self.opened(task, routes=routes) as instance:
                    was_read = any(held.was_read for held in instance.assignment.stand_ins)
                    start(instance)
                    kept = read(unwrapped(instance.env), route.path)
            except (AttributeError, TypeError, ValueError, LookupError) as error:
                reason = " ".join(str(error).split()).rstrip(".")
                raise InputError(
                    f"Cannot set {self._name}'s {key} to {value!r}: {reason}."
                ) from None
        replaced = task_id(kept) == usual and put(kept, (), value) is not kept
        # Whoever holds a dict or a model may read it without going through the attribute.
        at_source = route.at_source and (was_read or bool(route.inside))
        return dataclasses.replace(route, at_source=at_source, in_reset=route.in_reset or replaced)

    def _present(self, key: str, route: Route) -> Any:
        with self.plain() as instance:
            core = unwrapped(instance.env)
            if isinstance(route, NamedParameter):
                return core.named_parameters()[key]
            if isinstance(route, Argument) and (holder := _holder(core, route.path)) is not None:
                return read(holder, route.path[1:])
            if getattr(route, "in_reset", False):
                start(instance)
            value = read(core, parse_path(key))
            return np.array(value) if is_numeric(value) else value

    def _traced(self, key: str) -> Any:
        """Pass a value that is easy to spot, see where it lands, and read what is there without."""
        with self.plain() as instance:
            start(instance)
            usual = numbers_in(unwrapped(instance.env), private=True)
        usual = {place: x for place, x in usual.items() if np.ndim(x) == 0}
        name = parse_path(key)[-1]
        alike = (x for place, x in usual.items() if x and parse_path(place)[-1].strip("_") == name)
        tracer = next(alike, 1.0) * _NUDGE
        with self._blame({key: tracer}), self.opened({key: tracer}) as instance:
            start(instance)
            traced = numbers_in(unwrapped(instance.env), private=True)
        found = {x for place, x in usual.items() if np.array_equal(traced.get(place, x), tracer)}
        return found.pop() if len(found) == 1 else MISSING

    def _unknown(self, key: str) -> InputError:
        parameters = self.parameters()
        last = parse_path(key)[-1].lower()
        alike = [name for name in parameters if parse_path(name)[-1].lower() == last]
        known = [*self._source.signature[0], *parameters]
        hint = f" Did you mean {alike[0]}?" if alike else suggestion(key, known)
        return InputError(
            f"{key!r} is neither a constructor argument nor an attribute of {self._name}."
            + (hint or " Name one of those, or a path such as config.drag.")
            + self._refusals.get(key, "")
            + listed(parameters, key)
        )


def start(instance: HostInstance) -> None:
    """Reset it, since some make their parts only then. The trial episodes report a failure."""
    with suppress(Exception):
        if callable(sample_tasks := find_in_layers(instance.env, "sample_tasks")):
            instance.seed(0)
            find_in_layers(instance.env, "reset_task", "set_task")(next(iter(sample_tasks(1))))
            instance.assignment.set_in_place(instance.env, {})
        instance.reset(0)


def _named_parameters(core: Any) -> dict[str, Any]:
    """PyTorch's modules have a method of that name too, but none to set them by."""
    return (
        dict(core.named_parameters())
        if hasattr(core, "set_parameters") and hasattr(core, "named_parameters")
        else {}
    )


def _holder(core: Any, path: Path) -> Any:
    """The record in which the simulator keeps an argument that has this place inside it."""
    own = getattr(core, "__dict__", {})
    for value in (own.get(path[0]), own.get(f"_{path[0]}"), *own.values()):
        is_record = isinstance(value, Mapping | Sequence | np.ndarray) or _is_settings(value)
        by_name = value is own.get(path[0]) or not (path[1:] and path[1].isdigit())
        if path[1:] and is_record and by_name and is_numeric(read(value, path[1:])):
            return value
    return None


def _is_settings(value: Any) -> bool:
    is_namespace = type(value).__name__.endswith("Namespace")
    return is_namespace or dataclasses.is_dataclass(value) or hasattr(value, "model_fields_set")


def _declared_record(source: Source, name: str) -> Any:
    """The argument's annotated class with its defaults, if it is a record's; or else a dict."""
    creator = source.creator
    with suppress(Exception):  # an annotation that cannot be resolved, or a field with no default
        hint = typing.get_type_hints(creator.__init__ if inspect.isclass(creator) else creator)[
            name
        ]
        for kind in (hint, *typing.get_args(hint)):
            if _is_settings(kind):
                return kind()
    return {}


def _without(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != name}

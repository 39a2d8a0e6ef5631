"""Find out, by building a simulator and looking at it, how each key can reach its physics."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError, suggestion, warn
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.tasks import Task, task_id
from quickstudy.plants.adapters.host.comparing import (
    NUDGE,
    Numbers,
    declared_settings,
    differences,
    kept_settings,
    same,
    seeded_entropy,
    solutions,
    used_settings,
)
from quickstudy.plants.adapters.host.instance import Blueprint, HostInstance, reset_takes
from quickstudy.plants.adapters.host.sources import Source
from quickstudy.plants.keys.copies import last_name, stale_use
from quickstudy.plants.keys.holding import can_be_watched
from quickstudy.plants.keys.parameters import is_numeric, listed, numbers_in
from quickstudy.plants.keys.paths import MISSING, Path, along, is_mujoco_model, parse_path, read
from quickstudy.plants.keys.places import attribute_route, model_route, stored_at
from quickstudy.plants.keys.records import derives_from
from quickstudy.plants.keys.routes import (
    Argument,
    Attribute,
    BySetter,
    ModelField,
    NamedParameter,
    ResetOption,
    Route,
    needs_constructor,
)
from quickstudy.plants.keys.variables import variables
from quickstudy.plants.keys.writing import private_copy, put
from quickstudy.plants.wrappers import find_in_layers, unwrapped

_STEPS_THAT_SHOW_STATE = 3
_MOST_GUESSES = 8
_LABEL = re.compile(r"(\w+_)?(name|id|label|serial|seed|version)", re.IGNORECASE)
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
            self._adopt(key, route := self._declared_argument(path := parse_path(key)), others)
            if route is not None:
                self._require_no_stale_use(key, read(self._given(path[0]), path[1:]), [], route)
        for key in passed.keys() & named.keys():
            if not same(passed[key], default := named[key].default):
                self._require_no_stale_use(key, default, [], Argument((key,)))
        for key in sorted(passed.keys() - named.keys()):
            if not self._takes_fixed(key):
                others[key] = waiting[key] = passed[key]
                self._change(arguments=_without(self.blueprint.arguments, key))
        # The fixed ones first, since they may decide what the simulator has.
        for key, value in sorted(waiting.items(), key=lambda pair: pair[0] not in others):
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
        with (
            seeded_globals(seed),
            seeded_entropy(),
            closing(HostInstance(blueprint, task)) as instance,
        ):
            yield instance

    @contextmanager
    def plain(self) -> Iterator[HostInstance]:
        with self._blame(self.needed), self.opened() as instance:
            yield instance

    def nominal(self, key: str) -> Any:
        """The simulator's own value."""
        route, value = self.blueprint.route(key), self.blueprint.fixed.get(key, MISSING)
        if value is MISSING and isinstance(route, Argument) and key in self._source.signature[0]:
            value = self._given(key)
        if not is_numeric(value):
            value = self._unvaried(key)._own_value(key, route)
        if not is_numeric(value):
            raise InputError(
                f"Cannot find a number for {self._name}'s own {key}, so it cannot be scaled. "
                f"Give it with --env-arg {key}=VALUE, or give a range such as uniform(1,3)."
            )
        return value

    def parameters(self) -> dict[str, Any]:
        """The numbers that keys can name, with their present values. State is left out."""
        arguments = {name: self._given(name) for name in self._source.signature[0]}
        with self._unvaried().plain() as instance:
            core = unwrapped(instance.env)
            if named := _named_parameters(core):
                own = {k: x for k, x in numbers_in(core).items() if k.isidentifier()}
                return {k: x for k, x in (named | own).items() if is_numeric(x)}
            start(instance)
            before = numbers_in(core)
            start(instance, seed=1)
            _stir(instance)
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

    def _unvaried(self, key: str = "") -> "Router":
        """Its instances get no example of a varied argument, unless they need one."""
        bare = Router(self._name, self.blueprint, {}, self._blame)
        if not self.needed:
            return bare
        with suppress(InputError, RunError), bare.plain():
            return bare
        needed = {k: x for k, x in self.needed.items() if self._given(parse_path(k)[0]) is None}
        return Router(self._name, self.blueprint, _without(needed, key), self._blame)

    def _numbers(self, task: Task | None = None, **changes: Any) -> Numbers:
        """All that an instance holds at the start of an episode."""
        with self.opened(task, **changes) as instance, instance.loans:
            start(instance)
            return numbers_in(unwrapped(instance.env), private=True)

    def _changed_by(self, key: str, route: Route, own: Any) -> list[str]:
        """Given the simulator's own value, a right route changes nothing."""
        routes = {**self.blueprint.routes, key: route}
        return differences(self._numbers, partial(self._numbers, {key: own}, routes=routes))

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
            return Argument(path, declared_settings(self._source.creator, path[0]))
        return None

    def _route(self, key: str, value: Any, may_be_label: bool) -> Route | None:
        path, (named, takes_any) = parse_path(key), self._source.signature
        with self.plain() as instance:
            core = unwrapped(instance.env)
            if key in _named_parameters(core):
                return NamedParameter()
            if path[0] == "reset" and len(path) > 1:
                return self._reset_option(instance, key)
            places, home = along(core, path), stored_at(core, path)
            behind, holder = along(core, home or ()), kept_settings(core, path)
            built = private_copy(places[-1]) if is_numeric(places[-1]) else places[-1]
            before = task_id(built)
            start(instance)
            if built is MISSING:
                places, home = along(core, path), stored_at(core, path)
                behind = along(core, home or ())
            usual = private_copy(x) if is_numeric(x := read(core, path)) else x
            if may_be_label and self._is_label(instance, key, value):
                return None
        present = places[-1] if built is MISSING else built
        if value is MISSING or same(value, present):
            value = np.multiply(present, NUDGE).tolist() if is_numeric(present) else value
        value = NUDGE if value is MISSING else value

        def attribute() -> Any:
            route = attribute_route(self.opened, start, path, places)
            if home is not None:
                stored = attribute_route(self.opened, start, home, behind)
                has_setter = getattr(getattr(type(places[-2]), path[-1], None), "fset", None)
                route = dataclasses.replace(route, also=stored) if has_setter else stored
            self._require_no_stale_use(key, present, places[:-1], route)
            return self._tried(key, route, value, built, usual)

        is_in_model = any(map(is_mujoco_model, places[:-1]))
        if len(path) == 1 and takes_any and self._passes_on(key, value, before, may_be_label):
            if is_numeric(built) and self._lands(key, value):
                with suppress(InputError):
                    return Argument(path, also=attribute())
            return Argument(path)
        if path[1:] and not is_in_model and (path[0] in named or takes_any):
            route = self._inside_argument(key, value, holder, present, may_be_label)
            if route is not None:
                self._require_no_stale_use(key, read(holder, path[1:]), places[:-1], route)
                return route
        if may_be_label and not (is_numeric(present) or isinstance(present, bool | str)):
            return None
        if present is MISSING or callable(present):
            raise self._unknown(key)
        if is_in_model:
            field = model_route(self.opened, start, path, places)
            return self._tried(key, field, value, built, usual)
        return attribute()

    def _is_label(self, instance: HostInstance, key: str, cell: Any) -> bool:
        """Whether a column is named like an attribute that is no parameter."""
        core, path = unwrapped(instance.env), parse_path(key)
        own = read(core, path)
        if _LABEL.fullmatch(key) or _NO_PARAMETER.search(key) or own is MISSING:
            return own is not MISSING or bool(_LABEL.fullmatch(key))
        before = task_id(own)
        if isinstance(own, int):  # it may count episodes
            start(instance)
        _stir(instance)
        if (is_state := task_id(read(core, path)) != before) and is_numeric(cell):
            warn(
                f"The column {key} is taken as a label, since {self._name}'s {key} changes as it "
                f"runs. To start from such a value, use --vary {key}=..."
            )
        return is_state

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
            value *= NUDGE
        with self._blame({**self.needed, key: value}):
            try:
                with self.opened({key: value}, routes=routes) as instance:
                    core = unwrapped(instance.env)
                    result, numbers = task_id(read(core, (key,))), numbers_in(core)
            except Exception as error:
                if needs_sign or (isinstance(error, TypeError | InputError) and key in str(error)):
                    return False
                raise
        if needs_sign and isinstance(value, str) and usual == task_id(MISSING) != result:
            return False  # it takes any name as an attribute
        if result != usual or result == task_id(value):
            return True
        if usual != task_id(MISSING):
            return False
        if needs_sign:
            with self.plain() as instance:
                usual_numbers = numbers_in(unwrapped(instance.env))
            return any(task_id(x) != task_id(numbers.get(k)) for k, x in usual_numbers.items())
        return True

    def _lands(self, key: str, value: Any) -> bool:
        """Whether **kwargs puts it in the attribute of its name, as it is."""
        routes = {**self.blueprint.routes, key: Argument((key,))}
        with self.opened({key: value}, routes=routes) as instance:
            return same(read(unwrapped(instance.env), (key,)), value)

    def _takes_fixed(self, key: str) -> bool:
        """Whether an --env-arg that goes to **kwargs needs no other route."""
        arguments = self.blueprint.arguments
        try:
            with self.opened() as instance:
                kept = read(unwrapped(instance.env), (key,))
            lands = same(kept, arguments[key])
            if not is_numeric(kept) or (lands and (self.blueprint.setter or not np.isscalar(kept))):
                return True
            with self.opened(arguments=_without(arguments, key)) as instance:
                usual = read(unwrapped(instance.env), (key,))
            return same(usual, kept) or usual is MISSING if lands else not same(usual, kept)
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
        bare = given if given is not None else declared_settings(self._source.creator, path[0])
        used = None
        if holder is None and given is None:
            used = used_settings(self._build_once, path)
        if holder is None and used is None:
            route = Argument(path, bare)
            is_known = given is not None or path[0] in self._source.signature[0] or not is_label
            return route if is_known and self._builds(key, route, value) else None
        whole = used if holder is None else holder
        # A few entries are best, if the simulator is seen to fill in the rest by itself.
        few = Argument(path, bare, None, True)
        routes = [few, Argument(path, whole, None, True)]
        if type(whole) is dict:
            routes.insert(holder is not None, Argument(path, bare, whole, True))
        own = read(whole, inside)
        return next((each for each in routes if self._builds(key, each, own, whole)), None)

    def _build_once(self) -> None:
        with self.plain():
            pass

    def _builds(self, key: str, route: Argument, value: Any, like: Any = None) -> bool:
        """With `like`, the value is the one that those settings have, and must change nothing."""
        try:
            with self.opened(
                {key: value}, routes={**self.blueprint.routes, key: route}
            ) as instance:
                kept = kept_settings(unwrapped(instance.env), route.path)
            if like is None:
                return True
            if (
                route.filling is None
                and not same(route.default, like)
                and kept is not None
                and not same(like, kept)
            ):
                return False
            return not self._changed_by(key, route, value)
        except Exception as error:
            reason = str(error).partition(" was raised from")[0]  # Gymnasium's addition
            self._refusals[key] = f" The constructor refused it inside {route.path[0]}: {reason}."
            return False

    def _require_no_stale_use(self, key: str, own: Any, owners: list[Any], route: Route) -> None:
        """`owners` are the objects that the key's path leads through."""
        path, classes = parse_path(key), list[Any](map(type, owners))
        roots = tuple(dict.fromkeys([self._source.creator, *classes]))
        reason = stale_use(roots, last_name(path), own, isinstance(route, Argument))
        if isinstance(route, Attribute) and route.origin is None and not route.in_reset:
            is_hidden = not can_be_watched(classes[0])
            if is_hidden or any(map(derives_from, classes, path)):
                reason = "its constructor cannot be watched, and may work other values out from it"
        if reason:
            raise InputError(
                f"Cannot set {self._name}'s {key}: {reason}, so the simulator would be partly the "
                f"old one. Make {last_name(path)} an argument of the constructor, and work out "
                "there all that follows from it."
            )

    def _tried(
        self, key: str, route: Attribute | ModelField, value: Any, own: Any, usual: Any
    ) -> Route:
        """Set the value, and see whether the constructor reads it and what reset does with it.

        The simulator has `own` there once it is built, and `usual` after a reset.
        """
        was_read, kept = self._kept(key, route, value)
        replaced = same(kept, usual) and put(kept, (), value) is not kept
        if replaced and isinstance(own, float):  # or else reset may only have clipped it
            with suppress(InputError, RunError):
                nearby = (self._kept(key, route, own * x)[1] for x in (NUDGE, 1 / NUDGE))
                replaced = all(same(each, usual) for each in nearby)
        route = _as_found(route, was_read, replaced)
        if isinstance(route, ModelField) or route.origin is None:
            return route
        for each in variables(route.origin.cls, route.name, route.inside):
            if each.is_reused and not (each.is_argument or route.shared or route.in_reset):
                raise InputError(
                    f"Cannot vary {self._name}'s {key}: {each.cls.__name__}'s constructor also "
                    f"uses its variable {each.name}, which would keep its old value. Have it use "
                    f"self.{route.name}, or make that an argument."
                )
        if route.in_reset and route.origin.in_reset is None:
            once = dataclasses.replace(route, goes_on=True)
            kept = self._kept(key, once, value)[1]
            return route if same(kept, usual) or put(kept, (), value) is kept else once

        own = usual if route.in_reset else own
        if is_numeric(own) and (needs_constructor(route) or route.in_reset or route.is_opaque):
            with self._blame({**self.needed, key: own}):
                changed = self._changed_by(key, route, own)
            if changed:
                raise InputError(
                    f"Cannot vary {self._name}'s {key}: even its own value would change "
                    f"{changed[0]}, which is worked out from another form of it. Write a function "
                    f"that takes the value and builds the simulator, and name that."
                )
        return route

    def _kept(self, key: str, route: Attribute | ModelField, value: Any) -> tuple[bool, Any]:
        """Whether the constructor read the value, and what is there after a reset."""
        task, routes = {key: value}, {**self.blueprint.routes, key: route}
        with self._blame({**self.needed, **task}):
            try:
                with self.opened(task, routes=routes) as instance, instance.loans:
                    was_read = any(held.was_read for held in instance.assignment.stand_ins)
                    start(instance)
                    return was_read, private_copy(read(unwrapped(instance.env), route.path))
            except (AttributeError, TypeError, ValueError, LookupError) as error:
                reason = " ".join(str(error).split()).rstrip(".")
                raise InputError(
                    f"Cannot set {self._name}'s {key} to {value!r}: {reason}."
                ) from None

    def _own_value(self, key: str, route: Route) -> Any:
        """What the simulator shows need not be what it takes, so each guess is tried."""
        with self.plain() as instance:
            core, path = unwrapped(instance.env), parse_path(key)
            if isinstance(route, NamedParameter):
                return core.named_parameters()[key]
            if getattr(route, "in_reset", False):
                start(instance)
            shown = read(core, path)
            shown = private_copy(shown) if is_numeric(shown) else MISSING
            if isinstance(route, Attribute | ModelField) and not getattr(route, "goes_on", False):
                return shown
            guesses = [shown]
            if isinstance(route, Argument):
                for whole in (
                    route.default,
                    route.filling,
                    kept_settings(core, path),
                    self._given(path[0]),
                ):
                    *_, owner, own = along([whole], ("0", *path[1:]))
                    guesses = [own, read(type(owner), path[-1:]), *guesses]
        guesses = list({task_id(x): private_copy(x) for x in guesses if is_numeric(x)}.values())
        for guess in islice(self._guesses(key, guesses), _MOST_GUESSES):
            with suppress(Exception):  # if the simulator keeps what it is given, this shows it
                self._numbers({key: np.multiply(guess, NUDGE).tolist()})
            with suppress(Exception):
                if not self._changed_by(key, route, guess):
                    return guess
        return MISSING

    def _guesses(self, key: str, first: list[Any]) -> Iterator[Any]:
        yield from first
        with suppress(Exception):
            usual, name = self._numbers(), parse_path(key)[-1]
            alike = [x for place, x in usual.items() if parse_path(place)[-1].strip("_") == name]
            near: Any = next((x for x in (*first, *alike) if np.isscalar(x) and x), 1.0)
            yield from dict.fromkeys(solutions(usual, lambda x: self._numbers({key: x}), near))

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


def start(instance: HostInstance, seed: int = 0) -> None:
    """Reset it, since some make their parts only then. The trial episodes report a failure."""
    with suppress(Exception), instance.loans:
        if callable(sample_tasks := find_in_layers(instance.env, "sample_tasks")):
            instance.seed(0)
            find_in_layers(instance.env, "reset_task", "set_task")(next(iter(sample_tasks(1))))
            instance.assignment.set_in_place(instance.env, {})
        instance.reset(seed)


def _stir(instance: HostInstance) -> None:
    with suppress(Exception, SystemExit):  # which the trial episodes report
        instance.env.action_space.seed(0)
        for _ in range(_STEPS_THAT_SHOW_STATE):
            instance.step(instance.env.action_space.sample())


def _as_found(route: Any, was_read: bool, replaced: bool) -> Any:
    # Whoever holds a dict or a model may read it without going through the attribute.
    at_source = route.at_source and (was_read or bool(route.inside))
    route = dataclasses.replace(route, at_source=at_source, in_reset=route.in_reset or replaced)
    if also := getattr(route, "also", None):
        return dataclasses.replace(route, also=_as_found(also, was_read, replaced))
    return route


def _named_parameters(core: Any) -> dict[str, Any]:
    """PyTorch's modules have a method of that name too, but none to set them by."""
    return (
        dict(core.named_parameters())
        if hasattr(core, "set_parameters") and hasattr(core, "named_parameters")
        else {}
    )


def _without(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != name}

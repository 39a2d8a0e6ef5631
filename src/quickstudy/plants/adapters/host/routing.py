"""Choose the route by which each key reaches a simulator, by building instances and looking.

`Router.add` is the entry, and `_route` has the order of preference. A key that cannot be shown to
reach all of the simulator is refused.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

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
from quickstudy.plants.keys.copies import constructor_variables, last_name, stale_use
from quickstudy.plants.keys.overrides import is_patchable
from quickstudy.plants.keys.parameters import is_numeric, listed, numbers_in
from quickstudy.plants.keys.paths import MISSING, Path, along, is_mujoco_model, parse_path, read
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
    storage_behind,
    trace_attribute,
    trace_model,
)
from quickstudy.plants.keys.writing import private_copy, put
from quickstudy.plants.wrappers import find_in_layers, unwrapped

_STEPS_THAT_SHOW_STATE = 3
_MOST_GUESSES = 8
_LABEL = re.compile(r"(\w+_)?(name|id|label|serial|seed|version)", re.IGNORECASE)
_NO_PARAMETER = re.compile(r"(_IDX|_INDEX)$|screen_|^max_episode_steps$", re.IGNORECASE)

Blame = Callable[[Task], AbstractContextManager[None]]
R = TypeVar("R", Attribute, ModelField)


class _Site(NamedTuple):
    """What a key's path leads to in an instance that has the simulator's own values."""

    chain: list[Any]  # the objects along the path
    storage: Path | None  # where the value is stored, if a property forwards it
    storage_chain: list[Any]
    built: Any  # the value after the constructor; MISSING if only reset makes it
    after_reset: Any

    @property
    def own(self) -> Any:
        return self.chain[-1] if self.built is MISSING else self.built


class Router:
    """Adds each key's route to a blueprint. `blame` reports an exception as the simulator's."""

    def __init__(self, name: str, blueprint: Blueprint, examples: Task, blame: Blame) -> None:
        build = blueprint.build
        self.blueprint, self._name, self._examples, self._blame = blueprint, name, examples, blame
        self._source = build if isinstance(build, Source) else Source(build, name, None)
        self._declared, self._takes_kwargs = self._source.signature
        self._refusals: dict[str, str] = {}

    @property
    def needed(self) -> Task:
        """An example of each varied argument. Every instance gets them, as they may be required."""
        routes = self.blueprint.routes
        return {k: x for k, x in self._examples.items() if isinstance(routes.get(k), Argument)}

    def add(self, fixed: Task, examples: Task, columns: Task) -> None:
        """Route the keys of --env-arg, of a task, and of a table of conditions.

        An example may be MISSING. A column that names nothing is a label, and gets no route.
        """
        declared = self._declared
        passed = {
            key: value
            for key, value in fixed.items()
            if key in declared or (self._takes_kwargs and key.isidentifier())
        }
        self._change(arguments={**self.blueprint.arguments, **passed})
        others = {key: value for key, value in fixed.items() if key not in passed}
        waiting = {**columns, **examples, **others}
        if self.blueprint.setter is not None:
            routes = dict.fromkeys(waiting, BySetter()) | dict(self.blueprint.routes)
            self._change(routes={key: x for key, x in routes.items() if key not in others})
        for key in waiting.keys() - self.blueprint.routes.keys():
            if argument := self._declared_argument(path := parse_path(key)):
                self._adopt(key, argument, others)
                self._require_no_stale_use(key, read(self._given(path[0]), path[1:]), [], argument)
        for key in passed.keys() & declared.keys():
            if not same(passed[key], default := declared[key].default):
                self._require_no_stale_use(key, default, [], Argument((key,)))
        for key in sorted(passed.keys() - declared.keys()):
            if not self._kwargs_suffice(key):
                others[key] = waiting[key] = passed[key]
                self._change(arguments=_without(self.blueprint.arguments, key))
        # Fixed keys come first, since they may decide which parts the simulator has.
        for key, value in sorted(waiting.items(), key=lambda pair: pair[0] not in others):
            is_routed, may_be_label = key in self.blueprint.routes, key not in {*examples, *others}
            if not is_routed and (route := self._route(key, value, may_be_label)):
                self._adopt(key, route, others)

    def require_arguments(self, task: Task, blueprint: Blueprint | None = None) -> None:
        blueprint = blueprint or self.blueprint
        routes = (blueprint.route(key) for key in [*task, *blueprint.fixed])
        roots = [route.path[0] for route in routes if isinstance(route, Argument)]
        self._source.check_arguments([*blueprint.arguments, *roots])

    @contextmanager
    def opened(
        self, task: Task | None = None, seed: int = 0, **changes: Any
    ) -> Iterator[HostInstance]:
        """A seeded instance, with `changes` to the blueprint. The caller handles its exceptions."""
        blueprint = replace(self.blueprint, **changes)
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
        """An instance with no varied attributes. Its exceptions are reported as the simulator's."""
        with self._blame(self.needed), self.opened() as instance:
            yield instance

    def nominal(self, key: str) -> Any:
        """The simulator's own value of a key, which `scale` multiplies."""
        route, value = self.blueprint.route(key), self.blueprint.fixed.get(key, MISSING)
        if value is MISSING and isinstance(route, Argument) and key in self._declared:
            value = self._given(key)
        if not is_numeric(value):
            value = self._unvaried(key)._search_nominal(key, route)
        if not is_numeric(value):
            raise InputError(
                f"Cannot find a number for {self._name}'s own {key}, so it cannot be scaled. "
                f"Give it with --env-arg {key}=VALUE, or give a range such as uniform(1,3)."
            )
        return value

    def parameters(self) -> dict[str, Any]:
        """The numbers that keys can name, with their present values. State is left out."""
        arguments = {name: self._given(name) for name in self._declared}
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
        return dict.fromkeys(self._declared) | self.parameters()

    def _change(self, **changes: Any) -> None:
        self.blueprint = replace(self.blueprint, **changes)

    def _adopt(self, key: str, route: Route, fixed: Task) -> None:
        self.blueprint = self.blueprint.with_route(key, route)
        if key in fixed:
            self._change(fixed={**self.blueprint.fixed, key: fixed[key]})

    def _given(self, name: str) -> Any:
        """The value that the constructor gets for an argument, or None."""
        found = self._declared.get(name) or self._source.inherited_argument(name)
        default = None if found is None or found.default is found.empty else found.default
        return self.blueprint.arguments.get(name, default)

    def _trying(self, key: str, route: Route, value: Any) -> AbstractContextManager[HostInstance]:
        """An instance that gets the value along a candidate route."""
        return self.opened({key: value}, routes={**self.blueprint.routes, key: route})

    def _side_effects(self, key: str, route: Route, own: Any) -> list[str]:
        """The numbers that change when the route carries the simulator's own value: none should."""
        return differences(
            lambda: _snapshot(self.opened()), lambda: _snapshot(self._trying(key, route, own))
        )

    # Choosing a route

    def _declared_argument(self, path: Path) -> Argument | None:
        """The route, if the constructor's signature settles it without an instance."""
        declared, whole = self._declared.get(path[0]), self._given(path[0])
        if len(path) == 1:
            return Argument(path, is_declared=True) if declared else None
        if whole is None:
            if declared and declared.default is inspect.Parameter.empty:
                return Argument(path, declared_settings(self._source.creator, path[0]))
            return None
        chain = along(whole, path[1:])
        is_plain = chain[-1] is not MISSING and not any(map(is_mujoco_model, chain))
        return Argument(path, whole, is_declared=True) if is_plain else None

    def _route(self, key: str, value: Any, may_be_label: bool) -> Route | None:
        """The route of a key that the signature does not declare. None for a label."""
        path = parse_path(key)
        with self.plain() as instance:
            core = unwrapped(instance.env)
            if key in _named_parameters(core):
                return NamedParameter()
            if path[0] == "reset" and len(path) > 1:
                return self._reset_option(instance, key)
            settings, own_id = kept_settings(core, path), task_id(read(core, path))
            site = _site(instance, path)
            if may_be_label and self._is_label(instance, key, value):
                return None
        own, owners = site.own, site.chain[:-1]
        # Only a value that differs from the simulator's own shows where it goes.
        if (value is MISSING or same(value, own)) and is_numeric(own):
            value = np.multiply(own, NUDGE).tolist()
        value = NUDGE if value is MISSING else value

        if not path[1:] and self._takes_kwargs and self._is_kwarg(key, value, own_id, may_be_label):
            route = Argument(path)
            if is_numeric(site.built) and self._is_stored_unchanged(key, route, value):
                with suppress(InputError):
                    return replace(route, also=self._attribute(key, value, site))
            return route
        is_in_model = any(map(is_mujoco_model, owners))
        if path[1:] and not is_in_model and (path[0] in self._declared or self._takes_kwargs):
            inner = self._inside_argument(key, value, settings, own, may_be_label)
            if inner is not None:
                self._require_no_stale_use(key, read(settings, path[1:]), owners, inner)
                return inner
        if may_be_label and not (is_numeric(own) or isinstance(own, bool | str)):
            return None
        if own is MISSING or callable(own):
            raise self._unknown(key)
        if is_in_model:
            return self._find_timing(
                key, trace_model(self.opened, start, path, site.chain), value, site
            )
        return self._attribute(key, value, site)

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

    def _unknown(self, key: str) -> InputError:
        parameters = self.parameters()
        last = parse_path(key)[-1].lower()
        alike = [name for name in parameters if parse_path(name)[-1].lower() == last]
        known = [*self._declared, *parameters]
        hint = f" Did you mean {alike[0]}?" if alike else suggestion(key, known)
        return InputError(
            f"{key!r} is neither a constructor argument nor an attribute of {self._name}."
            + (hint or " Name one of those, or a path such as config.drag.")
            + self._refusals.get(key, "")
            + listed(parameters, key)
        )

    # Arguments that the signature does not show

    def _is_kwarg(self, key: str, value: Any, own_id: int, may_be_label: bool) -> bool:
        """Whether **kwargs takes the key, and neither rejects it nor is seen to ignore it.

        `own_id` is the id of the attribute of that name. A possible label must show an effect.
        """
        if may_be_label and isinstance(value, float):  # a measured value may equal the default
            value *= NUDGE
        with self._blame({**self.needed, key: value}):
            try:
                with self._trying(key, Argument((key,)), value) as instance:
                    core = unwrapped(instance.env)
                    new_id, numbers = task_id(read(core, (key,))), numbers_in(core)
            except Exception as error:
                is_rejected = isinstance(error, TypeError | InputError) and key in str(error)
                if may_be_label or is_rejected:
                    return False
                raise
        has_attribute = own_id != task_id(MISSING)
        if new_id != own_id:
            # A constructor that stores any keyword as an attribute would store a label too.
            return has_attribute or not (may_be_label and isinstance(value, str))
        if has_attribute:
            return new_id == task_id(value)
        if not may_be_label:
            return True
        with self.plain() as instance:
            usual = numbers_in(unwrapped(instance.env))
        return any(not same(x, numbers.get(name)) for name, x in usual.items())

    def _is_stored_unchanged(self, key: str, route: Argument, value: Any) -> bool:
        with self._trying(key, route, value) as instance:
            return same(read(unwrapped(instance.env), (key,)), value)

    def _kwargs_suffice(self, key: str) -> bool:
        """Whether an --env-arg that goes to **kwargs needs no other route.

        It needs one if the attribute of its name ignores it. It also does if that attribute is
        overwritten with it, since other values may already have been derived from the default.
        """
        arguments = self.blueprint.arguments
        try:
            with self.opened() as instance:
                stored = read(unwrapped(instance.env), (key,))
            if not is_numeric(stored):
                return True
            is_unchanged = same(stored, arguments[key])
            if is_unchanged and (self.blueprint.setter or not np.isscalar(stored)):
                return True
            with self.opened(arguments=_without(arguments, key)) as instance:
                default = read(unwrapped(instance.env), (key,))
            if is_unchanged:
                return default is MISSING or same(default, stored)
            return not same(default, stored)
        except Exception as error:  # other errors are reported when the simulator is next built
            return not (isinstance(error, TypeError) and f"keyword argument {key!r}" in str(error))

    def _inside_argument(
        self, key: str, value: Any, settings: Any, own: Any, may_be_label: bool
    ) -> Argument | None:
        """The route into an argument that lacks the place: it is None, or a partial dict.

        `settings` is the record that the simulator stores for that argument, if it stores one.
        """
        path = parse_path(key)
        given = self._given(path[0])
        if given is not None and not isinstance(given, Mapping):
            return None
        if settings is None and own is not MISSING:
            return None  # the attribute is a part of the simulator, and takes an Attribute route
        bare = given if given is not None else declared_settings(self._source.creator, path[0])
        whole = settings
        if settings is None and given is None:
            whole = used_settings(self._build_once, path)
        if whole is None:
            route = Argument(path, bare)
            is_known = given is not None or path[0] in self._declared or not may_be_label
            return route if is_known and self._accepts(key, route, value) else None
        # Prefer to pass the key alone, if the simulator is seen to fill in the rest by itself.
        routes = [Argument(path, bare, is_declared=True), Argument(path, whole, is_declared=True)]
        if type(whole) is dict:
            routes.insert(settings is not None, Argument(path, bare, whole, is_declared=True))
        default = read(whole, path[1:])
        return next((each for each in routes if self._accepts(key, each, default, whole)), None)

    def _build_once(self) -> None:
        with self.plain():
            pass

    def _accepts(self, key: str, route: Argument, value: Any, defaults: Any = None) -> bool:
        """Whether the simulator builds. A value from its `defaults` must also change nothing."""
        try:
            with self._trying(key, route, value) as instance:
                stored = kept_settings(unwrapped(instance.env), route.path)
            if defaults is None:
                return True
            is_partial = route.fallback is None and not same(route.default, defaults)
            if is_partial and stored is not None and not same(defaults, stored):
                return False
            return not self._side_effects(key, route, value)
        except Exception as error:
            reason = str(error).partition(" was raised from")[0]  # which Gymnasium appends
            self._refusals[key] = f" The constructor refused it inside {route.path[0]}: {reason}."
            return False

    # Attributes

    def _attribute(self, key: str, value: Any, site: _Site) -> Attribute:
        """Trace the route to an attribute, and refuse it if a derived value would not follow."""
        path, owners = parse_path(key), site.chain[:-1]
        route = trace_attribute(self.opened, start, path, site.chain)
        if site.storage is not None:
            stored = trace_attribute(self.opened, start, site.storage, site.storage_chain)
            has_setter = getattr(getattr(type(owners[-1]), path[-1], None), "fset", None)
            route = replace(route, also=stored) if has_setter else stored
        self._require_no_stale_use(key, site.own, owners, route)
        route = self._find_timing(key, route, value, site)
        if route.origin is None:
            return route
        for each in constructor_variables(route.origin.cls, route.name, route.inside):
            if each.is_reused and not (each.is_argument or route.shared or route.in_reset):
                raise InputError(
                    f"Cannot vary {self._name}'s {key}: {each.cls.__name__}'s constructor also "
                    f"uses its variable {each.name}, which would keep its old value. Have it use "
                    f"self.{route.name}, or make that an argument."
                )
        if route.in_reset and route.origin.in_reset is None:
            # See whether reset changes the value further after its first assignment.
            once = replace(route, reset_modifies=True)
            _, kept = self._after_reset(key, once, value)
            return route if same(kept, site.after_reset) or _holds(kept, value) else once

        own = site.after_reset if route.in_reset else site.built
        if is_numeric(own) and (needs_constructor(route) or route.in_reset or route.is_opaque):
            with self._blame({**self.needed, key: own}):
                changed = self._side_effects(key, route, own)
            if changed:
                raise InputError(
                    f"Cannot vary {self._name}'s {key}: even its own value would change "
                    f"{changed[0]}, which is worked out from another form of it. Write a function "
                    f"that takes the value and builds the simulator, and name that."
                )
        return route

    def _require_no_stale_use(self, key: str, own: Any, owners: list[Any], route: Route) -> None:
        """`owners` are the objects that the key's path leads through."""
        path, classes = parse_path(key), list[Any](map(type, owners))
        roots = tuple(dict.fromkeys([self._source.creator, *classes]))
        reason = stale_use(roots, last_name(path), own, isinstance(route, Argument))
        is_unseen = isinstance(route, Attribute) and route.origin is None and not route.in_reset
        if is_unseen and (not is_patchable(classes[0]) or any(map(derives_from, classes, path))):
            reason = "its constructor cannot be watched, and may work other values out from it"
        if reason:
            raise InputError(
                f"Cannot set {self._name}'s {key}: {reason}, so the simulator would be partly the "
                f"old one. Make {last_name(path)} an argument of the constructor, and work out "
                "there all that follows from it."
            )

    def _find_timing(self, key: str, route: R, value: Any, site: _Site) -> R:
        """Set the value, to learn whether the constructor reads it and reset overwrites it."""
        was_read, kept = self._after_reset(key, route, value)
        is_overwritten = same(kept, site.after_reset) and not _holds(kept, value)
        if is_overwritten and isinstance(site.built, float):  # reset may only have clipped it
            with suppress(InputError, RunError):
                is_overwritten = all(
                    same(self._after_reset(key, route, site.built * factor)[1], site.after_reset)
                    for factor in (NUDGE, 1 / NUDGE)
                )
        return _with_timing(route, was_read, is_overwritten)

    def _after_reset(self, key: str, route: Attribute | ModelField, value: Any) -> tuple[bool, Any]:
        """Whether the constructor read the value, and what is in its place after a reset."""
        with self._blame({**self.needed, key: value}):
            try:
                with self._trying(key, route, value) as instance, instance.loans:
                    was_read = any(each.was_read for each in instance.assignment.overrides)
                    start(instance)
                    return was_read, private_copy(read(unwrapped(instance.env), route.path))
            except (AttributeError, TypeError, ValueError, LookupError) as error:
                reason = " ".join(str(error).split()).rstrip(".")
                raise InputError(
                    f"Cannot set {self._name}'s {key} to {value!r}: {reason}."
                ) from None

    # The simulator's own values

    def _unvaried(self, key: str = "") -> "Router":
        """A router whose instances keep their defaults, but for arguments that they require."""
        bare = Router(self._name, self.blueprint, {}, self._blame)
        if not self.needed:
            return bare
        with suppress(InputError, RunError), bare.plain():
            return bare
        needed = {k: x for k, x in self.needed.items() if self._given(parse_path(k)[0]) is None}
        return Router(self._name, self.blueprint, _without(needed, key), self._blame)

    def _search_nominal(self, key: str, route: Route) -> Any:
        """The value that changes nothing when it is given, or MISSING.

        It need not be the stored one: a constructor may take grams and store kilograms.
        """
        with self.plain() as instance:
            core, path = unwrapped(instance.env), parse_path(key)
            if isinstance(route, NamedParameter):
                return core.named_parameters()[key]
            if getattr(route, "in_reset", False):
                start(instance)
            guesses = [_copy_if_numeric(read(core, path))]
            is_direct = isinstance(route, Attribute | ModelField)
            if is_direct and not getattr(route, "reset_modifies", False):
                return guesses[0]
            if isinstance(route, Argument):
                stored = kept_settings(core, path)
                for whole in (route.default, route.fallback, stored, self._given(path[0])):
                    *_, owner, own = along([whole], ("0", *path[1:]))
                    guesses = [own, read(type(owner), path[-1:]), *guesses]
        guesses = list({task_id(x): private_copy(x) for x in guesses if is_numeric(x)}.values())
        for guess in islice(self._guesses(key, guesses), _MOST_GUESSES):
            # A simulator that keeps the last value given as its default must fail the next test.
            with suppress(Exception):
                _snapshot(self.opened({key: np.multiply(guess, NUDGE).tolist()}))
            with suppress(Exception):
                if not self._side_effects(key, route, guess):
                    return guess
        return MISSING

    def _guesses(self, key: str, first: list[Any]) -> Iterator[Any]:
        """`first`, and then the values that a linear conversion would map to the stored numbers."""
        yield from first
        with suppress(Exception):
            usual, name = _snapshot(self.opened()), parse_path(key)[-1]
            alike = [x for place, x in usual.items() if parse_path(place)[-1].strip("_") == name]
            near: Any = next((x for x in (*first, *alike) if np.isscalar(x) and x), 1.0)
            found = solutions(usual, lambda x: _snapshot(self.opened({key: x})), near)
            yield from dict.fromkeys(found)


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


def _site(instance: HostInstance, path: Path) -> _Site:
    """Look along the path before and after a reset."""
    core = unwrapped(instance.env)
    chain, storage = along(core, path), storage_behind(core, path)
    storage_chain, built = along(core, storage or ()), _copy_if_numeric(chain[-1])
    start(instance)
    if built is MISSING:
        chain, storage = along(core, path), storage_behind(core, path)
        storage_chain = along(core, storage or ())
    return _Site(chain, storage, storage_chain, built, _copy_if_numeric(read(core, path)))


def _snapshot(opened: AbstractContextManager[HostInstance]) -> Numbers:
    """All the numbers that an instance holds at the start of an episode."""
    with opened as instance, instance.loans:
        start(instance)
        return numbers_in(unwrapped(instance.env), private=True)


def _with_timing(route: Any, was_read: bool, is_overwritten: bool) -> Any:
    # Code that holds a dict or a model may read it without going through the attribute.
    at_source = route.at_source and (was_read or bool(route.inside))
    route = replace(route, at_source=at_source, in_reset=route.in_reset or is_overwritten)
    if also := getattr(route, "also", None):
        return replace(route, also=_with_timing(also, was_read, is_overwritten))
    return route


def _holds(stored: Any, value: Any) -> bool:
    """Whether writing the value would change nothing. One number may fill an array."""
    return put(stored, (), value) is stored


def _copy_if_numeric(value: Any) -> Any:
    return private_copy(value) if is_numeric(value) else value


def _named_parameters(core: Any) -> dict[str, Any]:
    """PyTorch's modules have `named_parameters` too, but no `set_parameters`."""
    has_both = hasattr(core, "set_parameters") and hasattr(core, "named_parameters")
    return dict(core.named_parameters()) if has_both else {}


def _without(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != name}

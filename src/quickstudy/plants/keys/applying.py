"""Take a task's values to a simulator, each along its key's route."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from quickstudy.plants.keys import models
from quickstudy.plants.keys.constants import dependents, derived_constants
from quickstudy.plants.keys.copies import constructor_variables
from quickstudy.plants.keys.overrides import Override, collecting, patched
from quickstudy.plants.keys.paths import MISSING, Path, is_mujoco_model, read
from quickstudy.plants.keys.routes import (
    Argument,
    Attribute,
    ModelField,
    NamedParameter,
    ResetOption,
    Route,
)
from quickstudy.plants.keys.writing import Loans, private_copy, put
from quickstudy.plants.wrappers import unwrapped

R = TypeVar("R", Attribute, ModelField)
Attributes = list[tuple[Attribute, Any]]
Editors = dict[Path, models.ModelEditor]


class Assignment:
    """A task's values, with a method for each moment at which some of them reach the simulator.

    The order is `arguments`, `constructing`, `set_in_place`, and then `reset_options` and
    `resetting` for each episode. Call them within `with loans`.
    """

    def __init__(
        self, routes: Mapping[str, Route], values: Mapping[str, Any], loans: Loans
    ) -> None:
        self._routes, self._loans = routes, loans
        self._pairs = [(routes[key], value) for key, value in values.items()]
        for route, value in self._pairs:  # the loop also visits what it appends
            if also := getattr(route, "also", None):
                self._pairs.append((also, value))
        self._named = {k: x for k, x in values.items() if isinstance(routes[k], NamedParameter)}
        self._attributes = list(map(_with_derived_constants, self._by_owner(Attribute)))
        self._models = self._by_owner(ModelField)
        self.overrides: list[Override] = []  # they record what the constructor has read
        self.acts_in_reset = any(getattr(route, "in_reset", False) for route, _ in self._pairs)
        self.may_lend = any(getattr(route, "shared", False) for route, _ in self._pairs)

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(given)
        pairs = [(route, value) for route, value in self._pairs if isinstance(route, Argument)]
        for route, value in sorted(pairs, key=lambda pair: len(pair[0].path)):
            name, inside = route.path[0], route.path[1:]
            if inside:
                whole = route.default if arguments.get(name) is None else arguments[name]
                if isinstance(whole, dict) and isinstance(route.fallback, dict):
                    whole = {**route.fallback, **whole}
                value = put(private_copy(whole), inside, value, loans=self._loans, as_argument=True)
            arguments[name] = value
        return arguments

    def reset_options(self) -> dict[str, Any]:
        """A new dict for each call, since a reset may pop its entries."""
        options: dict[str, Any] = {}
        for route, value in self._pairs:
            if isinstance(route, ResetOption):
                put(options, route.path, value, as_argument=True)
        return options

    @contextmanager
    def constructing(self) -> Iterator[None]:
        for route, value in itertools.chain(*self._attributes):
            if route.through_class and route.origin:
                put(route.origin.cls, (route.name, *route.inside), value, loans=self._loans)
        with ExitStack() as stack:
            for group in self._attributes:
                origin = group[0][0].origin
                if origin and any(route.at_source for route, _ in group):
                    made: list[Any] = []
                    is_target = partial(_is_nth, made, origin.in_constructor)
                    self.overrides += self._override(stack, origin.cls, group, is_target)
                    stack.enter_context(collecting(origin.cls, made))
            self._edit_on_loading(stack, lambda route: route.at_source)
            yield

    @contextmanager
    def resetting(self, env: Any, editors: Editors) -> Iterator[None]:
        with ExitStack() as stack:
            for group in self._attributes:
                first = group[0][0]
                if first.origin and (pairs := [pair for pair in group if pair[0].in_reset]):
                    cls, index = first.origin.cls, first.origin.in_reset
                    made = [read(unwrapped(env), first.owner)] if index is None else []
                    is_target = partial(_is_nth, made, index or 0)
                    self._override(stack, cls, pairs, is_target, in_reset=True)
                    if index is not None:
                        stack.enter_context(collecting(cls, made))
            self._edit_on_loading(stack, lambda route: route.in_reset)
            yield
        self.set_in_place(env, editors, after_reset=True)

    def set_in_place(self, env: Any, editors: Editors, after_reset: bool = False) -> None:
        core = unwrapped(env)
        if self._named and not after_reset:
            core.set_parameters(self._named)
        for route, value in itertools.chain(*self._attributes):
            not_yet_there = route.in_reset and read(core, route.path) is MISSING
            is_due = not after_reset or (route.in_reset and not route.reset_modifies)
            if is_due and not not_yet_there:
                owner = read(core, route.owner)
                own = read(owner, (route.name,))
                if (new := self._put(route, value, own)) is not own:
                    setattr(owner, route.name, new)
        for group in self._models:
            first = group[0][0]
            model = read(core, first.owner)
            if is_mujoco_model(model) and (first.in_reset or not after_reset):
                if first.owner not in editors or editors[first.owner].model is not model:
                    editors[first.owner] = models.ModelEditor(model, first.stated_inertias)
                editors[first.owner].set(_not_compiled_in(group))

    def undoing(self, env: Any) -> "Assignment":
        """An assignment that restores the present values, where they may outlive the instance."""
        values = {}
        for key, route in self._routes.items():
            if isinstance(route, Attribute | ModelField) and route.may_outlive:
                values[key] = read(unwrapped(env), route.path)
        known = {key: private_copy(x) for key, x in values.items() if x is not MISSING}
        return Assignment(self._routes, known, self._loans)

    def _override(
        self, stack: ExitStack, cls: type, group: Attributes, is_target: Any, in_reset: bool = False
    ) -> list[Override]:
        """Override each attribute, and any constructor argument that is stored in it."""
        overrides = []
        for route, value in group:
            substitute = partial(self._put_if_there, route, value)
            once = in_reset and route.reset_modifies
            overrides.append(override := Override(cls, route.name, is_target, substitute, once))
            stack.enter_context(patched(cls, route.name, override))
            for each in constructor_variables(cls, route.name, route.inside):
                if each.is_argument and (each.is_reused or not route.inside):
                    construct = override.on_argument(vars(each.cls)["__init__"], each.name)
                    stack.enter_context(patched(each.cls, "__init__", construct))
        return overrides

    def _put_if_there(self, route: Attribute, value: Any, own: Any) -> Any:
        is_there = read(own, route.inside) is not MISSING  # a dict may still be being filled
        return self._put(route, value, own) if is_there else own

    def _put(self, route: Attribute, value: Any, own: Any) -> Any:
        loans = self._loans if route.shared else None
        return put(own, route.inside, value, loans=loans, shared=route.shared)

    def _by_owner(self, kind: type[R]) -> list[list[tuple[R, Any]]]:
        groups = defaultdict(list)
        # Set a property before its storage, and a whole array before its entries.
        pairs = [(route, value) for route, value in self._pairs if isinstance(route, kind)]
        for route, value in sorted(
            pairs, key=lambda pair: (len(pair[0].owner), len(pair[0].inside))
        ):
            groups[route.owner].append((route, value))
        return list(groups.values())

    def _edit_on_loading(self, stack: ExitStack, wanted: Callable[[ModelField], bool]) -> None:
        groups = {g[0][0].load_index: g for g in self._models if any(wanted(x) for x, _ in g)}
        indices = itertools.count()

        def load(load_model: Callable[[], Any], load_spec: Callable[[], Any]) -> Any:
            if (group := groups.get(next(indices))) is None:
                return load_model()
            geometry = {r.inside: value for r, value in group if models.is_geometry(r.inside)}
            model = models.recompiled(load_spec(), geometry) if geometry else load_model()
            models.ModelEditor(model, group[0][0].stated_inertias).set(_not_compiled_in(group))
            return model

        if groups:
            stack.enter_context(models.intercepting_loads(load))


def _with_derived_constants(group: Attributes) -> Attributes:
    """Add the class constants that follow from one object's keys, as attributes of that object."""
    first = group[0][0]
    if first.origin is None:
        return group
    constants: dict[str, Any] = {}
    has_formulas = any(dependents(first.origin.cls, route.name) for route, _ in group)
    for route, value in group:
        own = constants.get(route.name, getattr(first.origin.cls, route.name, MISSING))
        is_there = read(own, route.inside) is not MISSING and not hasattr(type(own), "__get__")
        if is_there and has_formulas and not route.through_class:
            with (loans := Loans()):
                constants[route.name] = put(own, route.inside, value, loans=loans)
    derived = derived_constants(first.origin.cls, constants) if constants else {}
    in_reset = any(route.in_reset for route, _ in group)
    like = Attribute(first.owner, "", origin=first.origin, in_reset=in_reset)
    return group + [(replace(like, name=name), value) for name, value in derived.items()]


def _is_nth(made: list[Any], index: int | None, candidate: Any) -> bool:
    return index is not None and index < len(made) and made[index] is candidate


def _not_compiled_in(group: list[tuple[ModelField, Any]]) -> dict[Path, Any]:
    return {
        route.inside: value
        for route, value in group
        if route.load_index is None or not models.is_geometry(route.inside)
    }

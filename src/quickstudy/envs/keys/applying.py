"""Take a task's values to a simulator, each along its key's route."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from quickstudy.envs.keys import models
from quickstudy.envs.keys.constants import derived_constants
from quickstudy.envs.keys.holding import Held, patched, watching
from quickstudy.envs.keys.paths import MISSING, Path, is_mujoco_model, private_copy, put, read
from quickstudy.envs.keys.routes import (
    Argument,
    Attribute,
    ModelField,
    NamedParameter,
    ResetOption,
    Route,
)
from quickstudy.envs.wrappers import unwrapped

R = TypeVar("R", Attribute, ModelField)
Attributes = list[tuple[Attribute, Any]]
Editors = dict[Path, models.ModelEditor]


class Assignment:
    """Each method is a moment in a simulator's life at which some of the values can reach it."""

    def __init__(self, routes: Mapping[str, Route], values: Mapping[str, Any]) -> None:
        self._routes = routes
        self._pairs = [(routes[key], value) for key, value in values.items()]
        self._named = {k: x for k, x in values.items() if isinstance(routes[k], NamedParameter)}
        self._attributes = list(map(with_derived_constants, self._by_owner(Attribute)))
        self._models = self._by_owner(ModelField)
        self.stand_ins: list[Held] = []  # which tell what the constructor has read
        self.acts_in_reset = any(getattr(route, "in_reset", False) for route, _ in self._pairs)

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(given)
        pairs = [(route, value) for route, value in self._pairs if isinstance(route, Argument)]
        for route, value in sorted(pairs, key=lambda pair: len(pair[0].path)):
            name, inside = route.path[0], route.path[1:]
            if inside:
                whole = route.default if arguments.get(name) is None else arguments[name]
                if isinstance(whole, dict) and isinstance(route.filling, dict):
                    whole = {**route.filling, **whole}
                value = put(private_copy(whole), inside, value, copying=True, adding=True)
            arguments[name] = value
        return arguments

    def reset_options(self) -> dict[str, Any]:
        """Made anew for each call, since a reset may empty them."""
        options: dict[str, Any] = {}
        for route, value in self._pairs:
            if isinstance(route, ResetOption):
                put(options, route.path, value, adding=True)
        return options

    @contextmanager
    def constructing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for group in self._attributes:
                origin = group[0][0].origin
                if origin and any(route.at_source for route, _ in group):
                    made = stack.enter_context(watching(origin.cls))
                    meant = partial(_is_nth, made, origin.in_constructor)
                    self.stand_ins += stack.enter_context(holding(origin.cls, group, meant))
            self._edit_on_loading(stack, lambda route: route.at_source)
            yield

    @contextmanager
    def resetting(self, env: Any, editors: Editors) -> Iterator[None]:
        with ExitStack() as stack:
            for group in self._attributes:
                first = group[0][0]
                if first.origin and (held := [pair for pair in group if pair[0].in_reset]):
                    cls, number = first.origin.cls, first.origin.in_reset
                    made = [read(unwrapped(env), first.owner)]
                    if number is not None:
                        made = stack.enter_context(watching(cls))
                    stack.enter_context(holding(cls, held, partial(_is_nth, made, number or 0)))
            self._edit_on_loading(stack, lambda route: route.in_reset)
            yield
        self.set_in_place(env, editors, after_reset=True)

    def set_in_place(self, env: Any, editors: Editors, after_reset: bool = False) -> None:
        core = unwrapped(env)
        if self._named and not after_reset:
            core.set_parameters(self._named)
        for route, value in itertools.chain(*self._attributes):
            not_yet_there = route.in_reset and read(core, route.path) is MISSING
            if (route.in_reset or not after_reset) and not not_yet_there:
                _write(read(core, route.owner), route, value)
        for group in self._models:
            first = group[0][0]
            model = read(core, first.owner)
            if is_mujoco_model(model) and (first.in_reset or not after_reset):
                if first.owner not in editors or editors[first.owner].model is not model:
                    editors[first.owner] = models.ModelEditor(model, first.stated_inertias)
                editors[first.owner].set(_not_compiled_in(group))

    def undoing(self, env: Any) -> "Assignment":
        """What would put the present values back, where the object may outlive the instance."""
        values = {}
        for key, route in self._routes.items():
            if isinstance(route, Attribute | ModelField) and route.is_of_unknown_origin:
                values[key] = read(unwrapped(env), route.path)
        known = {key: private_copy(x) for key, x in values.items() if x is not MISSING}
        return Assignment(self._routes, known)

    def _by_owner(self, kind: type[R]) -> list[list[tuple[R, Any]]]:
        groups = defaultdict(list)
        # A whole array first, and then its entries.
        pairs = [(route, value) for route, value in self._pairs if isinstance(route, kind)]
        for route, value in sorted(pairs, key=lambda pair: len(pair[0].inside)):
            groups[route.owner].append((route, value))
        return list(groups.values())

    def _edit_on_loading(self, stack: ExitStack, wanted: Callable[[ModelField], bool]) -> None:
        groups = {g[0][0].loaded: g for g in self._models if any(wanted(route) for route, _ in g)}
        numbers = itertools.count()

        def load(usual: Callable[[], Any], spec: Callable[[], Any]) -> Any:
            if (group := groups.get(next(numbers))) is None:
                return usual()
            geometry = {r.inside: value for r, value in group if models.is_geometry(r.inside)}
            model = models.recompiled(spec(), geometry) if geometry else usual()
            models.ModelEditor(model, group[0][0].stated_inertias).set(_not_compiled_in(group))
            return model

        if groups:
            stack.enter_context(models.loading(load))


def with_derived_constants(group: Attributes) -> Attributes:
    first = group[0][0]
    if first.origin is None:
        return group
    constants: dict[str, Any] = {}
    for route, value in group:
        usual = constants.get(route.name, getattr(first.origin.cls, route.name, MISSING))
        if read(usual, route.inside) is not MISSING and not hasattr(usual, "__get__"):
            constants[route.name] = put(usual, route.inside, value, copying=True)
    derived = derived_constants(first.origin.cls, constants) if constants else {}
    in_reset = any(route.in_reset for route, _ in group)
    like = replace(first, inside=(), backing=None, in_reset=in_reset)
    return group + [(replace(like, name=name), value) for name, value in derived.items()]


@contextmanager
def holding(cls: type, group: Attributes, meant: Callable[[Any], bool]) -> Iterator[list[Held]]:
    with ExitStack() as stack:
        stand_ins = []
        for route, value in group:
            for name in filter(None, (route.name, route.backing)):
                stand_ins.append(Held(cls, name, meant, partial(_imposed, route, value)))
                stack.enter_context(patched(cls, name, stand_ins[-1]))
        yield stand_ins


def _imposed(route: Attribute, value: Any, own: Any) -> Any:
    if read(own, route.inside) is MISSING:  # a dict that is still being filled
        return own
    return put(own, route.inside, value, copying=route.shared)


def _write(owner: Any, route: Attribute, value: Any) -> None:
    own = read(owner, (route.name,))
    new = put(own, route.inside, value, copying=route.shared)
    if new is not own:
        setattr(owner, route.name, new)


def _is_nth(made: list[Any], number: int | None, candidate: Any) -> bool:
    return number is not None and number < len(made) and made[number] is candidate


def _not_compiled_in(group: list[tuple[ModelField, Any]]) -> dict[Path, Any]:
    return {
        route.inside: value
        for route, value in group
        if route.loaded is None or not models.is_geometry(route.inside)
    }

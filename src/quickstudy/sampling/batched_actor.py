"""Run an actor that was written for one slot over a block of them, compiled or in Python."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Actor
from quickstudy.core.types import InfoShapes, PerTask, Step

Info = Mapping[str, Any]
Stop = dict[str, list[Any]]  # where a collection by rows stopped: its "slots" and its "memory"


class Player(Protocol):
    """Plays one slot."""

    def act(self, obs: np.ndarray, first: bool, info: Info) -> np.ndarray:
        """From a flat observation to an action as a policy gives it."""

    def observe(self, reward: float, done: bool) -> None: ...


class PythonActor:
    """An actor that cannot be compiled, such as a user's PID. Not for Ray, nor for rows."""

    @property
    def info_shapes(self) -> InfoShapes:
        """The fields of `info` that its players are given."""
        return ()

    def player(self, seed: int = 0) -> Player:
        """`seed` is the slot's own, for an actor that explores."""
        raise NotImplementedError

    def initial_memory(self) -> None:
        return None


class Players:
    """The players of one wave. Unlike a compiled actor, none is ever called on padding."""

    def __init__(self, actor: PythonActor, streams: Any, action: Any) -> None:
        """`action` is the shape and the dtype of one slot's action."""
        self._actor, self._shape, self._action = actor, streams.shape[:2], action
        self._seeds = np.asarray(streams)[..., 0].ravel().tolist()
        self._players: dict[int, Player] = {}
        self._acted: list[int] = []

    def act(self, step: Step) -> np.ndarray:
        """`step` has one axis of slots."""
        self.observe(step)
        self._acted = np.flatnonzero(step.active).tolist()
        activity.advance(len(self._acted))
        actions = np.zeros((len(step.active), *self._action[0]), self._action[1])
        for slot in self._acted:
            if slot not in self._players:
                self._players[slot] = self._actor.player(self._seeds[slot])
            info = {name: step.info[name][slot] for name, _ in self._actor.info_shapes}
            actions[slot] = self._players[slot].act(step.obs[slot], bool(step.first[slot]), info)
        return actions.reshape(*self._shape, -1)

    def observe(self, step: Step) -> None:
        for slot in self._acted:
            done = bool(step.terminated[slot] or step.truncated[slot])
            self._players[slot].observe(float(step.reward[slot]), done)
        self._acted = []


def is_per_task(node: Any) -> bool:
    return isinstance(node, PerTask)


class ActorForm(NamedTuple):
    """An actor without its arrays. Passing those as a flat list makes a compiled call cheap."""

    structure: Any
    constants: tuple[Any, ...]  # the leaves that are not arrays; None stands for one that is
    axes: tuple[int | None, ...]  # of each array: 0 if it is per task

    @property
    def in_python(self) -> PythonActor | None:
        return next((x for x in self.constants if isinstance(x, PythonActor)), None)

    def with_arrays(self, arrays: list[Any]) -> Actor:
        remaining = iter(arrays)
        leaves = [next(remaining) if each is None else each for each in self.constants]
        return self.structure.unflatten(leaves)

    def over_slots(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Lift function(actor, *slot) to (arrays, *slots), where the slots' axes are [k, e]."""

        def one_task(arrays: list[Any], *slots: Any) -> Any:
            actor = self.with_arrays(arrays)
            return jax.vmap(lambda *slot: function(actor, *slot))(*slots)

        def all_tasks(arrays: list[Any], *slots: Any) -> Any:
            if 0 in self.axes:
                in_axes = (list(self.axes), *[0] * len(slots))
                return jax.vmap(one_task, in_axes=in_axes)(arrays, *slots)
            # With shared parameters the slots form one batch, which XLA multiplies faster.
            shape = jax.tree.leaves(slots)[0].shape[:2]
            joined = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[2:]), slots)
            results = one_task(arrays, *joined)
            return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)

        return all_tasks

    def for_tasks(self, arrays: list[Any], tasks: np.ndarray) -> list[Any]:
        pairs = zip(arrays, self.axes, strict=True)
        return [array if axis is None else np.asarray(array)[tasks] for array, axis in pairs]


def take_apart(actor: Actor, tasks: int) -> tuple[ActorForm, list[Any]]:
    leaves, structure = jax.tree.flatten(actor, is_leaf=is_per_task)
    axes: list[int | None] = [None] * len(leaves)
    if any(map(is_per_task, leaves)):
        axes = [0 if is_per_task(x) else None for x in leaves for _ in jax.tree.leaves(x)]
        plain = jax.tree.unflatten(structure, [x.value if is_per_task(x) else x for x in leaves])
        leaves, structure = jax.tree.flatten(plain)
    constants = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    try:
        hash(constants)
    except TypeError as error:
        raise InputError(
            f"JAX cannot take the actor apart: it holds an {error}. Make it a NamedTuple or an "
            "Equinox module, whose fields are arrays, numbers and tuples."
        ) from None
    places = [place for place, constant in enumerate(constants) if constant is None]
    for place in places:
        if axes[place] == 0 and leaves[place].shape[:1] != (tasks,):
            raise InputError(
                f"A PerTask array needs one entry for each of the {tasks} tasks, but has "
                f"shape {leaves[place].shape}."
            )
    form = ActorForm(structure, constants, tuple(axes[place] for place in places))
    return form, [leaves[place] for place in places]


def of_tasks(actor: Actor, tasks: np.ndarray) -> Actor:
    """The actor for some of its tasks."""

    def chosen(leaf: Any) -> Any:
        return np.asarray(leaf)[tasks] if eqx.is_array(leaf) else leaf

    return jax.tree.map(
        lambda x: jax.tree.map(chosen, x) if is_per_task(x) else x, actor, is_leaf=is_per_task
    )


def initial_memory(form: ActorForm, arrays: list[Any], streams: Any) -> Any:
    if form.in_python or form in _MEMORYLESS:
        return None
    if (memory := _initial_memory(form, arrays, streams)) is None:
        _MEMORYLESS.add(form)
    return memory


_MEMORYLESS: set[ActorForm] = set()  # a collection may be of one row, so a needless call counts


@partial(jax.jit, static_argnums=0)
def _initial_memory(form: ActorForm, arrays: list[Any], streams: Any) -> Any:
    return form.over_slots(lambda actor, _: actor.initial_memory())(arrays, streams)


def require_fitting_action(action: Any, shape: tuple[int, ...], dtype: Any) -> None:
    """`action` is of slots [k, e]. NumPy would broadcast or round a wrong one silently."""
    is_rounded = action.dtype.kind == "f" and np.dtype(dtype).kind != "f"
    if math.prod(action.shape[2:]) != math.prod(shape) or is_rounded:
        raise InputError(
            f"The actor gave an action of shape {action.shape[2:]} and type {action.dtype}. This "
            f"environment needs {shape} and {np.dtype(dtype)}, as spec.action.policy_action says."
        )


def same_layout(first: Any, second: Any) -> bool:
    """Whether one actor can go on from another's memory."""
    layouts = [jax.tree.map(lambda x: (x.shape, x.dtype), tree) for tree in (first, second)]
    return jax.tree.flatten(layouts[0]) == jax.tree.flatten(layouts[1])


def plain_arrays(tree: Any) -> list[Any]:
    """The leaves, as arrays that a checkpoint or a message can hold."""
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)]


def filled(fresh: Any, arrays: list[Any]) -> Any:
    """`fresh` with these arrays for its own, unless they are another actor's or environment's."""
    if not same_layout(plain_arrays(fresh), arrays):
        return fresh
    leaves, structure = jax.tree.flatten(fresh)
    restored = [
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    return jax.tree.unflatten(structure, restored)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)

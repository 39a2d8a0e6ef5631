"""One guarded step of a controller as a graph, with its memory packed into one vector."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from quickstudy.core.errors import InputError
from quickstudy.export import guard
from quickstudy.export.graph import Graph, Tensor
from quickstudy.export.provenance import entry_names
from quickstudy.export.translation import Entropy, feed_draws, translate
from quickstudy.export.wiring import Path, Port, Wiring, port_names
from quickstudy.learning.actors import as_estimating
from quickstudy.sampling.request import run_key

FINDINGS = ("estimate", "estimate_std", "unfamiliar")
_REWARD, _FIRST, _MEMORY, _NOISE = ("reward",), ("first",), ("memory",), ("noise",)
Given = Mapping[Path, Array]
_HALF = np.int32(1 << 16)  # float32 holds each half of an int32 exactly


class PackedMemory:
    """An actor's memory as one float32 vector, in which all zeros stand for the initial memory.

    The first entry is 1 once the actor has acted.
    """

    def __init__(self, initial: Any) -> None:
        leaves, self._structure = jax.tree.flatten(initial)
        self._initial = [jnp.asarray(leaf) for leaf in leaves]
        for leaf in self._initial:
            if leaf.dtype not in (np.float32, np.int32, bool):
                raise InputError(
                    f"This actor cannot be exported: its memory holds {leaf.dtype}. Keep only "
                    "float32, int32 and bool there."
                )
        self.size = 1 + sum(map(_width, self._initial))

    def pack(self, memory: Any) -> Float[Array, " packed"]:
        parts = [jnp.ones(1, np.float32)]
        for leaf, like in zip(jax.tree.leaves(memory), self._initial, strict=True):
            flat = jnp.asarray(leaf, like.dtype).reshape(math.prod(like.shape))
            is_whole = like.dtype == np.int32
            parts += [jax.lax.div(flat, _HALF), jax.lax.rem(flat, _HALF)] if is_whole else [flat]
        return jnp.concatenate(parts, dtype=np.float32)

    def unpack(self, packed: Float[Array, " packed"]) -> tuple[Any, Bool[Array, ""]]:
        """The memory, and whether it is the initial one."""
        is_new, leaves, start = packed[0] == 0, [], 1
        for like in self._initial:
            flat = packed[start : start + _width(like)].astype(like.dtype)
            if like.dtype == np.int32:
                flat = flat[: like.size] * _HALF + flat[like.size :]
            leaves.append(jnp.where(is_new, like, flat.reshape(like.shape)))
            start += _width(like)
        return jax.tree.unflatten(self._structure, leaves), is_new


def _width(leaf: Shaped[Array, "..."]) -> int:
    return leaf.size * (2 if leaf.dtype == np.int32 else 1)


class Step(NamedTuple):
    graph: Graph
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    estimated: list[str]  # the names of `estimate`'s entries
    unused: set[str]  # inputs that are only checked


def build_step(wiring: Wiring, *, for_c: bool = False) -> Step:
    """For C, every input is a float, there is always a memory, and the estimate is read from it."""
    actor = jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, wiring.actor)
    step, graph = _PortedStep(wiring._replace(actor=actor), always_holds=for_c), Graph()
    inputs = [*wiring.inputs(), Port(_REWARD, (), np.float32), Port(_FIRST, (), bool)]
    outputs = wiring.outputs()
    if step.packing.size > 1:
        inputs.append(Port(_MEMORY, (step.packing.size,), np.float32))
        outputs.append(Port(("next_memory",), (step.packing.size,), np.float32))
    others = [(name,) for name in ("noise", *FINDINGS, "ok")]
    names = port_names([*(port.path for port in (*inputs, *outputs)), *others])
    given = {port.path: _as_jax_takes_it(graph, names[port.path], port, for_c) for port in inputs}

    def translated(function: Any, *more: Any) -> Any:
        """`given` goes as a list: JAX sorts a dict's keys, and paths may mix types."""
        paths, values = list(given), list(given.values())
        return translate(
            graph, lambda xs, *ys: function(dict(zip(paths, xs, strict=True)), *ys), values, *more
        )

    # The proposal comes first, since only the inputs that it reads exist and are checked.
    proposed = translated(step.proposed, Entropy(run_key(0, "control")))
    needed = graph.needed_for([graph.name_of(each) for each in proposed])
    unused = {path for path in (_REWARD, _FIRST) if names[path] not in needed}
    for path in unused - ({_REWARD} if for_c and not wiring.hides_reward else set()):
        del given[path]
    if size := feed_draws(graph, "noise", needed):
        inputs.append(Port(_NOISE, (size,), np.float32))
        given[_NOISE] = Tensor("noise", (size,), np.dtype(np.float32))
    floats = [x for x in inputs if x.path in given and x.path[0] not in ("observation", "reward")]
    floats = [x for x in floats if for_c or x.dtype == np.float32]
    numbers = [Tensor(names[x.path], x.shape, np.dtype(np.float32)) for x in floats]
    (action, packed), ok = translated(step.accepted, proposed, numbers)

    with jax.enable_x64(not for_c):  # float32 may round a float64 bound to a value outside it
        results = [*translate(graph, wiring.legal, action), packed][: len(outputs)]
    findings = translate(graph, step.findings, given.get(_MEMORY) if for_c else packed)
    for name, result in [*((x, findings[x]) for x in FINDINGS if x in findings), ("ok", ok)]:
        outputs.append(Port((name,), result.shape, result.dtype))
        results.append(result)
    if for_c:
        inputs = [port._replace(dtype=np.float32) for port in inputs]
        flags = ("ok", "unfamiliar")
        outputs = [x if x.path[0] in flags else x._replace(dtype=np.float32) for x in outputs]
    for port, result in zip(outputs, results, strict=True):
        graph.cast(result, port.dtype, to_name=names[port.path])
    taken = {names[port.path]: port for port in inputs if port.path in given}
    space = None if step.estimating is None else step.estimating.task_space
    estimated = entry_names(space) if space else []
    return Step(
        graph, taken, {names[x.path]: x for x in outputs}, estimated, {names[x] for x in unused}
    )


class _PortedStep:
    """`guard.propose` and `guard.accept`, on a file's ports.

    The packed memory also holds the last action, to repeat when an input is unusable. An ONNX file
    of an actor with no memory has no place for it, and gives the middle action.
    """

    def __init__(self, wiring: Wiring, always_holds: bool) -> None:
        self.wiring, self.estimating = wiring, as_estimating(wiring.actor)
        memory, self.middle = wiring.actor.initial_memory(), guard.middle_action(wiring.seat.action)
        self.holds = always_holds or PackedMemory(memory).size > 1
        self.initial = (memory, self.middle if self.holds else None)
        self.packing = PackedMemory(self.initial)

    def proposed(self, given: Given, key: PRNGKeyArray) -> guard.Decision:
        wiring, ((memory, _), is_new) = self.wiring, self._unpacked(given.get(_MEMORY))
        inputs = self._inputs(given, is_new)
        action, memory = guard.propose(wiring.actor, wiring.seat, memory, inputs, key)
        return guard.Decision(action, self.packing.pack((memory, action if self.holds else None)))

    def accepted(
        self, given: Given, proposed: guard.Decision, numbers: list[Array]
    ) -> tuple[guard.Decision, Bool[Array, ""]]:
        """`numbers` are inputs that only a file has, such as its memory. They must be finite."""
        (_, held), is_new = self._unpacked(given.get(_MEMORY))
        last = guard.Decision(
            held if self.holds else self.middle, given.get(_MEMORY, proposed.memory)
        )
        finite = [jnp.isfinite(x).all() for x in (*numbers, proposed.memory)]
        checks = (*finite, *self.wiring.discrete_checks(given))
        return guard.accept(self.wiring.seat, self._inputs(given, is_new), proposed, last, *checks)

    def findings(self, packed: Float[Array, " packed"]) -> dict[str, Array]:
        actor, memory, found = self.estimating, self._unpacked(packed)[0][0], {}
        if actor is not None and actor.task_space is not None:
            mean, std, log_probs = actor.posterior(memory)
            moments = actor.task_space.flat_moments(mean, std, jnp.exp(log_probs), jnp)
            found["estimate"], found["estimate_std"] = moments
        if actor is not None and actor.detects_unfamiliar:
            found["unfamiliar"] = actor.is_unfamiliar(memory)
        return found

    def _inputs(self, given: Given, is_new: Bool[Array, ""]) -> guard.Inputs:
        obs, mask = self.wiring.perceive(given)
        return guard.Inputs(obs, given.get(_REWARD, 0.0), given.get(_FIRST, False) | is_new, mask)

    def _unpacked(self, packed: Float[Array, " packed"] | None) -> tuple[Any, Any]:
        return (self.initial, False) if packed is None else self.packing.unpack(packed)


def _as_jax_takes_it(graph: Graph, name: str, port: Port, is_float: bool) -> Tensor:
    if port.dtype == bool:
        return Tensor(graph.cast(name, bool) if is_float else name, port.shape, np.dtype(bool))
    if port.dtype == np.int64 and not is_float:
        return Tensor(graph.cast(name, np.int32), port.shape, np.dtype(np.int32))
    return Tensor(name, port.shape, np.dtype(np.float32 if is_float else port.dtype))

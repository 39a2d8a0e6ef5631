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
from quickstudy.learning.arrays import tree_where
from quickstudy.sampling.request import run_key

FINDINGS = ("estimate", "estimate_std", "unfamiliar")
_REWARD, _FIRST, _MEMORY, _NOISE = ("reward",), ("first",), ("memory",), ("noise",)
_FALLBACK, _ENABLED, _APPLIED = ("fallback",), ("enabled",), ("applied",)
_SUPERVISES = ("supervises",)  # the C's plain step runs the same code, with this false
Given = Mapping[Path, Array]
_CHECKED_APART = ("observation", "reward", "fallback", "applied")
_HALF = np.int32(1 << 16)  # float32 holds each half of an int32 exactly


class PackedMemory:
    """An actor's memory as one float32 vector, in which all zeros stand for the initial memory.

    The first entry is 1 from the first step on.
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
        self._packed = np.asarray(self.pack(initial))
        self.size = len(self._packed)

    def pack(self, memory: Any) -> Float[Array, " packed"]:
        parts = [jnp.ones(1, np.float32)]
        for leaf, like in zip(jax.tree.leaves(memory), self._initial, strict=True):
            flat = jnp.asarray(leaf, like.dtype).reshape(math.prod(like.shape))
            is_whole = like.dtype == np.int32
            parts += [jax.lax.div(flat, _HALF), jax.lax.rem(flat, _HALF)] if is_whole else [flat]
        return jnp.concatenate(parts, dtype=np.float32)

    def unpack(self, packed: Float[Array, " packed"]) -> Any:
        packed, leaves, start = jnp.where(packed[0] == 0, self._packed, packed), [], 1
        for like in self._initial:
            flat = packed[start : start + _width(like)].astype(like.dtype)
            if like.dtype == np.int32:
                flat = flat[: like.size] * _HALF + flat[like.size :]
            leaves.append(flat.reshape(like.shape))
            start += _width(like)
        return jax.tree.unflatten(self._structure, leaves)


def _width(leaf: Shaped[Array, "..."]) -> int:
    return leaf.size * (2 if leaf.dtype == np.int32 else 1)


class Step(NamedTuple):
    graph: Graph
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    estimated: list[str]  # the names of `estimate`'s entries
    unused: set[str]  # inputs that are only checked


def build_step(wiring: Wiring, *, for_c: bool = False) -> Step:
    """For C, every input is a float, there is always a memory, and the estimate is read from it.

    There `applied` has an output of its own, `told_memory`, since a function of its own takes it.
    """
    actor = jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, wiring.actor)
    step, graph = _PortedStep(wiring._replace(actor=actor), for_c), Graph()
    inputs = [*wiring.inputs(), Port(_REWARD, (), np.float32), Port(_FIRST, (), bool)]
    outputs = wiring.outputs()
    if step.supervises:
        action_shape = wiring.seat.action.policy_action[0]
        inputs += [Port(x, action_shape, np.float32) for x in (_FALLBACK, _APPLIED)]
        inputs += [Port(x, (), bool) for x in (_ENABLED, _SUPERVISES)[: 1 + for_c]]
    if step.packing.size > 1:
        inputs.append(Port(_MEMORY, (step.packing.size,), np.float32))
        outputs.append(Port(("next_memory",), (step.packing.size,), np.float32))
    others = [(name,) for name in ("noise", *FINDINGS, "mode", "ok", "told_memory")]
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
    floats = [x for x in inputs if x.path in given and x.path[0] not in _CHECKED_APART]
    floats = [x for x in floats if for_c or x.dtype == np.float32]
    numbers = [Tensor(names[x.path], x.shape, np.dtype(np.float32)) for x in floats]
    action, packed, mode, ok = translated(step.accepted, proposed, numbers)

    with jax.enable_x64(not for_c):  # float32 may round a float64 bound to a value outside it
        results = [*translate(graph, wiring.legal, action), packed][: len(outputs)]
    findings = translate(graph, step.findings, given.get(_MEMORY) if for_c else packed)
    findings |= {"mode": mode} if step.supervises else {}
    findings |= {"told_memory": translated(step.told)} if for_c else {}
    for name, result in [
        *((x, findings[x]) for x in (*FINDINGS, "mode", "told_memory") if x in findings),
        ("ok", ok),
    ]:
        outputs.append(Port((name,), result.shape, result.dtype))
        results.append(result)
    if for_c:
        inputs = [port._replace(dtype=np.float32) for port in inputs]
        flags = ("ok", "unfamiliar", "mode")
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
    """The guard's step, on a file's ports.

    The packed memory also holds the guard's own. An ONNX file of an actor with no memory has no
    place for that unless it is supervised, and on an unusable input gives the safe action at once.
    """

    def __init__(self, wiring: Wiring, for_c: bool) -> None:
        self.wiring, self.estimating = wiring, as_estimating(wiring.actor)
        self.guard = guard.Guard(wiring.actor, wiring.seat, wiring.horizon)
        self.for_c, self.supervises = for_c, for_c or wiring.supervised
        memory, self.empty = wiring.actor.initial_memory(), self.guard.empty(self.supervises)
        self.holds = self.supervises or PackedMemory(memory).size > 1
        self.packing = PackedMemory(self._kept(memory, self.empty, np.False_))

    def proposed(self, given: Given, key: PRNGKeyArray) -> guard.Decision:
        memory, _, has_acted = self._before(given)
        action, memory = self.guard.propose(memory, self._inputs(given, has_acted), key)
        return guard.Decision(action, self.packing.pack(self._kept(memory, self.empty, np.True_)))

    def accepted(self, given: Given, proposed: guard.Decision, numbers: list[Array]) -> Any:
        """The action, the packed memory, the mode and `ok`.

        `numbers` are inputs that only a file has, such as its memory. They must be finite.
        """
        memory, held, has_acted = self._before(given)
        inputs, orders = self._inputs(given, has_acted), None
        finite = [jnp.isfinite(x).all() for x in (*numbers, proposed.memory)]
        ok = self.guard.is_usable(inputs, proposed, *finite, *self.wiring.discrete_checks(given))
        if self.supervises:
            orders = guard.Orders(
                given[_FALLBACK], given[_ENABLED], given.get(_SUPERVISES, np.True_)
            )
        proposed = proposed._replace(memory=self.packing.unpack(proposed.memory)[0])
        action, memory, held, mode = self.guard.step(memory, held, inputs, proposed, ok, orders)
        packed = self.packing.pack(self._kept(memory, held, has_acted | ok))
        typed = action.astype(self.wiring.seat.action.policy_action[1])
        return typed, packed, mode.astype(np.int32), ok

    def told(self, given: Given) -> Float[Array, " packed"]:
        memory, held, has_acted = self._unpacked(given[_MEMORY])
        return self.packing.pack((*self.guard.applied(memory, held, given[_APPLIED]), has_acted))

    def findings(self, packed: Float[Array, " packed"]) -> dict[str, Array]:
        actor, memory, found = self.estimating, self._unpacked(packed)[0], {}
        if actor is not None and actor.task_space is not None:
            mean, std, log_probs = actor.posterior(memory)
            moments = actor.task_space.flat_moments(mean, std, jnp.exp(log_probs), jnp)
            found["estimate"], found["estimate_std"] = moments
        if actor is not None and actor.detects_unfamiliar:
            found["unfamiliar"] = actor.is_unfamiliar(memory)
        return found

    def _before(self, given: Given) -> tuple[Any, guard.Held, Any]:
        memory, held, has_acted = self._unpacked(given.get(_MEMORY))
        if self.supervises and not self.for_c:
            memory, held = self.guard.applied(memory, held, given[_APPLIED])
        return memory, held, has_acted

    def _inputs(self, given: Given, has_acted: Bool[Array, ""]) -> guard.Inputs:
        (obs, mask), first = self.wiring.perceive(given), given.get(_FIRST, False) | ~has_acted
        return guard.Inputs(obs, given.get(_REWARD, 0.0), first, mask)

    def _kept(self, memory: Any, held: guard.Held, has_acted: Any) -> tuple[Any, ...]:
        return (memory, held, has_acted) if self.holds else (memory, None, None)

    def _unpacked(self, packed: Float[Array, " packed"] | None) -> tuple[Any, guard.Held, Any]:
        if packed is None or not self.holds:
            return self.wiring.actor.initial_memory(), self.empty, np.True_
        # A memory with NaN in it is refused, and what it holds must not reach the actuator.
        memory, held, has_acted = self.packing.unpack(packed)
        return memory, tree_where(jnp.isfinite(packed).all(), held, self.empty), has_acted


def _as_jax_takes_it(graph: Graph, name: str, port: Port, is_float: bool) -> Tensor:
    if port.dtype == bool:
        return Tensor(graph.cast(name, bool) if is_float else name, port.shape, np.dtype(bool))
    if port.dtype == np.int64 and not is_float:
        return Tensor(graph.cast(name, np.int32), port.shape, np.dtype(np.int32))
    return Tensor(name, port.shape, np.dtype(np.float32 if is_float else port.dtype))

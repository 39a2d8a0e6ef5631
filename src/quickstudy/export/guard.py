"""The guard around a deployed actor: it decides whose action reaches the plant.

An unusable input reaches neither memory nor actuator. With a fallback, the guard also hands control
over and back, without a bump. It is traced with the actor, so `Controller`, C and ONNX all run this
one definition.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from quickstudy.core.masks import flag_span
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import Box, Choices
from quickstudy.core.specifications import Specifications
from quickstudy.core.teams import Member
from quickstudy.core.types import AnyArray, Percept
from quickstudy.learning.actors import HAND_OVER_MOVE, Supervised, as_estimating
from quickstudy.learning.arrays import tree_where
from quickstudy.learning.distributions import mask_grid

LARGEST_INPUT = 1e30  # leaves float32 room for a network's sums
MODES = ("learned", "shadow", "bad_input", "unfamiliar", "limit")
LEARNED, SHADOW, BAD_INPUT, UNFAMILIAR, LIMIT = range(len(MODES))
MISSES = 5  # in a row, at the last of which the held action gives way to the safe one

# Control returns after a quiet tenth of the horizon, and at least so many steps. Each relapse
# doubles that, up to the second number of times, so that control cannot flap.
_FEWEST_QUIET_STEPS, _LONGEST_WAIT = 10, 16
_LEAST_RAMP = 0.02  # of a hand-over, in a step: 1% of the range
_POLICY, _FALLBACK, _NEITHER = range(3)  # where an action comes from


class Inputs(NamedTuple):
    """One step's inputs, from a real plant whose sensors may give any value."""

    obs: Shaped[AnyArray, " obs"]  # flat
    reward: Float[AnyArray, ""]
    first: Bool[AnyArray, ""]
    mask: Bool[AnyArray, " flags"] | None  # given apart from the observation


class Decision(NamedTuple):
    action: Shaped[AnyArray, " action"]  # in the policy's units
    memory: Any  # any pytree of arrays


class Orders(NamedTuple):
    """From the user's own controller."""

    fallback: Float[AnyArray, " action"]  # in the plant's units; it may be NaN too
    enabled: Bool[AnyArray, ""]
    is_given: Bool[AnyArray, ""]  # false for a plain step, which the C shares its code with


class Watch(NamedTuple):
    """What only a guard with a fallback remembers."""

    source: Float[AnyArray, ""]  # of the last action
    bump: Float[AnyArray, " action"]  # the part of a hand-over's jump that is still held back
    cause: Float[AnyArray, ""]  # the mode of the last alarm
    wait: Float[AnyArray, ""]  # quiet steps that are still needed
    patience: Float[AnyArray, ""]  # the last alarm's wait, in shortest waits; it fades


class Held(NamedTuple):
    """The guard's own memory."""

    action: Float[AnyArray, " action"]  # that last reached the plant
    has_action: Bool[AnyArray, ""]
    misses: Float[AnyArray, ""]  # steps in a row with no action to give
    watch: Watch | None


class Guarded(NamedTuple):
    action: Float[Array, " action"]
    memory: Any
    held: Held
    mode: Float[Array, ""]  # an index of `MODES`


class Guard(NamedTuple):
    actor: Actor
    seat: Member
    horizon: int

    @property
    def specifications(self) -> Specifications:
        return self.actor.specifications if isinstance(self.actor, Supervised) else Specifications()

    def empty(self, supervises: bool) -> Held:
        safe, zero = self.specifications.safe_action(self.seat.action), np.zeros((), np.float32)
        watch = Watch(zero, np.zeros_like(safe), zero, zero, zero) if supervises else None
        return Held(safe, np.zeros((), bool), zero, watch)

    def propose(self, memory: Any, inputs: Inputs, key: PRNGKeyArray) -> Decision:
        """The actor's step, on inputs that are clipped so that float32 does not overflow."""
        obs, reward, first, mask = inputs
        if obs.dtype == np.float32:
            obs = jnp.clip(obs, -LARGEST_INPUT, LARGEST_INPUT)
        if mask is not None and isinstance(self.seat.action, Choices):
            mask = mask_grid(mask, self.seat.action.counts)
        percept = Percept(obs, jnp.clip(reward, -LARGEST_INPUT, LARGEST_INPUT), first, mask)
        action, memory, _ = self.actor.act(memory, percept, key)
        return Decision(jnp.ravel(action), memory)

    def is_usable(self, inputs: Inputs, proposed: Decision, *other_checks: Any) -> Bool[Array, ""]:
        checks = (*input_checks(self.seat, inputs).values(), jnp.isfinite(proposed.action).all())
        return reduce(jnp.logical_and, (*checks, *other_checks))

    def step(
        self,
        memory: Any,
        held: Held,
        inputs: Inputs,
        proposed: Decision,
        ok: Bool[Array, ""],
        orders: Orders | None,
    ) -> Guarded:
        """`memory` is from before the proposal, and `ok` says whether that is usable."""
        memory, watch = tree_where(ok, proposed.memory, memory), held.watch
        mode, source = jnp.where(ok, LEARNED, BAD_INPUT), jnp.where(ok, _POLICY, _NEITHER)
        wanted, is_watching = jnp.where(ok, proposed.action, held.action), np.False_
        if orders is not None and watch is not None:
            is_watching, watch = orders.is_given, self._alarmed(watch, memory, inputs, ok)
            own = jnp.where(orders.enabled, jnp.where(watch.wait > 0, watch.cause, LEARNED), SHADOW)
            mode, (fallback, is_legal) = (
                jnp.where(is_watching, own, mode),
                self.read(orders.fallback),
            )
            falls_back = is_watching & (mode != LEARNED)
            source = jnp.where(falls_back, jnp.where(is_legal, _FALLBACK, _NEITHER), source)
            wanted = jnp.where(falls_back, jnp.where(is_legal, fallback, held.action), wanted)
        misses = jnp.where(source == _NEITHER, jnp.minimum(held.misses + 1, MISSES), 0)
        wanted = jnp.where(misses >= MISSES, self.empty(False).action, wanted)
        if watch is not None and isinstance(space := self.seat.action, Box):
            may_bump = is_watching & held.has_action & (source != _NEITHER)
            bump = jnp.where(source != watch.source, held.action - wanted, watch.bump)
            ramp = self.actor.usual_move if isinstance(self.actor, Supervised) else HAND_OVER_MOVE
            bump = (
                may_bump
                * jnp.sign(bump)
                * jnp.maximum(jnp.abs(bump) - jnp.maximum(ramp, _LEAST_RAMP), 0)
            )
            wanted = jnp.clip(wanted + bump, *_finite(space.policy_bounds))
            watch = watch._replace(source=source.astype(np.float32), bump=bump)
        if envelope := self.specifications.envelope:
            wanted = jnp.clip(wanted, *envelope.window(held.action, held.has_action, jnp))
        if isinstance(self.actor, Supervised):
            # A short gap in a plain run is as if it had not been.
            is_kept = ok | ~(is_watching | (misses >= MISSES))
            memory = tree_where(is_kept, memory, self.actor.interrupted(memory))
            is_own = (source == _POLICY) & ~is_watching
            memory = tree_where(is_own, memory, self.actor.applied(memory, self._typed(wanted)))
        held = Held(wanted, jnp.asarray(True), misses, watch)
        return Guarded(wanted, memory, held, mode.astype(np.float32))

    def applied(self, memory: Any, held: Held, raw: Float[Array, " action"]) -> tuple[Any, Held]:
        """After being told what reached the plant. An unusable value changes nothing."""
        action, is_legal = self.read(raw)
        told = held._replace(action=action, has_action=jnp.asarray(True))
        own = (
            self.actor.applied(memory, self._typed(action))
            if isinstance(self.actor, Supervised)
            else memory
        )
        return tree_where(is_legal, (own, told), (memory, held))

    def read(self, raw: Float[Array, " action"]) -> tuple[Float[Array, " action"], Bool[Array, ""]]:
        """An action of the user's in the policy's units, and whether it is usable."""
        space, is_finite = self.seat.action, jnp.isfinite(raw).all()
        raw = jnp.clip(jnp.where(is_finite, raw, 0), -LARGEST_INPUT, LARGEST_INPUT)
        if isinstance(space, Box):
            return jnp.clip(space.in_policy_units(raw), *_finite(space.policy_bounds)), is_finite
        index = raw - np.array(space.starts, np.float32)
        is_legal = (index >= 0) & (index < np.array(space.counts)) & (index == jnp.floor(index))
        return index, is_finite & is_legal.all()

    def _alarmed(self, watch: Watch, memory: Any, inputs: Inputs, ok: Bool[Array, ""]) -> Watch:
        cause, estimating = jnp.asarray(LEARNED), as_estimating(self.actor)
        if estimating is not None and estimating.detects_unfamiliar:
            cause = jnp.where(estimating.is_unfamiliar(memory), UNFAMILIAR, cause)
        for limit in (x for x in self.specifications.limits if x.source == "obs"):
            cause = jnp.where(limit.holds(self.specifications.calibrated(inputs.obs)), cause, LIMIT)
        cause, shortest = (
            jnp.where(ok, cause, BAD_INPUT),
            max(self.horizon // 10, _FEWEST_QUIET_STEPS),
        )
        is_alarm, was_quiet = cause != LEARNED, watch.wait <= 0
        faded = watch.patience * jnp.where(was_quiet, 1 - 0.05 / shortest, 1)
        patience = jnp.where(is_alarm & was_quiet, jnp.clip(2 * faded, 1, _LONGEST_WAIT), faded)
        wait = jnp.where(is_alarm, patience * shortest, jnp.maximum(watch.wait - 1, 0))
        cause = jnp.where(is_alarm, cause, watch.cause)
        return watch._replace(cause=cause, wait=wait, patience=patience)

    def _typed(self, action: Float[Array, " action"]) -> Shaped[Array, " action"]:
        return action.astype(self.seat.action.policy_action[1])


def input_checks(seat: Member, inputs: Inputs) -> dict[str, Bool[Array, ""]]:
    """Whether each input is usable."""
    checks = {"observation": jnp.isfinite(inputs.obs).all(), "reward": jnp.isfinite(inputs.reward)}
    masks = [] if inputs.mask is None else [inputs.mask]
    if span := flag_span(seat.observation, seat.action):
        masks.append(inputs.obs[slice(*span)] > 0)
    if masks and isinstance(seat.action, Choices):
        allowed = mask_grid(reduce(jnp.logical_and, masks), seat.action.counts)
        checks["mask"] = allowed.any(axis=1).all()
    return checks


def _finite(bounds: tuple[np.ndarray, np.ndarray]) -> list[np.ndarray]:
    return [np.clip(x, -LARGEST_INPUT, LARGEST_INPUT).astype(np.float32) for x in bounds]

"""The guard around a deployed actor: an unusable input reaches neither memory nor actuator.

It is traced with the actor, so `Controller`, C and ONNX all run this one definition. They differ
only in how they report a refused step: `Controller` raises, and the files give a flag.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from quickstudy.core.masks import flag_span
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import ActionSpace, Box, Choices
from quickstudy.core.teams import Member
from quickstudy.core.types import AnyArray, Percept
from quickstudy.learning.arrays import tree_where
from quickstudy.learning.distributions import mask_grid

LARGEST_INPUT = 1e30  # leaves float32 room for a network's sums


class Inputs(NamedTuple):
    """One step's inputs, from a real plant whose sensors may give any value."""

    obs: Shaped[AnyArray, " obs"]  # flat
    reward: Float[AnyArray, ""]
    first: Bool[AnyArray, ""]
    mask: Bool[AnyArray, " flags"] | None  # given apart from the observation


class Decision(NamedTuple):
    action: Shaped[AnyArray, " action"]  # in the policy's units
    memory: Any  # any pytree of arrays


def propose(actor: Actor, seat: Member, memory: Any, inputs: Inputs, key: PRNGKeyArray) -> Decision:
    """The actor's step, on inputs that are clipped so that float32 does not overflow."""
    obs, reward, first, mask = inputs
    if obs.dtype == np.float32:
        obs = jnp.clip(obs, -LARGEST_INPUT, LARGEST_INPUT)
    if mask is not None and isinstance(seat.action, Choices):
        mask = mask_grid(mask, seat.action.counts)
    percept = Percept(obs, jnp.clip(reward, -LARGEST_INPUT, LARGEST_INPUT), first, mask)
    return Decision(*actor.act(memory, percept, key)[:2])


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


def accept(
    seat: Member, inputs: Inputs, proposed: Decision, last: Decision, *other_checks: Bool[Array, ""]
) -> tuple[Decision, Bool[Array, ""]]:
    """The proposed decision if every check passes, or else the last one; and the `ok` flag."""
    checks = (*input_checks(seat, inputs).values(), jnp.isfinite(proposed.action).all())
    ok = reduce(jnp.logical_and, (*checks, *other_checks))
    held = jnp.asarray(last.action, proposed.action.dtype).reshape(proposed.action.shape)
    return tree_where(ok, proposed, last._replace(action=held)), ok


def middle_action(space: ActionSpace) -> Float[np.ndarray, " action"]:
    """The action that a refused step gives if there is no last action to repeat."""
    middle = [0] * space.size if isinstance(space, Box) else [(n - 1) // 2 for n in space.counts]
    return np.array(middle, np.float32)

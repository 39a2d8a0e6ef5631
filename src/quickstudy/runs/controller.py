"""An agent in a control loop: a raw observation in, a legal action out."""

from functools import partial
from typing import Any

import jax
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import ActionSpace, Box, Space, SpaceMismatch, flat_mask
from quickstudy.core.types import Key, Percept, Spec
from quickstudy.nets.distributions import mask_grid
from quickstudy.sampling.batched_actor import ActorForm, take_apart


class Controller:
    """Call `act` for each observation, and `observe` after each step."""

    def __init__(self, actor: Actor, spec: Spec, key: Key) -> None:
        self._actor, self._spec, self._key = actor, spec, key
        self._form, arrays = take_apart(actor, tasks=1)
        self._arrays = jax.device_put(arrays)
        self._memory: Any
        self._first: bool
        self._reward: float
        self.reset()

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """`action_mask` has a flag for each discrete choice, and only those set are taken."""
        return self._act_on_flat(
            checked_observation(self._spec.observation, observation), action_mask
        )

    def observe(self, reward: Any, done: Any) -> None:
        """Report the result of the last action. Only an agent with memory makes use of it."""
        self._reward, self._first = self._reward + float(reward), self._first or bool(done)

    def reset(self) -> None:
        """Forget all that was observed, and return to the agent's own memory."""
        self._memory = self._actor.initial_memory()
        self._reward, self._first = 0.0, True

    def _act_on_flat(self, obs: np.ndarray, action_mask: Any) -> Any:
        space = self._spec.action
        mask = None if action_mask is None else checked_mask(space, action_mask)
        percept = Percept(obs, np.float32(self._reward), np.bool_(self._first), mask)
        action, self._memory, self._key = _act(
            self._form, space, self._arrays, self._memory, percept, self._key
        )
        self._reward, self._first = 0.0, False
        legal = space.legal(np.asarray(action))
        return legal if isinstance(space, Box) or space.shape else int(legal)


def checked_observation(space: Space, observation: Any) -> np.ndarray:
    try:
        obs = space.flatten(observation)
    except SpaceMismatch as error:
        raise InputError(f"The observation does not fit the agent's space: {error}.") from None
    if not np.isfinite(obs).all():
        raise InputError("The observation holds NaN or infinity, so there is no safe action.")
    return obs


def checked_mask(space: ActionSpace, mask: Any) -> np.ndarray:
    try:
        return flat_mask(space, mask, must_allow=True)
    except SpaceMismatch as error:
        raise InputError(f"The agent cannot act with this action_mask: {error}.") from None


@partial(jax.jit, static_argnums=(0, 1))
def _act(
    form: ActorForm, space: Any, arrays: list[Any], memory: Any, percept: Percept, key: Key
) -> Any:
    if percept.action_mask is not None:
        percept = percept._replace(action_mask=mask_grid(percept.action_mask, space.counts))
    key, action_key = jax.random.split(key)
    action, memory, _ = form.with_arrays(arrays).act(memory, percept, action_key)
    return action, memory, key

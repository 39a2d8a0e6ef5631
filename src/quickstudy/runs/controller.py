"""An agent in a control loop: a raw observation in, a legal action out."""

from functools import partial
from typing import Any

import jax
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import Box, SpaceMismatch
from quickstudy.core.types import Key, Percept, Spec
from quickstudy.sampling.batched_actor import ActorForm, take_apart


class Controller:
    """Call `act` for each observation, and `observe` after each step."""

    def __init__(self, actor: Actor, spec: Spec, key: Key) -> None:
        self._actor, self._spec, self._key = actor, spec, key
        self._form, arrays = take_apart(actor, tasks=1)
        self._arrays = jax.device_put(arrays)
        self._memory: Any
        self._first: bool
        self.reset()

    def act(self, observation: Any) -> Any:
        try:
            obs = self._spec.observation.flatten(observation)
        except SpaceMismatch as error:
            raise InputError(f"The observation does not fit the agent's space: {error}.") from None
        if not np.isfinite(obs).all():
            raise InputError("The observation holds NaN or infinity, so there is no safe action.")
        percept = Percept(obs, np.float32(self._reward), np.bool_(self._first))
        action, self._memory, self._key = _act(
            self._form, self._arrays, self._memory, percept, self._key
        )
        self._first = False
        space = self._spec.action
        legal = space.legal(np.asarray(action))
        return legal if isinstance(space, Box) or space.shape else int(legal)

    def observe(self, reward: float, done: bool) -> None:
        """Report the result of the last action. Only an agent with memory makes use of it."""
        self._reward, self._first = float(reward), bool(done)

    def reset(self) -> None:
        """Forget all that was observed, and return to the agent's own memory."""
        self._memory = self._actor.initial_memory()
        self._reward, self._first = 0.0, True


@partial(jax.jit, static_argnums=0)
def _act(form: ActorForm, arrays: list[Any], memory: Any, percept: Percept, key: Key) -> Any:
    key, action_key = jax.random.split(key)
    action, memory, _ = form.with_arrays(arrays).act(memory, percept, action_key)
    return action, memory, key

"""An agent in a control loop: a raw observation in, a legal action out."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from quickstudy.belief.actor import BeliefActor
from quickstudy.core.errors import InputError
from quickstudy.core.masks import flag_span, flat_mask
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import ActionSpace, Box, Masked, Space, SpaceMismatch
from quickstudy.core.types import Spec
from quickstudy.learning.actors import LARGEST_INPUT, deployed_percept
from quickstudy.sampling.batched_actor import ActorForm, take_apart


class Controller:
    """Call `act` for each observation, and `observe` after each step."""

    def __init__(self, actor: Actor, spec: Spec, key: PRNGKeyArray) -> None:
        self._actor, self._spec = actor, spec
        self._mask_span = flag_span(spec.observation, spec.action)
        form, arrays = take_apart(actor, tasks=1)
        self._act = _compiled_act(form, spec.action, jax.random.key_impl(key))
        # A key's words are cheaper to pass and to return than the key.
        self._arrays, self._key_words = jax.device_put(arrays), jax.random.key_data(key)
        self._memory: Any
        self._first: bool
        self._reward: float
        self.reset()

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """`action_mask` has a flag for each discrete choice, and only those set are taken."""
        space, action = self._spec.observation, self._spec.action
        if isinstance(space, Masked):
            given = {"observation": observation, "action_mask": checked_mask(action, action_mask)}
            return self._act_on_flat(checked_observation(space, given), None)
        obs = checked_observation(space, observation)
        if self._mask_span is not None:
            allowed = checked_mask(action, obs[slice(*self._mask_span)])
            if action_mask is not None:
                checked_mask(action, allowed & checked_mask(action, action_mask))
        return self._act_on_flat(obs, action_mask)

    def observe(self, reward: Any, done: Any) -> None:
        """Report the result of the last action. Only an agent with memory makes use of it."""
        if not self._spec.hides_reward:
            total = self._reward + checked_reward(reward)
            self._reward = min(max(total, -LARGEST_INPUT), LARGEST_INPUT)
        self._first = self._first or bool(done)

    def estimate(self) -> dict[str, Any]:
        """Each condition in its own units, as (mean, std), or for a choice {value: probability}.

        It takes in a step's result when `act` is given the observation that follows.
        """
        posterior, space = self._believer().posterior(self._memory), self._spec.task
        if space is None:
            raise InputError(
                "This agent has no estimate: its tasks are no vectors of numbers, so it learned a "
                "code of its own for them."
            )
        return space.described(posterior.mean, posterior.std, np.exp(posterior.log_probs))

    @property
    def unfamiliar(self) -> bool:
        """Whether what it has just seen fits no condition that it was trained on."""
        return bool(self._believer().is_unfamiliar(self._memory))

    def reset(self) -> None:
        """Forget all that was observed, and return to the agent's own memory."""
        self._memory = self._actor.initial_memory()
        self._reward, self._first = 0.0, True

    def _believer(self) -> BeliefActor:
        if not isinstance(self._actor, BeliefActor) or self._actor.estimator is None:
            raise InputError("This agent estimates nothing. Train belief, with --knows estimate.")
        return self._actor

    def _act_on_flat(self, obs: np.ndarray, action_mask: Any) -> Any:
        space = self._spec.action
        mask = None if action_mask is None else checked_mask(space, action_mask)
        percept = (obs, np.float32(self._reward), np.bool_(self._first), mask)
        action, self._memory, self._key_words = self._act(
            self._arrays, self._memory, self._key_words, *percept
        )
        self._reward, self._first = 0.0, False
        legal = space.legal(np.asarray(action))
        return legal if isinstance(space, Box) or space.shape else int(legal)


def checked_observation(space: Space, observation: Any) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            obs = space.flatten(observation)
        if np.isfinite(obs).all():
            return obs
        obs = space.flatten(jax.tree.map(_within_float32, observation))
    except SpaceMismatch as error:
        raise InputError(f"The observation does not fit the agent's space: {error}.") from None
    if not np.isfinite(obs).all():
        raise InputError("The observation holds NaN or infinity, so there is no safe action.")
    return obs


def _within_float32(value: Any) -> Any:
    if np.asarray(value).dtype.kind != "f":
        return value
    return np.where(np.isfinite(value), np.clip(value, -LARGEST_INPUT, LARGEST_INPUT), np.nan)


def checked_reward(reward: Any) -> float:
    if reward is None:
        raise InputError("This agent needs the reward. To do without, train with --hide-reward.")
    if not math.isfinite(number := float(reward)):
        raise InputError(f"The reward is {number}. The controller has not taken it in.")
    return number


def checked_mask(space: ActionSpace, mask: Any) -> np.ndarray:
    try:
        return flat_mask(space, mask, must_allow=True)
    except SpaceMismatch as error:
        raise InputError(f"The agent cannot act with this action_mask: {error}.") from None


@lru_cache(maxsize=64)
def _compiled_act(form: ActorForm, space: ActionSpace, generator: Any) -> Callable[..., Any]:
    """Not static arguments, which would be hashed and compared at every call."""

    def act(arrays: list[Array], memory: Any, key_words: Array, *percept: Array) -> Any:
        key, action_key = jax.random.split(jax.random.wrap_key_data(key_words, impl=generator))
        actor = form.with_arrays(arrays)
        action, memory, _ = actor.act(memory, deployed_percept(space, *percept), action_key)
        return action, memory, jax.random.key_data(key)

    return jax.jit(act)

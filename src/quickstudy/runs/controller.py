"""An agent in a control loop: a raw observation in, a legal action out."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.masks import flat_mask
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import (
    ActionSpace,
    Box,
    Masked,
    Space,
    SpaceMismatch,
    flat_action,
    nested_action,
)
from quickstudy.core.teams import Member
from quickstudy.core.types import Spec
from quickstudy.export import guard
from quickstudy.learning.actors import Estimating, as_estimating
from quickstudy.sampling.batched_actor import ActorForm, take_apart
from quickstudy.sampling.jax_setup import quick_jit

_REFUSALS = {
    "observation": "The observation holds NaN or infinity, so there is no safe action.",
    "mask": "The agent cannot act with this action_mask: its action mask allows no action.",
    "action": "The agent's action is NaN or infinite. Check the observation's units and size.",
}


class Controller:
    """Call `act` for each observation, and `observe` after each step."""

    _estimating: Estimating | None = None

    def __init__(self, actor: Actor, spec: Spec, key: PRNGKeyArray) -> None:
        self._actor, self._spec = actor, spec
        self._seat = Member(None, spec.observation, spec.action)
        self._estimating = as_estimating(actor)
        form, arrays = take_apart(actor, tasks=1)
        self._guard = guard.Guard(actor, self._seat, spec.horizon)
        self._act, self._supervise, self._applied = _compiled(
            form, *self._guard[1:], jax.random.key_impl(key)
        )
        # A key's raw data is cheaper to pass and to return than a typed key.
        self._arrays, self._key_words = jax.device_put(arrays), jax.random.key_data(key)
        self._memory: Any
        self._held: guard.Held
        self._first: bool
        self._reward: float
        self.reset()

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """`action_mask` has a flag for each discrete choice, and only those set are taken."""
        return self._act_on_flat(*self._flat(observation, action_mask))

    def supervise(
        self, observation: Any, fallback: Any, enabled: bool = True, action_mask: Any = None
    ) -> tuple[Any, str]:
        """`act`, with what your own controller would do. It gives the action, and who chose it.

        That is "learned", or else the fallback because of "shadow", "bad_input", "unfamiliar" or
        "limit". NaN raises nothing here. Unless `enabled`, it only watches.
        """
        if self._spec.team is not None:
            raise InputError("supervise is for one agent, with no --discount-rate.")
        return self._supervise_on_flat(*self._flat(observation, action_mask), fallback, enabled)

    def applied(self, action: Any) -> None:
        """Say what really reached the plant, if that was not the last action."""
        if self._spec.team is not None:
            raise InputError("applied is for one agent, with no --discount-rate.")
        self._memory, self._held = self._applied(
            self._arrays, self._memory, self._held, self._flat_action(action)
        )

    def observe(self, reward: Any, done: Any) -> None:
        """Report the result of the last action. Only an agent with memory makes use of it."""
        if not self._spec.hides_reward:
            total = self._reward + checked_reward(reward)
            self._reward = min(max(total, -guard.LARGEST_INPUT), guard.LARGEST_INPUT)
        self._first = self._first or bool(done)

    def estimate(self) -> dict[str, Any]:
        """Each condition in its own units, as (mean, std), or for a choice {value: probability}.

        A step enters the estimate when `act` is given the observation that follows it.
        """
        (mean, std, log_probs), space = self._estimator().posterior(self._memory), self._spec.task
        if space is None:
            raise InputError(
                "This agent has no estimate: its tasks are no vectors of numbers, so it learned a "
                "code of its own for them."
            )
        return space.described(mean, std, np.exp(log_probs))

    @property
    def unfamiliar(self) -> bool:
        """Whether the latest steps fit no condition that the agent was trained on."""
        return bool(self._estimator().is_unfamiliar(self._memory))

    def reset(self) -> None:
        """Forget all that was observed, and return to the agent's initial memory."""
        self._memory, self._held = self._actor.initial_memory(), self._guard.empty(True)
        self._reward, self._first = 0.0, True

    def _estimator(self) -> Estimating:
        if self._estimating is None:
            raise InputError("This agent estimates nothing. Train belief, with --knows estimate.")
        return self._estimating

    def _flat(self, observation: Any, action_mask: Any) -> tuple[np.ndarray, Any]:
        space = self._spec.observation
        if isinstance(space, Masked):
            mask, action_mask = _flat_mask(self._spec.action, action_mask), None
            observation = {"observation": observation, "action_mask": mask}
        return _flat_observation(space, observation), action_mask

    def _flat_action(self, action: Any) -> np.ndarray:
        size = len(self._held.action)
        with suppress(TypeError, ValueError):
            flat = flat_action(self._spec.action.parts, action)
            return _within_float32(flat).astype(np.float32).reshape(size)
        raise InputError(f"An action is {size} number{'s' * (size > 1)}, and not {action!r}.")

    def _inputs(self, obs: np.ndarray, action_mask: Any) -> guard.Inputs:
        mask = None if action_mask is None else _flat_mask(self._spec.action, action_mask)
        return guard.Inputs(obs, np.float32(self._reward), np.bool_(self._first), mask)

    def _act_on_flat(self, obs: np.ndarray, action_mask: Any) -> Any:
        inputs = self._inputs(obs, action_mask)
        result, memory, key_words = self._act(self._arrays, self._memory, self._key_words, *inputs)
        action_and_ok = np.asarray(result)
        if not action_and_ok[-1]:
            checks = guard.input_checks(self._seat, inputs)
            raise InputError(_REFUSALS[next((x for x in checks if not checks[x]), "action")])
        self._memory, self._key_words, self._reward, self._first = memory, key_words, 0.0, False
        action, held = action_and_ok[:-1], self._held
        self._held = guard.Held(action.astype(np.float32), np.True_, np.float32(0), held.watch)
        return self._legal(action)

    def _supervise_on_flat(
        self, obs: np.ndarray, action_mask: Any, fallback: Any, enabled: bool
    ) -> tuple[Any, str]:
        inputs = self._inputs(obs, action_mask)
        orders = guard.Orders(self._flat_action(fallback), np.bool_(enabled), np.True_)
        state = self._memory, self._held, self._key_words
        result, (self._memory, self._held, self._key_words), ok = self._supervise(
            self._arrays, *state, inputs, orders
        )
        *action, mode = np.asarray(result)
        self._reward, self._first = 0.0, self._first and not ok
        return self._legal(np.array(action)), guard.MODES[int(mode)]

    def _legal(self, action: np.ndarray) -> Any:
        space = self._spec.action
        legal = nested_action(space.parts, space.legal(action))
        return legal if isinstance(space, Box) or space.shape else int(legal)


@lru_cache(maxsize=64)
def _compiled(
    form: ActorForm, seat: Member, horizon: int, generator: Any
) -> tuple[Callable[..., Any], ...]:
    """Closures, since static arguments would be hashed and compared at every call."""

    def proposal(arrays: list[Array], memory: Any, key_words: Array, inputs: guard.Inputs) -> Any:
        key, action_key = jax.random.split(jax.random.wrap_key_data(key_words, impl=generator))
        own = guard.Guard(form.with_arrays(arrays), seat, horizon)
        proposed = own.propose(memory, inputs, action_key)
        return own, proposed, own.is_usable(inputs, proposed), jax.random.key_data(key)

    def act(arrays: list[Array], memory: Any, key_words: Array, *given: Any) -> Any:
        # On a refusal the caller keeps the old memory. Selecting it here would slow RL² by half.
        _, proposed, ok, key_words = proposal(arrays, memory, key_words, guard.Inputs(*given))
        return jnp.append(proposed.action, ok), proposed.memory, key_words  # in one transfer

    def supervise(
        arrays: list[Array],
        memory: Any,
        held: guard.Held,
        key_words: Array,
        inputs: guard.Inputs,
        orders: guard.Orders,
    ) -> Any:
        own, proposed, ok, key_words = proposal(arrays, memory, key_words, inputs)
        action, memory, held, mode = own.step(memory, held, inputs, proposed, ok, orders)
        return jnp.append(action, mode), (memory, held, key_words), ok

    def applied(arrays: list[Array], memory: Any, held: guard.Held, action: Array) -> Any:
        return guard.Guard(form.with_arrays(arrays), seat, horizon).applied(memory, held, action)

    return quick_jit(act), quick_jit(supervise), quick_jit(applied)


def _flat_observation(space: Space, observation: Any) -> np.ndarray:
    try:
        with suppress(FloatingPointError), np.errstate(over="raise"):
            return space.flatten(observation)
        return space.flatten(jax.tree.map(_within_float32, observation))  # a huge float64
    except SpaceMismatch as error:
        raise InputError(f"The observation does not fit the agent's space: {error}.") from None


def _within_float32(value: Any) -> Any:
    if np.asarray(value).dtype.kind != "f":
        return value
    clipped = np.clip(value, -guard.LARGEST_INPUT, guard.LARGEST_INPUT)
    return np.where(np.isfinite(value), clipped, np.nan)


def _flat_mask(space: ActionSpace, mask: Any, must_allow: bool = False) -> np.ndarray:
    try:
        return flat_mask(space, mask, must_allow)
    except SpaceMismatch as error:
        raise InputError(f"The agent cannot act with this action_mask: {error}.") from None


# Checks ahead of the guard: `observe` must refuse at once, and a team before any agent has acted.


def checked_reward(reward: Any) -> float:
    if reward is None:
        raise InputError("This agent needs the reward. To do without, train with --hide-reward.")
    if not math.isfinite(number := float(reward)):
        raise InputError(f"The reward is {number}. The controller has not taken it in.")
    return number


def checked_observation(space: Space, observation: Any) -> np.ndarray:
    if not np.isfinite(obs := _flat_observation(space, observation)).all():
        raise InputError(_REFUSALS["observation"])
    return obs


def checked_mask(space: ActionSpace, mask: Any) -> np.ndarray:
    return _flat_mask(space, mask, must_allow=True)

"""RL²'s actor, and its two memories, which have the same `step`."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from quickstudy.core.types import AnyArray, Percept, PerTask
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.arrays import host_rng, tree_where
from quickstudy.learning.distributions import choose
from quickstudy.learning.features import action_features
from quickstudy.learning.layers import GRU, Hidden, xavier, zeros
from quickstudy.learning.normalizer import Normalizer

_MOST_QUERIES = 16


class Experience(NamedTuple):
    """What is known before an action. "Last" reaches across the end of an episode."""

    features: Float[Array, " features"]  # the encoded observation
    last_obs: Float[Array, " vector"]
    last_action: Float[Array, " action"]
    last_reward: Float[Array, " 1"]
    clock: Float[Array, " 2"]  # how much of the trial and of the episode has passed
    done: Bool[Array, " 1"]  # the observation begins an episode


class Readout(NamedTuple):
    features: Float[Array, " readout"]  # for the head
    shortcut: Float[Array, " outputs"] | float  # added to the head's outputs


class GRUMemory(eqx.Module):
    """As in the paper: a GRU on the observation, the last action and reward, and a done flag."""

    gru: GRU

    def __init__(
        self, features: int, actions: int, size: int, span: int, *, key: PRNGKeyArray
    ) -> None:
        self.gru = GRU(features + actions + 2, size, span, key=key)

    def step(self, state: Hidden, x: Experience) -> tuple[Hidden, Readout]:
        inputs = jnp.concatenate([x.features, x.last_action, x.last_reward, x.done])
        state = self.gru(state, inputs)
        return state, Readout(jnp.concatenate([state, inputs]), 0.0)


class TrialMemory(eqx.Module):
    """A GRU on all of the experience, with two products.

    To adapt is to store "this action paid in that state", and to look it up when the state comes
    back. Sums of inputs express neither, so a plain GRU starts on a plateau. This memory is thus
    also written with state × action × reward, and read with memory × state.
    """

    gru: GRU
    write_state: Float[Array, "vector+1 memory"]
    write_action: Float[Array, "action memory"]
    query: Float[Array, "features+1 queries"]
    read: Float[Array, "memory outputs*queries"]

    def __init__(
        self,
        features: int,
        actions: int,
        size: int,
        span: int,
        *,
        vector: int,
        outputs: int,
        key: PRNGKeyArray,
        product_key: PRNGKeyArray,
    ) -> None:
        self.gru = GRU(features + vector + actions + 4, size, span, key=key)
        rng, queries = host_rng(product_key), min(features + 1, _MOST_QUERIES)
        self.write_state = xavier(rng, vector + 1, size, 2)
        self.write_action = xavier(rng, actions, size, 2)
        self.query = xavier(rng, features + 1, queries)
        self.read = zeros(size, queries * outputs)

    def step(self, state: Hidden, x: Experience) -> tuple[Hidden, Readout]:
        inputs, one = jnp.concatenate(x), jnp.ones(1)
        place = jnp.concatenate([x.last_obs, one]) @ self.write_state
        state = self.gru(state, inputs, place * (x.last_action @ self.write_action) * x.last_reward)

        query = jnp.concatenate([x.features, one]) @ self.query
        recalled = jnp.sum((state @ self.read).reshape(-1, len(query)) * query[None], axis=1)
        return state, Readout(jnp.concatenate([state, inputs]), recalled)


class History(NamedTuple):
    """The last step, also across the end of an episode, and the clock."""

    obs: Float[AnyArray, "*rows vector"]
    action: Float[AnyArray, "*rows action"]  # as features
    reward: Float[AnyArray, "*rows 1"]
    clock: Float[AnyArray, "*rows 2"]  # the shares of the trial and of the horizon that have passed


class TrialState(NamedTuple):
    """All that the actor carries from one step to the next."""

    hidden: Float[AnyArray, " memory"]
    obs: Float[AnyArray, " vector"]
    action: Float[AnyArray, " action"]
    reward: Float[AnyArray, " 1"]
    episode: Int[AnyArray, ""]  # of the trial, from 0
    step: Int[AnyArray, ""]  # of the episode

    def at_next_episode(self) -> "TrialState":
        return self._replace(episode=self.episode + 1, step=0 * self.step)


class Carry(NamedTuple):
    now: TrialState
    episode_start: TrialState


class TrialActor(eqx.Module):
    """Beyond the trained trial, each episode restarts from the memory of the last trained one.

    The network has never seen a longer trial or a longer episode, and loses control in either. So
    once an episode has run past the trained horizon, the actor starts the next one by itself.
    """

    explores_to_adapt: ClassVar[bool] = True  # so an export that draws no actions says so

    policy: Any  # RL²'s `TrialNetwork`
    observations: Normalizer
    rewards: Normalizer
    start: TrialState | PerTask[TrialState]
    horizon: Int[AnyArray, ""]
    trial_episodes: int = eqx.field(static=True)
    deterministic: bool = eqx.field(static=True, default=False)
    records_state: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> Carry:
        assert isinstance(self.start, TrialState), "the sampler hands each slot its own task's"
        return Carry(self.start, self.start)

    def act(
        self,
        memory: Carry,
        percept: Percept,
        key: PRNGKeyArray,
        taken: Shaped[Array, " action"] | None = None,
    ) -> tuple[Action, Carry, Extras]:
        """`taken` is a recorded action, which the memory gets in place of the chosen one."""
        now, episode_start = memory
        has_acted = now.step > 0  # before that, an adapted state holds its own last reward
        if not self.policy.hides_reward:
            now = now._replace(reward=jnp.where(has_acted, percept.reward[None], now.reward))
        first = percept.first | (now.step > self.horizon)
        begins = first & has_acted
        is_trained = now.episode + 1 < self.trial_episodes
        episode_start = tree_where(begins & is_trained, now.at_next_episode(), episode_start)
        now = tree_where(begins, episode_start, now)

        clock = [now.episode / self.trial_episodes, jnp.minimum(now.step / self.horizon, 1)]
        history = History(now.obs, now.action, now.reward, jnp.stack(clock))
        normalizers = (self.observations, self.rewards)
        inputs = self.policy.read(percept.obs, first, history, *normalizers)
        hidden, distribution = self.policy.step(now.hidden, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)

        obs = self.policy.layout.vector(percept.obs)
        features = action_features(self.policy.action_space, action if taken is None else taken)
        now = now._replace(hidden=hidden, obs=obs, action=features, step=now.step + 1)
        extras = now._asdict() if self.records_state else history._asdict()
        return action, Carry(now, episode_start), {"log_prob": log_prob, **extras}

    def applied(self, memory: Carry, action: Action) -> Carry:
        """The memory, had this action reached the plant in place of the last one."""
        features = action_features(self.policy.action_space, action)
        return memory._replace(now=memory.now._replace(action=features))

"""RL²'s actor: its memory runs through the episodes of a trial."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from quickstudy.actors.basic import Action, Extras
from quickstudy.core.types import AnyArray, Percept, PerTask
from quickstudy.nets.distributions import choose
from quickstudy.nets.features import action_features, action_of
from quickstudy.nets.normalizer import Normalizer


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
    """Past the trained trial, each episode begins as the last trained one did.

    The network has never seen a longer trial or a longer episode, and loses control in either. So
    once an episode has run past the trained horizon, the actor starts the next one by itself.
    """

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
        """`taken` is a recorded action, to remember in place of its own."""
        now, episode_start = memory
        has_acted = now.step > 0  # until then the state holds the last reward itself
        if not self.policy.hides_reward:
            now = now._replace(reward=jnp.where(has_acted, percept.reward[None], now.reward))
        first = percept.first | (now.step > self.horizon)
        begins = first & has_acted
        is_trained = now.episode + 1 < self.trial_episodes
        episode_start = _where(begins & is_trained, now.at_next_episode(), episode_start)
        now = _where(begins, episode_start, now)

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

    def last_action(self, memory: Carry) -> Action:
        return action_of(self.policy.action_space, memory.now.action)

    def overruled(self, memory: Carry, action: Action) -> Carry:
        """As if it had just taken this action."""
        features = action_features(self.policy.action_space, action)
        return memory._replace(now=memory.now._replace(action=features))


def _where(condition: Bool[Array, ""], chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)

"""RL²'s actor: its memory runs through the episodes of a trial."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.core.types import Array, Percept, PerTask, Spec
from quickstudy.nets.distributions import choose
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import Policy
from quickstudy.nets.senses import Senses, action_feature_size, action_features
from quickstudy.nets.trial_tower import History, TrialTower


class Belief(NamedTuple):
    """All that the actor carries from one step to the next."""

    hidden: Array
    obs: Array
    action: Array
    reward: Array
    episode: Array  # of the trial, from 0
    step: Array  # of the episode

    @classmethod
    def empty(cls, spec: Spec, memory_size: int) -> "Belief":
        return cls(
            hidden=np.zeros(memory_size, np.float32),
            obs=np.zeros(Senses.of(spec.observation).vector_size, np.float32),
            action=np.zeros(action_feature_size(spec.action), np.float32),
            reward=np.zeros(1, np.float32),
            episode=np.zeros((), np.int32),
            step=np.zeros((), np.int32),
        )

    def at_next_episode(self) -> "Belief":
        return self._replace(episode=self.episode + 1, step=0 * self.step)


class Memory(NamedTuple):
    now: Belief
    episode_start: Belief


class TrialActor(eqx.Module):
    """Past the trained trial, each episode begins as the last trained one did.

    The network has never seen a longer trial, and would drift.
    """

    policy: TrialTower[Policy]
    observations: Normalizer
    rewards: Normalizer
    start: Belief | PerTask[Belief]
    horizon: Array
    trial_episodes: int = eqx.field(static=True)
    deterministic: bool = eqx.field(static=True, default=False)
    records_belief: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> Memory:
        assert isinstance(self.start, Belief), "the sampler hands each slot its own task's"
        return Memory(self.start, self.start)

    def act(
        self, memory: Memory, percept: Percept, key: Array, taken: Array | None = None
    ) -> tuple[Array, Memory, dict[str, Array]]:
        """`taken` is a recorded action, to remember in place of its own."""
        now, episode_start = memory
        has_acted = now.step > 0  # until then the belief holds the last reward itself
        now = now._replace(reward=jnp.where(has_acted, percept.reward[None], now.reward))
        begins = percept.first & has_acted
        is_trained = now.episode + 1 < self.trial_episodes
        episode_start = _where(begins & is_trained, now.at_next_episode(), episode_start)
        now = _where(begins, episode_start, now)

        clock = [now.episode / self.trial_episodes, jnp.minimum(now.step / self.horizon, 1)]
        history = History(now.obs, now.action, now.reward, jnp.stack(clock))
        inputs = self.policy.senses.read(percept.obs, percept.first, self.observations)
        inputs = inputs._replace(history=history.normalized(self.observations, self.rewards))
        hidden, distribution = self.policy.step(now.hidden, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)

        obs = self.policy.senses.vector(percept.obs)
        features = action_features(self.policy.action_space, action if taken is None else taken)
        now = now._replace(hidden=hidden, obs=obs, action=features, step=now.step + 1)
        extras = now._asdict() if self.records_belief else history._asdict()
        return action, Memory(now, episode_start), {"log_prob": log_prob, **extras}


def _where(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)

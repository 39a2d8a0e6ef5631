"""RL² (Duan et al. 2016, arXiv 1611.02779), trained with PPO.

A trial is several episodes of one task. A recurrent policy sees each step's action and reward,
keeps its memory through the trial, and is paid for all of it. So it learns to explore in the
early episodes and to use what it found in the later ones. Adapting changes no weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.actors.trial import Belief, TrialActor
from quickstudy.algorithms.actor_critic.clipped_update import ClippedOptions, clipped_update
from quickstudy.algorithms.actor_critic.learner import (
    Batch,
    Learner,
    in_standard_units,
    memory_bytes,
)
from quickstudy.core.episodes import action_metrics, by_episode, score_metrics
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Array, Key, Metrics, Percept, PerTask, Plan, Rollout, Spec, Task
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.tower import as_rows, unroll
from quickstudy.nets.trial_tower import History, TrialTower
from quickstudy.ops.returns import generalized_advantages

_OBSERVATION_COPIES = 7  # each row also holds the observation before it


class State(NamedTuple):
    learner: Learner
    observations: Normalizer
    rewards: Normalizer  # over all tasks: a task's own statistics would hide what sets it apart
    start: Any  # the Belief that a trial begins with; during adaptation, a PerTask of them
    horizon: Array  # as trained, which the policy's clock counts in
    iteration: Array


@dataclass(frozen=True, kw_only=True)
class RL2(ClippedOptions):
    """Learns a recurrent policy that adapts within a few episodes, in its memory alone."""

    trial_episodes: int = option(2, "episodes of one task in a trial", at_least=2, at_most=1001)
    meta_batch_size: int = option(64, "trials in each iteration, each on a new task", at_least=1)
    minibatch_trials: int = option(16, "trials in a minibatch", at_least=1)
    memory_size: int = option(64, "units of the GRU", at_least=1)
    hidden_sizes: tuple[int, ...] = with_default(ClippedOptions, "hidden_sizes", (64,))
    gae_lambda: float = with_default(ClippedOptions, "gae_lambda", 0.8)
    learning_rate: float = with_default(ClippedOptions, "learning_rate", 4e-3)
    epochs: int = with_default(ClippedOptions, "epochs", 3)

    def plan(self, spec: Spec) -> Plan:
        rows = self.meta_batch_size * self.trial_episodes * spec.horizon
        needed = memory_bytes(self, spec, rows, self.memory_size, copies=_OBSERVATION_COPIES)
        stages = self.trial_episodes - 1
        return Plan(self.meta_batch_size, 1, stages, needed, trial=True, iterations=500)

    def init(self, spec: Spec, key: Key) -> State:
        span = self.trial_episodes * spec.horizon
        make_tower = partial(TrialTower, spec, memory_size=self.memory_size, span=span)
        start = Belief.empty(spec, self.memory_size)
        normalizers = (Normalizer.empty(len(start.obs)), Normalizer.empty(1))
        counts = (np.asarray(spec.horizon, np.int32), np.zeros((), np.int32))
        return State(Learner.new(self, spec, make_tower, key), *normalizers, start, *counts)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        task_key, sample_key, order_key = jax.random.split(key, 3)
        tasks = collect.draw(self.meta_batch_size, task_key)
        actor, quota = self.actor(state), self.trial_episodes
        rollout = collect.episodes(actor, tasks, sample_key, slots=1, quota=quota)
        rollout = rollout._replace(final_obs=None, memory=None)  # unused, and as large as `obs`

        # The learner must see what the actor saw. Only the first policy ignores its inputs.
        updated = self._with_statistics(state, rollout)
        seen_with = state if state.iteration else updated
        decays = np.array([self.gamma, self.gae_lambda], np.float32)
        batch = _trial_batch(seen_with, as_rows(rollout), decays)
        rollout = rollout._replace(obs=None, extras={})  # the batch has its own
        learner, batch = in_standard_units(state.learner, batch)
        learner, step_metrics = clipped_update(
            self, learner, batch, self.minibatch_trials, state.iteration, order_key
        )

        returns, lengths, successes = by_episode(rollout, quota)
        metrics = score_metrics(returns[..., -1], lengths[..., -1], successes[..., -1])
        metrics["return_before"] = float(returns[..., 0].mean())
        metrics["trial_return"] = float(returns.sum(axis=-1).mean())
        metrics |= action_metrics(rollout, collect.spec.action)
        metrics |= learner.policy.parameters.head.std_metrics()
        iteration = np.asarray(state.iteration + 1, np.int32)
        return updated._replace(learner=learner, iteration=iteration), metrics | step_metrics

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        """Play one episode, and keep the memory that it ends with."""
        if self._is_adapted(state):
            return state
        actor = replace(self.actor(state), records_belief=True)
        rollout = collect.episodes(actor, tasks, key, slots=1)
        return _after_episodes(state, as_rows(rollout))

    def actor(self, state: State, deterministic: bool = False) -> TrialActor:
        return TrialActor(
            state.learner.policy.parameters,
            state.observations,
            state.rewards,
            state.start,
            state.horizon,
            self.trial_episodes,
            deterministic,
        )

    def _adapt_to_recorded(self, state: State, episode: Rollout) -> State:
        """The memory reads the episode as if it had taken those actions itself."""
        if self._is_adapted(state):
            return state
        start = state.start
        start = jax.tree.map(lambda x: x[0], start.value) if isinstance(start, PerTask) else start
        actor = replace(self.actor(state._replace(start=start)), records_belief=True)
        return _after_episodes(state, episode._replace(extras=_followed(actor, episode)))

    def _is_adapted(self, state: State) -> bool:
        start = state.start.value if isinstance(state.start, PerTask) else state.start
        return bool(np.max(start.episode) + 1 >= self.trial_episodes)

    def _with_statistics(self, state: State, rollout: Rollout) -> State:
        observations = state.observations
        if self.normalize_observations:
            vector = state.learner.policy.parameters.senses.vector(rollout.obs, np)
            observations = observations.updated(vector, rollout.valid)
        rewards = state.rewards.updated(rollout.reward, rollout.valid)
        return state._replace(observations=observations, rewards=rewards)


def _after_episodes(state: State, episodes: Rollout) -> State:
    """`episodes` are [tasks, T], with the belief after each step in their extras."""
    last = (np.arange(len(episodes.valid)), episodes.valid.sum(axis=-1) - 1)
    belief = Belief(*(np.asarray(episodes.extras[name])[last] for name in Belief._fields))
    belief = belief._replace(reward=episodes.reward[last][:, None])
    return state._replace(start=PerTask(belief.at_next_episode()))


@jax.jit
def _followed(actor: TrialActor, episode: Rollout) -> dict[str, Array]:
    def step(memory: Any, row: Any) -> tuple[Any, dict[str, Array]]:
        return actor.act(memory, row[0], jax.random.key(0), taken=row[1])[1:]

    percepts = Percept(episode.obs[0], jnp.roll(episode.reward[0], 1), episode.first[0])
    extras = jax.lax.scan(step, actor.initial_memory(), (percepts, episode.action[0]))[1]
    return jax.tree.map(lambda x: x[None], extras)


@jax.jit
def _trial_batch(state: State, trials: Rollout, decays: Array) -> Batch:
    critic, valid = state.learner.critic.parameters, trials.valid
    history = History(*(trials.extras[name] for name in History._fields))
    inputs = critic.senses.read(trials.obs, trials.first, state.observations)
    inputs = inputs._replace(history=history.normalized(state.observations, state.rewards))
    hidden = jnp.zeros((len(valid), critic.gru.size))
    values = state.learner.in_reward_units(unroll(critic.step, hidden, inputs)[1])
    values = values.reshape(valid.shape)

    # The trial counts as one episode. Cut at each episode's end, exploring would earn nothing.
    last = ~jnp.pad(valid[:, 1:], ((0, 0), (0, 1)))
    advantages = jax.vmap(generalized_advantages, in_axes=(0,) * 6 + (None, None))(
        trials.reward, values, jnp.roll(values, -1, axis=1), last, last, valid, *decays
    )
    sampled = (trials.action, trials.extras["log_prob"], valid)
    return Batch(inputs, hidden, hidden, *sampled, advantages, values + advantages)

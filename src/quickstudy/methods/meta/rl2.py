"""RL² (Duan et al. 2016, arXiv 1611.02779).

A trial is several episodes of one task. A recurrent policy sees each step's action and reward,
keeps its memory through the trial, and is paid for all of it. So it learns to explore in the
early episodes and to use what it found in the later ones. Adapting changes no weight.

Where we differ: PPO trains it, not TRPO. Rewards are standardized, and the head reads the step's
inputs beside the memory. `--memory gru` is the paper's GRU; the default `TrialMemory` also has a
clock, the last observation and two products.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Shaped

from quickstudy.core.episodes import action_metrics, by_episode, score_metrics
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Capabilities, Collect
from quickstudy.core.spaces import ActionSpace
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.arrays import as_rows, unroll
from quickstudy.learning.features import Observation, ObservationLayout, action_feature_size
from quickstudy.learning.layers import Activation, Hidden
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Encoder, Head
from quickstudy.methods import ppo
from quickstudy.methods.actor_critic import Learner, Sequences, in_standard_units, memory_bytes
from quickstudy.methods.meta.trial_memory import (
    Experience,
    GRUMemory,
    History,
    TrialActor,
    TrialMemory,
    TrialState,
)
from quickstudy.methods.options import RELU, updated_normalizer
from quickstudy.methods.policy_gradient import episode_advantages

_OBSERVATION_COPIES = 7  # each row also holds the observation before it


class TrialNetwork(eqx.Module, Generic[Head]):
    """Encoder, memory, head. The policy is one of these, and the critic another."""

    encoder: Encoder
    memory: GRUMemory | TrialMemory
    head: Head
    layout: ObservationLayout = eqx.field(static=True)
    action_space: ActionSpace = eqx.field(static=True)
    hides_reward: bool = eqx.field(static=True)

    def __init__(
        self,
        options: "RL2",
        spec: Spec,
        make_head: Callable[[int, PRNGKeyArray], Head],
        *,
        key: PRNGKeyArray,
    ) -> None:
        encoder_key, memory_key, head_key, product_key = jax.random.split(key, 4)
        self.layout, self.action_space = ObservationLayout.of(spec.observation), spec.action
        self.hides_reward = spec.hides_reward
        self.encoder = Encoder(spec.observation, key=encoder_key)
        span = options.trial_episodes * spec.horizon
        sizes = (self.encoder.size, action_feature_size(spec.action), options.memory_size, span)
        if options.memory == "gru":
            self.memory = GRUMemory(*sizes, key=memory_key)
        else:
            vector, outputs = self.layout.vector_size, len(make_head(1, key).network.biases[-1])
            self.memory = TrialMemory(
                *sizes, vector=vector, outputs=outputs, key=memory_key, product_key=product_key
            )
        gru = self.memory.gru
        self.head = make_head(gru.size + len(gru.input_weights), head_key)

    def read(
        self,
        obs: Shaped[AnyArray, "*rows obs"],
        first: Bool[AnyArray, "*rows"],
        last: History,
        observations: Normalizer,
        rewards: Normalizer,
    ) -> tuple[Observation, History]:
        """The inputs of `step`. At a trial's first step the history is zeros."""
        has_last = jnp.any(last.clock > 0, axis=-1, keepdims=True)
        last_obs = jnp.where(has_last, observations(last.obs), 0)
        last_reward = jnp.where(has_last & (not self.hides_reward), rewards(last.reward), 0)
        history = History(last_obs, last.action, last_reward, 2 * last.clock - 1)
        return self.layout.read(obs, observations, first), history

    def step(self, hidden: Hidden, inputs: tuple[Observation, History]) -> tuple[Hidden, Any]:
        """The memory is told that an episode has ended, and is not cleared."""
        obs, history = inputs
        experience = Experience(self.encoder(obs), *history, done=obs.first[None])
        hidden, readout = self.memory.step(hidden, experience)
        outputs = self.head.network(readout.features) + readout.shortcut
        return hidden, self.head.from_outputs(outputs, obs.mask)


class State(NamedTuple):
    learner: Learner
    observations: Normalizer
    rewards: Normalizer  # over all tasks: a task's own statistics would hide what sets it apart
    start: Any  # the TrialState that a trial begins with; during adaptation, a PerTask of them
    horizon: Int[AnyArray, ""]  # of training; the unit of the policy's clock
    iteration: Int[AnyArray, ""]


@jax.jit
def trial_batch(state: State, trials: Rollout, gamma: float, gae_lambda: float) -> Sequences:
    """The objective is the return of a whole trial. `trials` are [trials, T]."""
    policy, critic = state.learner.policy.parameters, state.learner.critic.parameters
    history, valid = History(*(trials.extras[name] for name in History._fields)), trials.valid
    inputs = critic.read(trials.obs, trials.first, history, state.observations, state.rewards)
    policy_start, critic_start = (
        jnp.tile(each.memory.gru.initial_state(), (len(valid), 1)) for each in (policy, critic)
    )
    values = state.learner.in_reward_units(unroll(critic.step, critic_start, inputs)[1])
    values = values.reshape(valid.shape)

    # The trial counts as one episode. Otherwise exploring would earn nothing.
    advantages = episode_advantages(trials.reward, values, valid, gamma, gae_lambda)
    sampled = (trials.action, trials.extras["log_prob"], valid)
    return Sequences(inputs, policy_start, critic_start, *sampled, advantages, values + advantages)


@dataclass(frozen=True, kw_only=True)
class RL2(ppo.ClipOptions):
    """Learns a recurrent policy that adapts within a few episodes, in its memory alone."""

    capabilities = Capabilities(
        hides_reward=True, masks=True, teams="shared", needs_tasks=True, adapts_to_recorded=True
    )

    hidden_sizes: tuple[int, ...] = with_default(ppo.ClipOptions, "hidden_sizes", (64,))
    activation: Activation = with_default(ppo.ClipOptions, "activation", RELU)
    gae_lambda: float = with_default(ppo.ClipOptions, "gae_lambda", 0.8)
    learning_rate: float = with_default(ppo.ClipOptions, "learning_rate", 4e-3)
    epochs: int = with_default(ppo.ClipOptions, "epochs", 3)
    trial_episodes: int = option(2, "episodes of one task in a trial", at_least=2, at_most=1001)
    meta_batch_size: int = option(64, "trials in each iteration, each on a new task", at_least=1)
    minibatch_trials: int = option(16, "trials in a minibatch", at_least=1)
    memory_size: int = option(64, "units of the GRU", at_least=1)
    memory: Literal["trial", "gru"] = option("trial", "gru is the paper's: no clock, no products")

    def plan(self, spec: Spec) -> Plan:
        rows = self.meta_batch_size * self.trial_episodes * spec.horizon
        needed = memory_bytes(self, spec, rows, self.memory_size, copies=_OBSERVATION_COPIES)
        stages = self.trial_episodes - 1
        return Plan(self.meta_batch_size, 1, stages, needed, trial=True, iterations=500)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        learner = Learner.new(self, spec, partial(TrialNetwork, self, spec), key)
        policy, zero = learner.policy.parameters, np.zeros((), np.int32)
        start = TrialState(
            hidden=np.asarray(policy.memory.gru.initial_state()),
            obs=np.zeros(policy.layout.vector_size, np.float32),
            action=np.zeros(action_feature_size(spec.action), np.float32),
            reward=np.zeros(1, np.float32),
            episode=zero,
            step=zero,
        )
        observations, rewards = Normalizer.empty(len(start.obs)), Normalizer.empty(1)
        return State(
            learner, observations, rewards, start, np.asarray(spec.horizon, np.int32), zero
        )

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        # A resumed run may have longer episodes, which the actor must not cut.
        state = state._replace(
            horizon=np.maximum(state.horizon, collect.spec.horizon, dtype=np.int32)
        )
        task_key, sample_key, order_key = jax.random.split(key, 3)
        tasks, quota = collect.draw(self.meta_batch_size, task_key), self.trial_episodes
        rollout = collect.episodes(self.actor(state), tasks, sample_key, slots=1, quota=quota)
        rollout = rollout._replace(final_obs=None, memory=None)  # unused, and as large as `obs`

        # Learn with the statistics that sampled the batch, unless this is the first policy, which
        # ignores its inputs.
        layout = state.learner.policy.parameters.layout
        updated = state._replace(
            observations=updated_normalizer(self, state.observations, layout, rollout),
            rewards=state.rewards.updated(rollout.reward, rollout.valid),
        )
        seen_with = state if state.iteration else updated
        batch = trial_batch(seen_with, as_rows(rollout), self.gamma, self.gae_lambda)
        rollout = rollout._replace(obs=None, extras={})  # the batch has its own
        # A minibatch is whole trials, replayed from their start, so the gradient runs through all.
        learner, batch = in_standard_units(state.learner, batch)
        size = self.minibatch_trials
        learner, step_metrics = ppo.update(self, learner, batch, size, state.iteration, order_key)

        returns, lengths, successes = by_episode(rollout, quota)
        metrics = score_metrics(returns[..., -1], lengths[..., -1], successes[..., -1])
        metrics["return_before"] = float(returns[..., 0].mean())
        metrics["trial_return"] = float(returns.sum(axis=-1).mean())
        metrics |= action_metrics(rollout, collect.spec.action)
        metrics |= learner.policy.parameters.head.std_metrics()
        iteration = np.asarray(state.iteration + 1, np.int32)
        return updated._replace(learner=learner, iteration=iteration), metrics | step_metrics

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        """Play one episode, and keep the memory that it ends with."""
        if _is_adapted(self, state):
            return state
        actor = replace(self.actor(state), records_state=True)
        return _after_episodes(state, as_rows(collect.episodes(actor, tasks, key, slots=1)))

    def actor(self, state: State, deterministic: bool = False) -> TrialActor:
        policy, normalizers = state.learner.policy.parameters, (state.observations, state.rewards)
        return TrialActor(
            policy, *normalizers, state.start, state.horizon, self.trial_episodes, deterministic
        )

    def _adapt_to_recorded(self, state: State, episode: Rollout) -> State:
        """The memory reads the episode as if it had taken those actions itself."""
        if _is_adapted(self, state):
            return state
        start = state.start
        start = jax.tree.map(lambda x: x[0], start.value) if isinstance(start, PerTask) else start
        actor = replace(self.actor(state._replace(start=start)), records_state=True)
        return _after_episodes(state, episode._replace(extras=_replayed_states(actor, episode)))


def _is_adapted(options: RL2, state: State) -> bool:
    start = state.start.value if isinstance(state.start, PerTask) else state.start
    return bool(np.max(start.episode) + 1 >= options.trial_episodes)


def _after_episodes(state: State, episodes: Rollout) -> State:
    """`episodes` are [tasks, T], with the actor's state after each step in their extras."""
    last = (np.arange(len(episodes.valid)), episodes.valid.sum(axis=-1) - 1)
    end = TrialState(*(np.asarray(episodes.extras[name])[last] for name in TrialState._fields))
    end = end._replace(reward=episodes.reward[last][:, None])
    return state._replace(start=PerTask(end.at_next_episode()))


@jax.jit
def _replayed_states(actor: TrialActor, episode: Rollout) -> dict[str, Array]:
    def step(memory: Any, row: Any) -> tuple[Any, dict[str, Array]]:
        return actor.act(memory, row[0], jax.random.key(0), taken=row[1])[1:]

    percepts = Percept(episode.obs[0], jnp.roll(episode.reward[0], 1), episode.first[0])
    extras = jax.lax.scan(step, actor.initial_memory(), (percepts, episode.action[0]))[1]
    return jax.tree.map(lambda x: x[None], extras)

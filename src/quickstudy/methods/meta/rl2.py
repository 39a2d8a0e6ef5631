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
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from quickstudy.core.episodes import action_metrics, by_episode, score_metrics
from quickstudy.core.options import option
from quickstudy.core.protocols import Capabilities, Collect
from quickstudy.core.spaces import ActionSpace
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.arrays import as_rows, masked_mean, unroll
from quickstudy.learning.distributions import entropy_by_row, log_prob_by_row
from quickstudy.learning.features import Observation, ObservationLayout, action_feature_size
from quickstudy.learning.layers import Activation, Hidden, Memory
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Encoder, Head
from quickstudy.learning.updates import annealed, minibatch_order
from quickstudy.methods.actor_critic import (
    Batch,
    Learner,
    distributions,
    fit,
    in_standard_units,
    memory_bytes,
)
from quickstudy.methods.meta.trial_memory import (
    Experience,
    GRUMemory,
    History,
    TrialActor,
    TrialMemory,
    TrialState,
)
from quickstudy.methods.options import DISCOUNT, RELU, SPREAD, check_policy_options
from quickstudy.methods.policy_gradient import (
    clipped_surrogate,
    generalized_advantages,
    importance_ratios,
)

_OBSERVATION_COPIES = 7  # each row also holds the observation before it


@dataclass(frozen=True, kw_only=True)
class RL2:
    """Learns a recurrent policy that adapts within a few episodes, in its memory alone."""

    capabilities = Capabilities(
        hides_reward=True, masks=True, teams="shared", needs_tasks=True, adapts_to_recorded=True
    )

    hidden_sizes: tuple[int, ...] = option((64,), "widths of the hidden layers", at_least=1)
    activation: Activation = option(RELU, "of the hidden layers")
    normalize_observations: bool = option(True, "standardize them by running statistics")
    gamma: float = option(DISCOUNT, "discount", at_least=0, at_most=1)
    initial_std: float = option(SPREAD, "spread of continuous actions; the bounds are ±1", above=0)
    min_std: float = option(0.01, "floor of that spread", above=0)
    gae_lambda: float = option(0.8, "GAE's λ", at_least=0, at_most=1)
    learning_rate: float = option(4e-3, "Adam's, at the start", above=0)
    entropy_weight: float = option(0.0, "bonus for random actions, at the start", at_least=0)
    max_grad_norm: float = option(0.5, "a longer gradient is scaled down to this", above=0)
    anneal_iterations: int = option(
        500, "iterations over which the rate and the bonus fall to a twentieth", at_least=1
    )
    clip_range: float = option(0.2, "how far from 1 a probability ratio may gain", above=0)
    anneal_clip_range: bool = option(False, "let the clip range fall with the rate")
    epochs: int = option(3, "passes over each batch", at_least=1, at_most=1000)
    trial_episodes: int = option(2, "episodes of one task in a trial", at_least=2, at_most=1001)
    meta_batch_size: int = option(64, "trials in each iteration, each on a new task", at_least=1)
    minibatch_trials: int = option(16, "trials in a minibatch", at_least=1)
    memory_size: int = option(64, "units of the GRU", at_least=1)
    memory: Literal["trial", "gru"] = option("trial", "gru is the paper's: no clock, no products")

    def __post_init__(self) -> None:
        check_policy_options(self)

    def plan(self, spec: Spec) -> Plan:
        rows = self.meta_batch_size * self.trial_episodes * spec.horizon
        needed = memory_bytes(self, spec, rows, self.memory_size, copies=_OBSERVATION_COPIES)
        stages = self.trial_episodes - 1
        return Plan(self.meta_batch_size, 1, stages, needed, trial=True, iterations=500)

    def init(self, spec: Spec, key: PRNGKeyArray) -> "State":
        return initial_state(self, spec, key)

    def iterate(
        self, state: "State", collect: Collect, key: PRNGKeyArray
    ) -> tuple["State", Metrics]:
        return iterate(self, state, collect, key)

    def adapt(
        self, state: "State", collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> "State":
        return adapt(self, state, collect, tasks, key)

    def actor(self, state: "State", deterministic: bool = False) -> TrialActor:
        policy, normalizers = state.learner.policy.parameters, (state.observations, state.rewards)
        return TrialActor(
            policy, *normalizers, state.start, state.horizon, self.trial_episodes, deterministic
        )

    def _adapt_to_recorded(self, state: "State", episode: Rollout) -> "State":
        return adapt_to_recorded(self, state, episode)


# The state


class TrialNetwork(eqx.Module, Generic[Head]):
    """Encoder, memory, head. The policy is one of these, and the critic another."""

    encoder: Encoder
    memory: Memory[Hidden]
    head: Head
    layout: ObservationLayout = eqx.field(static=True)
    action_space: ActionSpace = eqx.field(static=True)
    hides_reward: bool = eqx.field(static=True)

    def __init__(
        self,
        options: RL2,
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
        memory: GRUMemory | TrialMemory
        if options.memory == "gru":
            memory = GRUMemory(*sizes, key=memory_key)
        else:
            vector, outputs = self.layout.vector_size, len(make_head(1, key).network.biases[-1])
            memory = TrialMemory(
                *sizes, vector=vector, outputs=outputs, key=memory_key, product_key=product_key
            )
        self.memory = memory
        self.head = make_head(memory.gru.size + len(memory.gru.input_weights), head_key)

    def read(
        self,
        obs: Shaped[AnyArray, "*rows obs"],
        first: Bool[AnyArray, "*rows"],
        last: History,
        observations: Normalizer,
        rewards: Normalizer,
    ) -> tuple[Observation, History]:
        """The inputs of `step`. A trial's first step has no last one, and gets zeros."""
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
    horizon: Int[AnyArray, ""]  # as trained, which the policy's clock counts in
    iteration: Int[AnyArray, ""]


def initial_state(options: RL2, spec: Spec, key: PRNGKeyArray) -> State:
    learner = Learner.new(options, spec, partial(TrialNetwork, options, spec), key)
    policy, zero = learner.policy.parameters, np.zeros((), np.int32)
    start = TrialState(
        hidden=np.asarray(policy.memory.initial_state()),
        obs=np.zeros(policy.layout.vector_size, np.float32),
        action=np.zeros(action_feature_size(spec.action), np.float32),
        reward=np.zeros(1, np.float32),
        episode=zero,
        step=zero,
    )
    observations, rewards = Normalizer.empty(len(start.obs)), Normalizer.empty(1)
    return State(learner, observations, rewards, start, np.asarray(spec.horizon, np.int32), zero)


# The loss


@jax.jit
def trial_batch(state: State, trials: Rollout, gamma: float, gae_lambda: float) -> Batch:
    """The objective is the return of a whole trial. `trials` are [trials, T]."""
    policy, critic = state.learner.policy.parameters, state.learner.critic.parameters
    history, valid = History(*(trials.extras[name] for name in History._fields)), trials.valid
    inputs = critic.read(trials.obs, trials.first, history, state.observations, state.rewards)
    policy_start, critic_start = (
        jnp.tile(each.memory.initial_state(), (len(valid), 1)) for each in (policy, critic)
    )
    values = state.learner.in_reward_units(unroll(critic.step, critic_start, inputs)[1])
    values = values.reshape(valid.shape)

    # The trial counts as one episode. Cut at each episode's end, exploring would earn nothing.
    last = ~jnp.pad(valid[:, 1:], ((0, 0), (0, 1)))
    gae = jax.vmap(partial(generalized_advantages, discount=gamma, gae_lambda=gae_lambda))
    advantages = gae(trials.reward, values, jnp.roll(values, -1, axis=1), last, last, valid)
    sampled = (trials.action, trials.extras["log_prob"], valid)
    return Batch(inputs, policy_start, critic_start, *sampled, advantages, values + advantages)


def policy_loss(
    policy: Any, batch: Batch, clip_range: Float[Array, ""], entropy_weight: Float[Array, ""]
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """PPO's. Each trial is replayed from its start, so the gradient runs through all of it."""
    current, rows = distributions(policy, batch), batch.rows()
    ratios = importance_ratios(log_prob_by_row(current, rows.action), rows.log_prob, rows.valid)
    entropy = masked_mean(entropy_by_row(current), rows.valid)
    loss = clipped_surrogate(ratios, rows.advantage, rows.valid, clip_range)
    kl = masked_mean(ratios - 1 - jnp.log(ratios + 1e-30), rows.valid)
    return loss - entropy_weight * entropy, {"kl": kl, "entropy": entropy}


# Training


def update(options: RL2, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
    """Several epochs of Adam on minibatches of whole trials."""
    learner, batch = in_standard_units(state.learner, batch)
    share = annealed(state.iteration, options.anneal_iterations)
    rate = options.learning_rate * share
    clip_range = options.clip_range * (share if options.anneal_clip_range else 1)
    weights = (clip_range, options.entropy_weight * share)
    order = minibatch_order(key, len(batch.valid), options.minibatch_trials, options.epochs)
    learner, metrics = fit(policy_loss, weights, learner, batch, order, rate, options.max_grad_norm)
    return state._replace(learner=learner), metrics | {
        "learning_rate": rate,
        "clip_range": clip_range,
    }


def iterate(
    options: RL2, state: State, collect: Collect, key: PRNGKeyArray
) -> tuple[State, Metrics]:
    # A resumed run may have longer episodes, which the actor must not cut.
    state = state._replace(horizon=np.maximum(state.horizon, collect.spec.horizon, dtype=np.int32))
    task_key, sample_key, order_key = jax.random.split(key, 3)
    tasks, quota = collect.draw(options.meta_batch_size, task_key), options.trial_episodes
    rollout = collect.episodes(options.actor(state), tasks, sample_key, slots=1, quota=quota)
    rollout = rollout._replace(final_obs=None, memory=None)  # unused, and as large as `obs`

    # The learner must see what the actor saw. Only the first policy ignores its inputs.
    updated = _with_statistics(options, state, rollout)
    seen_with = state if state.iteration else updated
    batch = trial_batch(seen_with, as_rows(rollout), options.gamma, options.gae_lambda)
    rollout = rollout._replace(obs=None, extras={})  # the batch has its own
    state, step_metrics = update(options, updated, batch, order_key)

    returns, lengths, successes = by_episode(rollout, quota)
    metrics = score_metrics(returns[..., -1], lengths[..., -1], successes[..., -1])
    metrics["return_before"] = float(returns[..., 0].mean())
    metrics["trial_return"] = float(returns.sum(axis=-1).mean())
    metrics |= action_metrics(rollout, collect.spec.action)
    metrics |= state.learner.policy.parameters.head.std_metrics()
    iteration = np.asarray(state.iteration + 1, np.int32)
    return state._replace(iteration=iteration), metrics | step_metrics


def _with_statistics(options: RL2, state: State, rollout: Rollout) -> State:
    observations = state.observations
    if options.normalize_observations:
        vector = state.learner.policy.parameters.layout.vector(rollout.obs, np)
        observations = observations.updated(vector, rollout.valid)
    rewards = state.rewards.updated(rollout.reward, rollout.valid)
    return state._replace(observations=observations, rewards=rewards)


# Adapting


def adapt(
    options: RL2, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
) -> State:
    """Play one episode, and keep the memory that it ends with."""
    if _is_adapted(options, state):
        return state
    actor = replace(options.actor(state), records_state=True)
    return _after_episodes(state, as_rows(collect.episodes(actor, tasks, key, slots=1)))


def adapt_to_recorded(options: RL2, state: State, episode: Rollout) -> State:
    """The memory reads the episode as if it had taken those actions itself."""
    if _is_adapted(options, state):
        return state
    start = state.start
    start = jax.tree.map(lambda x: x[0], start.value) if isinstance(start, PerTask) else start
    actor = replace(options.actor(state._replace(start=start)), records_state=True)
    return _after_episodes(state, episode._replace(extras=_followed(actor, episode)))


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
def _followed(actor: TrialActor, episode: Rollout) -> dict[str, Array]:
    def step(memory: Any, row: Any) -> tuple[Any, dict[str, Array]]:
        return actor.act(memory, row[0], jax.random.key(0), taken=row[1])[1:]

    percepts = Percept(episode.obs[0], jnp.roll(episode.reward[0], 1), episode.first[0])
    extras = jax.lax.scan(step, actor.initial_memory(), (percepts, episode.action[0]))[1]
    return jax.tree.map(lambda x: x[None], extras)

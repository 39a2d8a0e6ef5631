"""TESP: task embedding and shared policy (Lan et al. 2019, arXiv 1905.06527).

An encoder f turns a task's best episodes into an embedding h, and one policy π(a | s, h) serves
all tasks. A first round, with h = 0, only fills the buffer. Each later one also moves the encoder:

    φ′ = φ − α ⊙ G,   with G the sum of the rounds' policy gradients, which reach φ through h

The outer step trains φ, α and the policy on PPO-loss + η mean(h²). As in the authors' code it is
first order, so G is a constant, and it keeps the best of its iterates that stays within the KL.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from quickstudy.algorithms.meta.best_episodes import BestEpisodes
from quickstudy.algorithms.options import make_policy
from quickstudy.algorithms.rounds import Batch, RoundOptions, batch_of, ratios, reinforce
from quickstudy.core.episodes import episode_metrics, mean_return
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.spaces import ActionSpace, without_mask
from quickstudy.core.types import Array, Key, Metrics, PerTask, Plan, Rollout, Spec, Task
from quickstudy.nets.distributions import Distribution, kl_by_row
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import Policy, layer_sizes, observed
from quickstudy.nets.senses import action_feature_size
from quickstudy.nets.task_encoder import EmbeddingActor, TaskEncoder, conditioned
from quickstudy.ops.descent import TrainState, adam_step
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.surrogates import clipped_surrogate
from quickstudy.ops.task_groups import group_tasks, join_tasks, mean_over_tasks, per_task

_LONGEST_INNER_GRADIENT = 60.0
_LARGEST_RATE = 0.1


class Meta(NamedTuple):
    """What the outer step trains."""

    encoder: TaskEncoder
    rates: TaskEncoder
    policy: Policy


class Experience(NamedTuple):
    """All that adaptation has gathered on one task."""

    buffer: BestEpisodes
    gradient_sum: TaskEncoder
    embedding: Array


class Scales(eqx.Module):
    """Statistics of all tasks together: a task's own would hide what sets it apart."""

    observations: Normalizer
    rewards: Normalizer
    action_space: ActionSpace = eqx.field(static=True)


class State(NamedTuple):
    meta: TrainState[Meta]
    scales: Scales
    experience: Any  # during adaptation, a PerTask of them
    stage: Array  # rounds sampled


@dataclass(frozen=True, kw_only=True)
class TESP(RoundOptions):
    """Learns a task encoder that adapts by gradient steps, and one policy that reads it."""

    fast_batch_size: int = with_default(RoundOptions, "fast_batch_size", 10)
    inner_steps: int = with_default(RoundOptions, "inner_steps", 3)
    inner_lr: float = option(1e-3, "the first value of each learned inner rate", at_least=0)
    buffer_size: int = option(16, "best episodes that the encoder reads", at_least=1)
    encoder_size: int = option(32, "units of the encoder's GRU", at_least=1)
    embedding_size: int = option(8, "numbers in a task's embedding", at_least=1)
    embedding_penalty: float = option(0.01, "on their mean square", at_least=0)
    learning_rate: float = option(2e-3, "Adam's, in the outer step", above=0)
    outer_steps: int = option(5, "most Adam steps in each iteration", at_least=1, at_most=1000)
    clip_range: float = option(0.15, "how far from 1 a probability ratio may gain", above=0)
    max_kl: float = option(0.02, "the largest mean KL of an iteration's steps", above=0)

    def plan(self, spec: Spec) -> Plan:
        sizes = layer_sizes(spec, self.hidden_sizes)
        episodes = (self.inner_steps + 2) * self.fast_batch_size + 4 * self.buffer_size
        floats = self.meta_batch_size * episodes * spec.horizon * (4 * (sizes[0] + sizes[-1]) + 16)
        widths = self.fast_batch_size * sum(sizes) + self.buffer_size * self.encoder_size
        largest = max(*sizes, 3 * self.encoder_size, self.embedding_size)
        floats += 16 * spec.horizon * widths + 8 * self.meta_batch_size * largest**2
        return Plan(self.meta_batch_size, self.fast_batch_size, self.inner_steps + 1, 4 * floats)

    def init(self, spec: Spec, key: Key) -> State:
        encoder_key, policy_key = jax.random.split(key)
        obs_size = without_mask(spec.observation).size
        sizes = (obs_size + action_feature_size(spec.action) + 1, self.encoder_size)
        encoder = TaskEncoder(*sizes, self.embedding_size, spec.horizon, key=encoder_key)
        policy = make_policy(self, spec, policy_key, obs_size + self.embedding_size)

        def filled(value: float) -> TaskEncoder:
            return jax.tree.map(lambda x: np.full(x.shape, value, x.dtype), encoder)

        buffer = BestEpisodes.empty(spec, self.buffer_size)
        return State(
            TrainState.of(Meta(encoder, filled(self.inner_lr), policy)),
            Scales(Normalizer.empty(obs_size), Normalizer.empty(1), spec.action),
            Experience(buffer, filled(0), np.zeros(self.embedding_size, np.float32)),
            np.zeros((), np.int32),
        )

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        task_key, query_key, *round_keys = jax.random.split(key, 3 + self.inner_steps)
        tasks, adapted, rollouts = collect.draw(self.meta_batch_size, task_key), state, []
        for round_key in round_keys:
            adapted, rollout = self._adapt(adapted, collect, tasks, round_key)
            rollouts.append(rollout)
        query = collect.episodes(self.actor(adapted), tasks, query_key, slots=self.fast_batch_size)
        batch = self._batch(state, query)
        meta, metrics = self._outer_step(state, adapted.experience.value, batch)

        observations, rewards = state.scales.observations, state.scales.rewards
        for each in (*rollouts, query):
            rewards = rewards.updated(each.reward, each.valid)
            if self.normalize_observations:
                observations = observations.updated(observed(observations, each.obs), each.valid)
        metrics |= (
            episode_metrics(query, collect.spec.action) | meta.parameters.policy.std_metrics()
        )
        metrics["return_before"] = mean_return(rollouts[0])
        metrics["embedding_rms"] = float(np.sqrt(np.mean(adapted.experience.value.embedding**2)))
        scales = Scales(observations, rewards, state.scales.action_space)
        return state._replace(meta=meta, scales=scales), metrics

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return self._adapt(state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        held = state.experience
        embedding = PerTask(held.value.embedding) if isinstance(held, PerTask) else held.embedding
        policy = state.meta.parameters.policy
        return EmbeddingActor(policy, state.scales.observations, embedding, deterministic)

    def _adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: Key
    ) -> tuple[State, Rollout]:
        if not isinstance(state.experience, PerTask):
            each = jax.tree.map(lambda x: np.stack([x] * len(tasks)), state.experience)
            state = state._replace(experience=PerTask(each))
        rollout = collect.episodes(self.actor(state), tasks, key, slots=self.fast_batch_size)
        experience, shared = state.experience.value, (state.meta.parameters, state.scales)
        if state.stage:
            # On the buffer that this round was sampled with, so before its episodes join it.
            batch = self._batch(state, rollout)
            sums = join_tasks(_gradient_sum(shared, _groups(experience, batch)))
            experience = experience._replace(gradient_sum=sums)
        experience = experience._replace(buffer=experience.buffer.merged(rollout))
        experience = experience._replace(embedding=join_tasks(_embed(shared, _groups(experience))))
        stage = np.asarray(state.stage + 1, np.int32)
        return state._replace(experience=PerTask(experience), stage=stage), rollout

    def _batch(self, state: State, rollout: Rollout) -> Batch:
        mask_span = state.meta.parameters.policy.mask_span
        return batch_of(self, state.scales.observations, rollout, mask_span)

    def _outer_step(
        self, state: State, experience: Experience, query: Batch
    ) -> tuple[TrainState[Meta], Metrics]:
        trainee, weights = (
            state.meta,
            np.array([self.clip_range, self.embedding_penalty], np.float32),
        )
        old = jax.device_get(
            _for_all_tasks(trainee.parameters.policy, experience.embedding, query.obs)
        )
        groups = _groups(experience, query, old)

        def measured(meta: Meta) -> Any:
            return mean_over_tasks(_outer_gradient((meta, state.scales, weights), groups))

        gradient, (lowest, _) = measured(trainee.parameters)
        kept, rate, steps, metrics = trainee, self.learning_rate, 0, {"kl": 0.0, "outer_steps": 0.0}
        for _ in range(self.outer_steps):
            candidate = self._bounded(adam_step(trainee, gradient, np.float32(rate)))
            next_gradient, (loss, kl) = measured(candidate.parameters)
            if kl < self.max_kl:
                trainee, gradient, steps = candidate, next_gradient, steps + 1
                if loss < lowest:
                    kept, lowest, metrics = trainee, loss, {"kl": kl, "outer_steps": steps}
            elif steps:
                break
            else:  # or else a rate that is too high would never train at all
                rate /= 4
        return TrainState(kept.parameters, trainee.adam), metrics

    def _bounded(self, trainee: TrainState[Meta]) -> TrainState[Meta]:
        (encoder, rates, policy), bound = trainee.parameters, max(_LARGEST_RATE, self.inner_lr)
        rates = jax.tree.map(lambda x: np.clip(np.asarray(x), -bound, bound), rates)
        return TrainState(Meta(encoder, rates, policy.with_std_floor()), trainee.adam)


def adapted_encoder(meta: Meta, experience: Experience) -> TaskEncoder:
    parts = (meta.encoder, meta.rates, experience.gradient_sum)
    return jax.tree.map(lambda start, rate, gradient: start - rate * gradient, *parts)


def embedding(encoder: TaskEncoder, scales: Scales, buffer: BestEpisodes) -> Array:
    return encoder(*buffer.encoder_inputs(scales.action_space, scales.observations, scales.rewards))


def distributions(policy: Policy, embedding: Array, obs: Array) -> Distribution:
    return jax.vmap(conditioned, in_axes=(None, None, 0))(policy, embedding, obs)


def outer_loss(
    meta: Meta, scales: Scales, weights: Array, experience: Experience, query: Batch, old: Any
) -> tuple[Array, tuple[Array, Array]]:
    """Of one task, with its policy's part and the KL."""
    h = embedding(adapted_encoder(meta, experience), scales, experience.buffer)
    current, (clip_range, penalty) = distributions(meta.policy, h, query.obs), weights
    loss = clipped_surrogate(ratios(current, query), query.advantage, query.valid, clip_range)
    kl = masked_mean(kl_by_row(old, current), query.valid)
    return loss + penalty * jnp.mean(h**2), (loss, kl)


def _groups(experience: Experience, *others: Any) -> list[Any]:
    return group_tasks((experience, *others), experience.buffer.valid[0].size)


_for_all_tasks = jax.jit(jax.vmap(distributions, in_axes=(None, 0, 0)))


@per_task
def _embed(shared: tuple[Meta, Scales], task: tuple[Experience]) -> Array:
    (meta, scales), (experience,) = shared, task
    return embedding(adapted_encoder(meta, experience), scales, experience.buffer)


@per_task
def _gradient_sum(shared: tuple[Meta, Scales], task: tuple[Experience, Batch]) -> TaskEncoder:
    (meta, scales), (experience, batch) = shared, task

    def inner_loss(encoder: TaskEncoder) -> Array:
        h = embedding(encoder, scales, experience.buffer)
        return reinforce(distributions(meta.policy, h, batch.obs), batch)

    gradient = jax.grad(inner_loss)(adapted_encoder(meta, experience))
    clipped, _ = optax.clip_by_global_norm(_LONGEST_INNER_GRADIENT).update(gradient, None)
    return jax.tree.map(jnp.add, experience.gradient_sum, clipped)


@per_task
def _outer_gradient(shared: tuple[Meta, Scales, Array], task: tuple[Any, ...]) -> Any:
    return jax.grad(outer_loss, has_aux=True)(*shared, *task)

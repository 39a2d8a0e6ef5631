"""TESP: task embedding and shared policy (Lan et al. 2019, arXiv 1905.06527).

An encoder f turns a task's best episodes into an embedding h, and one policy π(a | s, h) serves
all tasks. A first round, with h = 0, only fills the buffer. Each later one also moves the encoder:

    φ′ = φ − α ⊙ G,   with G the sum of the rounds' policy gradients, which reach φ through h

The outer step trains φ, α and the policy on PPO-loss + η mean(h²). As in the authors' code it is
first order, so G is a constant, and it keeps the best of its iterates that stays within the KL.

Where we differ, so that it learns from a fortieth of the authors' steps:
- The outer step learns from every round that had an embedding, and not only from the last.
- The encoder also reads each action times the rise in reward that followed it.
- Advantages are standardized, so α starts a hundred times as high.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.spaces import ActionSpace, without_mask
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.arrays import host_rng, masked_mean
from quickstudy.learning.distributions import Distribution, choose
from quickstudy.learning.features import action_feature_size, action_features
from quickstudy.learning.layers import GRU, zeros
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Policy, layer_sizes, policy_inputs
from quickstudy.learning.updates import TrainState, adam_step
from quickstudy.methods.meta.rounds import RoundOptions, batch_of, trial_metrics
from quickstudy.methods.options import make_policy, updated_normalizer
from quickstudy.methods.policy_gradient import Batch, clipped_surrogate, mean_kl, ratios, reinforce
from quickstudy.methods.task_groups import copy_for_tasks, join_tasks, map_tasks, task_mean

_LONGEST_INNER_GRADIENT = 60.0
_LARGEST_RATE = 0.1
_COLUMN_NORM = 0.01  # of the first projection, so that embeddings start near zero
# The options' names in TESP's PyTorch port.
_ALIASES = {
    "eta": "embedding_penalty",
    "tau": "gae_lambda",
    "meta_lr": "inner_lr",
    "lr_ppo": "learning_rate",
    "te_hidden_size": "encoder_size",
    "te_output_size": "embedding_size",
    "fast_update_time": "inner_steps",
    "meta_update_time": "iterations",
    "ppo_update_time": "outer_steps",
    "clip_param": "clip_range",
    "num_workers": "workers",
    "output_folder": "out",
}


@dataclass(frozen=True, kw_only=True)
class Options(RoundOptions):
    fast_batch_size: int = with_default(RoundOptions, "fast_batch_size", 10)
    inner_steps: int = with_default(RoundOptions, "inner_steps", 3)
    inner_lr: float = option(0.1, "the first value of each learned inner rate", at_least=0)
    buffer_size: int = option(4, "best episodes that the encoder reads", at_least=1)
    encoder_size: int = option(32, "units of the encoder's GRU", at_least=1)
    encoder_inputs: Literal["products", "steps"] = option(
        "products", "steps is the paper's: no product of the action and the reward's rise"
    )
    embedding_size: int = option(8, "numbers in a task's embedding", at_least=1)
    embedding_penalty: float = option(0.01, "on their mean square", at_least=0)
    learning_rate: float = option(2e-3, "Adam's, in the outer step", above=0)
    outer_steps: int = option(5, "most Adam steps in each iteration", at_least=1, at_most=1000)
    outer_rounds: Literal["all", "last"] = option(
        "all", "which rounds with an embedding the outer step learns from; last is the paper's"
    )
    clip_range: float = option(0.15, "how far from 1 a probability ratio may gain", above=0)
    max_kl: float = option(0.02, "the largest mean KL of an iteration's steps", above=0)


class TaskEncoder(eqx.Module):
    """A GRU reads each episode. The embedding is the mean of their projected last states."""

    gru: GRU
    projection: Float[Array, "hidden embedding"]
    bias: Float[Array, " embedding"]

    def __init__(
        self, inputs: int, size: int, outputs: int, span: int, *, key: PRNGKeyArray
    ) -> None:
        gru_key, projection_key = jax.random.split(key)
        self.gru = GRU(inputs, size, span, key=gru_key)
        weights = host_rng(projection_key).normal(size=(size, outputs))
        weights *= _COLUMN_NORM / np.linalg.norm(weights, axis=0)
        self.projection, self.bias = jax.device_put(weights.astype(np.float32)), zeros(outputs)

    def __call__(
        self, steps: Float[Array, "episodes time inputs"], valid: Bool[Array, "episodes time"]
    ) -> Float[Array, " embedding"]:
        """With no valid episode the embedding is zero."""

        def read(hidden: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where(row[1], self.gru(hidden, row[0]), hidden), None

        def embed(*episode: Array) -> Array:
            start = jnp.zeros(self.gru.size, steps.dtype)
            last, _ = jax.lax.scan(jax.checkpoint(read, prevent_cse=False), start, episode)
            return last @ self.projection + self.bias

        present = valid[:, :1]
        total = jnp.where(present, jax.vmap(embed)(steps, valid), 0).sum(axis=0)
        return total / jnp.maximum(present.sum(), 1)


def conditioned(
    policy: Policy, embedding: Float[Array, " embedding"], obs: Float[Array, " inputs"]
) -> Distribution:
    features, mask = policy.split(obs)
    return policy.from_outputs(policy.network(jnp.concatenate([features, embedding])), mask)


class EmbeddingActor(eqx.Module):
    """One policy for all tasks, which reads the task's embedding."""

    policy: Policy
    normalizer: Normalizer
    embedding: Float[Array, " embedding"] | PerTask[Float[Array, "tasks embedding"]]
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> None:
        return None

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        assert not isinstance(self.embedding, PerTask), "the sampler hands each slot its own task's"
        inputs = policy_inputs(self.normalizer, percept.obs, self.policy.mask_span)
        distribution = conditioned(self.policy, self.embedding, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, None, {"log_prob": log_prob}


class BestEpisodes(NamedTuple):
    """A task's episodes with the highest returns so far, in raw units. Some may be padding."""

    obs: Float[AnyArray, "*tasks episodes time obs"]
    action: Shaped[AnyArray, "*tasks episodes time action"]
    reward: Float[AnyArray, "*tasks episodes time"]
    valid: Bool[AnyArray, "*tasks episodes time"]

    @property
    def rows(self) -> int:
        """The steps of one task, with padding."""
        return self.valid.shape[-2] * self.valid.shape[-1]

    @classmethod
    def empty(cls, spec: Spec, size: int) -> "BestEpisodes":
        shape, (action_shape, action_dtype) = (size, spec.horizon), spec.action.policy_action
        return cls(
            np.zeros((*shape, without_mask(spec.observation).size), np.float32),
            np.zeros((*shape, *action_shape), action_dtype),
            np.zeros(shape, np.float32),
            np.zeros(shape, bool),
        )

    def merged(self, rollout: Rollout) -> "BestEpisodes":
        """The best of these and the rollout's episodes. Both have a leading axis of tasks."""
        obs = rollout.obs[..., : self.obs.shape[-1]]  # without an action mask
        new = BestEpisodes(obs, rollout.action, rollout.reward, rollout.valid)
        rows = rollout.valid.shape[2]  # another simulator may have another horizon
        both = jax.tree.map(lambda a, b: np.concatenate([_with_rows(a, rows), b], 1), self, new)
        returns = np.where(both.valid[..., 0], both.reward.sum(axis=-1), -np.inf)
        best = np.argsort(-returns, axis=1, kind="stable")[:, : self.valid.shape[1]]
        return jax.tree.map(lambda x: x[np.arange(len(best))[:, None], best], both)


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    resized = np.zeros((*array.shape[:2], rows, *array.shape[3:]), array.dtype)
    resized[:, :, : array.shape[2]] = array[:, :, :rows]
    return resized


class MetaParameters(NamedTuple):
    """What the outer step trains."""

    encoder: TaskEncoder  # φ
    rates: TaskEncoder  # α
    policy: Policy


class Experience(NamedTuple):
    """All that adaptation has gathered on one task."""

    buffer: BestEpisodes
    gradient_sum: TaskEncoder  # G
    embedding: Float[AnyArray, " embedding"]  # h


class Scales(eqx.Module):
    """Statistics of all tasks together: a task's own would hide what sets it apart."""

    observations: Normalizer
    rewards: Normalizer
    action_space: ActionSpace = eqx.field(static=True)
    has_products: bool = eqx.field(static=True)


class State(NamedTuple):
    meta: TrainState[MetaParameters]
    scales: Scales
    experience: Any  # during adaptation, a PerTask of them
    stage: Int[AnyArray, ""]  # rounds sampled


def embed(encoder: TaskEncoder, scales: Scales, buffer: BestEpisodes) -> Float[Array, " embedding"]:
    """h = f(the best episodes), whose steps are (s, a, r)."""
    obs, reward = scales.observations(buffer.obs), scales.rewards(buffer.reward[..., None])
    action = action_features(scales.action_space, buffer.action)
    inputs = [obs, action, reward]
    if scales.has_products:
        # The mean of action × rise points uphill in reward. A GRU is slow to learn that product.
        follows = jnp.asarray(buffer.valid).at[:, 0].set(False)[..., None]
        rise = jnp.where(follows, reward - jnp.roll(reward, 1, axis=1), 0)
        inputs.append(action * rise / jnp.sqrt(masked_mean(rise**2, follows) + 1e-8))
    return encoder(jnp.concatenate(inputs, axis=-1), buffer.valid)


def distributions(
    policy: Policy, h: Float[Array, " embedding"], obs: Float[Array, "rows inputs"]
) -> Distribution:
    """π(a | s, h)."""
    return jax.vmap(conditioned, in_axes=(None, None, 0))(policy, h, obs)


def adapted_encoder(meta: MetaParameters, experience: Experience) -> TaskEncoder:
    """φ′ = φ − α ⊙ G."""
    parts = (meta.encoder, meta.rates, experience.gradient_sum)
    return jax.tree.map(lambda phi, alpha, g: phi - alpha * g, *parts)


def adapted_embedding(
    meta: MetaParameters, scales: Scales, experience: Experience
) -> Float[Array, " embedding"]:
    return embed(adapted_encoder(meta, experience), scales, experience.buffer)


def inner_step(
    meta: MetaParameters, scales: Scales, experience: Experience, support: Batch
) -> TaskEncoder:
    """G, with this round's gradient at φ′ added. The policy does not adapt."""

    def inner_loss(encoder: TaskEncoder) -> Float[Array, ""]:
        h = embed(encoder, scales, experience.buffer)
        return reinforce(distributions(meta.policy, h, support.obs), support)

    gradient = jax.grad(inner_loss)(adapted_encoder(meta, experience))
    clipped, _ = optax.clip_by_global_norm(_LONGEST_INNER_GRADIENT).update(gradient, None)
    return jax.tree.map(jnp.add, experience.gradient_sum, clipped)


def outer_loss(
    meta: MetaParameters,
    scales: Scales,
    clip_range: float,
    embedding_penalty: float,
    experience: Experience,
    query: Batch,
    old: Distribution,
) -> tuple[Float[Array, ""], tuple[Float[Array, ""], Float[Array, ""]]]:
    """One task's loss, with its PPO term and the KL from `old`, which sampled the query."""
    h = adapted_embedding(meta, scales, experience)
    current = distributions(meta.policy, h, query.obs)
    loss = clipped_surrogate(ratios(current, query), query.advantage, query.valid, clip_range)
    return loss + embedding_penalty * jnp.mean(h**2), (loss, mean_kl(old, current, query))


meta_gradient = jax.grad(outer_loss, has_aux=True)


def update(
    options: Options, state: State, experience: Experience, query: Batch
) -> tuple[TrainState[MetaParameters], Metrics]:
    """Adam steps until one leaves the KL limit. Keep the iterate with the lowest loss."""
    current, rows = state.meta, experience.buffer.rows
    policy = current.parameters.policy
    old = map_tasks(distributions, (policy,), (experience.embedding, query.obs), query.rows)

    def gradient_at(meta: MetaParameters) -> tuple[MetaParameters, tuple[float, float]]:
        shared = (meta, state.scales, options.clip_range, options.embedding_penalty)
        return task_mean(map_tasks(meta_gradient, shared, (experience, query, old), rows))

    gradient, (lowest_loss, _) = gradient_at(current.parameters)
    best, metrics = current.parameters, {"kl": 0.0, "outer_steps": 0.0}
    rate, steps = options.learning_rate, 0
    for _ in range(options.outer_steps):
        candidate, adam = adam_step(current, gradient, np.float32(rate))
        candidate = _bounded(candidate, max(_LARGEST_RATE, options.inner_lr))
        next_gradient, (loss, kl) = gradient_at(candidate)
        if kl < options.max_kl:
            current, gradient, steps = TrainState(candidate, adam), next_gradient, steps + 1
            if loss < lowest_loss:
                best, lowest_loss, metrics = candidate, loss, {"kl": kl, "outer_steps": steps}
        elif steps:
            break
        else:  # the first step was too long, so retry it; a high rate would otherwise never train
            rate /= 4
    return TrainState(best, current.adam), metrics


def _bounded(meta: MetaParameters, largest_rate: float) -> MetaParameters:
    rates = jax.tree.map(lambda x: np.clip(np.asarray(x), -largest_rate, largest_rate), meta.rates)
    return MetaParameters(meta.encoder, rates, meta.policy.with_std_floor())


@dataclass(frozen=True, kw_only=True)
class TESP(Options):
    """Learns a task encoder that adapts by gradient steps, and one policy that reads it."""

    capabilities = Capabilities(images=False, masks=True, needs_tasks=True, aliases=_ALIASES)

    def plan(self, spec: Spec) -> Plan:
        sizes = layer_sizes(spec, self.hidden_sizes)
        episodes = (self.inner_steps + 2) * self.fast_batch_size + 4 * self.buffer_size
        episodes *= 2 if self.outer_rounds == "all" else 1
        floats = self.meta_batch_size * episodes * spec.horizon * (4 * (sizes[0] + sizes[-1]) + 16)
        widths = self.fast_batch_size * sum(sizes) + self.buffer_size * self.encoder_size
        largest = max(*sizes, 3 * self.encoder_size, self.embedding_size)
        floats += 16 * spec.horizon * widths + 8 * self.meta_batch_size * largest**2
        return Plan(self.meta_batch_size, self.fast_batch_size, self.inner_steps + 1, 4 * floats)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        encoder_key, policy_key = jax.random.split(key)
        obs_size = without_mask(spec.observation).size
        has_products = self.encoder_inputs == "products"
        actions = (1 + has_products) * action_feature_size(spec.action)
        sizes = (obs_size + actions + 1, self.encoder_size)
        encoder = TaskEncoder(*sizes, self.embedding_size, spec.horizon, key=encoder_key)
        policy = make_policy(self, spec, policy_key, obs_size + self.embedding_size)

        def filled(value: float) -> TaskEncoder:
            return jax.tree.map(lambda x: np.full(x.shape, value, x.dtype), encoder)

        buffer = BestEpisodes.empty(spec, self.buffer_size)
        return State(
            TrainState.of(MetaParameters(encoder, filled(self.inner_lr), policy)),
            Scales(Normalizer.empty(obs_size), Normalizer.empty(1), spec.action, has_products),
            Experience(buffer, filled(0), np.zeros(self.embedding_size, np.float32)),
            np.zeros((), np.int32),
        )

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        task_key, query_key, *round_keys = jax.random.split(key, 3 + self.inner_steps)
        tasks, adapted = collect.draw(self.meta_batch_size, task_key), state
        rollouts, experiences, batches = [], [], []
        for round_key in round_keys:
            adapted, rollout, support = self._adapt(adapted, collect, tasks, round_key)
            rollouts.append(rollout)
            experiences.append(adapted.experience.value)
            batches.append(support)
        slots = self.fast_batch_size
        rollouts.append(collect.episodes(self.actor(adapted), tasks, query_key, slots=slots))

        # Each round is the query of the experience before it, and counts as a task of its own.
        pairs = list(
            zip(experiences, [*batches[1:], self._batch(state, rollouts[-1])], strict=True)
        )
        queries = join_tasks(pairs if self.outer_rounds == "all" else pairs[-1:])
        meta, metrics = update(self, state, *queries)

        rewards = state.scales.rewards
        observations = updated_normalizer(self, state.scales.observations, None, *rollouts)
        for rollout in rollouts:
            rewards = rewards.updated(rollout.reward, rollout.valid)
        scales = replace(state.scales, observations=observations, rewards=rewards)

        metrics |= trial_metrics(rollouts, collect.spec) | meta.parameters.policy.std_metrics()
        metrics["embedding_rms"] = float(np.sqrt(np.mean(experiences[-1].embedding ** 2)))
        return state._replace(meta=meta, scales=scales), metrics

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return self._adapt(state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        held = state.experience
        embedding = PerTask(held.value.embedding) if isinstance(held, PerTask) else held.embedding
        policy = state.meta.parameters.policy
        return EmbeddingActor(policy, state.scales.observations, embedding, deterministic)

    def _adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> tuple[State, Rollout, Batch | None]:
        """Sample a round on each task, step the encoder, keep the best episodes, and embed them."""
        if not isinstance(state.experience, PerTask):
            state = state._replace(experience=PerTask(copy_for_tasks(state.experience, len(tasks))))
        rollout = collect.episodes(self.actor(state), tasks, key, slots=self.fast_batch_size)
        experience, shared = state.experience.value, (state.meta.parameters, state.scales)
        support = self._batch(state, rollout) if state.stage else None
        # The rates were learned for so many steps. Further ones make it worse.
        if support is not None and state.stage <= self.inner_steps:
            # On the buffer that this round was sampled with, so before its episodes join it.
            sums = map_tasks(inner_step, shared, (experience, support), experience.buffer.rows)
            experience = experience._replace(gradient_sum=sums)
        experience = experience._replace(buffer=experience.buffer.merged(rollout))
        h = map_tasks(adapted_embedding, shared, (experience,), experience.buffer.rows)
        experience, stage = experience._replace(embedding=h), np.asarray(state.stage + 1, np.int32)
        return state._replace(experience=PerTask(experience), stage=stage), rollout, support

    def _batch(self, state: State, rollout: Rollout) -> Batch:
        return batch_of(self, rollout, state.meta.parameters.policy, state.scales.observations)

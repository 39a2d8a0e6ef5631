"""PEARL (Rakelly et al. 2019, arXiv 1903.08254): SAC, conditioned on a belief about the task.

It trains on a fixed set of tasks, each with its own lane of the replay buffer. A visit to a task
plays some episodes from the prior, and then one from the belief that they gave.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.actors.basic import RandomActor
from quickstudy.actors.posterior import Belief, PosteriorActor
from quickstudy.algorithms.off_policy import learning, sac
from quickstudy.algorithms.off_policy.learning import Report, Scales
from quickstudy.algorithms.off_policy.sac import Critics, SoftOptions
from quickstudy.core.episodes import by_episode, score_metrics, slot_returns, slot_successes
from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Array, Key, Metrics, PerTask, Plan, Rollout, Spec, Task
from quickstudy.data.replay import Replay, Transitions, row_bytes
from quickstudy.nets.mlp import MLP
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.tower import as_rows
from quickstudy.ops.descent import TrainState
from quickstudy.ops.host_random import host_rng, stored_key

# With one visit alone to draw contexts from, the encoder learns it by heart.
_RECENT_VISITS = 5


class Learner(NamedTuple):
    soft: sac.Learner
    encoder: TrainState[MLP]


class State(NamedTuple):
    learner: Learner
    scales: Scales
    context_normalizer: Normalizer  # of all tasks together, or it would hide their differences
    belief: Belief | PerTask[Belief]  # the prior, until it adapts
    replay: Replay
    contexts: (
        Array  # for each task, the first and the stop row of its recent episodes from the prior
    )
    task_seed: Array
    task_ids: Array
    visits: Array


class Sample(NamedTuple):
    """For one update. The leading axis is of tasks."""

    context: Array  # raw features
    steps: Transitions
    latent_noise: Array
    action_noise: Array


@dataclass(frozen=True, kw_only=True)
class PEARL(SoftOptions):
    """Infers the task from a few episodes, and learns off-policy, from few environment steps."""

    hidden_sizes: tuple[int, ...] = with_default(SoftOptions, "hidden_sizes", (128, 128))
    updates_per_step: float = with_default(SoftOptions, "updates_per_step", 0.1)
    target_rate: float = with_default(SoftOptions, "target_rate", 0.02)
    batch_size: int = option(16, "replayed steps of each task in an update", at_least=1)
    train_tasks: int = option(64, "tasks that it trains on", at_least=1, at_most=10_000)
    meta_batch_size: int = option(16, "tasks visited in an iteration, and in an update", at_least=1)
    context_episodes: int = option(2, "episodes that it adapts on", at_least=1, at_most=100)
    context_size: int = option(64, "steps of them that the encoder reads in an update", at_least=1)
    encoder_sizes: tuple[int, ...] = option((64, 64), "widths of the encoder's layers", at_least=1)
    latent_size: int = option(10, "numbers that describe a task", at_least=1)
    kl_weight: float = option(0.001, "on the belief's KL from the prior", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.meta_batch_size > self.train_tasks:
            raise InputError(f"--meta-batch-size can be at most --train-tasks, {self.train_tasks}.")

    def plan(self, spec: Spec) -> Plan:
        rows = self.meta_batch_size * (self.batch_size + self.context_size)
        rollouts = 6 * self.meta_batch_size * self._visit_rows(spec) * row_bytes(spec)
        return Plan(
            self.meta_batch_size,
            episodes=1,
            stages=self.context_episodes,
            memory_bytes=learning.learner_bytes(self, spec, rows) + rollouts,
            iterations=100,
            replay_bytes=self.train_tasks * sum(self._ring(spec)) * row_bytes(spec),
            warm_up_episodes=self.train_tasks,
        )

    def init(self, spec: Spec, key: Key) -> State:
        soft_key, encoder_key, task_key = jax.random.split(key, 3)
        features, tasks = 2 * spec.observation.size + spec.action.size + 1, self.train_tasks
        sizes = [features, *self.encoder_sizes, 2 * self.latent_size]
        encoder = MLP(sizes, self.activation, output_scale=1, key=encoder_key)
        return State(
            Learner(
                sac.Learner.new(self, spec, soft_key, self.latent_size), TrainState.of(encoder)
            ),
            Scales.empty(spec),
            Normalizer.empty(features),
            Belief.prior(self.latent_size),
            Replay.empty(spec.observation, tasks, *self._ring(spec)),
            np.zeros((tasks, _RECENT_VISITS * self.context_episodes, 2), np.int64),
            np.asarray(jax.random.key_data(task_key)),
            np.zeros(tasks, np.uint64),
            np.zeros((), np.int64),
        )

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        warm_up_key, visit_key = jax.random.split(key)
        tasks, steps_before = self._training_tasks(state, collect, key), state.replay.written.sum()
        if not steps_before:
            state = self._warmed_up(state, collect, tasks, warm_up_key)
        state, metrics = self._visited(state, collect, tasks, visit_key)

        spec, steps = collect.spec, self.meta_batch_size * self._visit_rows(collect.spec)
        rows = self.meta_batch_size * (self.batch_size + self.context_size)
        block = learning.block_size(self, spec, steps, rows)
        learner, reports = learning.learn(
            update,
            self,
            learning.working_copy(state.learner),
            (state.scales, state.context_normalizer),
            partial(self._samples, state, block, host_rng(key)),
            block,
            learning.updates_due(self, steps_before, state.replay.written.sum()),
        )
        return state._replace(learner=learner), metrics | learning.mean_report(reports)

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        rollout = as_rows(collect.episodes(self.actor(state), tasks, key, slots=1))
        return state._replace(belief=_belief_after(state, rollout))

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        policy = state.learner.soft.policy.parameters
        return PosteriorActor(policy, state.scales.observations, state.belief, deterministic)

    def _adapt_to_recorded(self, state: State, episode: Rollout) -> State:
        """A step whose successor was not recorded is left out."""
        valid = episode.valid & np.isfinite(episode.final_obs).all(axis=-1)
        episode = episode._replace(final_obs=np.nan_to_num(episode.final_obs), valid=valid)
        return state._replace(belief=_belief_after(state, episode))

    def _visit_rows(self, spec: Spec) -> int:
        return (self.context_episodes + 1) * spec.horizon

    def _ring(self, spec: Spec) -> tuple[int, int]:
        """A task's capacity, which holds at least its last visit, and its spare rows."""
        visit = self._visit_rows(spec)
        return max(self.buffer_size // self.train_tasks, visit), visit + spec.horizon

    def _training_tasks(self, state: State, collect: Collect, key: Key) -> list[Task]:
        task_key = stored_key(state.task_seed, like=key)
        tasks = collect.draw(self.train_tasks, task_key)
        if state.replay.written.any() and list(map(task_id, tasks)) != state.task_ids.tolist():
            raise InputError(
                "pearl's replay buffers are of other tasks than the same seed gives now. Make "
                "sample_tasks draw from self.np_random, or if what varies has changed, delete "
                "the run's checkpoints/replay folder."
            )
        return tasks

    def _warmed_up(self, state: State, collect: Collect, tasks: list[Task], key: Key) -> State:
        """One random episode on every task. At first that is all its context."""
        for start in range(0, len(tasks), self.meta_batch_size):
            lanes = np.arange(start, min(start + self.meta_batch_size, len(tasks)))
            chosen, own_key = [tasks[lane] for lane in lanes], jax.random.fold_in(key, start)
            rollout = as_rows(collect.episodes(RandomActor(collect.spec), chosen, own_key, slots=1))
            state = self._remembered(state, collect.spec, rollout, lanes, warm_up=True)
        contexts = np.zeros_like(state.contexts)
        contexts[..., 1] = state.replay.written[:, None]
        ids = np.array(list(map(task_id, tasks)), np.uint64)
        return state._replace(contexts=contexts, task_ids=ids)

    def _visited(
        self, state: State, collect: Collect, tasks: list[Task], key: Key
    ) -> tuple[State, Metrics]:
        """Context is played from the prior. Were it played from a posterior, the encoder would
        read the task off where the agent went, and at test time confirm its own first guess."""
        lanes = (state.visits + np.arange(self.meta_batch_size)) % len(tasks)
        chosen, (prior_key, posterior_key) = [tasks[lane] for lane in lanes], jax.random.split(key)
        quota = self.context_episodes
        context = collect.episodes(self.actor(state), chosen, prior_key, slots=1, quota=quota)
        adapted = self.actor(state._replace(belief=_belief_after(state, as_rows(context))))
        last = collect.episodes(adapted, chosen, posterior_key, slots=1)

        returns, lengths, _ = as_rows(by_episode(context, quota))
        stops, contexts = (
            state.replay.written[lanes, None] + lengths.cumsum(1),
            state.contexts.copy(),
        )
        latest = np.stack([stops - lengths, stops], axis=-1)
        contexts[lanes] = np.concatenate([contexts[lanes, quota:], latest], axis=1)
        for rollout in (context, last):
            state = self._remembered(state, collect.spec, as_rows(rollout), lanes, warm_up=False)
        metrics = score_metrics(slot_returns(last), last.valid.sum(axis=-1), slot_successes(last))
        state = state._replace(contexts=contexts, visits=np.array(state.visits + len(lanes)))
        return state, {"return_before": returns.mean(), **metrics}

    def _remembered(
        self, state: State, spec: Spec, rollout: Rollout, lanes: Array, warm_up: bool
    ) -> State:
        return state._replace(
            scales=state.scales.after(self, spec, rollout, warm_up),
            context_normalizer=state.context_normalizer.updated(_features(rollout), rollout.valid),
            replay=state.replay.added(rollout, lanes),
        )

    def _samples(self, state: State, updates: int, rng: np.random.Generator) -> Sample:
        """A context is of a few recent episodes, and SAC's batch of all the task's steps."""
        replay, shape = state.replay, (updates, self.meta_batch_size)
        lanes = rng.integers(self.train_tasks, size=(*shape, 1))
        episodes = rng.integers(state.contexts.shape[1], size=(*shape, self.context_episodes))
        oldest = replay.oldest[lanes]
        episodes[state.contexts[lanes, episodes, 1] <= oldest] = -1  # for one that is overwritten
        of_each_row = episodes[..., np.arange(self.context_size) % self.context_episodes]
        start, stop = np.moveaxis(state.contexts[lanes, of_each_row], -1, 0)
        context_rows = rng.integers(np.maximum(start, oldest), stop)
        rows = rng.integers(oldest, replay.written[lanes], (*shape, self.batch_size))
        steps = replay.transitions(lanes, rows)
        return Sample(
            _features(replay.transitions(lanes, context_rows)),
            steps,
            rng.standard_normal((*shape, self.latent_size), np.float32),
            rng.standard_normal((*rows.shape, 2, steps.action.shape[-1]), np.float32),
        )


def update(options: PEARL, learner: Learner, scales: Any, sample: Sample) -> tuple[Learner, Report]:
    """The encoder learns from the critics' loss and its KL, and not from the policy's loss."""
    (scales, context_normalizer), soft = scales, learner.soft
    steps, noise = as_rows((sample.steps, sample.action_noise))
    batch = learning.batch_of(options, soft.policy.parameters.senses, scales, steps, noise)
    prior = Belief.prior(options.latent_size)
    # The critics' loss is in squared rewards, so with this the balance suits rewards of any size.
    kl_weight = options.kl_weight * batch.reward.var()

    def infer(encoder: MLP, context: Array, noise: Array) -> tuple[Array, Array]:
        factors = jax.vmap(encoder)(context_normalizer(context))
        posterior = prior.given(factors, jnp.ones(len(context), bool)).gaussian()
        return posterior.mean + jnp.exp(posterior.log_std) * noise, posterior.kl(prior.gaussian())

    def loss(trained: tuple[Critics, MLP]) -> tuple[Array, tuple[Array, Array, Array]]:
        critics, encoder = trained
        latents, kl = jax.vmap(partial(infer, encoder))(sample.context, sample.latent_noise)
        latents = jnp.repeat(latents, options.batch_size, axis=0)
        error = sac.critic_loss(critics, soft, batch, latents)
        return error + kl_weight * kl.mean(), (latents, error, kl.mean())

    trained = (soft.critics.parameters, learner.encoder.parameters)
    (critic_gradient, gradient), (latents, error, kl) = jax.grad(loss, has_aux=True)(trained)
    soft, report = sac.improved(options, soft, critic_gradient, batch, latents)
    encoder = learner.encoder.stepped(gradient, options.learning_rate)
    return Learner(soft, encoder), {"critic_loss": error, "latent_kl": kl, **report}


def _features(steps: Rollout | Transitions) -> np.ndarray:
    """A change of dynamics shows in how the observation moved."""
    parts = (steps.obs, steps.action, steps.reward[..., None], steps.final_obs - steps.obs)
    return np.concatenate(parts, axis=-1)


def _belief_after(state: State, rollout: Rollout) -> PerTask[Belief]:
    """From this episode and the belief so far alone: the replay buffer has no part in adapting."""
    belief = state.belief.value if isinstance(state.belief, PerTask) else state.belief
    shape = (len(rollout.valid), belief.precision.shape[-1])
    belief = Belief(*(np.broadcast_to(each, shape) for each in belief))
    encoder, features = state.learner.encoder.parameters, _features(rollout)
    return PerTask(_given(belief, encoder, state.context_normalizer, features, rollout.valid))


@jax.jit
def _given(
    beliefs: Belief, encoder: MLP, normalizer: Normalizer, features: Array, valid: Array
) -> Belief:
    factors = jax.vmap(jax.vmap(encoder))(normalizer(features))
    return jax.vmap(Belief.given)(beliefs, factors, valid)

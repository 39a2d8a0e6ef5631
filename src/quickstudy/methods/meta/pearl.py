"""PEARL (Rakelly et al. 2019, arXiv 1903.08254).

An encoder turns each step of a task into a Gaussian over a latent z, and their product is the
belief about that task. SAC's policy and critics are conditioned on a draw from it. The encoder is
trained by the critics' loss and a KL from the prior. To adapt is to multiply in more steps.

Where we differ: SAC's temperature is tuned, and it has no value network. The prior is a factor of
the product, the encoder reads the observation's change, and the KL's weight is in units of the
rewards' variance. An update multiplies `context_size` steps, but adapting multiplies every step
that it played, unscaled: with more steps than that, the belief is narrower than any in training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt

from quickstudy.core.episodes import by_episode, score_metrics, slot_returns, slot_successes
from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import AnyArray, Metrics, Percept, PerTask, Plan, Rollout, Spec
from quickstudy.learning.actors import Action, Extras, RandomActor
from quickstudy.learning.arrays import as_rows, host_rng, stored_key
from quickstudy.learning.distributions import Gaussian, SquashedGaussian
from quickstudy.learning.layers import MLP
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.replay import Replay, Transitions, row_bytes
from quickstudy.learning.updates import Report, TrainState, learn, mean_report, working_copy
from quickstudy.methods.off_policy import batches, sac
from quickstudy.methods.off_policy.batches import Critics, FeedForward, Scales

# Contexts come from a task's latest visits. With only one, the encoder memorizes its steps.
_RECENT_VISITS = 5


class Belief(NamedTuple):
    """A Gaussian over the latent, in the form in which a product of Gaussians is a sum."""

    precision: Float[AnyArray, " latent"]
    weighted_mean: Float[AnyArray, " latent"]  # the mean times the precision

    @classmethod
    def prior(cls, size: int) -> "Belief":
        return cls(np.ones(size, np.float32), np.zeros(size, np.float32))

    def given(
        self, factors: Float[Array, "steps 2*latent"], valid: Bool[Array, " steps"]
    ) -> "Belief":
        """q(z | c) ∝ Π Ψ(z | cₙ), with a factor Ψ from the encoder for each valid step."""
        means, raw = jnp.split(factors, 2, axis=-1)
        precisions = jnp.where(valid[:, None], jax.nn.softplus(raw), 0)
        return Belief(
            self.precision + precisions.sum(axis=0),
            self.weighted_mean + (precisions * means).sum(axis=0),
        )

    def gaussian(self, xp: Any = jnp) -> Gaussian:
        return Gaussian(self.weighted_mean / self.precision, -0.5 * xp.log(self.precision))


class PosteriorActor(eqx.Module):
    """Draws a latent as each episode begins, and acts as if that were the task."""

    policy: FeedForward
    normalizer: Normalizer
    posterior: Gaussian | PerTask[Gaussian]
    deterministic: bool = eqx.field(static=True)

    def initial_memory(self) -> Float[Array, " latent"]:
        assert isinstance(self.posterior, Gaussian), "the sampler hands each slot its own task's"
        return jnp.zeros_like(self.posterior.mean)

    def act(
        self, latent: Float[Array, " latent"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Float[Array, " latent"], Extras]:
        assert isinstance(self.posterior, Gaussian)
        (latent_key, action_key), posterior = jax.random.split(key), self.posterior
        drawn = posterior.mode() if self.deterministic else posterior.sample(latent_key)
        latent = jnp.where(percept.first, drawn, latent)
        actions = SquashedGaussian.of(self.policy.perceive(percept, self.normalizer, latent))
        return actions.mode() if self.deterministic else actions.sample(action_key), latent, {}


class Learner(NamedTuple):
    sac: sac.Learner
    encoder: TrainState[MLP]


class State(NamedTuple):
    learner: Learner
    scales: Scales
    context_normalizer: Normalizer  # of all tasks together, or it would hide their differences
    belief: Belief | PerTask[Belief]  # the prior, until it adapts
    replay: Replay  # each training task has a ring of its own
    contexts: Int[np.ndarray, "tasks episodes 2"]  # start and stop rows of recent prior episodes
    task_seed: UInt[AnyArray, " words"]
    task_ids: UInt[np.ndarray, " tasks"]
    visits: Int[AnyArray, ""]


@dataclass(frozen=True, kw_only=True)
class PEARL(sac.SoftOptions):
    """Infers the task from a few episodes, and learns off-policy, from few environment steps."""

    capabilities = Capabilities(
        actions="continuous",
        squashes=True,
        images=False,
        masks=True,
        needs_tasks=True,
        adapts_to_recorded=True,
    )

    hidden_sizes: tuple[int, ...] = with_default(sac.SoftOptions, "hidden_sizes", (128, 128))
    batch_size: int = option(16, "replayed steps of each task in an update", at_least=1)
    updates_per_step: float = with_default(sac.SoftOptions, "updates_per_step", 0.1)
    target_rate: float = with_default(sac.SoftOptions, "target_rate", 0.02)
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
        rollouts = 6 * self.meta_batch_size * _visit_rows(self, spec) * row_bytes(spec)
        return Plan(
            self.meta_batch_size,
            episodes=1,
            stages=self.context_episodes,
            memory_bytes=batches.learner_bytes(self, spec, rows) + rollouts,
            iterations=100,
            replay_bytes=self.train_tasks * sum(_ring(self, spec)) * row_bytes(spec),
            warm_up_episodes=self.train_tasks,
        )

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        sac_key, encoder_key, task_key = jax.random.split(key, 3)
        features, tasks = 2 * spec.observation.size + spec.action.size + 1, self.train_tasks
        sizes = [features, *self.encoder_sizes, 2 * self.latent_size]
        encoder = MLP(sizes, self.activation, output_scale=1, key=encoder_key)
        return State(
            Learner(sac.Learner.new(self, spec, sac_key, self.latent_size), TrainState.of(encoder)),
            Scales.empty(spec),
            Normalizer.empty(features),
            Belief.prior(self.latent_size),
            Replay.empty(spec.observation, tasks, *_ring(self, spec)),
            np.zeros((tasks, _RECENT_VISITS * self.context_episodes, 2), np.int64),
            np.asarray(jax.random.key_data(task_key)),
            np.zeros(tasks, np.uint64),
            np.zeros((), np.int64),
        )

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        """Algorithm 1: visit some of a fixed set of tasks, and then learn from replayed steps."""
        warm_up_key, visit_key = jax.random.split(key)
        tasks, steps_before = _training_tasks(self, state, collect, key), state.replay.written.sum()
        if not steps_before:
            state = _warm_up(self, state, collect, tasks, warm_up_key)
        state, metrics = _visit(self, state, collect, tasks, visit_key)

        spec, steps = collect.spec, self.meta_batch_size * _visit_rows(self, collect.spec)
        rows = self.meta_batch_size * (self.batch_size + self.context_size)
        block = batches.block_size(self, spec, steps, rows)
        learner, reports = learn(
            update,
            self,
            working_copy(state.learner),
            (state.scales, state.context_normalizer),
            partial(draw_samples, self, state, block, host_rng(key)),
            block,
            batches.updates_due(self, steps_before, state.replay.written.sum()),
            is_heavy=True,
        )
        return state._replace(learner=learner), metrics | mean_report(reports)

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        """Play one episode on a draw from the belief, and multiply its steps in."""
        return adapt(state, as_rows(collect.episodes(self.actor(state), tasks, key, slots=1)))

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        belief, policy = state.belief, state.learner.sac.policy.parameters
        posterior = (
            belief.gaussian(np)
            if isinstance(belief, Belief)
            else PerTask(belief.value.gaussian(np))
        )
        return PosteriorActor(policy, state.scales.observations, posterior, deterministic)

    def _adapt_to_recorded(self, state: State, episode: Rollout) -> State:
        """A step whose successor was not recorded is left out."""
        valid = episode.valid & np.isfinite(episode.final_obs).all(axis=-1)
        final_obs = np.nan_to_num(episode.final_obs)
        return adapt(state, episode._replace(final_obs=final_obs, valid=valid))


def _features(steps: Rollout | Transitions) -> np.ndarray:
    """The encoder's inputs. The observation's change shows the dynamics."""
    parts = (steps.obs, steps.action, steps.reward[..., None], steps.final_obs - steps.obs)
    return np.concatenate(parts, axis=-1)


@partial(jax.jit, static_argnums=2)
def _standardized(
    normalizer: Normalizer, features: Float[Array, "tasks steps features"], obs_size: int
) -> Float[Array, "tasks steps features"]:
    """The change of a constant column is zeroed with that column, as it is only rounding error."""
    is_constant = jnp.pad(normalizer.constant()[:obs_size], (features.shape[-1] - obs_size, 0))
    return jnp.where(is_constant[None, None], 0, normalizer(features))


# The loss


class Sample(NamedTuple):
    """The data and the noise of one update."""

    context: Float[AnyArray, "tasks context features"]  # not yet normalized
    steps: Transitions  # [tasks, batch]
    latent_noise: Float[AnyArray, "tasks latent"]
    action_noise: Float[AnyArray, "tasks batch 2 action"]


def inference_loss(
    trained: tuple[Critics, MLP],
    learner: sac.Learner,
    batch: batches.Batch,
    context: Float[Array, "tasks context features"],
    noise: Float[Array, "tasks latent"],
    kl_weight: Float[Array, ""],
) -> tuple[Float[Array, ""], tuple[Float[Array, "rows latent"], Report]]:
    """The critics' Bellman error on z ~ q(z | c), plus β KL(q(z | c) ‖ p(z)).

    z is reparameterized, so the error's gradient reaches the encoder through it.
    """
    (critics, encoder), prior = trained, Belief.prior(noise.shape[1])
    factors = jax.vmap(jax.vmap(encoder))(context)
    posteriors = jax.vmap(lambda each: prior.given(each, jnp.ones(len(each), bool)).gaussian())(
        factors
    )
    kl = jax.vmap(lambda each: each.kl(prior.gaussian()))(posteriors).mean()
    latents = posteriors.mean + jnp.exp(posteriors.log_std) * noise
    latents = jnp.repeat(latents, len(batch.reward) // len(latents), axis=0)
    error = sac.critic_loss(critics, learner, batch, latents)
    return error + kl_weight * kl, (latents, {"critic_loss": error, "latent_kl": kl})


# Training


def update(
    options: PEARL, learner: Learner, normalizers: tuple[Scales, Normalizer], sample: Sample
) -> tuple[Learner, Report]:
    """The encoder learns from the critics' loss and its KL, and not from the policy's loss."""
    (scales, context_normalizer), layout = normalizers, learner.sac.policy.parameters.layout
    steps, noise = as_rows((sample.steps, sample.action_noise))
    batch = batches.batch_of(options, layout, scales, steps, noise)

    # The critics' loss is in squared rewards, so their variance suits β to rewards of any size.
    # While all rewards so far are equal their variance is zero, and β is left unscaled.
    rewards_vary = context_normalizer.variance[steps.obs.shape[1] + steps.action.shape[1]] > 0
    kl_weight = options.kl_weight * jnp.where(rewards_vary, batch.reward.var(), 1)

    trained = (learner.sac.critics.parameters, learner.encoder.parameters)
    context = _standardized(context_normalizer, sample.context, steps.obs.shape[1])
    (critic_gradient, encoder_gradient), (latents, report) = jax.grad(inference_loss, has_aux=True)(
        trained, learner.sac, batch, context, sample.latent_noise, kl_weight
    )
    stepped, sac_report = sac.apply_gradients(options, learner.sac, critic_gradient, batch, latents)
    encoder = learner.encoder.stepped(encoder_gradient, options.learning_rate)
    return Learner(stepped, encoder), report | sac_report


def draw_samples(options: PEARL, state: State, updates: int, rng: np.random.Generator) -> Sample:
    """A context comes from a few recent episodes, and SAC's batch from all the task's steps."""
    replay, shape = state.replay, (updates, options.meta_batch_size)
    rings = rng.integers(options.train_tasks, size=(*shape, 1))
    episodes = rng.integers(state.contexts.shape[1], size=(*shape, options.context_episodes))
    oldest = replay.oldest[rings]
    episodes[state.contexts[rings, episodes, 1] <= oldest] = -1  # if overwritten, take the latest
    of_each_row = episodes[..., np.arange(options.context_size) % options.context_episodes]
    start, stop = np.moveaxis(state.contexts[rings, of_each_row], -1, 0)
    context_rows = rng.integers(np.maximum(start, oldest), stop)
    rows = rng.integers(oldest, replay.written[rings], (*shape, options.batch_size))
    steps = replay.transitions(rings, rows)
    return Sample(
        _features(replay.transitions(rings, context_rows)),
        steps,
        rng.standard_normal((*shape, options.latent_size), np.float32),
        rng.standard_normal((*rows.shape, 2, steps.action.shape[-1]), np.float32),
    )


def _visit(
    options: PEARL, state: State, collect: Collect, tasks: list[Task], key: PRNGKeyArray
) -> tuple[State, Metrics]:
    """Collect context with the prior, and then one episode with the posterior.

    With context from a posterior, the encoder would read the task off where the agent went, and at
    test time confirm its own first guess.
    """
    rings = (state.visits + np.arange(options.meta_batch_size)) % len(tasks)
    chosen, (prior_key, posterior_key) = [tasks[i] for i in rings], jax.random.split(key)
    quota = options.context_episodes
    context = collect.episodes(options.actor(state), chosen, prior_key, slots=1, quota=quota)
    adapted = options.actor(adapt(state, as_rows(context)))
    last = collect.episodes(adapted, chosen, posterior_key, slots=1)

    returns, lengths, _ = as_rows(by_episode(context, quota))
    stops, contexts = state.replay.written[rings, None] + lengths.cumsum(1), state.contexts.copy()
    latest = np.stack([stops - lengths, stops], axis=-1)
    contexts[rings] = np.concatenate([contexts[rings, quota:], latest], axis=1)
    for rollout in (context, last):
        state = _store(options, state, collect.spec, as_rows(rollout), rings, warm_up=False)
    metrics = score_metrics(slot_returns(last), last.valid.sum(axis=-1), slot_successes(last))
    state = state._replace(contexts=contexts, visits=np.array(state.visits + len(rings)))
    return state, {"return_before": returns.mean(), **metrics}


def _warm_up(
    options: PEARL, state: State, collect: Collect, tasks: list[Task], key: PRNGKeyArray
) -> State:
    """One random episode on every task. It is that task's first context."""
    for start in range(0, len(tasks), options.meta_batch_size):
        rings = np.arange(start, min(start + options.meta_batch_size, len(tasks)))
        chosen, own_key = [tasks[i] for i in rings], jax.random.fold_in(key, start)
        rollout = as_rows(collect.episodes(RandomActor(collect.spec), chosen, own_key, slots=1))
        state = _store(options, state, collect.spec, rollout, rings, warm_up=True)
    contexts = np.zeros_like(state.contexts)
    contexts[..., 1] = state.replay.written[:, None]
    ids = np.array(list(map(task_id, tasks)), np.uint64)
    return state._replace(contexts=contexts, task_ids=ids)


def _store(
    options: PEARL,
    state: State,
    spec: Spec,
    rollout: Rollout,
    rings: Int[np.ndarray, " tasks"],
    warm_up: bool,
) -> State:
    return state._replace(
        scales=state.scales.after(options, spec, rollout, warm_up),
        context_normalizer=state.context_normalizer.updated(_features(rollout), rollout.valid),
        replay=state.replay.added(rollout, rings),
    )


def _training_tasks(
    options: PEARL, state: State, collect: Collect, key: PRNGKeyArray
) -> list[Task]:
    task_key = stored_key(state.task_seed, like=key)
    tasks = collect.draw(options.train_tasks, task_key)
    if state.replay.written.any() and list(map(task_id, tasks)) != state.task_ids.tolist():
        raise InputError(
            "pearl's replay buffers are of other tasks than the same seed gives now. Make "
            "sample_tasks draw from self.np_random, or if what varies has changed, delete "
            "the run's checkpoints/replay folder."
        )
    return tasks


def _visit_rows(options: PEARL, spec: Spec) -> int:
    return (options.context_episodes + 1) * spec.horizon


def _ring(options: PEARL, spec: Spec) -> tuple[int, int]:
    """A task's capacity, which holds at least its last visit, and its spare rows."""
    visit = _visit_rows(options, spec)
    return max(options.buffer_size // options.train_tasks, visit), visit + spec.horizon


# Adapting


def adapt(state: State, rollout: Rollout) -> State:
    """Algorithm 2: the belief, times the factors of these steps. Replay has no part in it."""
    belief = state.belief.value if isinstance(state.belief, PerTask) else state.belief
    shape = (len(rollout.valid), belief.precision.shape[-1])
    belief = Belief(*(np.broadcast_to(each, shape) for each in belief))
    encoder, features = state.learner.encoder.parameters, _features(rollout)
    context = _standardized(state.context_normalizer, features, rollout.obs.shape[-1])
    belief = _given(belief, encoder, context, rollout.valid)
    return state._replace(belief=PerTask(belief))


@jax.jit
def _given(
    beliefs: Belief,
    encoder: MLP,
    context: Float[Array, "tasks steps features"],
    valid: Bool[Array, "tasks steps"],
) -> Belief:
    factors = jax.vmap(jax.vmap(encoder))(context)
    return jax.vmap(Belief.given)(beliefs, factors, valid)

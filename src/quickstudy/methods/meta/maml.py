"""MAML with a TRPO outer step (Finn, Abbeel and Levine 2017, arXiv 1703.03400, algorithm 3).

Learn a policy θ from which one policy-gradient step does well on a new task i:

    θ′ᵢ = θ − α ∇Lᵢ(θ)     on episodes of θ, the support                     `inner_step`
    J(θ) = mean Lᵢ(θ′ᵢ)    on new episodes of θ′ᵢ, the query                 `outer_loss`
    θ ← argmin J(θ)        such that mean KL(π_old,i ‖ π_θ′ᵢ) < δ            `update`

L is minus the mean of log π(a) A in the inner step, and of (π(a) / π_old(a)) A in the outer one.
Their gradients agree at π_old, and the ratio stays right for the other θ that a line search tries.
A `Round` is one collection on every task, and its `Batch` has each step's observation, action,
log π_old and advantage A. That is over a linear baseline, and standardized within the task.
`map_tasks` is a compiled `vmap` over the tasks.

Where we differ:
- Fisher-vector products are exact, not finite differences, but use only a share of the rows.
- Steps past the trained ones shrink by a rule (`adapt`), where the paper halves α once.
- Observations are standardized, and the policy's standard deviation has a floor.
- An option adds E-MAML's term (Stadie et al. 2018, arXiv 1803.01118).

Meta-SGD, ProMP and Reptile adapt as MAML does, and import that from here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.spaces import without_mask
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, PerTask, Plan, Rollout, Spec
from quickstudy.learning.actors import PolicyActor
from quickstudy.learning.arrays import flatten, masked_mean
from quickstudy.learning.distributions import Distribution, log_prob_by_row
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Policy, layer_sizes
from quickstudy.methods.meta.curvature import fisher_vector_product
from quickstudy.methods.meta.rounds import Round, RoundOptions, batch_of, trial_bytes, trial_metrics
from quickstudy.methods.options import make_policy, updated_normalizer
from quickstudy.methods.policy_gradient import Batch, importance_weighted, mean_kl, reinforce
from quickstudy.methods.task_groups import copy_for_tasks, map_tasks, task_mean
from quickstudy.methods.trust_region import Surrogate, TrustRegionOptions, trust_region_step


@dataclass(frozen=True, kw_only=True)
class InnerOptions(RoundOptions):
    """The policy, and how it adapts."""

    min_std: float = with_default(RoundOptions, "min_std", 0.1)
    gae_lambda: float = with_default(RoundOptions, "gae_lambda", 1.0)
    inner_lr: float = option(0.1, "size of an adaptation step", at_least=0)
    later_step_decay: float = option(
        0.5,
        "each step past the trained ones is at most this share of the one before",
        above=0,
        at_most=1,
    )
    freeze_normalizer_after: int | None = option(
        None,
        "iterations after which observation statistics stay fixed (default: never)",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.freeze_normalizer_after and not self.normalize_observations:
            raise InputError("--freeze-normalizer-after needs --normalize-observations.")


@dataclass(frozen=True, kw_only=True)
class OuterOptions(TrustRegionOptions):
    """The TRPO step."""

    cg_damping: float = with_default(TrustRegionOptions, "cg_damping", 0.01)
    curvature_fraction: float = with_default(TrustRegionOptions, "curvature_fraction", 0.1)
    first_order: bool = option(False, "treat the inner gradient as a constant")


class State(NamedTuple):
    policy: Any  # θ, or during adaptation a PerTask of the θ′ᵢ
    rates: Policy | None  # Meta-SGD's α
    normalizer: Normalizer
    iteration: Int[AnyArray, ""]
    stage: Int[AnyArray, ""]  # inner steps taken
    step_kl: Any  # the KL of the last inner step; per task like `policy`
    adam: Any = None  # ProMP's optimizer state


class InnerStep(NamedTuple):
    policy: Policy  # θ′
    gradient: Policy  # ∇L(θ)
    before: Distribution  # π_θ on the support


def inner_step(
    policy: Policy,
    rates: float | Policy,
    support: Batch,
    loss: Callable[[Distribution, Batch], Float[Array, ""]] = reinforce,
    first_order: bool = False,
) -> InnerStep:
    """θ′ = θ − α ∇L(θ) on one task. `rates` is α: one number, or one for each parameter."""

    def inner_loss(policy: Policy) -> tuple[Float[Array, ""], Distribution]:
        distributions = jax.vmap(policy)(support.obs)
        return loss(distributions, support), distributions

    gradient, before = jax.grad(inner_loss, has_aux=True)(policy)
    if first_order:
        gradient = jax.lax.stop_gradient(gradient)
    rates = jax.tree.broadcast(rates, policy)
    adapted = jax.tree.map(lambda theta, alpha, g: theta - alpha * g, policy, rates, gradient)
    return InnerStep(adapted, gradient, before)


class Learner(eqx.Module):
    """Where adaptation starts, and how it steps. The outer step trains its arrays."""

    policy: Policy
    learned_rates: Policy | None  # Meta-SGD's, in place of `inner_lr`
    inner_lr: float = eqx.field(static=True)
    first_order: bool = eqx.field(static=True)

    @property
    def rates(self) -> float | Policy:
        return self.inner_lr if self.learned_rates is None else self.learned_rates


def outer_loss(
    learner: Learner, supports: list[Batch], query: Batch, credit: Float[Array, ""] | None
) -> tuple[Float[Array, ""], Distribution]:
    """L(θ′) on one task's query, and π_θ′ there.

    The inner steps are taken again on the stored supports, so the gradient flows through them to θ.
    """
    policy, exploration = learner.policy, jnp.zeros(())
    for support in supports:
        step = inner_step(policy, learner.rates, support, first_order=learner.first_order)
        policy = step.policy
        if credit is not None:  # E-MAML: θ also chose the episodes that the step learned from
            log_probs = log_prob_by_row(step.before, support.action)
            exploration += credit * masked_mean(log_probs, support.valid)
    adapted = jax.vmap(policy)(query.obs)
    return importance_weighted(adapted, query) - exploration, adapted


def exploration_credits(query: Rollout) -> Float[np.ndarray, " tasks"]:
    """E-MAML's credit: each task's mean reward, standardized over the steps of all tasks."""
    rewards = query.reward[query.valid].astype(np.float64)
    means = query.reward.mean(axis=(1, 2), where=query.valid, dtype=np.float64)
    return ((means - rewards.mean()) / (rewards.std() + 1e-8)).astype(np.float32)


loss_and_meta_gradient = jax.value_and_grad(outer_loss, has_aux=True)


def loss_and_kl(
    learner: Learner,
    supports: list[Batch],
    query: Batch,
    credit: Float[Array, ""] | None,
    old: Distribution,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """What TRPO's line search checks. The KL is between the policies after adaptation."""
    loss, adapted = outer_loss(learner, supports, query, credit)
    return loss, mean_kl(old, adapted, query)


def meta_objective(
    learner: Learner,
    rounds: list[Round],
    credits: Float[np.ndarray, " tasks"] | None,
    curvature_fraction: float,
) -> Surrogate:
    """J around the present θ, as TRPO takes it: means over the tasks, and θ as one vector."""
    *supports, query = (each.batch for each in rounds)
    tasks, (vector, layout) = (supports, query, credits), flatten(learner)
    (losses, old), gradients = map_tasks(
        loss_and_meta_gradient, shared=(learner,), tasks=tasks, rows=query.rows
    )

    def loss_and_kl_at(vector: np.ndarray) -> tuple[float, float]:
        candidate = layout.unflatten(vector)
        return task_mean(map_tasks(loss_and_kl, (candidate,), (*tasks, old), query.rows))

    # The KL's curvature at the θ that sampled: mean PᵀFP, where P = ∂θ′/∂θ and F is π_θ′'s Fisher.
    fisher = fisher_vector_product(rounds, learner.rates, learner.first_order, curvature_fraction)
    gradient, _ = flatten(task_mean(gradients))
    return Surrogate(vector, task_mean(losses), gradient, fisher, loss_and_kl_at)


def update(
    options: OuterOptions,
    learner: Learner,
    rounds: list[Round],
    credits: Float[np.ndarray, " tasks"] | None = None,
) -> tuple[Learner, Metrics]:
    """One TRPO step on θ, so that the policies adapted from it would have done better."""
    objective = meta_objective(learner, rounds, credits, options.curvature_fraction)
    step, (_, layout) = trust_region_step(options, objective), flatten(learner)
    return layout.unflatten(step.parameters), step.metrics


class GradientMethod(InnerOptions):
    """What MAML, Meta-SGD, ProMP and Reptile have in common: all but the outer step."""

    capabilities = Capabilities(images=False, masks=True, teams="shared", needs_tasks=True)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        policy, zero = make_policy(self, spec, key), np.zeros((), np.int32)
        normalizer = Normalizer.empty(without_mask(spec.observation).size)
        return State(policy, None, normalizer, zero, zero, np.zeros((), np.float32))

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return adapt(self, state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return PolicyActor(state.policy, state.normalizer, deterministic)


@dataclass(frozen=True, kw_only=True)
class MAML(OuterOptions, GradientMethod):
    """Learns a policy from which a few policy-gradient steps solve a new task."""

    exploration_weight: float = option(
        0.0, "of E-MAML's credit for episodes that were good to adapt on; 1 is E-MAML", at_least=0
    )

    def plan(self, spec: Spec) -> Plan:
        return plan(self, spec, self.inner_steps + 1, self.curvature_fraction)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        _, rounds = sample_trial(self, state, collect, key)
        weight = self.exploration_weight
        credits = weight * exploration_credits(rounds[-1].rollout) if weight else None
        learner = Learner(state.policy, None, self.inner_lr, self.first_order)
        learner, step_metrics = update(self, learner, rounds, credits)
        state, metrics = finish_iteration(self, state, learner.policy, rounds, collect.spec)
        return state, metrics | step_metrics


def sample_trial(
    options: InnerOptions, state: State, collect: Collect, key: PRNGKeyArray, query: bool = True
) -> tuple[State, list[Round]]:
    """Draw tasks and adapt θ to each. The rounds are a support for each step, then the query."""
    task_key, query_key, *support_keys = jax.random.split(key, 2 + options.inner_steps)
    tasks, rounds = collect.draw(options.meta_batch_size, task_key), []
    for support_key in support_keys:
        state, support = adapt(options, state, collect, tasks, support_key)
        rounds.append(support)
    if query:
        rounds.append(_sample_round(options, state, collect, tasks, query_key))
    return state, rounds


def adapt(
    options: InnerOptions,
    state: State,
    collect: Collect,
    tasks: Sequence[Task],
    key: PRNGKeyArray,
    full_steps: int | None = None,
) -> tuple[State, Round]:
    """Sample a support on each task, and take one inner step on it.

    The first `full_steps` have the whole rate. By default those are the trained ones.
    """
    if not isinstance(state.policy, PerTask):
        policies, kls = copy_for_tasks((state.policy, state.step_kl), len(tasks))
        state = state._replace(policy=PerTask(policies), step_kl=PerTask(kls))
    support = _sample_round(options, state, collect, tasks, key)

    # Steps past the trained ones tend to overshoot: standardized advantages do not shrink near the
    # optimum. So each has a lower rate, and may move the policy only a share as far as the last.
    extra_steps = max(0, int(state.stage) + 1 - (full_steps or options.inner_steps))
    decay = options.later_step_decay**extra_steps
    kl_limits = options.later_step_decay**2 * state.step_kl.value
    kl_limits = kl_limits if extra_steps else np.full_like(kl_limits, np.inf)
    rates = options.inner_lr if state.rates is None else state.rates
    rates = jax.tree.map(lambda rate: decay * np.asarray(rate, np.float32), rates)

    policies, gradients, kls = map_tasks(
        _step_within_kl, (rates,), (support.policy, support.batch, kl_limits), support.batch.rows
    )
    stage = np.asarray(state.stage + 1, np.int32)
    adapted = state._replace(policy=PerTask(policies), step_kl=PerTask(kls), stage=stage)
    return adapted, support._replace(gradient=gradients)


def _step_within_kl(
    rates: float | Policy, policy: Policy, support: Batch, kl_limit: Float[Array, ""]
) -> tuple[Policy, Policy, Float[Array, ""]]:
    step = inner_step(policy, rates, support)
    kl = mean_kl(step.before, jax.vmap(step.policy)(support.obs), support)
    # The KL grows with the square of a step. After a step that moved nothing there is no limit.
    too_far = (kl > kl_limit) & (kl_limit > 0)
    excess = jnp.where(too_far, 1 - jnp.sqrt(kl_limit / kl), 0)
    shortened = jax.tree.map(lambda new, old: new - excess * (new - old), step.policy, policy)
    return shortened, step.gradient, jnp.where(too_far, kl_limit, kl)


def _sample_round(
    options: InnerOptions, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
) -> Round:
    actor, policies = PolicyActor(state.policy, state.normalizer), state.policy.value
    rollout = collect.episodes(actor, tasks, key, slots=options.fast_batch_size)
    return Round(policies, rollout, batch_of(options, rollout, policies, state.normalizer))


def finish_iteration(
    options: InnerOptions, state: State, policy: Policy, rounds: list[Round], spec: Spec
) -> tuple[State, Metrics]:
    """Store the new θ. The normalizer changes only here, so that all rounds see the same one."""
    rollouts, policy = [each.rollout for each in rounds], policy.with_std_floor()
    normalizer, frozen_at = state.normalizer, options.freeze_normalizer_after
    if frozen_at is None or state.iteration < frozen_at:
        normalizer = updated_normalizer(options, normalizer, None, *rollouts)
    iteration = np.asarray(state.iteration + 1, np.int32)
    state = state._replace(policy=policy, normalizer=normalizer, iteration=iteration)
    return state, trial_metrics(rollouts, spec) | policy.std_metrics()


def plan(options: InnerOptions, spec: Spec, rounds: int, curvature_fraction: float = 0.0) -> Plan:
    tasks, episodes = options.meta_batch_size, options.fast_batch_size
    sizes, rows = layer_sizes(spec, options.hidden_sizes), episodes * spec.horizon
    memory = trial_bytes(sizes, rounds, tasks, rows, curvature_fraction)
    return Plan(tasks, episodes, options.inner_steps, memory)

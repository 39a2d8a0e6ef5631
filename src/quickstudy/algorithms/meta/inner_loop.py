"""What the gradient methods share: their options, their state, and adaptation itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.actors.basic import PolicyActor
from quickstudy.algorithms.options import make_policy
from quickstudy.algorithms.rounds import Batch, RoundOptions, batch_of, reinforce
from quickstudy.core.episodes import episode_metrics, mean_return
from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Collect
from quickstudy.core.spaces import without_mask
from quickstudy.core.types import Array, Key, Metrics, PerTask, Plan, Rollout, Spec, Task
from quickstudy.nets.distributions import kl_by_row
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import Policy, layer_sizes, observed
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.task_groups import group_tasks, join_tasks, per_task


@dataclass(frozen=True, kw_only=True)
class InnerOptions(RoundOptions):
    gae_lambda: float = with_default(RoundOptions, "gae_lambda", 1.0)
    min_std: float = with_default(RoundOptions, "min_std", 0.1)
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


class State(NamedTuple):
    policy: Any  # a Policy, or during adaptation a PerTask of them
    rates: Any  # Meta-SGD's step sizes, shaped like the policy; otherwise None
    normalizer: Normalizer
    iteration: Array
    stage: Array  # adaptation steps taken
    step_kl: Any  # how far the last of them moved the policy; per task like `policy`
    adam: Any = None  # ProMP's


class Round(NamedTuple):
    """One round on every task."""

    rollout: Rollout
    batch: Batch
    gradient: Policy | None  # of the inner loss, if a step was taken on this round


def initial_state(options: InnerOptions, spec: Spec, key: Key) -> State:
    policy = make_policy(options, spec, key)
    zero = np.zeros((), np.int32)
    normalizer = Normalizer.empty(without_mask(spec.observation).size)
    return State(policy, None, normalizer, zero, zero, np.zeros((), np.float32))


def actor(state: State, deterministic: bool = False) -> PolicyActor:
    return PolicyActor(state.policy, state.normalizer, deterministic)


def inner_loss(policy: Policy, batch: Batch) -> Array:
    return reinforce(jax.vmap(policy)(batch.obs), batch)


def scaled(rates: Any, change: Policy) -> Policy:
    """α⊙g, where α is one number or is shaped like the policy."""
    if isinstance(rates, Policy):
        return jax.tree.map(jnp.multiply, rates, change)
    return jax.tree.map(lambda each: rates * each, change)


def descend(policy: Policy, rates: Any, gradient: Policy) -> Policy:
    return jax.tree.map(jnp.subtract, policy, scaled(rates, gradient))


def sample_round(
    options: InnerOptions, state: State, collect: Collect, tasks: Sequence[Task], key: Key
) -> Round:
    state = _for_each_task(state, len(tasks))
    rollout = collect.episodes(actor(state), tasks, key, slots=options.fast_batch_size)
    batch = batch_of(options, state.normalizer, rollout, state.policy.value.mask_span)
    return Round(rollout, batch, None)


def adapt(
    options: InnerOptions, state: State, collect: Collect, tasks: Sequence[Task], key: Key
) -> tuple[State, Round]:
    """Sample a round on each task and take one gradient step on it."""
    state = _for_each_task(state, len(tasks))
    sampled = sample_round(options, state, collect, tasks, key)

    rates = np.float32(options.inner_lr) if state.rates is None else state.rates
    # Steps past the trained ones tend to overshoot: standardized advantages do not shrink near the
    # optimum. So each has a lower rate, and may move the policy only a share as far as the last.
    extra_steps = max(0, int(state.stage) + 1 - options.inner_steps)
    decay = np.float32(options.later_step_decay**extra_steps)
    kl_limits = options.later_step_decay**2 * state.step_kl.value
    kl_limits = kl_limits if extra_steps else np.full_like(kl_limits, np.inf)

    per_task_inputs = (state.policy.value, sampled.batch, kl_limits)
    groups = group_tasks(per_task_inputs, sampled.batch.valid.shape[1])
    policies, gradients, kls = join_tasks(_inner_steps((rates, decay), groups))
    stage = np.asarray(state.stage + 1, np.int32)
    adapted = state._replace(policy=PerTask(policies), step_kl=PerTask(kls), stage=stage)
    return adapted, sampled._replace(gradient=gradients)


def trial(
    options: InnerOptions, state: State, collect: Collect, key: Key, *, with_query: bool
) -> tuple[State, list[Round]]:
    """Draw tasks and adapt a copy of the policy to each, on new episodes for every step.

    The query is one more round, which shows how the adapted policies do.
    """
    task_key, query_key, *support_keys = jax.random.split(key, 2 + options.inner_steps)
    tasks = collect.draw(options.meta_batch_size, task_key)
    rounds = []
    for support_key in support_keys:
        state, support = adapt(options, state, collect, tasks, support_key)
        rounds.append(support)
    if with_query:
        rounds.append(sample_round(options, state, collect, tasks, query_key))
    return state, rounds


def finish_iteration(
    options: InnerOptions, state: State, rounds: list[Round], spec: Spec
) -> tuple[State, Metrics]:
    """The normalizer changes only here, so all of an iteration sees the same statistics."""
    normalizer, frozen_at = state.normalizer, options.freeze_normalizer_after
    if options.normalize_observations and (frozen_at is None or state.iteration < frozen_at):
        for each in rounds:
            obs = observed(normalizer, each.rollout.obs)
            normalizer = normalizer.updated(obs, each.rollout.valid)

    metrics = episode_metrics(rounds[-1].rollout, spec.action)
    metrics["return_before"] = mean_return(rounds[0].rollout)
    metrics |= state.policy.std_metrics()
    iteration = np.asarray(state.iteration + 1, np.int32)
    return state._replace(normalizer=normalizer, iteration=iteration), metrics


def plan(options: InnerOptions, spec: Spec, rounds: int, kept_share: float = 0.0) -> Plan:
    """`kept_share` of the rows also keep their activations, for products with the curvature."""
    sizes = layer_sizes(spec, options.hidden_sizes)
    parameters = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    task_rows = options.fast_batch_size * spec.horizon
    stored_floats = 5 * (sizes[0] + sizes[-1]) + 16 + 4 * kept_share * sum(sizes)
    floats = rounds * (
        options.meta_batch_size * (task_rows * stored_floats + 8 * parameters)
        + 24 * task_rows * sum(sizes)
    )
    return Plan(
        options.meta_batch_size, options.fast_batch_size, options.inner_steps, int(4 * floats)
    )


def _for_each_task(state: State, tasks: int) -> State:
    """Before the first step too, so that every round runs the same compiled program."""
    if isinstance(state.policy, PerTask):
        return state
    shared = (state.policy, state.step_kl)
    policies, kls = jax.tree.map(lambda x: np.broadcast_to(x, (tasks, *x.shape)), shared)
    return state._replace(policy=PerTask(policies), step_kl=PerTask(kls))


@per_task
def _inner_steps(
    shared: tuple[Any, Array], task: tuple[Policy, Batch, Array]
) -> tuple[Policy, Policy, Array]:
    (rates, decay), (policy, batch, kl_limit) = shared, task
    gradient = jax.grad(inner_loss)(policy, batch)

    def stepped(share: Array) -> Policy:
        return descend(policy, share, scaled(rates, gradient))

    old, new = (jax.vmap(each)(batch.obs) for each in (policy, stepped(decay)))
    kl = masked_mean(kl_by_row(old, new), batch.valid)
    # The KL grows with the square of a step. After a step that moved nothing there is no limit.
    too_far = (kl > kl_limit) & (kl_limit > 0)
    shrink = jnp.where(too_far, jnp.sqrt(kl_limit / kl), 1)
    return stepped(decay * shrink), gradient, jnp.where(too_far, kl_limit, kl)

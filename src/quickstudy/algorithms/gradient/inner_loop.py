"""What the gradient methods share: their options, their state, and adaptation itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.core.episodes import episode_metrics, mean_return
from quickstudy.core.errors import InputError
from quickstudy.core.options import check_options, option
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Array, Key, Metrics, PerTask, Plan, Rollout, Spec, Task
from quickstudy.nets.actors import PolicyActor
from quickstudy.nets.mlp import Activation
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import Policy, layer_sizes
from quickstudy.ops.baseline import standardized_advantages
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.task_groups import group_tasks, join_tasks, per_task


@dataclass(frozen=True, kw_only=True)
class InnerOptions:
    meta_batch_size: int = option(20, "tasks in each iteration", at_least=1)
    fast_batch_size: int = option(20, "episodes on each task for each gradient step", at_least=1)
    inner_steps: int = option(
        1, "gradient steps of adaptation in training", at_least=1, at_most=100
    )
    inner_lr: float = option(0.1, "size of an adaptation step", at_least=0)
    later_step_decay: float = option(
        0.5, "each step past the trained ones is this share of the one before", above=0, at_most=1
    )
    gamma: float = option(0.99, "discount", at_least=0, at_most=1)
    gae_lambda: float = option(1.0, "GAE's λ", at_least=0, at_most=1)
    hidden_sizes: tuple[int, ...] = option((64, 64), "widths of the hidden layers", at_least=1)
    activation: Activation = option("tanh", "of the hidden layers")
    initial_std: float = option(1.0, "spread of continuous actions; the bounds are ±1", above=0)
    min_std: float = option(0.1, "floor of that spread", above=0)
    normalize_observations: bool = option(True, "standardize them by running statistics")
    freeze_normalizer_after: int | None = option(
        None, "iterations after which those statistics stay fixed (default: never)", at_least=1
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.min_std >= self.initial_std:
            raise InputError(f"--initial-std must be above --min-std, which is {self.min_std}.")
        if self.freeze_normalizer_after and not self.normalize_observations:
            raise InputError("--freeze-normalizer-after needs --normalize-observations.")


class State(NamedTuple):
    policy: Any  # a Policy, or during adaptation a PerTask of them
    rates: Any  # Meta-SGD's step sizes, shaped like the policy; otherwise None
    normalizer: Normalizer
    iteration: Array
    stage: Array  # adaptation steps taken


class Batch(NamedTuple):
    """One round of one task, as rows. A leading axis of tasks is mapped away before use."""

    obs: Array  # normalized
    action: Array
    log_prob: Array  # when it was sampled
    advantage: Array
    valid: Array


class Round(NamedTuple):
    """One round on every task."""

    rollout: Rollout
    batch: Batch
    gradient: Policy | None  # of the inner loss, if a step was taken on this round


def initial_state(options: InnerOptions, spec: Spec, key: Key) -> State:
    policy = Policy(
        spec,
        options.hidden_sizes,
        options.activation,
        initial_std=options.initial_std,
        min_std=options.min_std,
        key=key,
    )
    zero = np.zeros((), np.int32)
    return State(policy, None, Normalizer.empty(spec.observation.size), zero, zero)


def actor(state: State, deterministic: bool = False) -> PolicyActor:
    return PolicyActor(state.policy, state.normalizer, deterministic)


def inner_loss(policy: Policy, batch: Batch) -> Array:
    """REINFORCE. It is a mean over steps, so the horizon does not scale the step."""
    log_probs = jax.vmap(lambda obs, action: policy(obs).log_prob(action))(batch.obs, batch.action)
    return -masked_mean(log_probs * batch.advantage, batch.valid)


def descend(policy: Policy, rates: Any, gradient: Policy) -> Policy:
    """θ − α⊙g, where α is one number or is shaped like the policy."""
    if not isinstance(rates, Policy):
        return jax.tree.map(lambda value, slope: value - rates * slope, policy, gradient)
    return jax.tree.map(lambda value, rate, slope: value - rate * slope, policy, rates, gradient)


def sample_round(
    options: InnerOptions, state: State, collect: Collect, tasks: Sequence[Task], key: Key
) -> Round:
    rollout = collect.episodes(
        actor(_for_each_task(state, len(tasks))), tasks, key, slots=options.fast_batch_size
    )
    advantages = standardized_advantages(
        rollout.obs, rollout.reward, rollout.valid, options.gamma, options.gae_lambda
    )
    obs = _normalized(state.normalizer, rollout.obs)
    fields = (obs, rollout.action, rollout.extras["log_prob"], advantages, rollout.valid)
    batch = Batch(*(np.asarray(x).reshape(len(tasks), -1, *x.shape[3:]) for x in fields))
    return Round(rollout, batch, None)


def adapt(
    options: InnerOptions, state: State, collect: Collect, tasks: Sequence[Task], key: Key
) -> tuple[State, Round]:
    """Sample a round on each task and take one gradient step on it."""
    state = _for_each_task(state, len(tasks))
    sampled = sample_round(options, state, collect, tasks, key)

    # Standardized advantages do not shrink near the optimum, so the steps have to.
    decay = np.float32(options.later_step_decay ** max(0, state.stage + 1 - options.inner_steps))
    rates = np.float32(options.inner_lr) if state.rates is None else state.rates
    groups = group_tasks((state.policy.value, sampled.batch), sampled.batch.valid.shape[1])
    policies, gradients = join_tasks(_inner_steps((rates, decay), groups))
    adapted = state._replace(policy=PerTask(policies), stage=np.asarray(state.stage + 1, np.int32))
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
            normalizer = normalizer.updated(each.rollout.obs, each.rollout.valid)

    metrics = episode_metrics(rounds[-1].rollout, spec.action)
    metrics["return_before"] = mean_return(rounds[0].rollout)
    if state.policy.log_std is not None:
        metrics["action_std"] = float(np.exp(np.asarray(state.policy.log_std)).mean())
    iteration = np.asarray(state.iteration + 1, np.int32)
    return state._replace(normalizer=normalizer, iteration=iteration), metrics


def plan(options: InnerOptions, spec: Spec, rounds: int, kept_share: float = 0.0) -> Plan:
    """`kept_share` of the rows also keep their activations, for products with the curvature."""
    sizes = layer_sizes(spec, options.hidden_sizes)
    parameters = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    task_rows = options.fast_batch_size * spec.horizon
    stored_floats = 8 * (sizes[0] + sizes[-1]) + 16 + 4 * kept_share * sum(sizes)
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
    copies = jax.tree.map(lambda x: np.broadcast_to(x, (tasks, *x.shape)), state.policy)
    return state._replace(policy=PerTask(copies))


@jax.jit
def _normalized(normalizer: Normalizer, obs: Array) -> Array:
    return jnp.vectorize(normalizer, signature="(d)->(d)")(obs)


@per_task
def _inner_steps(shared: tuple[Any, Array], task: tuple[Policy, Batch]) -> tuple[Policy, Policy]:
    (rates, decay), (policy, batch) = shared, task
    gradient = jax.grad(inner_loss)(policy, batch)
    return descend(policy, jax.tree.map(lambda rate: decay * rate, rates), gradient), gradient

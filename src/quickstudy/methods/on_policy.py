"""What PPO, TRPO and A2C share: environments that run on, and batches cut from their rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt

from quickstudy.core.episodes import action_metrics
from quickstudy.core.protocols import Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Plan, Rollout, Spec
from quickstudy.learning.actors import NetworkActor
from quickstudy.learning.arrays import as_rows, unroll
from quickstudy.learning.distributions import log_prob_by_row
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Network
from quickstudy.learning.updates import TrainState
from quickstudy.methods.actor_critic import (
    Batch,
    Learner,
    distributions,
    in_standard_units,
    memory_bytes,
)
from quickstudy.methods.options import PolicyShape
from quickstudy.methods.policy_gradient import generalized_advantages, importance_ratios
from quickstudy.methods.streams import EpisodeStatistics, task_turn, tasks_of_turn


class Options(PolicyShape, Protocol):
    @property
    def normalize_observations(self) -> bool: ...
    @property
    def gamma(self) -> float: ...
    @property
    def gae_lambda(self) -> float: ...
    @property
    def num_envs(self) -> int: ...
    @property
    def rollout_steps(self) -> int: ...


class State(NamedTuple):
    learner: Learner
    normalizer: Normalizer
    critic_hidden: (
        Float[AnyArray, "envs memory"] | None
    )  # of each slot; the sampler keeps the policy's
    statistics: EpisodeStatistics
    task_seed: UInt[AnyArray, " words"]
    iteration: Int[AnyArray, ""]


class Start(NamedTuple):
    """What `--init` takes from another run. Its networks are shaped like this one's."""

    policy: Any
    normalizer: Normalizer
    critic: tuple[Any, Normalizer] | None  # with its units


def plan(options: Options, spec: Spec, batches: int = 1, memory_size: int = 0) -> Plan:
    rows = batches * options.rollout_steps
    needed = memory_bytes(options, spec, options.num_envs * rows, memory_size)
    return Plan(options.num_envs, 1, 0, needed, rows=rows, iterations=500)


def initial_state(options: Options, spec: Spec, key: PRNGKeyArray, memory_size: int = 0) -> State:
    layout, (learner_key, task_key) = ObservationLayout.of(spec.observation), jax.random.split(key)
    make_network = partial(
        Network, spec.observation, memory_size=memory_size, span=options.rollout_steps
    )
    return State(
        Learner.new(options, spec, make_network, learner_key),
        Normalizer.empty(layout.vector_size),
        np.zeros((options.num_envs, memory_size), np.float32) if memory_size else None,
        EpisodeStatistics.empty(options.num_envs),
        np.asarray(jax.random.key_data(task_key)),
        np.zeros((), np.int32),
    )


def started_from(state: State, start: Start) -> State:
    learner = state.learner._replace(policy=TrainState.of(start.policy))
    if start.critic is not None:
        learner = learner._replace(critic=TrainState.of(start.critic[0]), returns=start.critic[1])
    return state._replace(learner=learner, normalizer=start.normalizer)


def actor(state: State, deterministic: bool = False) -> NetworkActor:
    return NetworkActor(state.learner.policy.parameters, state.normalizer, deterministic)


def current_tasks(state: State, collect: Collect, plan: Plan, key: PRNGKeyArray) -> list[Task]:
    turn = task_turn(collect, plan.rows, state.iteration)
    return tasks_of_turn(collect, plan.tasks, state.task_seed, turn, key)


def sample(
    options: Options, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
) -> Rollout:
    """The next rows, as [environments, T]."""
    return as_rows(collect.rows(actor(state), tasks, key, slots=1, rows=options.rollout_steps))


def batch_of(
    options: Options,
    state: State,
    rollout: Rollout,
    *,
    centred: bool = True,
    lagged: bool = False,
) -> tuple[State, Batch]:
    """`lagged` says that an earlier policy sampled the rows, which V-trace then corrects for."""
    normalizer = state.normalizer
    if not normalizer.rows:  # the first policy ignores its inputs
        normalizer = _updated_normalizer(options, state, rollout)
    decays = np.array([options.gamma, options.gae_lambda], np.float32)
    batch, hidden = _advantages(
        state.learner, normalizer, state.critic_hidden, rollout, decays, lagged
    )
    learner, batch = in_standard_units(state.learner, batch, centred=centred)
    return state._replace(learner=learner, normalizer=normalizer, critic_hidden=hidden), batch


def single_rows(batch: Batch) -> Batch:
    """Without a memory each row stands alone, and can be shuffled as a sequence of one."""
    return jax.tree.map(lambda x: np.asarray(x)[:, None], as_rows(jax.device_get(batch)))


def finish_iteration(
    options: Options, before: State, after: State, rollout: Rollout, spec: Spec
) -> tuple[State, Metrics]:
    """The normalizer changes only here, so acting and learning see the same statistics."""
    statistics, metrics = before.statistics.after(rollout)
    metrics |= action_metrics(rollout, spec.action)
    metrics |= after.learner.policy.parameters.head.std_metrics()
    normalizer = _updated_normalizer(options, before, rollout)
    iteration = np.asarray(before.iteration + 1, np.int32)
    return after._replace(
        normalizer=normalizer, statistics=statistics, iteration=iteration
    ), metrics


def _updated_normalizer(options: Options, state: State, rollout: Rollout) -> Normalizer:
    if not options.normalize_observations:
        return state.normalizer
    vector = state.learner.policy.parameters.layout.vector(rollout.obs, np)
    return state.normalizer.updated(vector, rollout.valid)


@partial(jax.jit, static_argnums=5)
def _advantages(
    learner: Learner,
    normalizer: Normalizer,
    hidden: Float[AnyArray, "*envs memory"] | None,
    rollout: Rollout,
    decays: Float[AnyArray, " 2"],
    lagged: bool,
) -> tuple[Batch, Float[Array, "envs memory"] | None]:
    critic, shape = learner.critic.parameters, rollout.valid.shape
    inputs = critic.layout.read(rollout.obs, normalizer, rollout.first)
    successors = critic.layout.read(rollout.final_obs, normalizer, jnp.zeros(shape, bool))

    def both_values(
        hidden: Any, row: tuple[Observation, Observation, Bool[Array, ""]]
    ) -> tuple[Any, Any]:
        after, value = critic.step(hidden, row[0])
        kept = None if after is None else jnp.where(row[2], after, hidden)
        return kept, (value, critic.step(after, row[1])[1])

    last_hidden, both = unroll(both_values, hidden, (inputs, successors, rollout.valid))
    values, final_values = (learner.in_reward_units(each).reshape(shape) for each in both)
    sampled = (rollout.action, rollout.extras["log_prob"], rollout.valid)
    batch = Batch(inputs, rollout.memory, hidden, *sampled, advantage=None, target=None)

    weights = jnp.ones(shape)
    if lagged:
        rows = batch.rows()
        log_probs = log_prob_by_row(distributions(learner.policy.parameters, batch), rows.action)
        ratios = importance_ratios(log_probs, rows.log_prob, rows.valid)
        weights = jnp.minimum(ratios, 1).reshape(shape)
    # Where steps take varying time, each has a discount of its own.
    discounts = rollout.info.get("discount", jnp.full(shape, decays[0]))
    endings = (rollout.terminated, rollout.truncated, rollout.valid)
    advantages = jax.vmap(generalized_advantages, in_axes=(0,) * 7 + (None, 0))(
        rollout.reward, values, final_values, *endings, discounts, decays[1], weights
    )
    return batch._replace(advantage=advantages, target=values + advantages), last_hidden

"""What PPO, TRPO and A2C share: environments that run on, and batches cut from their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt

from quickstudy.core.episodes import action_metrics
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Plan, Rollout, Spec
from quickstudy.learning.actors import NetworkActor
from quickstudy.learning.arrays import as_rows, unroll
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Network
from quickstudy.learning.updates import TrainState
from quickstudy.methods.actor_critic import (
    Learner,
    Sequences,
    distributions,
    in_standard_units,
    memory_bytes,
)
from quickstudy.methods.options import NonAdapting, PolicyOptions, updated_normalizer
from quickstudy.methods.policy_gradient import generalized_advantages, ratios
from quickstudy.methods.streams import EpisodeStatistics, task_turn, tasks_of_turn


@dataclass(frozen=True, kw_only=True)
class Options(PolicyOptions):
    num_envs: int = option(16, "environments that run side by side", at_least=1, at_most=100_000)
    rollout_steps: int = option(128, "steps of each environment in a batch", at_least=1)


class State(NamedTuple):
    learner: Learner
    normalizer: Normalizer
    critic_hidden: Float[AnyArray, "envs memory"] | None  # the policy's state is in the sampler
    statistics: EpisodeStatistics
    task_seed: UInt[AnyArray, " words"]
    iteration: Int[AnyArray, ""]


class Start(NamedTuple):
    """What `--init` takes from another run, whose networks have the same shapes."""

    policy: Any
    normalizer: Normalizer
    critic: tuple[Any, Normalizer] | None  # with the statistics of its returns


class OnPolicy(NonAdapting, Options):
    """All of an algorithm but its `iterate`."""

    capabilities = Capabilities(masks=True, teams="any", starts_from="init")

    def plan(self, spec: Spec) -> Plan:
        return plan(self, spec)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return initial_state(self, spec, key, self.num_envs)

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return actor(state, deterministic)

    def _started_from(self, state: State, start: Start) -> State:
        return started_from(state, start)


def plan(options: Options, spec: Spec, batches: int = 1, memory_size: int = 0) -> Plan:
    rows = batches * options.rollout_steps
    needed = memory_bytes(options, spec, options.num_envs * rows, memory_size)
    return Plan(options.num_envs, 1, 0, needed, rows=rows, iterations=500)


def initial_state(
    options: PolicyOptions,
    spec: Spec,
    key: PRNGKeyArray,
    num_envs: int,
    memory_size: int = 0,
    memory_span: int = 1,
) -> State:
    layout, (learner_key, task_key) = ObservationLayout.of(spec.observation), jax.random.split(key)
    make_network = partial(Network, spec.observation, memory_size=memory_size, span=memory_span)
    return State(
        Learner.new(options, spec, make_network, learner_key),
        Normalizer.empty(layout.vector_size),
        np.zeros((num_envs, memory_size), np.float32) if memory_size else None,
        EpisodeStatistics.empty(num_envs),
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
    options: PolicyOptions,
    state: State,
    rollout: Rollout,
    *,
    centred: bool = True,
    lagged: bool = False,
) -> tuple[State, Sequences]:
    """`lagged` says that an earlier policy sampled the rows, which V-trace then corrects for."""
    normalizer, layout = state.normalizer, state.learner.policy.parameters.layout
    if not normalizer.rows:  # the first policy ignores its inputs
        normalizer = updated_normalizer(options, normalizer, layout, rollout)
    decays = np.array([options.gamma, options.gae_lambda], np.float32)
    batch, hidden = _advantages(
        state.learner, normalizer, state.critic_hidden, rollout, decays, lagged
    )
    learner, batch = in_standard_units(state.learner, batch, centred=centred)
    return state._replace(learner=learner, normalizer=normalizer, critic_hidden=hidden), batch


def single_rows(batch: Sequences) -> Sequences:
    """Without a memory each row stands alone, and can be shuffled as a sequence of one."""
    return jax.tree.map(lambda x: np.asarray(x)[:, None], as_rows(jax.device_get(batch)))


def finish_iteration(
    options: PolicyOptions, before: State, after: State, rollout: Rollout, spec: Spec
) -> tuple[State, Metrics]:
    """The normalizer changes only here, so acting and learning see the same statistics."""
    statistics, metrics = before.statistics.after(rollout)
    network = after.learner.policy.parameters
    metrics |= action_metrics(rollout, spec.action) | network.head.std_metrics()
    normalizer = updated_normalizer(options, before.normalizer, network.layout, rollout)
    iteration = np.asarray(before.iteration + 1, np.int32)
    after = after._replace(normalizer=normalizer, statistics=statistics, iteration=iteration)
    return after, metrics


@partial(jax.jit, static_argnums=5)
def _advantages(
    learner: Learner,
    normalizer: Normalizer,
    hidden: Float[AnyArray, "*envs memory"] | None,
    rollout: Rollout,
    decays: Float[AnyArray, " 2"],
    lagged: bool,
) -> tuple[Sequences, Float[Array, "envs memory"] | None]:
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
    batch = Sequences(inputs, rollout.memory, hidden, *sampled, advantage=None, target=None)

    weights = jnp.ones(shape)
    if lagged:
        current = distributions(learner.policy.parameters, batch)
        weights = jnp.minimum(ratios(current, batch.rows()), 1).reshape(shape)
    # Where steps take varying time, each has a discount of its own.
    discounts = rollout.info.get("discount", jnp.full(shape, decays[0]))
    endings = (rollout.terminated, rollout.truncated, rollout.valid)
    advantages = jax.vmap(generalized_advantages, in_axes=(0,) * 7 + (None, 0))(
        rollout.reward, values, final_values, *endings, discounts, decays[1], weights
    )
    return batch._replace(advantage=advantages, target=values + advantages), last_hidden

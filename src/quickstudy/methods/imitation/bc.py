"""Behaviour cloning: supervised learning of the demonstrated action from the observation."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped, UInt

from quickstudy.core.episodes import episode_metrics
from quickstudy.core.errors import InputError, warn
from quickstudy.core.masks import all_allowed
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.types import AnyArray, Metrics, Plan, Spec, Steps
from quickstudy.learning.actors import NetworkActor
from quickstudy.learning.arrays import host_rng
from quickstudy.learning.distributions import Distribution, Gaussian, log_prob_by_row
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Network, Policy
from quickstudy.learning.updates import TrainState, annealed
from quickstudy.methods.actor_critic import memory_bytes, with_std_floor
from quickstudy.methods.options import NonAdapting, PolicyShape, make_policy

_SCORED_EPISODES = 4
_PATIENCE = 10
_MOST_MEASURED_STEPS = 32_768
_BLOCK_BYTES = 32 << 20  # of the minibatches that are gathered for one compiled call


class State(NamedTuple):
    policy: TrainState[Network[Policy]]
    best: Network[Policy]  # by validation loss; the actor uses this one
    best_loss: Float[AnyArray, ""]
    best_iteration: Int[AnyArray, ""]
    normalizer: Normalizer
    split_seed: UInt[AnyArray, " words"]
    iteration: Int[AnyArray, ""]


@dataclass(frozen=True, kw_only=True)
class BC(NonAdapting, PolicyShape):
    """Copies the demonstrations. It plays a few episodes only to report a return."""

    capabilities = Capabilities(masks=True)

    initial_std: float = with_default(PolicyShape, "initial_std", 0.5)
    min_std: float = with_default(PolicyShape, "min_std", 0.05)
    loss: Literal["likelihood", "squared-error"] = option("likelihood", "what is minimized")
    learning_rate: float = option(3e-3, "Adam's, at the start", above=0)
    anneal_iterations: int = option(
        40, "iterations over which the rate falls to a twentieth", at_least=1
    )
    weight_decay: float = option(0.01, "AdamW's: a share of the rate", at_least=0)
    batch_size: int = option(256, "demonstrated steps in an update", at_least=1)
    updates: int = option(200, "updates in an iteration", at_least=1, at_most=1_000_000)
    validation_share: float = option(
        0.1, "of the episodes, held back to choose the policy", at_least=0, at_most=0.9
    )
    patience: int | None = option(
        None,
        f"iterations without a lower validation loss that end it (default: {_PATIENCE})",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.patience is not None and not self.validation_share:
            raise InputError("--patience needs a validation loss, so --validation-share above 0.")

    def plan(self, spec: Spec) -> Plan:
        needed = memory_bytes(self, spec, self.batch_size + _SCORED_EPISODES * spec.horizon)
        sizes = Plan(_SCORED_EPISODES, 1, 0, needed, iterations=40)
        return sizes._replace(demonstrations=True, rewarded=False)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        def head(inputs: int, key: PRNGKeyArray) -> Policy:
            return make_policy(self, spec, key, inputs)

        network_key, split_key = jax.random.split(key)
        network: Network[Policy] = Network(spec.observation, head, None, 1, key=network_key)
        zero, seed = np.zeros((), np.int32), np.asarray(jax.random.key_data(split_key))
        normalizer = Normalizer.empty(network.layout.vector_size)
        return State(
            TrainState.of(network), network, np.zeros((), "f4"), zero, normalizer, seed, zero
        )

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        steps = demonstrations(collect)
        order_key, task_key, episode_key = jax.random.split(key, 3)
        split_rng = np.random.default_rng(state.split_seed)
        training, held_back = split_by_episode(steps, self.validation_share, split_rng)
        if not state.iteration and self.patience is not None and not len(held_back):
            warn("A single episode leaves none for validation, so --patience does nothing.")
        if not state.iteration and self.normalize_observations:
            normalizer = settled_normalizer(state.best.layout, steps.obs[training])
            state = state._replace(normalizer=normalizer)

        rate = self.learning_rate * annealed(state.iteration, self.anneal_iterations)
        train_state = self._trained(state, steps, training, rate, host_rng(order_key))
        loss, squared_errors = self._measured(train_state.parameters, state, steps, training)
        metrics = {"loss": loss, "learning_rate": rate}
        if len(held_back):
            loss, squared_errors = self._measured(train_state.parameters, state, steps, held_back)
            metrics["validation_loss"] = loss

        state = state._replace(
            policy=train_state, iteration=np.asarray(state.iteration + 1, np.int32)
        )
        if state.iteration == 1 or not len(held_back) or loss < state.best_loss:
            best = self._with_spread(train_state.parameters, squared_errors)
            state = state._replace(
                best=best, best_loss=np.array(loss, np.float32), best_iteration=state.iteration
            )
        waited = state.iteration - state.best_iteration
        metrics["stopped_early"] = float(waited >= (self.patience or _PATIENCE))

        tasks = collect.draw(_SCORED_EPISODES, task_key)
        rollout = collect.episodes(self.actor(state), tasks, episode_key, slots=1)
        scores = episode_metrics(rollout, collect.spec.action)
        return state, scores | state.best.head.std_metrics() | metrics

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return NetworkActor(state.best, state.normalizer, deterministic)

    def _trained(
        self, state: State, steps: Steps, rows: np.ndarray, rate: float, rng: np.random.Generator
    ) -> TrainState[Any]:
        order, train_state = rng.choice(rows, (self.updates, self.batch_size)), state.policy
        rates = np.array([rate, rate * self.weight_decay], np.float32)
        block = max(_BLOCK_BYTES // (self.batch_size * steps.obs[0].nbytes), 1)
        for taken in np.split(order, range(block, len(order), block)):
            minibatches = (steps.obs[taken], steps.action[taken])
            train_state = _descend(self.loss, train_state, state.normalizer, minibatches, rates)
        return train_state

    def _measured(
        self, network: Any, state: State, steps: Steps, rows: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The loss, and the mean squared error of each component."""
        most = min(_MOST_MEASURED_STEPS, max(_BLOCK_BYTES // steps.obs[0].nbytes, 1))
        rows = rows[:: math.ceil(len(rows) / most)]
        loss, squared = _measure(
            self.loss, network, state.normalizer, steps.obs[rows], steps.action[rows]
        )
        return float(loss), np.asarray(squared)

    def _with_spread(self, network: Any, squared_errors: np.ndarray) -> Any:
        """Squared error does not train `log_std`, so it is set from the errors."""
        if self.loss == "squared-error" and network.head.log_std is not None:
            log_std = 0.5 * np.log(np.maximum(squared_errors, np.float32(self.min_std**2)))
            network = eqx.tree_at(lambda each: each.head.log_std, network, log_std)
        return with_std_floor(network)


def split_by_episode(
    steps: Steps, share: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and the rest. Neighbouring steps are too alike to be split apart."""
    count = int(steps.episode[-1]) + 1
    held = rng.permutation(count)[: min(math.ceil(share * count), count - 1)]
    is_held = np.isin(steps.episode, held)
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def demonstrations(collect: Collect) -> Steps:
    steps: Steps = collect.demonstrations  # type: ignore[attr-defined]
    # A run may have saved its demonstrations before its environment had masks.
    return steps._replace(obs=all_allowed(collect.spec.observation, steps.obs))


def settled_normalizer(layout: ObservationLayout, obs: np.ndarray) -> Normalizer:
    found = Normalizer.empty(layout.vector_size).updated(layout.vector(obs, np), np.ones(len(obs)))
    return found.settled()


def expected_actions(distributions: Distribution) -> Float[Array, "rows width"]:
    """The means, or for discrete actions the probabilities."""
    if isinstance(distributions, Gaussian):
        return distributions.mean
    return jnp.exp(distributions.log_probs).reshape(len(distributions.log_probs), -1)


def demonstrated_actions(
    distributions: Distribution, actions: Shaped[AnyArray, "rows action"]
) -> Float[Array, "rows width"]:
    """The actions in the form of `expected_actions`: discrete ones as one-hots."""
    if isinstance(distributions, Gaussian):
        return actions
    return jax.nn.one_hot(actions, distributions.log_probs.shape[-1]).reshape(len(actions), -1)


def errors(
    distributions: Distribution, actions: Shaped[AnyArray, "rows action"]
) -> Float[Array, "rows width"]:
    return expected_actions(distributions) - demonstrated_actions(distributions, actions)


def cloning_loss(
    kind: str,
    network: Any,
    normalizer: Normalizer,
    obs: Shaped[AnyArray, "*rows obs"],
    action: Shaped[AnyArray, "*rows action"],
) -> tuple[Float[Array, ""], Float[Array, " width"]]:
    """The loss, and the mean squared error of each component."""
    distributions = network.by_row(network.layout.read(obs, normalizer))
    squared = jnp.mean(errors(distributions, action) ** 2, axis=0)
    if kind == "squared-error":
        return squared.mean(), squared
    return -log_prob_by_row(distributions, action).mean(), squared


_measure = jax.jit(cloning_loss, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _descend(
    kind: str,
    train_state: TrainState[Any],
    normalizer: Normalizer,
    minibatches: Any,
    rates: Float[Array, " 2"],
) -> TrainState[Any]:
    def step(train_state: TrainState[Any], minibatch: Any) -> tuple[TrainState[Any], None]:
        gradient, _ = jax.grad(cloning_loss, 1, has_aux=True)(
            kind, train_state.parameters, normalizer, *minibatch
        )
        network = jax.tree.map(
            lambda x: x * (1 - rates[1]) if x.ndim > 1 else x, train_state.parameters
        )
        return train_state._replace(parameters=network).stepped(gradient, rates[0]), None

    return jax.lax.scan(step, train_state, minibatches)[0]

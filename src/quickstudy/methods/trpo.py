"""Trust-region policy optimization (Schulman et al. 2015, arXiv 1502.05477).

θ ← argmin −mean(π_θ / π_old · A)  such that  mean KL(π_old ‖ π_θ) < δ
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Plan, Spec
from quickstudy.learning.arrays import FlatLayout, flatten, masked_mean
from quickstudy.learning.distributions import Distribution, kl_by_row, log_prob_by_row
from quickstudy.learning.updates import TrainState, minibatch_order
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import Batch, critic_loss, distributions, fit_critic
from quickstudy.methods.on_policy import Start, State
from quickstudy.methods.options import PolicyOptions
from quickstudy.methods.policy_gradient import importance_ratios, surrogate
from quickstudy.methods.task_groups import in_background
from quickstudy.methods.trust_region import Surrogate, trust_region_step

_CRITIC_RATE = 1e-3
_CRITIC_MINIBATCH = 256
_FEWEST_CURVATURE_ROWS = 128

# From the surrogate around a policy to the next policy's parameters.
Step = Callable[[Surrogate, FlatLayout], tuple[np.ndarray, Metrics]]


@dataclass(frozen=True, kw_only=True)
class TRPOOptions(PolicyOptions):
    """Also those of MCPO, skills and manager."""

    max_kl: float = option(0.01, "the trust region: the largest mean KL of a step", above=0)
    cg_steps: int = option(10, "conjugate-gradient steps", at_least=1, at_most=1000)
    cg_damping: float = option(0.1, "added to the curvature's diagonal", at_least=0)
    curvature_fraction: float = option(
        0.25, "share of the steps on which the curvature is estimated", above=0, at_most=1
    )
    critic_optimizer: Literal["adam", "lbfgs"] = option("adam", "what fits the critic")
    epochs: int = option(10, "the critic's passes over each batch", at_least=1, at_most=1000)
    learning_rate: float | None = option(None, f"Adam's (default: {_CRITIC_RATE})", above=0)
    weight_decay: float = option(1e-5, "penalty on the critic's squared weights", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate and self.critic_optimizer == "lbfgs":
            raise InputError("--learning-rate needs --critic-optimizer adam: L-BFGS has none.")


@dataclass(frozen=True, kw_only=True)
class TRPO(TRPOOptions):
    """Takes one natural-gradient step on each batch. It does not adapt."""

    capabilities = Capabilities(masks=True, teams="any", starts_from="init")

    num_envs: int = option(16, "environments that run side by side", at_least=1, at_most=100_000)
    rollout_steps: int = option(128, "steps of each environment in a batch", at_least=1)

    def plan(self, spec: Spec) -> Plan:
        return on_policy.plan(self, spec)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return on_policy.initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return iterate(self, state, collect, key, self._step)

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return on_policy.actor(state, deterministic)

    def _started_from(self, state: State, start: Start) -> State:
        return on_policy.started_from(state, start)

    def _step(self, problem: Surrogate, layout: FlatLayout) -> tuple[np.ndarray, Metrics]:
        step = trust_region_step(
            *problem, max_kl=self.max_kl, cg_steps=self.cg_steps, damping=self.cg_damping
        )
        return step.parameters, {"kl": step.kl, "step_fraction": step.fraction}


def policy_loss(
    layout: FlatLayout, vector: Float[AnyArray, " parameters"], batch: Batch
) -> tuple[Float[Array, ""], Distribution]:
    """The surrogate of equation 14, and the distributions that it came from."""
    current, rows = distributions(layout.unflatten(vector), batch), batch.rows()
    ratios = importance_ratios(log_prob_by_row(current, rows.action), rows.log_prob, rows.valid)
    return surrogate(ratios, rows.advantage, rows.valid), current


def trpo_of(options: TRPOOptions, num_envs: int, rollout_steps: int) -> TRPO:
    shared = {field.name: getattr(options, field.name) for field in fields(TRPOOptions)}
    return TRPO(**shared, num_envs=num_envs, rollout_steps=rollout_steps)


def iterate(
    options: TRPO, state: State, collect: Collect, key: PRNGKeyArray, step: Step
) -> tuple[State, Metrics]:
    """`step` chooses the next policy. MCPO does that in its own way."""
    sample_key, critic_key, curvature_key = jax.random.split(key, 3)
    tasks = on_policy.current_tasks(state, collect, on_policy.plan(options, collect.spec), key)
    rollout = on_policy.sample(options, state, collect, tasks, sample_key)
    learned, batch = on_policy.batch_of(options, state, rollout)
    batch, learner = jax.device_put(on_policy.single_rows(batch)), learned.learner

    fitting = in_background(_fit_critic, options, learner.critic, batch, critic_key)
    problem, layout = surrogate_at(options, learner.policy.parameters, batch, curvature_key)
    vector, step_metrics = step(problem, layout)
    critic, report = fitting.result()
    policy = learner.policy._replace(parameters=layout.unflatten(vector))

    learned = learned._replace(
        learner=learner._replace(policy=policy, critic=critic).with_std_floor()
    )
    state, metrics = on_policy.finish_iteration(options, state, learned, rollout, collect.spec)
    return state, metrics | step_metrics | {"value_loss": float(report["value_loss"])}


def surrogate_at(
    options: TRPOOptions, network: Any, batch: Batch, key: PRNGKeyArray
) -> tuple[Surrogate, FlatLayout]:
    vector, layout = flatten(network)
    (loss, old), gradient = _loss_and_gradient(layout, vector, batch)
    rows = len(batch.valid)
    kept = max(math.ceil(options.curvature_fraction * rows), _FEWEST_CURVATURE_ROWS)
    sample = minibatch_order(key, rows, rows, 1)[0, :kept]

    def curvature_product(direction: np.ndarray) -> np.ndarray:
        direction = direction.astype(vector.dtype)
        return np.asarray(_fisher_product(layout, vector, direction, batch, sample), np.float64)

    def loss_and_kl(candidate: np.ndarray) -> tuple[float, float]:
        loss, kl = _loss_and_kl(layout, candidate, batch, old)
        return float(loss), float(kl)

    gradient = np.asarray(gradient)
    return Surrogate(vector, float(loss), gradient, curvature_product, loss_and_kl), layout


def _fit_critic(
    options: TRPOOptions, critic: TrainState[Any], batch: Batch, key: PRNGKeyArray
) -> tuple[TrainState[Any], Any]:
    weight_decay = np.float32(options.weight_decay)
    if options.critic_optimizer == "adam":
        order = minibatch_order(key, len(batch.valid), _CRITIC_MINIBATCH, options.epochs)
        rate, no_limit = np.array([options.learning_rate or _CRITIC_RATE, np.inf], np.float32)
        return fit_critic(critic, batch, order, rate, no_limit, weight_decay)

    from scipy.optimize import minimize  # slow to import

    start, layout = flatten(critic.parameters)

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _critic_loss(layout, vector.astype(start.dtype), batch, weight_decay)
        return float(value), np.asarray(gradient, np.float64)

    fit = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": options.epochs})
    fitted = layout.unflatten(fit.x.astype(start.dtype))
    return critic._replace(parameters=fitted), {"value_loss": fit.fun}


_loss_and_gradient = jax.jit(jax.value_and_grad(policy_loss, 1, has_aux=True), static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _loss_and_kl(
    layout: FlatLayout, vector: Float[AnyArray, " parameters"], batch: Batch, old: Distribution
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    loss, current = policy_loss(layout, vector, batch)
    return loss, masked_mean(kl_by_row(old, current), batch.rows().valid)


@partial(jax.jit, static_argnums=0)
def _fisher_product(
    layout: FlatLayout,
    vector: Float[AnyArray, " parameters"],
    direction: Float[AnyArray, " parameters"],
    batch: Batch,
    sample: Int[Array, " kept"],
) -> Float[Array, " parameters"]:
    """The Fisher matrix is the Hessian of the KL where the two policies are the same."""
    batch = jax.tree.map(lambda x: x[sample], batch)
    old = distributions(layout.unflatten(vector), batch)

    def kl(candidate: Float[AnyArray, " parameters"]) -> Float[Array, ""]:
        current = distributions(layout.unflatten(candidate), batch)
        return masked_mean(kl_by_row(old, current), batch.rows().valid)

    return jax.jvp(jax.grad(kl), (vector,), (direction,))[1]


@partial(jax.jit, static_argnums=0)
@partial(jax.value_and_grad, argnums=1)
def _critic_loss(
    layout: FlatLayout,
    vector: Float[AnyArray, " parameters"],
    batch: Batch,
    weight_decay: Float[AnyArray, ""],
) -> Float[Array, ""]:
    return critic_loss(layout.unflatten(vector), batch, weight_decay)[0]

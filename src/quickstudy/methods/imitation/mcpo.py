"""MCPO: RL from imperfect demonstrations (Jing et al. 2020, arXiv 1911.07109).

    maximize the return  such that  D(θ) ≤ dₖ  and  mean KL(π_old ‖ π_θ) < δ

D is how far the policy's actions lie from the demonstrated ones, at the demonstrated states. The
tolerance dₖ loosens, so the demonstrations guide the search without capping the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from quickstudy.core.errors import InputError
from quickstudy.core.masks import flag_span
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.spaces import Box
from quickstudy.core.tasks import Task
from quickstudy.core.types import AnyArray, Metrics, Plan, Spec, Steps
from quickstudy.learning.arrays import FlatLayout, flatten
from quickstudy.learning.distributions import Gaussian, mask_grid
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.updates import TrainState
from quickstudy.methods import on_policy, trpo
from quickstudy.methods.imitation.discrepancy import (
    demonstrated_actions,
    demonstrations,
    errors,
    expected_actions,
    settled_normalizer,
    squared_mmd,
)
from quickstudy.methods.on_policy import Start
from quickstudy.methods.trpo import TRPOOptions, trpo_of
from quickstudy.methods.trust_region import Case, Constraint, Surrogate, constrained_step

# MMD is averaged over blocks (Zaremba et al. 2013), so its cost is linear in the steps.
_BLOCK = 128
_DRAWS = 5
_RECOVERY_RATE = 1e-3


class State(NamedTuple):
    trpo: on_policy.State
    first_discrepancy: Float[AnyArray, ""]  # of the policy that training began with
    range: Float[AnyArray, ""]  # from there to the discrepancy of random actions
    is_warm: Bool[AnyArray, ""]  # it began with another run's policy, and not with a clone


class Targets(NamedTuple):
    """The demonstrated steps that D is measured on, [blocks, steps, ...]."""

    inputs: Observation
    action: Shaped[AnyArray, "blocks steps action"]
    noise: Float[
        AnyArray, "blocks draws steps action"
    ]  # for sampled actions; fixed, so that D is a function of θ alone


@dataclass(frozen=True, kw_only=True)
class MCPO(TRPOOptions):
    """Starts near the demonstrations, and may stray as it learns. It does not adapt."""

    capabilities = Capabilities(images=False, masks=True, starts_from="init")

    num_envs: int = option(16, "environments that run side by side", at_least=1, at_most=100_000)
    rollout_steps: int = option(128, "steps of each environment in a batch", at_least=1)
    discrepancy: Literal["mmd", "sampled-mmd", "squared-error"] = option(
        "mmd", "D: MMD on mean actions or on sampled ones, or their squared error"
    )
    tolerance: float | None = option(None, "d₀ (default: a clone's discrepancy)", at_least=0)
    tolerance_growth: float = option(
        0.02, "f: after 1/f iterations, even random actions would be tolerated", at_least=0
    )
    max_tolerance: float | None = option(None, "where it stops growing (default: never)", above=0)
    recovery_steps: int = option(500, "most steps of cloning in a recovery", at_least=1)
    demo_steps: int = option(2048, "most demonstrated steps that D is measured on", at_least=1)

    def plan(self, spec: Spec) -> Plan:
        if self.discrepancy == "sampled-mmd" and not isinstance(spec.action, Box):
            raise InputError(
                "--discrepancy sampled-mmd needs continuous actions. Use mmd, which compares the "
                "probabilities of discrete ones."
            )
        return on_policy.plan(self, spec)._replace(demonstrations=True)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        zero = np.zeros((), np.float32)
        return State(on_policy.initial_state(self, spec, key), zero, zero, np.zeros((), bool))

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        steps = demonstrations(collect)
        if not state.trpo.iteration:
            state = self._began(state, steps, collect.spec)
        step = partial(self._step, self._targets(state, steps), self.tolerance_at(state))
        options = trpo_of(self, self.num_envs, self.rollout_steps)
        learned, metrics = trpo.iterate(options, state.trpo, collect, key, step)
        return state._replace(trpo=learned), metrics

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return on_policy.actor(state.trpo, deterministic)

    def tolerance_at(self, state: State) -> float:
        """dₖ = d₀ + (f k)², with the growth in units that suit any environment and any D."""
        first = state.first_discrepancy if self.tolerance is None else self.tolerance
        growth = float(state.range) * (self.tolerance_growth * int(state.trpo.iteration + 1)) ** 2
        return min(float(first) + growth, self.max_tolerance or math.inf)

    def _started_from(self, state: State, start: Start) -> State:
        warm = on_policy.started_from(state.trpo, start)
        return state._replace(trpo=warm, is_warm=np.ones((), bool))

    def _began(self, state: State, steps: Steps, spec: Spec) -> State:
        """Clone first. Noisy demonstrations keep D above zero, and this finds how far."""
        own, network = state.trpo, state.trpo.learner.policy.parameters
        if not state.is_warm and self.normalize_observations:
            own = own._replace(normalizer=settled_normalizer(network.layout, steps.obs))
        targets, (vector, layout) = self._targets(state._replace(trpo=own), steps), flatten(network)
        if not state.is_warm:
            vector = self._recovered(layout, vector, targets, self.tolerance or -math.inf)
            policy = own.learner.policy._replace(parameters=layout.unflatten(vector))
            own = own._replace(learner=own.learner._replace(policy=policy).with_std_floor())
        first = float(_discrepancy(self.discrepancy, layout, vector, targets))
        random = float(_of_random_actions(self.discrepancy, layout, spec, vector, targets))
        span = max(random - first, 0.1 * random)
        return State(own, np.array(first, "f4"), np.array(span, "f4"), state.is_warm)

    def _targets(self, state: State, steps: Steps) -> Targets:
        rng, count = np.random.default_rng(state.trpo.task_seed), len(steps.obs)
        rows = rng.choice(count, min(count, self.demo_steps), replace=False)
        blocks = math.ceil(len(rows) / _BLOCK)
        rows = rows[: len(rows) - len(rows) % blocks].reshape(blocks, -1)
        noise = rng.standard_normal((blocks, _DRAWS, *steps.action[rows[0]].shape), np.float32)
        obs_layout = state.trpo.learner.policy.parameters.layout
        return Targets(
            _read(obs_layout, steps.obs[rows], state.trpo.normalizer), steps.action[rows], noise
        )

    def _step(
        self, targets: Targets, tolerance: float, problem: Surrogate, layout: FlatLayout
    ) -> tuple[np.ndarray, Metrics]:
        def discrepancy_at(vector: np.ndarray) -> float:
            return float(_discrepancy(self.discrepancy, layout, vector, targets))

        value, gradient = _with_gradient(self.discrepancy, layout, problem.parameters, targets)
        constraint = Constraint(float(value), np.asarray(gradient), tolerance, discrepancy_at)
        case, step = constrained_step(
            problem, constraint, max_kl=self.max_kl, cg_steps=self.cg_steps, damping=self.cg_damping
        )
        vector, kl = step.parameters, step.kl
        if case == Case.INFEASIBLE:
            vector = self._recovered(layout, vector, targets, tolerance)
            kl = problem.loss_and_kl(vector)[1]
        metrics = {"discrepancy": constraint.value, "tolerance": tolerance, "case": float(case)}
        return vector, metrics | {"kl": kl, "step_fraction": step.fraction}

    def _recovered(
        self, layout: FlatLayout, vector: np.ndarray, targets: Targets, tolerance: float
    ) -> np.ndarray:
        limits = (np.float32(tolerance), np.int32(min(self.recovery_steps, 2**31 - 1)))
        return np.asarray(_clone(self.discrepancy, layout, vector, targets, *limits))


def discrepancy(
    kind: str, layout: FlatLayout, vector: Float[AnyArray, " parameters"], targets: Targets
) -> Float[Array, ""]:
    def of_block(block: Targets) -> Float[Array, ""]:
        return _between(kind, layout.unflatten(vector).by_row(block.inputs), block)

    return jax.vmap(of_block)(targets).mean()


def _between(kind: str, distributions: Any, block: Targets) -> Float[Array, ""]:
    if kind == "squared-error":
        return jnp.mean(errors(distributions, block.action) ** 2)
    actions = expected_actions(distributions)[None]
    if kind == "sampled-mmd":
        actions = actions + jnp.exp(distributions.log_std)[None] * block.noise
    return squared_mmd(
        block.inputs.vector, actions, demonstrated_actions(distributions, block.action)
    )


_discrepancy = jax.jit(discrepancy, static_argnums=(0, 1))
_with_gradient = jax.jit(jax.value_and_grad(discrepancy, 2), static_argnums=(0, 1))
_read = jax.jit(ObservationLayout.read, static_argnums=0)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _of_random_actions(
    kind: str,
    layout: FlatLayout,
    spec: Spec,
    vector: Float[AnyArray, " parameters"],
    targets: Targets,
) -> Float[Array, ""]:
    def of_block(block: Targets) -> Float[Array, ""]:
        like = layout.unflatten(vector).by_row(block.inputs)
        if isinstance(like, Gaussian):
            uniform = jax.scipy.special.erf(block.noise[0] / math.sqrt(2))
            return _between(kind, Gaussian(uniform, jnp.full_like(like.log_std, -jnp.inf)), block)
        counts = np.array(spec.action.counts)[None]  # type: ignore[union-attr]
        chosen = (jax.scipy.special.ndtr(block.noise[0]) * counts).astype(jnp.int32)
        if flag_span(spec.observation, spec.action):
            # The same draw, as a rank among the allowed choices.
            ranks = jax.vmap(mask_grid, (0, None))(block.inputs.mask, tuple(counts[0])).cumsum(-1)
            drawn = (jax.scipy.special.ndtr(block.noise[0]) * ranks[..., -1]).astype(jnp.int32)
            chosen = jnp.argmax(ranks > drawn[..., None], axis=-1)
        log_probs = jnp.log(jax.nn.one_hot(chosen, counts.max()))
        return _between(kind, like._replace(log_probs=log_probs), block)

    return jax.vmap(of_block)(targets).mean()


@partial(jax.jit, static_argnums=(0, 1))
def _clone(
    kind: str,
    layout: FlatLayout,
    start: Float[AnyArray, " parameters"],
    targets: Targets,
    tolerance: Float[AnyArray, ""],
    steps: Int[AnyArray, ""],
) -> Float[Array, " parameters"]:
    """Ignore the reward and descend D, until it is tolerated. Gives the best that it met."""

    def step(carry: Any) -> Any:
        number, train_state, best, lowest = carry
        value, gradient = _with_gradient(kind, layout, train_state.parameters, targets)
        best = jnp.where(value < lowest, train_state.parameters, best)
        return (
            number + 1,
            train_state.stepped(gradient, _RECOVERY_RATE),
            best,
            jnp.fmin(value, lowest),
        )

    def goes_on(carry: Any) -> Float[Array, ""]:
        return (carry[0] <= steps) & (carry[3] >= tolerance)

    return jax.lax.while_loop(goes_on, step, (0, TrainState.of(start), start, jnp.inf))[2]

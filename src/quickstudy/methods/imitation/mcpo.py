"""MCPO: RL from imperfect demonstrations (Jing et al. 2020, arXiv 1911.07109).

    maximize the return  such that  D(θ) ≤ dₖ  and  mean KL(π_old ‖ π_θ) < δ

D is how far the policy's actions lie from the demonstrated ones, at the demonstrated states. The
tolerance dₖ loosens, so the demonstrations guide the search without capping the result.
"""

import math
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
from quickstudy.core.types import AnyArray, Metrics, Plan, Spec, Steps
from quickstudy.learning.arrays import FlatLayout, flatten
from quickstudy.learning.distributions import Gaussian, mask_grid
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.updates import TrainState
from quickstudy.methods import on_policy, trpo
from quickstudy.methods.imitation.bc import (
    demonstrated_actions,
    demonstrations,
    errors,
    expected_actions,
    settled_normalizer,
)
from quickstudy.methods.on_policy import Start
from quickstudy.methods.options import NonAdapting
from quickstudy.methods.trpo import TRPOOptions
from quickstudy.methods.trust_region import Case, Constraint, Surrogate, constrained_step

# MMD is averaged over blocks (Zaremba et al. 2013), so its cost is linear in the steps.
_BLOCK = 128
_DRAWS = 5
_RECOVERY_RATE = 1e-3
_FEW_COLUMNS = 3  # up to here, explicit differences are faster than a matrix product


class State(NamedTuple):
    trpo: on_policy.State
    first_discrepancy: Float[AnyArray, ""]  # of the policy that training began with
    range: Float[AnyArray, ""]  # the discrepancy of random actions, less `first_discrepancy`
    is_warm: Bool[AnyArray, ""]  # training began with --init's policy, and not with a clone


class Targets(NamedTuple):
    """The demonstrated steps that D is measured on, [blocks, steps, ...]."""

    inputs: Observation
    action: Shaped[AnyArray, "blocks steps action"]
    noise: Float[AnyArray, "blocks draws steps action"]  # fixed, so that D depends on θ alone


@dataclass(frozen=True, kw_only=True)
class MCPO(NonAdapting, TRPOOptions, on_policy.Options):
    """Starts near the demonstrations, and may stray as it learns. It does not adapt."""

    capabilities = Capabilities(images=False, masks=True, starts_from="init")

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
        own = on_policy.initial_state(self, spec, key, self.num_envs)
        return State(own, zero, zero, np.zeros((), bool))

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        steps = demonstrations(collect)
        if not state.trpo.iteration:
            state = self._first_state(state, steps, collect.spec)
        step = partial(self._step, self._targets(state, steps), self.tolerance_at(state))
        rollout = trpo.sample(self, state.trpo, collect, key)
        learned, metrics = trpo.update(self, state.trpo, rollout, collect.spec, key, step)
        return state._replace(trpo=learned), metrics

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

    def _first_state(self, state: State, steps: Steps, spec: Spec) -> State:
        """Clone the demonstrations, and measure D's floor, which noisy ones keep above zero."""
        own, network = state.trpo, state.trpo.learner.policy.parameters
        if not state.is_warm and self.normalize_observations:
            own = own._replace(normalizer=settled_normalizer(network.layout, steps.obs))
        targets, (vector, layout) = self._targets(state._replace(trpo=own), steps), flatten(network)
        if not state.is_warm:
            vector = self._recovered(layout, vector, targets, self.tolerance or -math.inf)
            own = own._replace(learner=own.learner.with_policy(layout.unflatten(vector)))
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
        case, step = constrained_step(self, problem, constraint)
        if case == Case.INFEASIBLE:
            vector = self._recovered(layout, step.parameters, targets, tolerance)
            step = step._replace(parameters=vector, kl=problem.loss_and_kl(vector)[1])
        metrics = {"discrepancy": constraint.value, "tolerance": tolerance, "case": float(case)}
        return step.parameters, metrics | step.metrics

    def _recovered(
        self, layout: FlatLayout, vector: np.ndarray, targets: Targets, tolerance: float
    ) -> np.ndarray:
        limits = (np.float32(tolerance), np.int32(min(self.recovery_steps, 2**31 - 1)))
        return np.asarray(_clone(self.discrepancy, layout, vector, targets, *limits))


def discrepancy(
    kind: str, layout: FlatLayout, vector: Float[AnyArray, " parameters"], targets: Targets
) -> Float[Array, ""]:
    def of_block(block: Targets) -> Float[Array, ""]:
        return _discrepancy_of(kind, layout.unflatten(vector).by_row(block.inputs), block)

    return jax.vmap(of_block)(targets).mean()


def _discrepancy_of(kind: str, distributions: Any, block: Targets) -> Float[Array, ""]:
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
            return _discrepancy_of(
                kind, Gaussian(uniform, jnp.full_like(like.log_std, -jnp.inf)), block
            )
        counts = np.array(spec.action.counts)[None]  # type: ignore[union-attr]
        chosen = (jax.scipy.special.ndtr(block.noise[0]) * counts).astype(jnp.int32)
        if flag_span(spec.observation, spec.action):
            # The same draw, as a rank among the allowed choices.
            ranks = jax.vmap(mask_grid, (0, None))(block.inputs.mask, tuple(counts[0])).cumsum(-1)
            drawn = (jax.scipy.special.ndtr(block.noise[0]) * ranks[..., -1]).astype(jnp.int32)
            chosen = jnp.argmax(ranks > drawn[..., None], axis=-1)
        log_probs = jnp.log(jax.nn.one_hot(chosen, counts.max()))
        return _discrepancy_of(kind, like._replace(log_probs=log_probs), block)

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
    """Ignore the reward and descend D, until it is within tolerance. Returns the best iterate."""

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


def squared_mmd(
    states: Float[Array, "n state"],
    actions: Float[Array, "draws n action"],
    other_actions: Float[Array, "n action"],
) -> Float[Array, ""]:
    """Maximum mean discrepancy (Gretton et al. 2012) of two sets of actions at the same states.

    The kernel is Gaussian with σ = 1. Its diagonals are kept, so with one draw the result is
    never negative, and is zero for equal sets. Only `actions` have a gradient.
    """
    states, others = jax.lax.stop_gradient((states, other_actions))
    centre = others.mean(axis=0, keepdims=True)
    return _centred_mmd(states - states.mean(axis=0)[None], actions - centre[None], others - centre)


@jax.custom_jvp
def _centred_mmd(
    states: Float[Array, "n state"],
    actions: Float[Array, "draws n action"],
    others: Float[Array, "n action"],
) -> Float[Array, ""]:
    return _mmd_and_gradient(states, actions, others)[0]


@_centred_mmd.defjvp
def _mmd_derivative(inputs: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value, gradient = _mmd_and_gradient(*inputs)
    return value, jnp.sum(gradient * tangents[1])


def _mmd_and_gradient(
    states: Float[Array, "n state"],
    actions: Float[Array, "draws n action"],
    others: Float[Array, "n action"],
) -> tuple[Float[Array, ""], Float[Array, "draws n action"]]:
    """By hand, as autodiff would keep an [n, n] array of differences for each column."""
    near, draws = _kernel(states, states), len(actions)
    # Each draw is paired with the next: the cost is linear, and their variance is not penalized.
    pairs = list(zip(actions, jnp.roll(actions, -1, axis=0), strict=True))
    own = [near * _kernel(a, b) for a, b in pairs]
    cross = [near * _kernel(a, others) for a in actions]
    terms = sum(x - 2 * y for x, y in zip(own, cross, strict=True)) / draws

    def pull(weights: Array, points: Array, towards: Array) -> Array:
        return weights @ towards - points * weights.sum(axis=1, keepdims=True)

    gradients = []
    for i, (a, following) in enumerate(pairs):
        ahead = pull(own[i], a, following)
        behind = ahead if draws == 1 else pull(own[i - 1].T, a, actions[i - 1])
        gradients.append(ahead + behind - 2 * pull(cross[i], a, others))
    value = jnp.mean(terms + near * _kernel(others, others))
    return value, jnp.stack(gradients) / (draws * near.size)


def _kernel(
    first: Float[Array, "n columns"], second: Float[Array, "n columns"]
) -> Float[Array, "n n"]:
    if 0 < first.shape[1] <= _FEW_COLUMNS:
        columns = zip(first.T, second.T, strict=True)
        return jnp.exp(-0.5 * sum((x[:, None] - y[None]) ** 2 for x, y in columns))
    # The expanded square rounds badly far from the centre. There, little but the diagonal is left
    # of the kernel, so that is computed exactly.
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)[None]
    expanded = jnp.minimum(first @ second.T - 0.5 * squares, 0)
    paired = -0.5 * ((first - second) ** 2).sum(axis=1, keepdims=True)
    return jnp.exp(jnp.where(jnp.eye(len(first), dtype=bool), paired, expanded))

"""The model route: fit a model of the plant, and follow the return's gradient through it.

That gradient has none of a critic's noise, so the policy gets precise, and in few updates.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from quickstudy.belief.losses import imagined_loss, model_loss
from quickstudy.belief.model import PlantModel, Windows, World, imagined, tamed, world_of
from quickstudy.belief.networks import DeterministicPolicy, Features
from quickstudy.belief.settings import Round, Settings
from quickstudy.belief.trials import Steps
from quickstudy.belief.tuning import TUNING
from quickstudy.core.specifications import Envelope
from quickstudy.learning.updates import Report, TrainState, learn, mean_report, polyak

_MODEL_BLOCK, _POLICY_BLOCK = 100, 10  # updates in one compiled call


class Averaged(NamedTuple):
    trained: TrainState[Any]
    average: Any  # the one that is used

    @classmethod
    def of(cls, network: Any) -> "Averaged":
        return cls(TrainState.of(network), network)

    def stepped(self, gradient: Any, rate: Array, average_rate: float) -> "Averaged":
        trained = self.trained.stepped(gradient, rate)
        return Averaged(trained, polyak(self.average, trained.parameters, average_rate))


class Modelling(NamedTuple):
    model: Averaged  # a PlantModel
    policy: Averaged  # a DeterministicPolicy


def initial(
    features: Features, beliefs: int, task_size: int, sizes: Sequence[int], key: PRNGKeyArray
) -> Modelling:
    model_key, policy_key = jax.random.split(key)
    return Modelling(
        Averaged.of(PlantModel(features, task_size, key=model_key)),
        Averaged.of(DeterministicPolicy(features, beliefs, sizes, key=policy_key)),
    )


def learned(
    settings: Settings,
    modelling: Modelling,
    round: Round,
    rng: np.random.Generator,
    check: Callable[[], None],
) -> tuple[Modelling, list[Report]]:
    """A round: first the model's updates, and then the policy's."""
    share = (1 + int(modelling.policy.trained.steps) / TUNING.full_rate_updates) ** -0.5
    rate = settings.learning_rate * TUNING.model_rate_factor * max(share, TUNING.min_rate_share)

    def batches() -> Any:
        check()
        rows = rng.integers(round.rows, size=(_MODEL_BLOCK, settings.batch_size))
        return rows, np.full(_MODEL_BLOCK, rate, np.float32)

    count = math.ceil(round.updates * TUNING.model_updates)
    fitting = (modelling.model, round.recorded or round.steps, batches, _MODEL_BLOCK, count)
    lasso = 0.0 if round.recorded is None else TUNING.input_lasso
    model, model_reports = learn(update_model, lasso, *fitting)

    draw = window_sampler(settings, round)

    def windows() -> Any:
        check()
        return draw(rng, _POLICY_BLOCK), np.full(_POLICY_BLOCK, rate, np.float32)

    count = math.ceil(round.updates * TUNING.imagined_updates)
    world = world_of(model.average, round.features, round.steps, round.prices)
    improving = (modelling.policy, world, windows, _POLICY_BLOCK, count)
    policy, policy_reports = learn(update_policy, settings, *improving)
    means = mean_report(model_reports) | mean_report(policy_reports) | {"updates": 1}
    return Modelling(model, policy), [{name: round.updates * x for name, x in means.items()}]


def window_sampler(
    settings: Settings, round: Round
) -> Callable[[np.random.Generator, int], Windows]:
    """It draws the windows of so many updates. No window crosses the end of an episode."""
    steps, lasts = round.steps, round.episode_ends()
    assert steps.response is not None
    firsts = np.searchsorted(lasts, lasts)
    discount, terminated = np.asarray(steps.discount), np.asarray(steps.response.terminated)
    is_timed_out = (discount == 0) & ~terminated
    length, rollouts = settings.rollout_steps, math.ceil(TUNING.rollout_share * settings.batch_size)
    numbers = round.numbers * (steps.sums is not None)  # only an estimate has a spread
    is_late = np.outer(np.arange(length) > 0, np.arange(rollouts) < TUNING.late_share * rollouts)

    def draw(rng: np.random.Generator, count: int) -> Windows:
        picks = rng.choice(round.rows, (count, 1, rollouts), p=round.chances)
        # Windows begin before the picked step, or few would cover an episode's first steps.
        starts = np.maximum(picks - length // 4, firsts[picks])
        rows, last = starts + np.arange(length)[:, None], lasts[starts]
        shapes = (count, rollouts, numbers), (*rows.shape, steps.transition.action.shape[1])
        belief_noise, action_noise = (rng.standard_normal(shape, np.float32) for shape in shapes)
        return Windows(
            np.minimum(rows, last),
            rows <= last,
            (rows <= last) | ~is_timed_out[last],
            TUNING.imagined_belief_noise * belief_noise,
            TUNING.imagined_action_noise * action_noise,
            np.broadcast_to(is_late, rows.shape) if round.features.specifications.tracked else None,
        )

    return draw


def update_model(
    lasso: float, model: Averaged, steps: Steps, sample: Any
) -> tuple[Averaged, Report]:
    rows, rate = sample
    batch = jax.tree.map(lambda x: x[rows], steps)
    gradient, report = jax.grad(model_loss, has_aux=True)(model.trained.parameters, batch, lasso)
    return model.stepped(gradient, rate, TUNING.model_average_rate), report


def update_policy(
    settings: Settings, policy: Averaged, world: World, sample: Any
) -> tuple[Averaged, Report]:
    windows, rate = sample
    tame = partial(tamed, math.exp(-TUNING.gradient_decay / settings.rollout_steps))
    gradient, report = policy_gradient(
        policy.trained.parameters, world, windows, settings.smoothness, tame, settings.envelope
    )
    # Its size swings by orders of magnitude, and after one spike Adam would stand still for long.
    size = jnp.sqrt(sum((x**2).sum() for x in jax.tree.leaves(gradient)))
    direction = jax.tree.map(lambda x: x / (size + 1e-12), gradient)
    return policy.stepped(direction, rate, TUNING.imagined_average_rate), report


def policy_gradient(
    policy: DeterministicPolicy,
    world: World,
    windows: Windows,
    smoothness: float,
    tame: Callable[[Array], Array],
    envelope: Envelope | None = None,
) -> tuple[DeterministicPolicy, Report]:
    """Of `imagined_loss`: first back through time to each demand, and then to the weights.

    The second part is then one large product, where a loop would take a small one at every step.
    """

    def loss(nudges: Array) -> Any:
        rollouts = imagined(policy, world, windows, nudges, tame, envelope)
        total, terms = imagined_loss(rollouts, smoothness)
        return total, (terms, rollouts)

    slopes, (terms, rollouts) = jax.grad(loss, has_aux=True)(jnp.zeros_like(windows.action_noise))
    history, belief, slopes = (
        x.reshape(windows.rows.size, x.shape[2]) for x in (rollouts.before, rollouts.belief, slopes)
    )
    pull_back = jax.vjp(lambda each: jax.vmap(each)(history, belief).unclipped, policy)[1]
    return pull_back(slopes)[0], terms

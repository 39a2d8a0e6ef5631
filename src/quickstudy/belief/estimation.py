"""Training the estimator, by supervision on windows of replayed steps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.belief.estimator import Estimator
from quickstudy.belief.listed import jittered, task_spacing
from quickstudy.belief.losses import estimator_loss
from quickstudy.belief.settings import Round, Settings
from quickstudy.belief.trials import Steps
from quickstudy.belief.tuning import TUNING
from quickstudy.learning.updates import Report, TrainState, learn, polyak


class Estimation(NamedTuple):
    estimator: TrainState[Estimator]
    average: Estimator  # the one that acts


def learned(
    settings: Settings,
    estimation: Estimation,
    round: Round,
    rng: np.random.Generator,
    check: Callable[[], None],
) -> tuple[Estimation, list[Report]]:
    listed, block = round.listed, TUNING.updates_per_call
    # Without noise on θ, it would name one listed task for certain, also for a task between two.
    task_noise = task_spacing(listed, round.numbers) if listed else np.float32(0)

    def windows() -> Any:
        check()
        shape, (shortest, longest) = (
            (block, settings.defaults.windows),
            np.log(TUNING.rest_steps_range),
        )
        starts = rng.integers(max(round.rows - TUNING.window_steps, 0) + 1, size=shape)
        rests = np.exp(rng.uniform(shortest, longest, shape)) * rng.integers(2, size=shape)
        noise = rng.standard_normal((*shape, round.numbers), np.float32)
        return starts, rests.astype(np.float32), noise, np.full(block, task_noise)

    count = math.ceil(round.updates / TUNING.updates_per_estimator_update)
    steps = round.steps._replace(response=None)
    return learn(update_estimator, settings, estimation, steps, windows, block, count)


def update_estimator(
    settings: Settings, estimation: Estimation, steps: Steps, sample: Any
) -> tuple[Estimation, Report]:
    starts, rests, noise, task_noise = sample
    rows = (np.arange(TUNING.window_steps)[:, None] + starts[None]).ravel()
    batch, noise = jax.tree.map(lambda x: x[rows], steps), jnp.tile(noise, (TUNING.window_steps, 1))
    batch = batch._replace(task=jittered(batch.task, task_noise * noise))
    gradient, report = jax.grad(estimator_loss, has_aux=True)(
        estimation.estimator.parameters, batch, rests, noise
    )
    inputs = len(estimation.average.memory.encoder.weights[0])
    factor = TUNING.estimator_rate_factor * min(TUNING.full_rate_inputs / inputs, 1)
    estimator = estimation.estimator.stepped(gradient, factor * settings.learning_rate)
    rate = TUNING.updates_per_estimator_update * TUNING.average_rate
    return Estimation(estimator, polyak(estimation.average, estimator.parameters, rate)), report

"""Learning from a fixed list of tasks, as a table of conditions or a benchmark gives.

The networks would learn such a list by heart, and place a new task at the nearest old one. With a
model, each replayed trial is moved to a new task near its own, and the model says how its rewards
and changes would have differed. Without one, θ can only be blurred.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from quickstudy.belief.model import PlantModel, expanded
from quickstudy.belief.networks import Features
from quickstudy.belief.trials import Sample, Steps
from quickstudy.belief.tuning import TUNING
from quickstudy.core.errors import warn
from quickstudy.sampling.jax_setup import quick_jit

_FEWEST_TASKS = 16  # with fewer distinct values, they are cases that new tasks will have too
_MAX_DISTINCT_SHARE = 0.8  # of the trials; above it, tasks do not recur
_MAX_DRIFT = 0.01  # within a task, as a share of the spread between tasks
_PROBED_STEP = 5  # of a trial: by then the actions have had an effect, and transients have settled


class TaskList(NamedTuple):
    """The tasks of a sample of trials, if they recur."""

    marks: Float[np.ndarray, "trials _"]  # θ's numbers, and then the identifying columns
    distinct: Int[np.ndarray, " tasks"]  # one trial of each task
    columns: Int[np.ndarray, " _"]  # of the observation, that are fixed for each task

    @classmethod
    def of(cls, sample: Sample, features: Features, numbers: int) -> "TaskList | None":
        begins = np.flatnonzero(sample.info["begins"][: sample.rows])
        tasks = sample.info["task"][begins, :numbers]
        distinct = np.unique(tasks, axis=0, return_index=True)[1] if tasks.size else begins[:0]
        if not _FEWEST_TASKS <= len(distinct) <= _MAX_DISTINCT_SHARE * len(tasks):
            return None
        read = np.minimum(begins + _PROBED_STEP, np.append(begins[1:], sample.rows) - 1)
        obs = np.asarray(sample.stored.obs)[read, : len(features.shown)]
        columns = np.flatnonzero(identifying_columns(obs, tasks) & features.shown)
        return cls(np.hstack([tasks, obs[:, columns]]), distinct, columns)

    def shifts(self, rng: np.random.Generator) -> Float[np.ndarray, "trials _"]:
        """From each trial's marks to new ones with the same mean and covariance.

        It is the smoothed bootstrap, with Silverman's (1986) bandwidth.
        """
        centred = self.marks - self.marks[self.distinct].mean(axis=0)
        count, size = len(self.distinct), self.marks.shape[1] - len(self.columns)
        bandwidth = (4 / (size + 2) / count) ** (1 / (size + 4))
        others = rng.normal(0, count**-0.5, (len(centred), count)) @ centred[self.distinct]
        return bandwidth * others - (1 - np.sqrt(1 - bandwidth**2)) * centred

    def shifted(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """With other tasks, and the old rewards and changes."""
        trial = np.cumsum(sample.info["begins"][: sample.rows]) - 1
        shifts = self.shifts(rng)[np.resize(trial, len(sample.info["begins"]))]
        numbers, columns = np.split(shifts, [shifts.shape[1] - len(self.columns)], axis=1)
        stored = sample.stored
        task, obs, final_obs = (
            np.array(x, np.float32) for x in (sample.info["task"], stored.obs, stored.final_obs)
        )
        task[:, : numbers.shape[1]] += numbers
        obs[:, self.columns] += columns
        final_obs[:, self.columns] += columns
        stored = stored._replace(obs=obs, final_obs=final_obs)
        return Sample(stored, sample.info | {"task": task}, sample.rows)

    def warn_of_memorization(self, features: Features) -> None:
        """A network can look the task up by such a column, and never learn to infer it (Yin et al.
        2020). A set-point is such a column too, and only the user can tell the two apart."""
        if len(self.columns):
            hidden = " ".join(map(str, sorted({*self.columns.tolist(), *features.ignored})))
            warn(
                "Some observations are fixed for each training task, so belief can learn those "
                "tasks by heart and fail on new ones. Unless control needs them, give "
                f"--ignored-observations {hidden}."
            )


def answered(
    sample: Sample, old: Steps, new: Steps, model: PlantModel, features: Features, unit: float
) -> Sample:
    """A `shifted` sample, with the plant's response to its new tasks. `unit` is the reward's.

    `new` are its steps, and `old` those from before the shift. What the model missed at each step
    is kept, as in an imagined rollout.
    """
    reward, change, margin = map(np.asarray, _differences(model, features, old, new))
    stored, info, reward = sample.stored, dict(sample.info), np.float32(unit) * reward
    last, has_last = info["reward"].T
    info["reward"] = np.stack([last + has_last * np.roll(reward, 1), has_last], axis=1)
    if "margin" in info:
        info["margin"] = info["margin"] + margin
    final_obs = stored.final_obs + np.pad(
        change, ((0, 0), (0, stored.obs.shape[1] - change.shape[1]))
    )
    return Sample(
        stored._replace(reward=stored.reward + reward, final_obs=final_obs), info, sample.rows
    )


@quick_jit
@partial(jax.vmap, in_axes=(None, None, 0, 0))
def _differences(
    model: PlantModel, features: Features, old: Steps, new: Steps
) -> tuple[Array, ...]:
    def predicted(step: Steps) -> tuple[Array, ...]:
        assert step.response is not None
        around = step.response.before, step.response.after, step.task
        usual, last, _ = model.outcome(*around)
        change = model.change(step.response.before, step.transition.action, step.task)
        return (
            expanded(jnp.where(step.response.terminated, last, usual)),
            change * features.changes.std() * features.is_read(),
            model.margin(*around) if model.limits else jnp.zeros(0),
        )

    return jax.tree.map(jnp.subtract, predicted(new), predicted(old))


def identifying_columns(
    obs: Float[np.ndarray, "trials obs"], tasks: Float[np.ndarray, "trials task"]
) -> Bool[np.ndarray, " obs"]:
    """Which columns agree between trials of one task, and tell many tasks apart."""
    _, firsts, task = np.unique(tasks, axis=0, return_index=True, return_inverse=True)
    repeats = np.setdiff1d(np.arange(len(obs)), firsts)
    if not len(repeats):
        return np.zeros(obs.shape[1], bool)
    drift = np.median(np.abs(obs - obs[firsts][task.ravel()])[repeats], axis=0)
    values = np.array([len(np.unique(each)) for each in obs[firsts].T])
    return (drift < _MAX_DRIFT * obs[firsts].std(axis=0, dtype=float)) & (values >= _FEWEST_TASKS)


def task_spacing(tasks: int, numbers: int) -> np.float32:
    """About the distance between neighbours, among so many standardized tasks."""
    spacing = 2 * float(tasks) ** (-1 / max(numbers, 1))
    return np.float32(np.clip(spacing, *TUNING.task_noise_range))


def jittered(x: Float[Array, "rows _"], jitter: Float[Array, "rows numbers"]) -> Array:
    """With noise on the leading columns, which in a task and in a belief are θ's numbers."""
    return x + jnp.pad(jitter, ((0, 0), (0, x.shape[1])))[:, : x.shape[1]]

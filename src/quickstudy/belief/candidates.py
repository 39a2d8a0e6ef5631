"""Multiple-model estimation (Magill 1965), for the numbers of a task that only the reward shows.

Finding a goal from rewards is trilateration, which the estimator's network learns slowly and never
precisely. The model of the reward is precise. So it predicts each reward for many candidate values,
and those that have missed least make the estimate.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from quickstudy.belief.model import PlantModel
from quickstudy.belief.trials import Steps
from quickstudy.belief.tuning import TUNING
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.types import AnyArray
from quickstudy.sampling.jax_setup import quick_jit

Misfits = Float[AnyArray, " candidates"]
Belief = Float[Array, " belief"]

_BLOCK = 16  # rows at a time, as all rows' hidden layers would fill the memory


class Candidates(eqx.Module):
    model: PlantModel
    zero: Float[AnyArray, ""]  # of the rewards that the model has learned
    unit: Float[AnyArray, ""]
    values: Float[AnyArray, "candidates task"]  # zero in the entries that the network estimates
    space: TaskSpace = eqx.field(static=True)

    @classmethod
    def of(cls, space: TaskSpace, model: PlantModel) -> "Candidates | None":
        if not 0 < len(space.reward_only) <= TUNING.max_candidate_numbers:
            return None
        from scipy.stats import qmc  # which is slow to import

        values = np.zeros((TUNING.candidates, space.size), np.float32)
        points = qmc.Sobol(len(space.reward_only), scramble=False).random(len(values))
        values[:, space.reward_only] = 2 * TUNING.candidate_stds * (points - points.mean(axis=0))
        return cls(model, np.zeros((), np.float32), np.ones((), np.float32), values, space)

    def judged_by(self, model: PlantModel, zero: AnyArray, unit: AnyArray) -> "Candidates":
        return replace(self, model=model, zero=np.array(zero, "f4"), unit=np.array(unit, "f4"))

    def misfits(self, before: Array, after: Array, reward: Array, belief: Belief) -> Misfits:
        """Of one step, from the histories around it. `belief` gives the task's other entries."""
        others = jnp.where(self._is_own, 0, belief[: self.space.size])
        reward = (reward - self.zero) / self.unit
        return self.model.reward_errors(before, after, reward, others, self.values)

    def refined(self, belief: Belief, misfits: Misfits) -> Belief:
        """With the candidates' estimate in place of the network's."""
        weights = jax.nn.softmax(-TUNING.misfit_power * jnp.log(misfits + 1e-3))
        mean, numbers = weights @ self.values, self.space.numbers
        half_spacing = TUNING.candidate_stds * len(weights) ** (-1 / len(self.space.reward_only))
        std = jnp.sqrt(weights @ self.values**2 - mean**2 + half_spacing**2)
        is_own = np.concatenate([self._is_own, self._is_own[:numbers]])
        return jnp.where(is_own, jnp.concatenate([mean, std[:numbers]]), belief)

    @property
    def _is_own(self) -> np.ndarray:
        return np.isin(np.arange(self.space.size), self.space.reward_only)


def added(total: Misfits, step: Misfits) -> Misfits:
    return (1 - TUNING.misfit_forgetting) * total + step


@quick_jit
def with_candidates(candidates: Candidates, steps: Steps, rewards: Float[Array, " rows"]) -> Steps:
    """With the beliefs that an actor with these candidates would hold. `rewards` are raw."""

    def add(total: Misfits, row: tuple[Misfits, Array]) -> tuple[Misfits, Misfits]:
        return (added(jnp.where(row[1], 0, total), row[0]),) * 2

    assert steps.response is not None
    rows = steps.response.before, steps.response.after, rewards, steps.now.belief
    missed = jax.lax.map(lambda row: candidates.misfits(*row), rows, batch_size=_BLOCK)
    missed *= ~steps.transition.ended[:, None]  # an actor never sees an episode's last observation
    after = jax.lax.scan(add, jnp.zeros_like(missed[0]), (missed, steps.begins))[1]
    before = jnp.where(steps.begins[:, None], 0, jnp.roll(after, 1, axis=0))
    now, successor = (
        view._replace(belief=jax.vmap(candidates.refined)(view.belief, totals))
        for view, totals in ((steps.now, before), (steps.next, after))
    )
    return steps._replace(now=now, next=successor)

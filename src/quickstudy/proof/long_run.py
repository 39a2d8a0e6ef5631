"""`--run-for`: one episode on each task that goes on past the time limit."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.episodes import action_changes
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.specifications import Specifications
from quickstudy.core.tasks import Task
from quickstudy.core.types import TRUE_OBSERVATION, Rollout
from quickstudy.plants.checks.refusals import require_memory
from quickstudy.plants.info_fields import info_shapes
from quickstudy.plants.transforms.wrapped import Endless
from quickstudy.proof.limits import fails
from quickstudy.proof.scores import NEGLIGIBLE, TENTHS, LongRun
from quickstudy.proof.tracking import Tracker
from quickstudy.runs.agent import Agent
from quickstudy.runs.scoring import scoring_batch
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import task_streams
from quickstudy.sampling.sampler import sampler_for

_TRUNCATE = "Have it report its time limit as truncated, and not as terminated."
_RAISE_LIMIT = "Raise its own limit with --env-arg, and keep the horizon with --horizon."


class LongRunFailed(InputError):
    """The simulator stopped under this controller. It may still run on under another."""


def long_run(
    agent: Agent,
    family: Family,
    layout: Layout,
    tasks: Sequence[Task],
    key: PRNGKeyArray,
    *,
    steps: int,
    stages: int,
    deterministic: bool,
    specifications: Specifications,
) -> LongRun:
    """A method that adapts only between episodes first takes `stages` of adaptation."""
    method, spec = agent._method, family.spec
    if spec.team is not None:
        raise InputError("--run-for is for one agent, with no --discount-rate.")
    plan = method.plan(spec)
    size = min(scoring_batch(plan), len(tasks))
    row_bytes = 30 * spec.observation.size + 32 * spec.action.size + 200
    require_memory(size * steps * row_bytes, "This evaluation", "Lower --run-for or --tasks.")
    batches, tracker = [], Tracker(specifications, spec.action)
    with (
        sampler_for(family, layout) as usual,
        sampler_for(
            Endless(family, steps), layout, info_shapes(family, [TRUE_OBSERVATION])
        ) as endless,
    ):
        for start in range(0, len(tasks), size):
            batch, state = tasks[start : start + size], agent.state
            for stage in range(0 if plan.trial else stages):
                state = method.adapt(state, usual, batch, jax.random.fold_in(key, start + stage))
            streams = task_streams(key, range(start, start + len(batch)), 1)
            try:
                rollout = endless._on_streams(method.actor(state, deterministic), batch, streams)
            except RunError as error:
                if not str(error).startswith(family.name):
                    raise
                raise LongRunFailed(
                    f"{family.name} cannot run on for {steps:,} steps. {error}"
                ) from error
            if _freezes(rollout, spec.horizon):
                raise InputError(
                    f"{family.name} cannot run on: after {spec.horizon:,} steps it stands still "
                    "and pays nothing. Have it go on stepping once it has reported its time limit."
                )
            batches.append(_per_step(rollout, family, steps))
            tracker.note(0, rollout, 0)
        failures = endless.usage.failures
    rewards, moves, lengths, tripped = map(np.concatenate, zip(*batches, strict=True))
    # Tell a time limit of the simulator's from trips: a limit ends all episodes at the same step.
    longest, reached = int(lengths.max()), lengths[lengths >= spec.horizon]
    is_limit = longest < steps and set(reached) == {longest} and len(reached) > len(lengths) / 2
    if is_limit and (
        longest == spec.horizon or family.recipe.on_end != "failure" or not any(tripped)
    ):
        raise LongRunFailed(
            f"{family.name} cannot run on: it ends its episode by itself after {longest:,} steps. "
            + (_RAISE_LIMIT if family.has_lanes else _TRUNCATE)
        )
    tenth, early = np.arange(steps) * TENTHS // steps, rewards[:, : min(spec.horizon, steps // 2)]
    level, spread = abs(np.nanmean(early, dtype=float)), np.nanstd(early, dtype=float)
    return LongRun(
        steps,
        reward=[_mean(rewards[:, tenth == n]) for n in range(TENTHS)],
        action_change=[_mean(moves[:, tenth == n]) for n in range(TENTHS)],
        ended=float(np.mean(lengths < steps)),
        tripped=max(int(tripped.sum()), failures) / len(tasks),
        early=np.nanmean(early, axis=1, dtype=float).tolist(),
        late=[_mean(own[steps // 2 :]) for own in rewards],
        scale=float(min(level, spread) + NEGLIGIBLE * level),
        tracking=tracker.tracking(),
    )


def _per_step(rollout: Rollout, family: Family, steps: int) -> tuple[np.ndarray, ...]:
    """Each task's rewards and action changes, NaN past its end; its length; whether it tripped."""
    valid, reward = rollout.valid[:, 0], rollout.reward[:, 0]
    step, lengths = np.arange(steps)[None], valid.sum(axis=1)
    tripped = fails(rollout.terminated, family, rollout, rollout.valid, steps)[:, 0]
    rewards = np.where(valid, reward, np.nan)
    if family.recipe.on_end == "failure":  # charge the worst reward for each step from a trip on
        is_lost = tripped[:, None] & (step >= lengths[:, None] - 1)
        worst = reward.min(axis=1, where=~is_lost, initial=family.worst_reward())
        rewards = np.where(is_lost, worst[:, None], rewards)
    moves = action_changes(family.spec.action, rollout.action[:, 0])
    return rewards, np.where(valid & (step > 0), moves, np.nan), lengths, tripped


def _mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values, dtype=float))


def _freezes(rollout: Rollout, horizon: int) -> bool:
    """Whether the observation freezes and the reward is zero from exactly the horizon on."""
    if rollout.valid.shape[2] <= horizon or not (reached := rollout.valid[..., horizon]).any():
        return False
    is_still = ((rollout.final_obs == rollout.obs).all(axis=-1) & (rollout.reward == 0))[reached]
    return bool(is_still[:, horizon:].all() and not is_still[:, horizon - 1].any())

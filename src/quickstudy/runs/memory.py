"""Refuse a run that is too large: for the memory, or in one iteration for its budget."""

from typing import Any

from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.options import flag
from quickstudy.core.protocols import Algorithm
from quickstudy.core.types import Plan
from quickstudy.plants.checks.refusals import require_memory
from quickstudy.plants.checks.timing import time_episodes
from quickstudy.runs.forecast import iteration_steps
from quickstudy.runs.scoring import closing_size, scoring_bytes, validation_episodes
from quickstudy.runs.storage.config import Budget
from quickstudy.sampling.layout import Layout

_PROCESS_BYTES = 700 << 20  # JAX and its compiled programs
_LARGE_BYTES = 2 << 30
_MOST_OVERRUN = 3  # times --steps
# An iteration of so few steps is never refused. A frugal method updates on every step, so has less.
_SMALL_ITERATION, _SMALL_FRUGAL_ITERATION = 250_000, 20_000
_TIMING_SECONDS = 2.0
_SIZE_OPTIONS = (
    "meta_batch_size",
    "fast_batch_size",
    "trial_episodes",
    "buffer_size",
    "batch_size",
    "num_envs",
    "rollout_steps",
    "hidden_sizes",
)


def peak_bytes(plan: Plan, family: Family) -> float:
    """The main process's peak memory. Scoring holds whole episodes, so it can be the largest part
    for a method that trains on short rollouts."""
    spec, episodes = family.spec, validation_episodes(plan)
    validating = scoring_bytes(plan, spec, plan.tasks, episodes, plan.stages) * plan.rewarded
    closing = scoring_bytes(plan, spec, *closing_size(plan, family, 10**9), plan.stages)
    return _PROCESS_BYTES + plan.replay_bytes + max(plan.memory_bytes, validating, closing)


def require_memory_for_run(algorithm: Algorithm[Any], family: Family) -> None:
    """Refuse more than the machine has, and announce a large need."""
    plan = algorithm.plan(family.spec)
    sizes = [flag(name) for name in _SIZE_OPTIONS if hasattr(algorithm, name)]
    advice = f"Lower {', '.join([*sizes, '--horizon'])}."
    require_memory(plan.memory_bytes, "An iteration", advice)
    needed = peak_bytes(plan, family)
    if plan.replay_bytes > needed / 2:
        require_memory(needed, "A run with this replay buffer", "Lower --buffer-size.")
    require_memory(needed, "This run", advice)
    if needed >= _LARGE_BYTES:
        buffer = ", once its replay buffer is full" * (plan.replay_bytes > needed / 10)
        activity.tell(f"This run will need up to {needed / 2**30:.1f} GiB of memory{buffer}.")


def require_iteration_within_budget(
    plan: Plan, family: Family, budget: Budget, layout: Layout
) -> None:
    """However small the budget, a run takes one iteration. Refuse a long one far beyond --steps."""
    horizon = family.spec.horizon
    small = _SMALL_FRUGAL_ITERATION if plan.frugal else _SMALL_ITERATION
    steps = round(iteration_steps(plan, horizon, warm_up=True))
    if budget.steps is None or steps <= (most := max(small, _MOST_OVERRUN * budget.steps)):
        return
    if family.has_instances and not plan.rows:  # its episodes may end long before the horizon
        timing = layout.isolating().probed(time_episodes, family, _TIMING_SECONDS)
        length = (timing and timing.length) or horizon
        plan = plan._replace(other_steps=round(plan.other_steps * length / horizon))
        steps = round(iteration_steps(plan, length, warm_up=True))
    if steps > most:
        shorter = f"shorten the episodes, of up to {horizon:,} steps, with --horizon"
        raise InputError(
            f"The first iteration alone would take about {steps:,} steps, and --steps is "
            f"{budget.steps:,}. Give --steps {steps} or more, or "
            f"{'make an iteration smaller' if plan.rows else shorter}."
        )


def require_room_for_envs(plan: Plan, family: Family, layout: Layout) -> None:
    slots, cap = plan.tasks * plan.episodes, layout.max_envs
    if plan.rows and (cap or slots) < slots:
        raise InputError(
            f"This run keeps {slots} environments alive, so --num-envs cannot be {cap}."
        )
    live = min(cap or (slots if plan.rows else 0), slots)
    if layout.ray is None and (cost := family.known_cost):
        needed = live * cost.memory_bytes
        require_memory(needed, f"{live} copies of {family.name}", "Lower --num-envs.")

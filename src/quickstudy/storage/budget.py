"""When training stops, and how far it has come."""

from dataclasses import dataclass

from quickstudy.core.options import check_options, option
from quickstudy.core.types import Plan


@dataclass(frozen=True)
class Progress:
    iteration: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    validation_steps: int = 0
    worker_restarts: int = 0
    failures: int = 0
    best_return: float | None = None
    stopped_early: bool = False  # the algorithm has said that more training would not help
    # What a limit of minutes counts besides: starting, closing, and a rest too short to use.
    overhead_seconds: float = 0.0

    @property
    def minutes(self) -> float:
        return (self.seconds + self.overhead_seconds) / 60


@dataclass(frozen=True)
class Budget:
    """Totals for the whole run. Training stops at the first that is reached."""

    iterations: int | None = option(None, "train until this many iterations", at_least=1)
    steps: int | None = option(None, "train until this many environment steps", at_least=1)
    minutes: float | None = option(None, "end the whole command within this many minutes", above=0)

    def __post_init__(self) -> None:
        check_options(self)

    def __bool__(self) -> bool:
        return any((self.iterations, self.steps, self.minutes))

    def share_used(self, progress: Progress) -> float:
        if progress.iteration == 0:  # however small the budget, there is one iteration
            return 0.0
        if progress.stopped_early:
            return 1.0
        spent = (progress.iteration, progress.env_steps, progress.minutes)
        limits = (self.iterations, self.steps, self.minutes)
        return max(used / limit for used, limit in zip(spent, limits, strict=True) if limit)

    def seconds_left(self, progress: Progress, iterations: float, steps: float) -> float:
        """At so many `iterations` and `steps` a second."""
        spent = (progress.iteration, progress.env_steps, progress.minutes)
        limits = (self.iterations, self.steps, self.minutes)
        triples = zip(spent, limits, (iterations, steps, 1 / 60), strict=True)
        return max(min((limit - x) / max(pace, 1e-9) for x, limit, pace in triples if limit), 0)


def default_budget(plan: Plan) -> Budget:
    return Budget(iterations=plan.iterations, minutes=5)


def limits_minutes(budget: Budget, plan: Plan) -> bool:
    """Whether a recorded budget has minutes that the user asked for."""
    return budget.minutes is not None and budget != default_budget(plan)

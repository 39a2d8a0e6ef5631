"""One controller's scores. The verdict, the wording and the report all read a `Method`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from quickstudy.core.intervals import Estimate, sign_bounds
from quickstudy.core.specifications import RISK
from quickstudy.proof.estimates import Accuracy
from quickstudy.proof.tracking import Tracking

Role = Literal["method", "non-adapting", "oracle", "baseline", "random"]

TENTHS = 10
# Differences under this share of the return are ignored, since rounding alone can cause them.
NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class Stage:
    """The scores after so many stages of adaptation. For belief, stage 0 is its first episode."""

    stage: int
    env_steps: float
    returns: Estimate
    success: Estimate | None
    discounted_return: Estimate | None = None  # by elapsed time; the mean of a team's agents
    agents: dict[str, Estimate] | None = None  # each agent's return
    worst: float | None = None  # the mean return of the worst 5% of tasks
    tripped: float = 0.0  # the share of episodes that end in failure
    limits: dict[str, float] | None = None  # the share of episodes that break each limit
    truncated_early: float = 0.0  # the share of episodes truncated before the horizon
    # The exact 95% upper bound of each of `limits` that is on what the plant does.
    limit_bounds: dict[str, float] | None = None


@dataclass(frozen=True)
class GainMargin:
    """Factors on the actuator."""

    low: float
    high: float


@dataclass(frozen=True)
class Margins:
    """Within these, the plant was still held."""

    gain: GainMargin
    delay: int  # in steps


@dataclass(frozen=True)
class LongRun:
    """Means per step, for each tenth of the run. A tenth that no episode reached has None."""

    steps: int
    reward: list[float | None]
    action_change: list[float | None]  # as a share of the action's range
    ended: float  # the share of episodes that the simulator ended early
    tripped: float = 0.0  # the share that ended in failure
    # For each task, the mean reward within the time limit and in the second half.
    early: Sequence[float] = ()
    late: Sequence[float | None] = ()
    scale: float = 0.0  # the lesser of the early rewards' mean magnitude and deviation
    tracking: dict[str, Tracking] | None = None

    def late_mean(self) -> float | None:
        """The reward per step in the second half."""
        late = [x for x in self.reward[TENTHS // 2 :] if x is not None]
        return float(np.mean(late)) if late else None

    def movement(self) -> float:
        return float(np.mean([x for x in self.action_change if x is not None] or [0]))


@dataclass(frozen=True)
class Method:
    """A learner, a baseline or random play. Intervals are over seeds, or with one over tasks."""

    name: str
    role: Role
    algorithm: str
    trained_steps: float  # for a baseline, of tuning
    held_out: bool | None
    curve: tuple[Stage, ...]
    trial_return: Estimate | None
    returns_by_seed: tuple[tuple[float, ...], ...]
    failures: int = 0  # scored episodes that the simulator failed in, over all seeds
    gain: Estimate | None = None
    swap_gain: Estimate | None = None
    adapts: bool | None = None
    versus: dict[str, Estimate] = field(default_factory=dict)  # its lead at the last stage
    limits: dict[str, Estimate] | None = None  # as `Stage.limits`, over all stages together
    arguments: dict[str, Any] | None = None  # a baseline's, as they were scored
    # The next three are of the first seed.
    estimates: dict[str, Accuracy] | None = None
    worst_tasks: tuple[dict[str, Any], ...] = ()
    long_run: LongRun | None = None
    ended: Estimate | None = None  # the share of its scored episodes that terminated
    first_versus: dict[str, Estimate] = field(default_factory=dict)  # its lead in a first episode
    risk: float = RISK
    # The rest are of the first seed too.
    breached_at: dict[str, str] | None = None  # for each broken limit, the conditions in words
    tracking: dict[str, Tracking] | None = None  # of the long run, if there is one
    rest_move: float | None = None
    margins: Margins | None = None

    def with_long_run(self, run: LongRun | None) -> "Method":
        """A long run has the longer rests, so its tracking replaces that of the scored episodes."""
        return replace(self, long_run=run, **tracking_fields(self.tracking, run))

    # Each of these shares is that of the worst stage.

    @property
    def tripped(self) -> float:
        return max(stage.tripped for stage in self.curve)

    @property
    def ends_early(self) -> float:
        return max(stage.tripped + stage.truncated_early for stage in self.curve)

    def breaks(self, limit: str) -> float:
        return max((stage.limits or {}).get(limit, 0.0) for stage in self.curve)

    def breach_bound(self, limit: str) -> float | None:
        bounds = [x.limit_bounds[limit] for x in self.curve if limit in (x.limit_bounds or ())]  # type: ignore[index]
        return max(bounds, default=None)


def tracking_fields(scored: dict[str, Tracking] | None, run: LongRun | None) -> dict[str, Any]:
    found = (run and run.tracking) or scored
    move = float(np.mean([x.rest_move for x in found.values()])) if found else None
    return {"tracking": found, "rest_move": move}


def with_role(methods: Iterable[Method], *roles: Role) -> list[Method]:
    return [each for each in methods if each.role in roles]


def adapts(swap_gain: Estimate | None, returns: Estimate) -> bool | None:
    """By the swap gain. A gain over the first stage could come from more training on any task."""
    return None if swap_gain is None else swap_gain.sign(NEGLIGIBLE * abs(returns.mean)) > 0


def all_held_out(methods: Iterable[Method]) -> bool | None:
    return min((each.held_out for each in methods), key=[False, None, True].index)


def over_seeds(seeds: Sequence[Method]) -> Method:
    if len(seeds) == 1:
        return seeds[0]
    curve = tuple(map(_stage, zip(*(seed.curve for seed in seeds), strict=True)))
    swap_gain = _pooled([seed.swap_gain for seed in seeds], _of_means)
    return replace(
        seeds[0],
        held_out=all_held_out(seeds),
        curve=curve,
        trial_return=_pooled([seed.trial_return for seed in seeds], _of_returns),
        returns_by_seed=tuple(seed.returns_by_seed[0] for seed in seeds),
        failures=sum(seed.failures for seed in seeds),
        gain=_pooled([seed.gain for seed in seeds], _of_means),
        swap_gain=swap_gain,
        adapts=adapts(swap_gain, curve[-1].returns),
        limits=_pooled([seed.limits for seed in seeds], _of_shares),
        ended=_pooled([seed.ended for seed in seeds], _of_shares),
    )


def _stage(seeds: Sequence[Stage]) -> Stage:
    estimates = dict.fromkeys(("returns", "discounted_return", "agents"), _of_returns)
    means = dict.fromkeys(
        ("env_steps", "worst", "tripped", "limits", "truncated_early", "limit_bounds"), _mean
    )
    rules = {**estimates, **means, "success": _of_shares}.items()
    return replace(seeds[0], **{k: _pooled([getattr(x, k) for x in seeds], f) for k, f in rules})


def _pooled(seeds: Sequence[Any], combine: Any) -> Any:
    """One field over seeds. A dict is combined key by key."""
    if all(each is None for each in seeds):
        return None
    if isinstance(seeds[0], dict):
        return {key: combine([each[key] for each in seeds]) for key in seeds[0]}
    # A seed that never reported success has no estimate of it.
    return combine([Estimate(0, 0, 0, 0, 0, 0) if each is None else each for each in seeds])


def _mean(seeds: Sequence[float]) -> float:
    return float(np.mean(seeds))


def _of_means(seeds: Sequence[Estimate]) -> Estimate:
    return Estimate.of(np.array([[each.mean] for each in seeds]))


def _of_returns(seeds: Sequence[Estimate]) -> Estimate:
    """Student's interval over seeds, clipped at zero if all returns have one sign."""
    return _of_means(seeds).within(*sign_bounds(np.array([(x.min, x.max) for x in seeds])))


def _of_shares(seeds: Sequence[Estimate]) -> Estimate:
    """At least as wide as the seeds' own intervals, or seeds that agree would give zero width."""
    found = _of_means(seeds)
    low, high = np.mean([(each.low or 0, each.high or 0) for each in seeds], axis=0).tolist()
    wide = replace(found, low=min(found.low or 0, low), high=max(found.high or 0, high))
    return wide.within(0.0, 1.0)

"""The data that passes between environments, the sampler and algorithms.

Axes: K tasks, E slots per task, T rows. Named tuples are pytrees as they stand, so these types
work under JAX without importing it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from quickstudy.core.spaces import ActionSpace, Space
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.tasks import Task
from quickstudy.core.teams import Team

if TYPE_CHECKING:  # a worker starts sooner without it
    from jaxtyping import Bool, Float, Int, Shaped

T = TypeVar("T")

AnyArray = Any  # of NumPy or of JAX, inside a shape: Float[AnyArray, "K E T"]
Setter = Callable[[Any, Task], None]  # takes a task to an environment
Split = Literal["train", "validation", "test", "ood"]
Metrics = dict[str, float]
InfoShapes = tuple[tuple[str, tuple[int, ...]], ...]  # the `info` fields to record

NO_SUCCESS_FLAG = -1
SLOW_SECONDS = 0.25  # if starting an episode takes longer, checks play as few as they can
FAILED: Mapping[str, Any] = MappingProxyType({})  # this very `info` marks a step that has failed


@dataclass(frozen=True)
class Spec:
    """What all tasks of a family share."""

    observation: Space
    action: ActionSpace
    horizon: int
    team: Team | None = None  # the spaces are then those of its joint vectors
    # For an algorithm that declares `reads_tasks`, unless a task is no vector of numbers.
    task: TaskSpace | None = None
    hides_reward: bool = False  # the actor must do without `percept.reward`


class Plan(NamedTuple):
    """What an algorithm will ask for, known before any work."""

    tasks: int  # held at once
    episodes: int  # slots per task, in one collection
    stages: int  # of adaptation, as trained; 0 for a method that does not adapt
    memory_bytes: int = 0  # that the learner needs, stored rollouts included
    rows: int = 0  # per slot and iteration, if it collects by rows
    trial: bool = False  # its stages are the episodes of one slot, whose memory runs through them
    iterations: int = 200  # of the default budget
    replay_bytes: int = 0  # of a replay buffer, which only training needs
    hindsight: bool = False  # it relabels goals, so its `Collect` also has `goals`
    demonstrations: bool = False  # it needs some, so its `Collect` also has `demonstrations`
    info: tuple[str, ...] = ()  # fields of `info` that its rollouts must have
    rewarded: bool = True  # False if it ignores the reward, so that its last checkpoint is its best
    rounds: int = 0  # episodes per slot and iteration, if that is not one more than its stages
    warm_up_episodes: int = 0  # that its first iteration plays besides
    frugal: bool = False  # it learns from few steps, so validations and the closing score are small
    told_task: bool = False  # it is an oracle, whose observations must include the task
    other_steps: int = 0  # that an iteration takes besides its whole episodes
    fewest_steps: int = 0  # of an iteration, which plays more episodes if they end early


class PerTask(NamedTuple, Generic[T]):
    """Marks the part of an actor or a state whose arrays have a leading axis of K tasks."""

    value: T


class Percept(NamedTuple):
    """All that an actor sees. `info` is left out because it could give the task away."""

    obs: Shaped[AnyArray, "*rows obs"]
    reward: Float[AnyArray, "*rows"]  # of the previous step, also across the end of an episode
    first: Bool[AnyArray, "*rows"]  # `obs` begins an episode
    action_mask: Bool[AnyArray, "*rows parts choices"] | None = None  # else it is in `obs`


class Step(NamedTuple):
    """What a pool returns. A slot whose episode has ended is reset in the same step."""

    obs: Shaped[AnyArray, "*slots obs"]  # to act on
    final_obs: Shaped[AnyArray, "*slots obs"]  # the true successor, before any reset
    reward: Float[AnyArray, "*slots"]
    terminated: Bool[AnyArray, "*slots"]
    truncated: Bool[AnyArray, "*slots"]
    first: Bool[AnyArray, "*slots"]
    active: Bool[AnyArray, "*slots"]  # false once the slot has run its quota of episodes
    success: Int[AnyArray, "*slots"]
    info: dict[str, AnyArray]


class Rollout(NamedTuple):
    """What was collected. Rows that are not `valid` are padding, and hold zeros."""

    obs: Shaped[AnyArray, "K E T obs"]  # flat, not normalized; uint8 if it is all images
    action: Shaped[AnyArray, "K E T action"]  # as the actor gave it, before scaling and clipping
    reward: Float[AnyArray, "K E T"]
    final_obs: Shaped[AnyArray, "K E T obs"]
    terminated: Bool[AnyArray, "K E T"]
    truncated: Bool[AnyArray, "K E T"]
    first: Bool[AnyArray, "K E T"]
    valid: Bool[AnyArray, "K E T"]
    success: Int[AnyArray, "K E T"]  # 1, 0, or NO_SUCCESS_FLAG where the environment reported none
    extras: dict[str, Shaped[AnyArray, "K E T ..."]]  # from the actor
    info: dict[str, Shaped[AnyArray, "K E T ..."]]  # from the environment
    memory: Any  # the actor's memory at row 0, [K, E, ...]

    @classmethod
    def of_transitions(cls, before: Step, action: AnyArray, extras: Any, after: Step) -> Rollout:
        return cls(
            obs=before.obs,
            action=action,
            reward=after.reward,
            final_obs=after.final_obs,
            terminated=after.terminated,
            truncated=after.truncated,
            first=before.first,
            valid=before.active,
            success=after.success,
            extras=extras,
            info=after.info,
            memory=None,
        )


class Steps(NamedTuple):
    """Demonstrated steps, one episode after another, as a policy sees and takes them."""

    obs: Shaped[AnyArray, "steps obs"]
    action: Shaped[AnyArray, "steps action"]
    episode: Int[AnyArray, " steps"]  # the number of each step's episode


class BatchStep(NamedTuple):
    """What a batch of simulations returns, for all of them."""

    obs: Shaped[AnyArray, "envs obs"]  # flat
    reward: Float[AnyArray, " envs"]
    terminated: Bool[AnyArray, " envs"]
    diverged: Bool[AnyArray, " envs"]  # the physics failed, so the other fields mean nothing
    truncated: Any = False  # a vector environment gives these two as well
    success: Any = NO_SUCCESS_FLAG


class Cost(NamedTuple):
    """What one instance of a host environment costs."""

    step_seconds: float
    build_seconds: float
    memory_bytes: int
    reset_seconds: float = 0.0

    @property
    def fixed_seconds(self) -> float:
        """Before the first step of a new instance."""
        return self.build_seconds + self.reset_seconds


@dataclass(frozen=True)
class Traits:
    """What trial episodes have shown of a host environment, and how it must therefore be run."""

    one_per_process: bool = False  # its instances share state
    rebuilds: bool = False  # a task leaves a trace, so the next one needs a new instance
    seeds_every_reset: bool = False  # a reset without a seed does not go on with the random stream
    one_start: bool = False  # the seed changes nothing
    worst_reward: float = 0.0  # of a step, or 0 if that is lower; a failure is charged by it
    same_start: bool = False  # its first observation is always the same
    scheduled: Sequence[int] = ()  # the observation's columns that always take the same course
    remembers: bool = False  # an episode leaves a trace, so the next one needs a new instance

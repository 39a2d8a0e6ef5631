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
Setter = Callable[[Any, Task], None]  # applies a task's values to an environment
Split = Literal["train", "validation", "test", "ood"]
Metrics = dict[str, float]
InfoShapes = tuple[tuple[str, tuple[int, ...]], ...]  # the `info` fields to record

NO_SUCCESS_FLAG = -1
TRUE_OBSERVATION = "quickstudy/observation"  # a field of `info`: it is without --sensor-noise
SLOW_SECONDS = 0.25  # if starting an episode takes longer, checks play as few as they can
FAILED: Mapping[str, Any] = MappingProxyType({})  # the `info` of a failed step; test with `is`


class Names(NamedTuple):
    """What a simulator says of its columns. Units are by name, and only where it gives them."""

    observation: tuple[str, ...]  # of the flat observation's columns
    action: tuple[str, ...]
    units: tuple[tuple[str, str], ...] = ()
    sample_seconds: float | None = None
    biases: tuple[float, ...] = ()  # the mean of --sensor-bias, for each column of the observation


@dataclass(frozen=True)
class Spec:
    """What all tasks of a family share."""

    observation: Space
    action: ActionSpace
    horizon: int
    team: Team | None = None  # the spaces are then those of its joint vectors
    # Set for an algorithm that declares `reads_tasks`, if the tasks can be encoded as vectors.
    task: TaskSpace | None = None
    hides_reward: bool = False  # the actor must do without `percept.reward`
    names: Names | None = None  # set for an algorithm that takes specifications


class Plan(NamedTuple):
    """What an algorithm will ask of the sampler, known before training."""

    tasks: int  # sampled side by side
    episodes: int  # slots per task, in one collection
    stages: int  # of adaptation, as trained; 0 for a method that does not adapt
    memory_bytes: int = 0  # that the learner needs, stored rollouts included
    rows: int = 0  # per slot and iteration, if it collects by rows
    trial: bool = False  # the stages are one slot's episodes, with memory carried across them
    iterations: int = 200  # of the default budget
    replay_bytes: int = 0  # of a replay buffer, which only training needs
    hindsight: bool = False  # goals are relabelled, so `Collect` also has `goals`
    demonstrations: bool = False  # if True, `Collect` also has `demonstrations`
    info: tuple[str, ...] = ()  # fields of `info` that rollouts must record
    rewarded: bool = True  # False if the reward is ignored; the last checkpoint is then the best
    keeps_last: bool = False  # it aims at more than the return, which alone must not pick the best
    rounds: int = 0  # episodes per slot and iteration; 0 means `stages` + 1
    warm_up_episodes: int = 0  # extra episodes in the first iteration
    frugal: bool = False  # sample-efficient, so validations and the closing score are kept small
    told_task: bool = False  # an oracle, whose observations must include the task
    other_steps: int = 0  # steps of an iteration outside its whole episodes
    fewest_steps: int = 0  # of an iteration, which plays more episodes if they end early


class PerTask(NamedTuple, Generic[T]):
    """Marks the part of an actor or a state whose arrays have a leading axis of K tasks."""

    value: T


class Percept(NamedTuple):
    """All that an actor sees. `info` is left out because it could give the task away."""

    obs: Shaped[AnyArray, "*rows obs"]
    reward: Float[AnyArray, "*rows"]  # of the previous step, also across the end of an episode
    first: Bool[AnyArray, "*rows"]  # `obs` begins an episode
    action_mask: Bool[AnyArray, "*rows parts choices"] | None = None  # None: any mask is in `obs`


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
    truncated: Any = False  # only a vector environment sets this and `success`
    success: Any = NO_SUCCESS_FLAG


class Cost(NamedTuple):
    """What one instance of a host environment costs."""

    step_seconds: float
    build_seconds: float
    memory_bytes: int
    reset_seconds: float = 0.0

    @property
    def fixed_seconds(self) -> float:
        """The time to build and reset a new instance."""
        return self.build_seconds + self.reset_seconds


@dataclass(frozen=True)
class Traits:
    """What probing has shown of a host simulator, which decides how it must be run."""

    one_per_process: bool = False  # instances share global state
    rebuilds: bool = False  # setting a task has lasting effects, so each needs a new instance
    seeds_every_reset: bool = False  # an unseeded reset does not continue the random stream
    one_start: bool = False  # the seed changes nothing
    worst_reward: float = 0.0  # the lowest step reward, at most 0, which a failure is charged
    same_start: bool = False  # the first observation is always the same
    scheduled: Sequence[
        int
    ] = ()  # observation columns that follow the same series in every episode
    remembers: bool = False  # state survives a reset, so each episode needs a new instance

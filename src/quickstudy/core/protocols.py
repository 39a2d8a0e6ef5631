"""The interfaces of actors, algorithms, task families and simulators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import numpy as np

from quickstudy.core.options import checked_value, option_types
from quickstudy.core.spaces import ActionSpace, Box, Space, has_images
from quickstudy.core.tasks import Task
from quickstudy.core.teams import Team
from quickstudy.core.types import AnyArray, BatchStep, Metrics, Percept, Plan, Rollout, Spec, Split

if TYPE_CHECKING:  # these would import JAX, which a worker must not
    from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

    Goal = Shaped[AnyArray, "batch goal"]
    Info = Mapping[str, Shaped[AnyArray, "batch ..."]]


State = TypeVar("State")


class Actor(Protocol):
    """A pytree, such as an Equinox module, written for one slot. The sampler batches it."""

    def initial_memory(self) -> Any: ...

    def act(
        self, memory: Any, percept: Percept, key: PRNGKeyArray
    ) -> tuple[Shaped[Array, " action"], Any, dict[str, Array]]:
        """The action, the next memory, and extras to record."""


class Collect(Protocol):
    """All that an algorithm sees of the sampler."""

    @property
    def spec(self) -> Spec: ...

    def draw(self, count: int, key: PRNGKeyArray) -> list[Task]:
        """Draw training tasks."""

    def episodes(
        self,
        actor: Actor,
        tasks: Sequence[Task],
        key: PRNGKeyArray,
        *,
        slots: int,
        quota: int = 1,
        rows: int = 0,
    ) -> Rollout:
        """Start `slots` slots afresh on each task, and run `quota` whole episodes in each.

        With `rows`, a slot is cut off after that many steps.
        """

    def rows(
        self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, *, slots: int, rows: int
    ) -> Rollout:
        """Take `rows` steps in every slot, going on from the last such call on these tasks."""


class Goals(Protocol):
    """The reward function of a goal environment. The slices are the goals' observation columns."""

    achieved: slice
    desired: slice

    def reward(self, achieved: Goal, desired: Goal, info: Info) -> Float[AnyArray, " batch"]: ...

    def terminated(self, achieved: Goal, desired: Goal, info: Info) -> Bool[AnyArray, " batch"]:
        """Whether each goal would end an episode, or None if the environment does not say."""


class Algorithm(Protocol[State]):
    """A frozen dataclass of options. All that it learns is in its state, a pytree of arrays.

    It may declare what it can do, in a class attribute `capabilities = Capabilities(...)`.
    """

    def plan(self, spec: Spec) -> Plan: ...

    def init(self, spec: Spec, key: PRNGKeyArray) -> State: ...

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        """One training iteration. The metrics include `return`."""

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        """One stage of adaptation. What now differs between the tasks is wrapped in `PerTask`."""

    def actor(self, state: State, deterministic: bool = False) -> Actor: ...


class TaskFamily(Protocol):
    """Related tasks with the same spaces. `quickstudy.tasks` makes one."""

    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> Spec: ...

    @property
    def spaces(self) -> tuple[Space, ActionSpace]:
        """Unlike `spec`, which may have to find the horizon, these never cost a trial episode."""

    @property
    def varies(self) -> bool:
        """False for a single environment, whose one task is the empty one."""

    def sample(self, rng: np.random.Generator, count: int, split: Split) -> list[Task]: ...

    def task_from(self, values: Mapping[str, Any]) -> Task:
        """The task that a user has described."""


class Instance(Protocol):
    """One live environment on the host, with Gymnasium's five-value step."""

    step: Callable[[Any], tuple[Any, Any, Any, Any, Any]]

    def assign(self, task: Task) -> None: ...

    def reset(self, seed: int | None) -> Any:
        """The first observation. Without a seed the random stream goes on."""

    def close(self) -> None: ...


class Simulations(Protocol):
    """Environments that step together. Arrays have a row for each, not only for `env_ids`."""

    state: list[np.ndarray]  # the engine's own buffers; writing to them restores a snapshot

    def assign(self, tasks: Sequence[Task]) -> None: ...

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """The flat observations. `seeds` are uint64, one for each of `env_ids`."""

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        """The physics of a step. It runs no user code, so any thread may call it."""

    def outcome(self) -> BatchStep: ...


class Dynamics(Protocol):
    """What the compiled back end needs of a family: pure, hashable, and for one slot."""

    @property
    def spec(self) -> Spec: ...

    def reset(self, task: Task, key: PRNGKeyArray) -> tuple[Any, Shaped[Array, " obs"]]:
        """The state and the flat observation."""

    def step(
        self, task: Task, state: Any, action: Shaped[AnyArray, " action"], key: PRNGKeyArray
    ) -> tuple[Any, Shaped[Array, " obs"], Float[Array, ""], Bool[Array, ""], dict[str, Array]]:
        """The state, flat observation, reward, terminated and info, for a policy's action."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What an algorithm can do, as its class attribute `capabilities`, or else these defaults.

    Refusals and `check`'s advice follow from it. What depends on the algorithm's options, such as
    the stages of adaptation, is in its `Plan`.
    """

    actions: Literal["any", "continuous", "discrete"] = "any"
    squashes: bool = False  # its continuous actions stay within ±1, even where they lack a bound
    images: bool = True
    masks: bool = False  # it honours action masks itself, so it needs no guard
    # "shared" is one policy for all agents, and "any" is every mode and timed steps too. With
    # either it sees one agent's rows. With "whole" it is handed the team's joint vectors.
    teams: Literal["none", "shared", "any", "whole"] = "none"
    needs_tasks: bool = False  # `check` suggests the algorithm only where a hidden task varies
    reads_tasks: bool = False  # its `spec.task` turns a task into a vector, for a critic or a loss
    hides_reward: bool = False  # it can adapt without the reward, if `spec.hides_reward` says so
    samples: bool = True  # False if a trained actor never draws its actions
    # The options that make it the "non-adapting" control and the "oracle" of a comparison.
    controls: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names of its options
    takes_baseline: bool = False  # to start from, which `Collect` then gives as `teacher()`

    # Each of these needs a private method, which only built-in algorithms have.
    starts_from: Literal["nothing", "init", "skills"] = "nothing"  # by `_started_from`
    adapts_to_recorded: bool = False  # by `_adapt_to_recorded`
    learns_skills: bool = False  # `num_skills` of them, scored by `_travelled`

    def __post_init__(self) -> None:
        for name, kind in option_types(self).items():
            checked_value(f"The capability {name}", getattr(self, name), kind)

    def misfit(self, observation: Space, action: ActionSpace, team: Team | None) -> str | None:
        """Why the algorithm cannot take these spaces or this team, if it cannot."""
        if team is not None:
            seats = (self.misfit(each.observation, each.action, None) for each in team.seats)
            return self._team_misfit(team) or next(filter(None, seats), None)
        if has_images(observation) and not self.images:
            return f"takes no images, and the observations are {observation}"
        if self.actions == ("discrete" if isinstance(action, Box) else "continuous"):
            return f"needs {self.actions} actions, and these are {action}"
        return None

    def _team_misfit(self, team: Team) -> str | None:
        if self.teams in ("any", "whole"):
            return None
        if team.discount_rate is not None or team.timing == "events":
            return "cannot discount by elapsed time, as --discount-rate asks"
        if self.teams == "none":
            return "controls a single agent, and this is a multi-agent environment"
        if team.mode != "decentralized":
            return f"needs one policy that all agents share, and not --multi-agent {team.mode}"
        return None

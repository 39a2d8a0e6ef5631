"""An actor that learns nothing, as an agent, so that it is scored exactly as the others are."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.agents.agent import Agent
from quickstudy.core.capabilities import Capabilities
from quickstudy.core.family import Family
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Metrics, Plan, Spec, Task
from quickstudy.storage.budget import Progress
from quickstudy.storage.checkpoint import Checkpoint
from quickstudy.storage.config import Config


@dataclasses.dataclass(frozen=True)
class Fixed:
    """Its state is the actor."""

    capabilities = Capabilities(masks=True, teams="whole")

    def plan(self, spec: Spec) -> Plan:
        return Plan(tasks=20, episodes=1, stages=0)

    def init(self, spec: Spec, key: PRNGKeyArray) -> Any:
        raise NotImplementedError("it is given its actor")

    def iterate(self, state: Any, collect: Collect, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        return state, {}

    def adapt(self, state: Any, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray) -> Any:
        return state

    def actor(self, state: Any, deterministic: bool = False) -> Any:
        return state


def fixed_agent(actor: Any, like: Config, family: Family) -> Agent:
    """It is scored on the tasks that a run of this config would be."""
    config = dataclasses.replace(like, spec=family.spec)
    return Agent(Fixed(), config, Checkpoint(actor, Progress(), np.zeros(0, np.uint64)))

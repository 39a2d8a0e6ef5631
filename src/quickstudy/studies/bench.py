"""A study's controllers, which all play the same first episodes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from quickstudy.agents.agent import Agent
from quickstudy.core.family import Family
from quickstudy.core.types import Rollout, Task
from quickstudy.envs.families import with_options
from quickstudy.envs.revealed import revealed
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.sampler import sampler_for


class Play(Protocol):
    def __call__(self, tasks: Sequence[Task], streams: np.ndarray) -> dict[str, Rollout]:
        """Each controller's episodes."""


class Bench(NamedTuple):
    agents: Mapping[str, Agent]  # belief's is the first
    baselines: Sequence[str]
    family: Family
    layout: Layout

    def only(self, *names: str) -> "Bench":
        """These, and the baselines."""
        kept = (*names, *self.baselines)
        return self._replace(agents={k: x for k, x in self.agents.items() if k in kept})

    def on_a_plant(self, **options: Any) -> "Bench":
        """With other options of a real plant."""
        recipe = dataclasses.replace(self.family.recipe, **options)
        return self._replace(family=with_options(self.family.plain, recipe))

    @contextmanager
    def playing(self) -> Iterator[Play]:
        with ExitStack() as stack:
            usual = stack.enter_context(sampler_for(self.family, self.layout))
            samplers = dict.fromkeys(self.agents, usual)
            if "oracle" in samplers:
                samplers["oracle"] = stack.enter_context(
                    sampler_for(revealed(self.family), self.layout)
                )

            def play(tasks: Sequence[Task], streams: np.ndarray) -> dict[str, Rollout]:
                actors = {k: x.algorithm.actor(x.state) for k, x in self.agents.items()}
                return {k: samplers[k]._on_streams(x, tasks, streams) for k, x in actors.items()}

            yield play

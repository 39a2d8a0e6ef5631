"""A trained agent: loading it, adapting it, and reopening its algorithm and its environment."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.core.extensions import extension
from quickstudy.core.family import Family, as_family
from quickstudy.core.options import checked_value, worked_out
from quickstudy.core.protocols import Algorithm, TaskFamily
from quickstudy.core.spaces import Masked
from quickstudy.core.tasks import UNKNOWN_TASK, Task
from quickstudy.core.types import Spec, Traits
from quickstudy.learning.registry import (
    ALGORITHMS,
    algorithm_class,
    capabilities_of,
    make_algorithm,
)
from quickstudy.plants.adapters.host.masks import expect_masks
from quickstudy.plants.checks.refusals import (
    asks_to_hide_reward,
    require_can_hide_reward,
    require_memory,
    require_same_spaces,
)
from quickstudy.plants.families import family_for, live_family, make_family
from quickstudy.plants.recipe import Recipe, recipe_of
from quickstudy.runs.controller import Controller
from quickstudy.runs.own_algorithm import guarded
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.checkpoint import Checkpoint, require_finite, without_rows
from quickstudy.runs.storage.config import Adaptation, Config, recordable, recordable_task
from quickstudy.runs.storage.folder import MetricsLog, RunFolder
from quickstudy.sampling.batched_actor import is_per_task
from quickstudy.sampling.jax_setup import set_up_jax
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import Sampler

MOST_STAGES = 1000


def reopen_algorithm_class(config: Config, run: str, trusted: bool) -> Any:
    """Import the user's class that the run names, if it is trusted. None for a built-in one."""
    code = trust.algorithm_code(config.algorithm, config.algorithm_import_path, config.options)
    trust.require_trust(code, run, trusted)
    return None if code is None else algorithm_class(code.name, code.import_path)


def reopen_family(config: Config, run: str, given: Recipe, trusted: bool) -> Family:
    """The run's environment, with the options in `given` laid over the recorded ones."""
    recorded, given = config.recipe, given.pinned()
    if given.env is None:
        if recorded.env is None:
            raise InputError(
                f"{run} was made from Python objects, which a run cannot hold. Name its "
                f"environment ({config.env_name}) with --env, as in --env sim.py:Crane."
            )
        task = config.adaptation.task if config.adaptation else None
        trust.require_trust(trust.environment_code(recorded, task), run, trusted)
        family = make_family(recorded.overlaid(given))
    else:
        family = _other_simulator(recorded, given)
    is_same = family.name == config.env_name
    family.recall(config.spec.horizon, config.traits if is_same else Traits())
    return family


def _other_simulator(recorded: Recipe, given: Recipe) -> Family:
    try:
        return make_family(recorded.overlaid(given))
    except InputError as refusal:
        # Another simulator need not take the first one's arguments.
        try:
            family = make_family(replace(given, on_end=given.on_end or recorded.on_end))
        except InputError:
            raise refusal from None
        warn(f"The run's own environment options are left out: {refusal}")
        return family


class Agent:
    """An algorithm with what it has learned. Nothing changes an agent; `adapt` gives a new one."""

    def __init__(self, algorithm: Algorithm[Any], config: Config, checkpoint: Checkpoint) -> None:
        self.algorithm = algorithm
        self._config, self._method = config, method_for(algorithm, config.spec)
        self._checkpoint = checkpoint._replace(state=without_rows(checkpoint.state))

    @property
    def spec(self) -> Spec:
        return self._config.spec

    @property
    def state(self) -> Any:
        """The algorithm's state: a pytree of arrays."""
        return self._checkpoint.state

    def adapt(
        self,
        env: Any,
        stages: int | None = None,
        *,
        task: Mapping[str, Any] | None = None,
        seed: int = 0,
        workers: int | None = None,
        num_envs: int | None = None,
        column: Mapping[str, str] | None = None,
        time: str | None = None,
    ) -> "Agent":
        """Adapt to one live environment, or to one `task` of a family from `quickstudy.tasks`.

        A live environment is stepped in this process, one episode after another, and left open.
        Belief, RL² and PEARL also take recorded episodes, or the path of a file of them.
        `column` and `time` name the columns of a plant's log, as in `fit`.
        """
        if isinstance(env, str | os.PathLike | list | tuple):
            if task is not None or workers or num_envs:
                raise InputError("Recorded episodes take no task, workers or num_envs.")
            return adapt_from_recorded(self, env, (None, column or {}, time), stages)
        if hasattr(env, "step"):
            if task is not None or workers or num_envs not in (None, 1):
                raise InputError(
                    "A live environment is one task and one copy, so it takes neither."
                )
            family = live_family(env, self._config.recipe)
            own = self.spec.team.agents[0] if self.spec.team else self.spec
            if isinstance(own.observation, Masked):
                expect_masks(family)
            family.recall(self.spec.horizon, Traits())
            with Sampler(family, workers=0, num_envs=1) as sampler:
                return adapt_agent(self, sampler, None, stages, seed)
        recipe_of(env)
        with Sampler(env, workers=workers, num_envs=num_envs) as sampler:
            return adapt_agent(self, sampler, task or {}, stages, seed)

    def controller(
        self, deterministic: bool = False, *, seed: int = 0, skill: int | None = None
    ) -> Controller:
        """`skill` is for a run of skills, which otherwise draws one for each episode."""
        actor: Any = self._method.actor(self.state, deterministic)
        if skill is not None:
            if not capabilities_of(type(self.algorithm)).learns_skills:
                raise InputError(f"{self._config.algorithm} has no skills to choose from.")
            last = actor.repertoire.count - 1
            actor = actor.using(checked_value("The skill", skill, int, at_least=0, at_most=last))
        kind = Controller if self.spec.team is None else extension("TeamController")
        return kind(actor, self.spec, run_key(seed, "control"))

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        sample: bool = False,
        action_mask: bool = False,
        skill: int | None = None,
        agent: str | None = None,
        batch: bool = False,
        max_kilobytes: float | None = None,
        supervised: bool = False,
        tasks: TaskFamily | None = None,
    ) -> str:
        """Write the controller as a new .onnx file, or as a .c file and its header.

        It returns what the command prints. `max_kilobytes` distils it on `tasks`, which are the
        run's own by default.
        """
        from quickstudy.runs.exporting import ExportOptions, export  # slow to import

        def family() -> Family:
            if tasks is not None:
                return family_for(self.algorithm, as_family(tasks))
            if self._config.recipe.env is None:
                raise InputError("Distilling needs the simulator. Pass tasks=qs.tasks(...).")
            return reopen_family(self._config, "This run", Recipe(None), trusted=False)

        options = ExportOptions(sample, action_mask, skill, agent, batch, max_kilobytes, supervised)
        return export(self, path, options, family)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write a new run folder."""
        folder = RunFolder(out)
        with folder.created(self._config):
            for name in ("last", "best"):
                folder.save(name, self._checkpoint)
            MetricsLog(folder.path, 0, 0).close()

    def __repr__(self) -> str:
        config, progress = self._config, self._checkpoint.progress
        adapted = f", adapted for {config.adaptation.stages}" if config.adaptation else ""
        return (
            f"<Agent: {config.algorithm} on {config.env_name}, "
            f"iteration {progress.iteration}{adapted}>"
        )


def agent_for(agent: Agent, family: Family) -> Agent:
    """Fit the agent to a family that adds or drops action masks, or that hides the reward.

    Neither changes a weight. Any other difference in the spaces is refused.
    """
    require_same_spaces(agent.spec, family)
    spec = dataclasses.replace(agent.spec, observation=family.spaces[0], team=family.team)
    if asks_to_hide_reward(family) and agent.algorithm.plan(spec).stages:
        require_can_hide_reward(agent._config.algorithm, agent.algorithm, family)
        spec = dataclasses.replace(spec, hides_reward=True)
    is_same = spec.observation.size == agent.spec.observation.size
    if is_same and spec.hides_reward == agent.spec.hides_reward:
        return agent
    template = initial_state(agent.algorithm, spec, 0)
    state = jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(agent.state))
    config = dataclasses.replace(agent._config, spec=spec)
    return Agent(agent.algorithm, config, agent._checkpoint._replace(state=state))


def adapt_agent(
    agent: Agent, sampler: Sampler, values: Mapping[str, Any] | None, stages: int | None, seed: int
) -> Agent:
    """`values` describe the task. None means the one task of a live environment."""
    agent = agent_for(agent, sampler.family)
    config, family = agent._config, sampler.family
    stages = _checked_stages(agent, stages, agent.algorithm.plan(config.spec).stages)
    task = family.task_from(values or {})

    state, played = play_stages(agent, sampler, task, stages, seed)
    if 0 < played < stages:
        warn(f"{config.algorithm} adapts no further than it was trained to: {played} of {stages}.")
    recipe = recordable(recipe_of(family))
    if values is None:
        recipe = Recipe(None, multi_agent=recipe.multi_agent, discount_rate=recipe.discount_rate)
    spec = dataclasses.replace(config.spec, horizon=sampler.spec.horizon)
    config = dataclasses.replace(config, env_name=family.name, recipe=recipe, spec=spec)
    adapted = _adapted(agent, config, state, Adaptation(values, played, sampler.usage.env_steps))
    trust.remember(trust.environment_code(recipe, recordable_task(values)))
    return adapted


def play_stages(
    agent: Agent,
    sampler: Sampler,
    task: Task,
    stages: int,
    seed: int,
    on_stage: Callable[[int], None] = lambda stage: None,
) -> tuple[Any, int]:
    """The state after so many more stages on one task, and how many of them played episodes."""
    earlier, state, played = agent._config.adaptation, agent.state, 0
    for stage in range(stages):
        on_stage(stage)
        before, number = sampler.usage.env_steps, stage + (earlier.stages if earlier else 0)
        state = agent._method.adapt(state, sampler, [task], run_key(seed, "adapt", number))
        played += sampler.usage.env_steps > before
    return state, played


def adapt_from_recorded(
    agent: Agent, source: Any, reading: tuple[Any, ...], stages: int | None, task: Any = None
) -> Agent:
    """`reading` is --columns, --column and --time. `task` records which task the episodes came
    from, so that an evaluation can score on it."""
    config, most = agent._config, _checked_stages(agent, stages, MOST_STAGES)
    if config.spec.team is not None:
        raise InputError("A team cannot adapt from recorded episodes. Adapt it on the environment.")
    state, *counts = extension("adapted_state")(config.algorithm, agent, source, reading, most)
    return _adapted(agent, config, state, Adaptation(task, *counts))


def _checked_stages(agent: Agent, stages: int | None, default: int) -> int:
    if not agent.algorithm.plan(agent.spec).stages:
        raise InputError(f"{agent._config.algorithm} does not adapt. Use the run as it is.")
    stages = default if stages is None else stages
    return checked_value("stages", stages, int, at_least=1, at_most=MOST_STAGES)


def _adapted(agent: Agent, config: Config, state: Any, added: Adaptation) -> Agent:
    if not added.stages:
        raise InputError(
            f"This {config.algorithm} agent has adapted as far as it was trained to. For another "
            "task, adapt the run that it came from."
        )
    state = jax.tree.map(only_task, state, is_leaf=is_per_task)
    require_finite(state, "Adapting")
    earlier = config.adaptation or Adaptation(None, 0, 0)
    task = None if added.task is None else dict(added.task)
    total = Adaptation(task, earlier.stages + added.stages, earlier.env_steps + added.env_steps)
    config, seen = dataclasses.replace(config, adaptation=total), agent._checkpoint.seen_tasks
    if earlier.stages and repr(earlier.task) != repr(task):  # the config names only the last one
        seen = np.union1d(seen, np.array([UNKNOWN_TASK], np.uint64))
    return Agent(agent.algorithm, config, agent._checkpoint._replace(state=state, seen_tasks=seen))


def load(
    run: str | os.PathLike[str], *, checkpoint: str | int = "best", algorithm: Any = None
) -> Agent:
    """Read a run. This never runs code that the run names: pass your own algorithm's class."""
    folder = RunFolder(run)
    config = folder.read_config()
    algorithm = restore_algorithm(config, algorithm)
    template = initial_state(algorithm, config.spec, config.run.seed)
    return Agent(algorithm, config, folder.load(str(checkpoint), template))


def method_for(algorithm: Algorithm[Any], spec: Spec) -> Algorithm[Any]:
    """The algorithm as it is run: behind its guards, or adapted to a team."""
    if spec.team is None:
        return guarded(algorithm, spec)
    takes_whole = capabilities_of(type(algorithm)).teams == "whole"
    return algorithm if takes_whole else extension("TeamMethod")(algorithm, spec)


def initial_state(algorithm: Algorithm[Any], spec: Spec, seed: int) -> Any:
    return method_for(algorithm, spec).init(spec, run_key(seed, "init"))


def restore_algorithm(config: Config, given: Any = None) -> Algorithm[Any]:
    set_up_jax()
    if given is None and config.algorithm not in ALGORITHMS:
        raise InputError(
            f"The run was trained by {config.algorithm}, which is not built in. Open it from "
            "Python, and pass that class as algorithm=..."
        )
    algorithm = algorithm_class(config.algorithm) if given is None else given
    if isinstance(algorithm, type):
        algorithm = make_algorithm(algorithm, config.options)
    algorithm = worked_out(algorithm, config.spec, config.options)
    plan = algorithm.plan(config.spec)
    require_memory(plan.memory_bytes / plan.tasks, "This run", "Check its config.json.")
    return algorithm


def only_task(node: Any) -> Any:
    return jax.tree.map(lambda x: np.array(x[0]), node.value) if is_per_task(node) else node

"""Choose the task and the panels, and play an episode for each."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from quickstudy.core.errors import InputError, RunError, warn
from quickstudy.core.family import Family
from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import Masked
from quickstudy.core.tasks import Task, describe_task
from quickstudy.core.watchdog import DEFAULT_TIMEOUT
from quickstudy.extras.play.scene import MOST_BYTES, PANEL_SIDE, Reel, Scene
from quickstudy.extras.play.staging import staged
from quickstudy.methods.hierarchy.skills import SkillActor
from quickstudy.proof.held_out import EvalOptions, choose_tasks, require_room_to_score
from quickstudy.runs.agent import Agent, agent_for, only_task, play_stages
from quickstudy.runs.controller import Controller
from quickstudy.runs.storage.checkpoint import require_finite
from quickstudy.sampling.batched_actor import is_per_task
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import numpy_rng, run_key
from quickstudy.sampling.sampler import Sampler, sampler_for

MOST_SKILLS = 12


class Film(NamedTuple):
    title: str
    reels: list[Reel]
    steps_per_second: float


def record_film(
    agent: Agent,
    family: Family,
    layout: Layout,
    options: EvalOptions,
    values: Mapping[str, Any],
    *,
    in_process: bool,
    on_progress: Callable[[float, str], None],
) -> Film:
    """`values` describe the task. If empty, it is an adapted run's task or a drawn one."""
    agent = agent_for(agent, family)
    plan, spec = agent.algorithm.plan(family.spec), family.spec
    if options.stages and not plan.stages:
        raise InputError(f"{agent._config.algorithm} does not adapt. Leave out --stages.")
    stages = options.stages
    if stages is None:
        stages = 0 if agent._config.adaptation else plan.stages
    if stages:
        require_room_to_score(plan, spec, 1, 1, 1)

    with sampler_for(family, layout) as sampler:
        task = family.task_from(values) if values else choose_tasks(agent, sampler, options)[0][0]
        with staged(family, task, layout.worker_timeout or DEFAULT_TIMEOUT, in_process) as scene:
            actors = _actors(agent, sampler, task, stages, options, on_progress)
            count = len(actors)
            side = PANEL_SIDE if count <= 2 else int(1.5 * PANEL_SIDE / math.sqrt(count))
            reels = [Reel(label, side, MOST_BYTES // count) for label in actors]
            for number, (reel, actor) in enumerate(zip(reels, actors.values(), strict=True)):
                controller = Controller(actor, spec, run_key(options.seed, "control"))
                for step in _play(scene, controller, family, task, options.seed, reel):
                    share = (number + step / spec.horizon) / len(reels)
                    on_progress(share, f"playing {reel.label}: step {step:,}")
            title = f"{family.name}, {_described(task)}" if task else family.name
            return Film(title, reels, scene.fps())


def _actors(
    agent: Agent,
    sampler: Sampler,
    task: Task,
    stages: int,
    options: EvalOptions,
    on_progress: Callable[[float, str], None],
) -> dict[str, Actor]:
    """Each panel's actor, by the panel's label."""
    method, earlier = agent._method, agent._config.adaptation
    actor = method.actor(agent.state, options.deterministic)
    if isinstance(actor, SkillActor):
        if (count := actor.repertoire.count) > MOST_SKILLS:
            warn(f"Only the first {MOST_SKILLS} of the {count} skills are shown.")
        return {f"skill {skill}": actor.using(skill) for skill in range(min(count, MOST_SKILLS))}
    if not agent.algorithm.plan(agent.spec).stages:
        return {agent._config.algorithm.rpartition(":")[2]: actor}

    first, steps = (earlier.stages, earlier.env_steps) if earlier else (0, 0)
    actors = {_label(first, steps): actor}

    def show(stage: int) -> None:
        on_progress(stage / stages, f"adapting: stage {stage + 1} of {stages}")

    state, played = play_stages(agent, sampler, task, stages, options.seed, show)
    if played < stages:
        name = agent._config.algorithm
        warn(f"{name} adapts no further than it was trained to: {played} of {stages}.")
    if played:
        state = jax.tree.map(only_task, state, is_leaf=is_per_task)
        require_finite(state, "Adapting")
        label = _label(first + played, steps + sampler.usage.env_steps)
        actors[label] = method.actor(state, options.deterministic)
    return actors


def _label(stages: int, steps: int) -> str:
    if not stages:
        return "before adaptation"
    return f"after adaptation ({stages} stage{'s' * (stages > 1)}, {steps:,} steps)"


def _described(task: Task) -> str:
    def rounded(x: Any) -> Any:
        if isinstance(x, float) or getattr(getattr(x, "dtype", None), "kind", "") == "f":
            return np.vectorize(lambda each: float(f"{each:.4g}"), [float])(x).tolist()
        return x

    return describe_task({key: rounded(value) for key, value in task.items()})


def _play(
    scene: Scene, controller: Controller, family: Family, task: Task, seed: int, reel: Reel
) -> Iterator[int]:
    """Fill the reel, and yield after each step. Every panel gets the same random numbers."""
    obs, total = scene.reset(int(numpy_rng(run_key(seed, "record")).integers(2**31))), 0.0
    has_mask = isinstance(family.spaces[0], Masked)
    reel.add(0, total, scene.draw())
    for step in range(1, family.spec.horizon + 1):
        obs = family.observed(obs, task)
        inputs = (obs["observation"], obs["action_mask"]) if has_mask else (obs,)
        try:
            action = controller.act(*inputs)
        except InputError as error:
            raise RunError(f"{family.name} failed at step {step}. {error}") from None
        obs, reward, done = scene.step(action)
        if not math.isfinite(reward):
            raise RunError(f"{family.name} gave a reward with NaN or infinity at step {step}.")
        controller.observe(reward, done)
        total += reward
        if done or step == family.spec.horizon or step % reel.stride == 0:
            reel.add(step, total, scene.draw())
        yield step
        if done:
            return

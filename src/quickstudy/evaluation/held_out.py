"""The held-out adaptation curve of an agent."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from quickstudy.agents.agent import MOST_STAGES, Agent, agent_for
from quickstudy.algorithms.registry import capabilities_of
from quickstudy.checks.refusals import require_memory
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family, as_family
from quickstudy.core.intervals import Estimate
from quickstudy.core.options import check_options, option
from quickstudy.core.protocols import TaskFamily
from quickstudy.core.spaces import flat_dtype
from quickstudy.core.teams import Team
from quickstudy.core.types import NO_SUCCESS_FLAG, Plan, Spec, Task
from quickstudy.envs.families import family_for
from quickstudy.envs.info_fields import info_shapes
from quickstudy.envs.tasks.recipe import recipe_of
from quickstudy.evaluation import meta_world_scores as protocol
from quickstudy.evaluation.estimates import LastEstimates, has_estimates
from quickstudy.evaluation.results import Evaluation, Stage
from quickstudy.evaluation.scoring import SCORED_EPISODES, OnEpisodes, StageScores, score_stages
from quickstudy.evaluation.seen_tasks import any_seen
from quickstudy.evaluation.skill_scores import episodes_of_a_skill, score_skills, skill_paths
from quickstudy.sampling.device import Device
from quickstudy.sampling.layout import TIMEOUT_CONFLICT, Layout
from quickstudy.sampling.run_keys import run_key
from quickstudy.sampling.sampler import Sampler, sampler_for
from quickstudy.storage.config import recordable

TestSplit = Literal["train", "test", "ood"]

_TASKS = 100
_EPISODES_ON_ONE_TASK = 100
_CLOSING_SHARE = 0.1
_CLOSING_BYTES = 1 << 30
_FEWEST_CLOSING_TASKS, _FEWEST_FRUGAL_TASKS, _MOST_CLOSING_TASKS = 5, 20, 400


@dataclass(frozen=True)
class EvalOptions:
    tasks: int | None = option(None, "tasks to score (default: 100)", at_least=1, at_most=1_000_000)
    stages: int | None = option(
        None, "the last stage of adaptation (default: as trained)", at_least=0, at_most=MOST_STAGES
    )
    episodes: int | None = option(
        None, "scored episodes per task and stage (default: 10, or 100 on one task)", at_least=1
    )
    split: TestSplit | None = option(None, "which tasks (default: test, or an adapted run's own)")
    deterministic: bool = option(False, "score the likeliest actions; adapting still explores")
    seed: int = option(0, "of the tasks and episodes", at_least=0)

    def __post_init__(self) -> None:
        check_options(self)


class DetailedEvaluation(NamedTuple):
    summary: Evaluation
    tasks: list[Task]
    returns: np.ndarray  # [stages, tasks, episodes]
    skill_paths: list[list[np.ndarray]]


def evaluate(
    agent: Agent,
    tasks: TaskFamily,
    *,
    num_tasks: int | None = None,
    stages: int | None = None,
    episodes: int | None = None,
    split: TestSplit | None = None,
    deterministic: bool = False,
    seed: int = 0,
    workers: int | None = None,
    num_envs: int | None = None,
    ray: str | None = None,
    device: Device | None = None,
    worker_timeout: float | None = None,
) -> Evaluation:
    """Score the agent before and after each stage of adaptation. The agent does not change."""
    recipe_of(tasks)
    options = EvalOptions(num_tasks, stages, episodes, split, deterministic, seed)
    layout = Layout(workers, num_envs, worker_timeout, ray, device)
    if layout.conflicts:
        warn(TIMEOUT_CONFLICT)
    return run_evaluation(agent, family_for(agent.algorithm, as_family(tasks)), options, layout)


def run_evaluation(
    agent: Agent,
    family: Family,
    options: EvalOptions,
    layout: Layout,
    on_progress: Callable[[float], None] | None = None,
    repeat: int = 0,
) -> Evaluation:
    """Another `repeat` plays other episodes on the same tasks."""
    return detailed_evaluation(agent, family, options, layout, on_progress, repeat).summary


def detailed_evaluation(
    agent: Agent,
    family: Family,
    options: EvalOptions,
    layout: Layout,
    on_progress: Callable[[float], None] | None = None,
    repeat: int = 0,
    on_episodes: OnEpisodes | None = None,
) -> DetailedEvaluation:
    agent = agent_for(agent, family)
    config, adaptation = agent._config, agent._config.adaptation
    plan = agent.algorithm.plan(family.spec)
    if options.stages and not plan.stages:
        raise InputError(f"{config.algorithm} does not adapt, so it has stage 0 alone.")
    options = fitted_to(family, options)
    last_stage = (0 if adaptation else plan.stages) if options.stages is None else options.stages

    with sampler_for(family, layout, info_shapes(family, plan.info)) as sampler:
        tasks, split = choose_tasks(agent, sampler, options)
        episodes = options.episodes or _default_episodes(family, len(tasks))
        require_room_to_score(plan, family.spec, len(tasks), episodes, last_stage)
        last = LastEstimates(last_stage, on_episodes)
        scores = score_stages(
            agent._method,
            agent.state,
            sampler,
            tasks,
            run_key(options.seed, "evaluate", 1 + repeat),
            stages=range(last_stage + 1),
            episodes=episodes,
            deterministic=options.deterministic,
            on_progress=on_progress,
            on_episodes=last.note if has_estimates(agent) else on_episodes,
        )
        paths, can = [], capabilities_of(type(agent.algorithm))
        if can.learns_skills:
            each = episodes_of_a_skill(agent.algorithm, len(tasks) * episodes)
            key = run_key(options.seed, "evaluate", 1 + repeat, 1)
            paths = skill_paths(agent, sampler, tasks, key, each, options.deterministic)

    trial_return = None
    if plan.trial and not adaptation and last_stage >= plan.stages:
        trial = [each.returns for each in scores[: plan.stages + 1]]
        trial_return = Estimate.of(np.sum(trial, axis=0))
    earlier_steps = adaptation.env_steps if adaptation and split == "adapted" else 0
    held_out = split != "train" and not any_seen(tasks, agent._checkpoint.seen_tasks)
    departures = {
        "not the test split": split != "test",
        "the goals occurred in training": split == "test" and not held_out,
        f"trained on {config.env_name}": config.env_name != family.name,
    }
    summary = Evaluation(
        algorithm=config.algorithm,
        env=family.name,
        split=split,
        held_out=held_out,
        tasks=len(tasks),
        episodes=episodes,
        deterministic=options.deterministic or not can.samples,
        curve=_curve(scores, earlier_steps, family.spec.team),
        gain=Estimate.of(scores[-1].returns - scores[0].returns) if last_stage else None,
        total_env_steps=sampler.usage.env_steps,
        trial_return=trial_return,
        task_revealed=family.reveals_task,
        divergences=sampler.usage.divergences,
        failures=sampler.usage.failures,
        metaworld=_meta_world_scores(family, tasks, departures, scores[-1], earlier_steps),
        agent_steps=int(sum(each.agents[..., 2].sum() for each in scores)) or None,
        skills=score_skills(paths) if paths else None,
        estimates=last.accuracies(agent.spec.task, tasks),
    )
    return DetailedEvaluation(summary, tasks, np.array([each.returns for each in scores]), paths)


def fitted_to(family: Family, options: EvalOptions) -> EvalOptions:
    if family.varies or (options.tasks or 1) == 1 or options.split == "ood":
        return options
    warn(f"Nothing varies in {family.name}, so --tasks has no effect. Add --vary or --episodes.")
    return replace(options, tasks=None)


def require_room_to_score(plan: Plan, spec: Spec, tasks: int, episodes: int, stages: int) -> None:
    needed = scoring_bytes(plan, spec, tasks, episodes, stages)
    require_memory(needed, "This evaluation", "Lower --episodes, --stages or --horizon.")


def scoring_bytes(plan: Plan, spec: Spec, tasks: int, episodes: int, stages: int) -> float:
    batch = min(plan.tasks, tasks)
    obs_bytes = spec.observation.size * np.dtype(flat_dtype(spec.observation)).itemsize
    row_bytes = (9 if plan.trial else 6) * obs_bytes + 32 * (spec.action.size + 2)
    rows = batch * spec.horizon * (stages + 1 if plan.trial else 1)
    rollouts = episodes * (rows * row_bytes + 16 * tasks * (stages + 1))
    adapting_bytes = plan.memory_bytes * batch / plan.tasks if stages else 0
    return max(rollouts, adapting_bytes)


def closing_options(agent: Agent, family: Family, iterations: int) -> EvalOptions:
    """Sized to a tenth of the training. It counts episodes, not seconds, so that it repeats."""
    return _usual_closing(agent.algorithm.plan(agent.spec), family, iterations)


def closing_bytes(plan: Plan, family: Family) -> float:
    """The most that it takes, however long the training."""
    options = _usual_closing(plan, family, iterations=10**9)
    tasks = options.tasks or 1
    episodes = options.episodes or _default_episodes(family, tasks)
    return scoring_bytes(plan, family.spec, tasks, episodes, plan.stages)


def closing_sizes(plan: Plan, family: Family, iterations: int) -> Iterator[EvalOptions]:
    """The usual one, and ever smaller ones for when time is short, down to two episodes."""
    usual = _usual_closing(plan, family, iterations)
    tasks, episodes = usual.tasks, usual.episodes or _default_episodes(family, usual.tasks or 1)
    while True:
        yield EvalOptions(tasks=tasks, episodes=episodes)
        if (tasks or 1) * episodes <= 2:
            return
        if tasks is None or episodes > 1:  # more tasks narrow an interval more than episodes do
            episodes = episodes * 3 // 4
        else:
            tasks = tasks * 3 // 4


def fewest_closing(family: Family) -> EvalOptions:
    """What a limit of minutes must leave time for."""
    if family.varies:
        return EvalOptions(tasks=_FEWEST_CLOSING_TASKS, episodes=1)
    return EvalOptions(episodes=_FEWEST_CLOSING_TASKS)


def _usual_closing(plan: Plan, family: Family, iterations: int) -> EvalOptions:
    """With fewer episodes, where all of them at once would take more memory than the training."""
    options = _tenth_of_training(plan, family, iterations)
    tasks = options.tasks or 1
    each = scoring_bytes(plan._replace(memory_bytes=0), family.spec, tasks, 1, plan.stages)
    most = max(int(max(plan.memory_bytes, _CLOSING_BYTES) / each), 1 if family.varies else 2)
    is_too_large = most < (options.episodes or _default_episodes(family, tasks))
    return replace(options, episodes=most) if is_too_large else options


def _tenth_of_training(plan: Plan, family: Family, iterations: int) -> EvalOptions:
    per_slot = plan.rows / family.spec.horizon if plan.rows else plan.stages + 1
    affordable = _CLOSING_SHARE * iterations * plan.tasks * plan.episodes * per_slot
    if not family.varies:
        return EvalOptions(
            episodes=int(np.clip(affordable, SCORED_EPISODES, _EPISODES_ON_ONE_TASK))
        )
    if plan.frugal:  # more tasks narrow an interval more than episodes do
        batches = math.ceil(max(affordable / per_slot, _FEWEST_FRUGAL_TASKS) / plan.tasks)
        return EvalOptions(tasks=min(batches * plan.tasks, _MOST_CLOSING_TASKS), episodes=1)
    adapting = 0 if plan.trial else plan.stages * plan.episodes
    scored = _default_episodes(family, _FEWEST_CLOSING_TASKS)
    per_task = (plan.stages + 1) * scored + adapting
    tasks = min(int(affordable / per_task), _MOST_CLOSING_TASKS)
    if tasks > plan.tasks:
        tasks -= tasks % plan.tasks  # a partial batch would need another compilation
    tasks = min(tasks, family.scored_tasks("test") or tasks)
    return EvalOptions(tasks=max(tasks, _FEWEST_CLOSING_TASKS))


def _default_episodes(family: Family, tasks: int) -> int:
    return _EPISODES_ON_ONE_TASK if tasks == 1 else family.scored_episodes or SCORED_EPISODES


def choose_tasks(
    agent: Agent, sampler: Sampler, options: EvalOptions, quiet: bool = False
) -> tuple[list[Task], str]:
    adaptation, family = agent._config.adaptation, sampler.family
    recorded, recipe = agent._config.recipe, recordable(recipe_of(family))
    # Asking for a split, or for something else to vary, is asking for other tasks than its own.
    wants_others = options.split is not None or any(
        recorded.vary.get(key) != each for key, each in recipe.vary.items()
    )
    wants_others |= recipe.conditions not in (None, recorded.conditions)
    if adaptation and not wants_others and (adaptation.task is not None or not family.varies):
        if (options.tasks or 1) > 1 and not quiet:
            warn("An adapted run is scored on its one task. For others, add --split test.")
        refixed = [
            k for k, x in recipe.env_args.items() if repr(x) != repr(recorded.env_args.get(k))
        ]
        values = {key: x for key, x in (adaptation.task or {}).items() if key not in refixed}
        return [family.task_from(values)], "adapted"
    split = options.split or "test"
    count = options.tasks or family.scored_tasks(split) or _TASKS
    count = count if family.varies or split == "ood" else 1
    count = min(count, family.distinct_tasks(split) or count)
    return sampler.draw(count, run_key(options.seed, "evaluate", 0), split), split


def _curve(scores: list[StageScores], earlier_steps: int, team: Team | None) -> tuple[Stage, ...]:
    timed = team is not None and team.discount_rate is not None
    names = [] if team is None or team.solo else [str(agent.name) for agent in team.agents]
    reports_success = any((each.successes != NO_SUCCESS_FLAG).any() for each in scores)
    return tuple(
        Stage(
            stage,
            earlier_steps + each.env_steps,
            Estimate.of(each.returns),
            Estimate.of(each.successes == 1, (0, 1)) if reports_success else None,
            Estimate.of(each.agents[..., 1].mean(axis=-1)) if timed else None,
            {name: Estimate.of(each.agents[..., n, 0]) for n, name in enumerate(names)} or None,
        )
        for stage, each in enumerate(scores)
    )


def _meta_world_scores(
    family: Family,
    tasks: list[Task],
    departures: dict[str, bool],
    last: StageScores,
    earlier_steps: int,
) -> protocol.MetaWorldScores | None:
    if (own := family.departures()) is None:
        return None
    return protocol.meta_world_scores(
        tasks,
        last.returns,
        last.successes == 1,
        last.steps_to_success,
        (earlier_steps + last.env_steps) / family.spec.horizon,
        [text for text, holds in departures.items() if holds] + own,
    )

"""Score one agent on held-out tasks, before and after each stage of adaptation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.errors import InputError, warn
from quickstudy.core.extensions import extension
from quickstudy.core.family import Family
from quickstudy.core.intervals import Estimate
from quickstudy.core.options import check_options, checked_value, derived, option
from quickstudy.core.protocols import Capabilities, Collect
from quickstudy.core.specifications import RISK, Specifications, Specified, tasks_to_show
from quickstudy.core.tasks import Task, at_start
from quickstudy.core.teams import Team
from quickstudy.core.types import NO_SUCCESS_FLAG, TRUE_OBSERVATION, Metrics, Names, Plan, Spec
from quickstudy.learning.registry import capabilities_of
from quickstudy.plants.checks.refusals import require_memory
from quickstudy.plants.column_names import column_names
from quickstudy.plants.info_fields import info_shapes, require_measurable
from quickstudy.plants.recipe import recipe_of
from quickstudy.proof.comparison_results import Comparison
from quickstudy.proof.estimates import LastEstimates, has_estimates
from quickstudy.proof.limits import EpisodeCounts
from quickstudy.proof.long_run import long_run
from quickstudy.proof.margins import MOST_TASKS, margins
from quickstudy.proof.results import BenchmarkScores, Evaluation
from quickstudy.proof.scores import TENTHS, Stage, adapts, tracking_fields
from quickstudy.proof.skill_scores import score_skills, skill_paths
from quickstudy.proof.tracking import Tracker
from quickstudy.runs.agent import MOST_STAGES, Agent, agent_for
from quickstudy.runs.scoring import (
    OnEpisodes,
    StageScores,
    default_episodes,
    episodes_of_a_skill,
    score_stages,
    scoring_bytes,
)
from quickstudy.runs.seen_tasks import is_held_out
from quickstudy.runs.storage.checkpoint import Checkpoint
from quickstudy.runs.storage.config import Config, Progress, as_json_value, recordable
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import Sampler, sampler_for

TestSplit = Literal["train", "test", "ood"]

_TASKS = 100
_WORST_SHARE, _LISTED_WORST = 0.05, 5


@dataclass(frozen=True)
class EvalOptions(Specified):
    tasks: int | None = option(None, "tasks to score (default: 100)", at_least=1, at_most=1_000_000)
    stages: int | None = option(
        None, "the last stage of adaptation (default: as trained)", at_least=0, at_most=MOST_STAGES
    )
    episodes: int | None = option(
        None, "scored episodes per task and stage (default: 10, or 100 on one task)", at_least=1
    )
    split: TestSplit | None = option(None, "which tasks (default: test, or an adapted run's own)")
    deterministic: bool = option(True, "score the likeliest actions, which an export takes")
    seed: int = option(0, "of the tasks and episodes", at_least=0)
    # `derived` gives this no flag here, as `add_proof_options` in cli/options.py adds it.
    run_for: int | None = derived(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_options(self)
        if self.run_for is not None:
            checked_value("run_for", self.run_for, int, at_least=TENTHS, at_most=1_000_000)


class DetailedEvaluation(NamedTuple):
    summary: Evaluation
    tasks: list[Task]
    returns: np.ndarray  # [stages, tasks, episodes]
    skill_paths: list[list[np.ndarray]]
    comparison: Comparison | None = None  # with any baselines and random play, if those were scored


def detailed_evaluation(
    agent: Agent,
    family: Family,
    options: EvalOptions,
    layout: Layout,
    on_progress: Callable[[float], None] | None = None,
    repeat: int = 0,
    on_episodes: OnEpisodes | None = None,
    *,
    with_margins: bool = False,
) -> DetailedEvaluation:
    """Each value of `repeat` gives other initial states on the same tasks."""
    agent = agent_for(agent, family)
    config, adaptation = agent._config, agent._config.adaptation
    plan = agent.algorithm.plan(family.spec)
    if options.stages and not plan.stages:
        raise InputError(f"{config.algorithm} does not adapt, so it has stage 0 alone.")
    options = fitted_to(family, options)
    last_stage = (0 if adaptation else plan.stages) if options.stages is None else options.stages

    asked = specifications_of(options, config.spec.names, family)
    counts, tracker = EpisodeCounts(asked, family), Tracker(asked, family.spec.action)
    fields = [*plan.info, *asked.info_fields, *[TRUE_OBSERVATION] * bool(asked.tracked)]
    texts, found_margins = [each.text for each in asked.limits], None
    key = run_key(options.seed, "evaluate", 1 + repeat)
    with sampler_for(family, layout, info_shapes(family, fields)) as sampler:
        tasks, split = choose_tasks(agent, sampler, options)
        episodes = options.episodes or default_episodes(family, len(tasks))
        require_room_to_score(plan, family.spec, len(tasks), episodes, last_stage)
        ran_on = None
        if options.run_for is not None:  # first, to fail early if the simulator cannot run on
            sizes = {"steps": options.run_for, "stages": last_stage}
            ran_on = long_run(
                agent,
                family,
                layout,
                tasks,
                key,
                **sizes,
                deterministic=options.deterministic,
                specifications=asked,
            )
        last = LastEstimates(last_stage)
        notes = [
            counts.note,
            tracker.note,
            on_episodes,
            last.note if has_estimates(agent) else None,
        ]
        scores, swap_gains = score_stages(
            agent._method,
            agent.state,
            sampler,
            tasks,
            key,
            last=last_stage,
            episodes=episodes,
            deterministic=options.deterministic,
            on_progress=on_progress,
            on_episodes=[note for note in notes if note is not None],
        )
        if with_margins and asked.tracked and (plan.trial or not last_stage):
            actor = agent._method.actor(agent.state, options.deterministic)
            with sampler_for(family, layout, info_shapes(family, fields)) as apart:
                found_margins = margins(actor, apart, asked, tasks[:MOST_TASKS], key)
        paths, can = [], capabilities_of(type(agent.algorithm))
        if can.learns_skills:
            each = episodes_of_a_skill(agent.algorithm, len(tasks) * episodes)
            key = run_key(options.seed, "evaluate", 1 + repeat, 1)
            paths = skill_paths(agent, sampler, tasks, key, each, options.deterministic)

    returns, trial_return = np.array([each.returns for each in scores]), None
    if plan.trial and not adaptation and last_stage >= plan.stages:
        trial_return = Estimate.of_returns(returns[: plan.stages + 1].sum(axis=0))
    earlier_steps = adaptation.env_steps if adaptation and split == "adapted" else 0
    held_out = is_held_out(agent, tasks, split)
    departures = {  # from Meta-World's protocol
        "not the test split": split != "test",
        "the goals occurred in training": split == "test" and not held_out,
        f"trained on {config.env_name}": config.env_name != family.name,
    }
    # An episode in which the simulator failed is a trip, whatever --on-end says.
    failed = sampler.usage.failures / max(sampler.usage.episodes, 1)
    curve = tuple(
        replace(
            stage,
            tripped=max(counts.share("tripped", n), failed),
            limits={text: counts.share(text, n) for text in texts} or None,
            limit_bounds=counts.bounds(n),
            truncated_early=counts.share("truncated", n),
        )
        for n, stage in enumerate(_curve(scores, earlier_steps, family.spec.team))
    )
    swap_gain = None if swap_gains is None else Estimate.of(swap_gains)
    summary = Evaluation(
        algorithm=config.algorithm,
        env=family.name,
        split=split,
        held_out=held_out,
        tasks=len(tasks),
        episodes=episodes,
        deterministic=options.deterministic or not can.samples,
        curve=curve,
        gain=Estimate.of(returns[-1] - returns[0]) if last_stage else None,
        total_env_steps=sampler.usage.env_steps,
        trial_return=trial_return,
        task_revealed=family.reveals_task,
        divergences=sampler.usage.divergences,
        failures=sampler.usage.failures,
        metaworld=_meta_world_scores(family, tasks, departures, scores[-1], earlier_steps),
        agent_steps=int(sum(each.agents[..., 2].sum() for each in scores)) or None,
        skills=score_skills(paths) if paths else None,
        estimates=last.accuracies(agent.spec.task, tasks),
        adapts=adapts(swap_gain, curve[-1].returns),
        swap_gain=swap_gain,
        worst_tasks=_worst_tasks(tasks, returns) if len(tasks) > 1 else (),
        limits={text: counts.estimate(text) for text in texts} or None,
        long_run=ran_on,
        ended=counts.estimate("ended"),
        risk=asked.risk,
        breached_at=counts.breached_at(tasks),
        margins=found_margins,
        **tracking_fields(tracker.tracking(), ran_on),
    )
    return DetailedEvaluation(summary, tasks, returns, paths)


def specifications_of(options: EvalOptions, names: Names | None, family: Family) -> Specifications:
    """`names` are the run's own, if it has any. It refuses what the family cannot measure."""
    if not options.specified():
        return Specifications()
    names = names or (None if family.team else column_names(family.plain))
    asked = Specifications.of(options, replace(family.spec, names=names))
    require_measurable(asked.limits, family)
    return asked


def with_own_specifications(options: EvalOptions, algorithm: Any) -> EvalOptions:
    """A run is judged by what it was trained for, as well as by any further limits."""
    if not isinstance(algorithm, Specified):
        return options
    limits: dict[str, Any] = {"limit": (*algorithm.limit, *options.limit)}
    return replace(options, **algorithm.specified() | options.specified() | limits)


def fewest_tasks(options: EvalOptions) -> int:
    """That can show --risk."""
    return tasks_to_show(options.risk or RISK) if options.limit else 1


def fitted_to(family: Family, options: EvalOptions) -> EvalOptions:
    if family.varies or (options.tasks or 1) == 1 or options.split == "ood":
        return options
    warn(f"Nothing varies in {family.name}, so --tasks has no effect. Add --vary or --episodes.")
    return replace(options, tasks=None)


def require_room_to_score(plan: Plan, spec: Spec, tasks: int, episodes: int, stages: int) -> None:
    needed = scoring_bytes(plan, spec, tasks, episodes, stages)
    require_memory(needed, "This evaluation", "Lower --episodes, --stages or --horizon.")


def choose_tasks(
    agent: Agent, sampler: Sampler, options: EvalOptions, quiet: bool = False
) -> tuple[list[Task], str]:
    adaptation, family = agent._config.adaptation, sampler.family
    recorded, recipe = agent._config.recipe, recordable(recipe_of(family))
    # An adapted run is scored on its own task, unless the user names a split or other conditions.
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
    count = options.tasks or family.scored_tasks(split) or max(_TASKS, fewest_tasks(options))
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
            Estimate.of_returns(each.returns),
            Estimate.of_shares(each.successes == 1) if reports_success else None,
            Estimate.of_returns(each.agents[..., 1].mean(axis=-1)) if timed else None,
            {k: Estimate.of_returns(each.agents[..., n, 0]) for n, k in enumerate(names)} or None,
            _worst(each.returns),
        )
        for stage, each in enumerate(scores)
    )


def _worst(returns: np.ndarray) -> float:
    """The mean of the worst tasks, or of a single task's worst episodes."""
    means = np.sort(returns.mean(axis=1) if len(returns) > 1 else returns[0])
    return float(means[: math.ceil(_WORST_SHARE * len(means))].mean())


def _worst_tasks(tasks: list[Task], returns: np.ndarray) -> tuple[dict[str, Any], ...]:
    """Ranked by each task's worst stage, so that a bad first episode counts."""
    means = returns.mean(axis=-1)
    return tuple(
        {
            "task": {str(k): as_json_value(x) for k, x in at_start(tasks[n]).items()},
            "stage": int(means[:, n].argmin()),
            "return": float(means[:, n].min()),
        }
        for n in np.argsort(means.min(axis=0), kind="stable")[:_LISTED_WORST]
    )


def _meta_world_scores(
    family: Family,
    tasks: list[Task],
    departures: dict[str, bool],
    last: StageScores,
    earlier_steps: int,
) -> BenchmarkScores | None:
    if (own := family.departures()) is None:
        return None
    return extension("meta_world_scores")(
        tasks,
        last.returns,
        last.successes == 1,
        last.steps_to_success,
        (earlier_steps + last.env_steps) / family.spec.horizon,
        [text for text, holds in departures.items() if holds] + own,
    )


@dataclass(frozen=True)
class Fixed:
    """An algorithm whose state is a fixed actor, so that a baseline is scored as an agent is."""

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
    """Wrap an actor as an agent that is scored on the same tasks as the run `like`."""
    config = replace(like, spec=replace(family.spec, names=like.spec.names))
    return Agent(Fixed(), config, Checkpoint(actor, Progress(), np.zeros(0, np.uint64)))

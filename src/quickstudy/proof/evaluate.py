"""An agent's evaluation, beside the user's own controllers. `eval` and `qs.evaluate` come here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from quickstudy.core.errors import warn
from quickstudy.core.family import Family, as_family
from quickstudy.core.intervals import Estimate
from quickstudy.core.protocols import TaskFamily
from quickstudy.learning.actors import RandomActor
from quickstudy.plants.families import family_for
from quickstudy.plants.recipe import recipe_of
from quickstudy.proof.baselines.baseline import Baseline, Given, baselines_of
from quickstudy.proof.baselines.tuning import Tuned, tune
from quickstudy.proof.baselines.vetting import try_baseline
from quickstudy.proof.held_out import (
    DetailedEvaluation,
    EvalOptions,
    TestSplit,
    detailed_evaluation,
    fixed_agent,
)
from quickstudy.proof.results import Evaluation, ScoredBaseline
from quickstudy.proof.verdict import Contender, Rival, judge
from quickstudy.runs.agent import Agent
from quickstudy.runs.scoring import OnEpisodes
from quickstudy.runs.storage.config import Config, as_json_value
from quickstudy.sampling.jax_setup import Device
from quickstudy.sampling.layout import TIMEOUT_CONFLICT, Layout


def evaluate(
    agent: Agent,
    tasks: TaskFamily,
    *,
    num_tasks: int | None = None,
    stages: int | None = None,
    episodes: int | None = None,
    split: TestSplit | None = None,
    deterministic: bool = True,
    seed: int = 0,
    workers: int | None = None,
    num_envs: int | None = None,
    ray: str | None = None,
    device: Device | None = None,
    worker_timeout: float | None = None,
    limit: str | Sequence[str] = (),
    run_for: int | None = None,
    baseline: Given | Sequence[Given] | None = None,
    baseline_arg: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score the agent before and after each stage of adaptation. The agent does not change."""
    recipe_of(tasks)
    limits: Any = limit
    options = EvalOptions(num_tasks, stages, episodes, split, deterministic, seed, limits, run_for)
    layout = Layout(workers, num_envs, worker_timeout, ray, device)
    if layout.conflicts:
        warn(TIMEOUT_CONFLICT)
    family, baselines = (
        family_for(agent.algorithm, as_family(tasks)),
        baselines_of(baseline, baseline_arg),
    )
    with layout.patience():
        return beside_baselines(agent, family, options, layout, baselines).summary


def beside_baselines(
    agent: Agent,
    family: Family,
    options: EvalOptions,
    layout: Layout,
    baselines: Sequence[Baseline],
    on_progress: Callable[[float], None] | None = None,
    on_episodes: OnEpisodes | None = None,
) -> DetailedEvaluation:
    """Each is tuned on the family's training tasks, for at least as many steps as the agent had."""
    for baseline in baselines:
        try_baseline(baseline, family, layout)
    ours = detailed_evaluation(agent, family, options, layout, on_progress, 0, on_episodes)
    if not baselines:
        return ours
    random = score_random(agent._config, family, options, layout)
    scored, versus, rivals = [], {}, []
    for baseline in baselines:
        tuned = tune(baseline, family, layout, agent._checkpoint.progress.env_steps)
        theirs = score_baseline(tuned, agent._config, family, options, layout)
        own, arguments = theirs.summary, as_json_value(tuned.arguments)
        scores = (own.curve, own.limits, own.long_run, own.ended)
        scored.append(ScoredBaseline(baseline.name, arguments, tuned.steps, *scores))
        versus[baseline.name] = Estimate.of(ours.returns[-1] - theirs.returns[0])
        leads = (
            Estimate.of(a.returns[0] - b.returns[0]) for a, b in ((ours, theirs), (theirs, random))
        )
        rivals.append(Rival(Contender(baseline.name, own.curve, own.long_run), *leads))
    main = ours.summary
    contender = Contender(main.algorithm, main.curve, main.long_run)
    verdict = judge(contender, rivals, random.summary.curve[0])
    summary = dataclasses.replace(main, baselines=tuple(scored), versus=versus, verdict=verdict)
    return ours._replace(summary=summary)


def score_random(
    like: Config, family: Family, options: EvalOptions, layout: Layout, repeat: int = 0
) -> DetailedEvaluation:
    agent = fixed_agent(RandomActor(family.spec), like, family)
    options = dataclasses.replace(options, stages=None, run_for=None)
    return detailed_evaluation(agent, family, options, layout, repeat=repeat)


def score_baseline(
    tuned: Tuned,
    like: Config,
    family: Family,
    options: EvalOptions,
    layout: Layout,
    repeat: int = 0,
) -> DetailedEvaluation:
    agent, unstaged = (
        fixed_agent(tuned.actor(family), like, family),
        dataclasses.replace(options, stages=None),
    )
    return detailed_evaluation(agent, family, unstaged, layout.without_ray(), repeat=repeat)

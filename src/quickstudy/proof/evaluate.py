"""Score agents beside the user's baselines and random play. All commands use `Scoreboard`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from quickstudy.core import activity
from quickstudy.core.errors import warn
from quickstudy.core.family import Family, as_family
from quickstudy.core.intervals import Estimate
from quickstudy.core.protocols import TaskFamily
from quickstudy.learning.actors import RandomActor
from quickstudy.plants.families import family_for
from quickstudy.plants.recipe import recipe_of
from quickstudy.proof.comparison_results import Comparison
from quickstudy.proof.held_out import (
    DetailedEvaluation,
    EvalOptions,
    TestSplit,
    detailed_evaluation,
    fixed_agent,
    with_own_specifications,
)
from quickstudy.proof.results import Evaluation
from quickstudy.proof.scores import Method, Role, all_held_out, over_seeds
from quickstudy.runs.agent import Agent
from quickstudy.runs.baselines.baseline import Baseline, Given, baselines_of
from quickstudy.runs.baselines.tuning import Tuned, tune
from quickstudy.runs.baselines.vetting import try_baseline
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
    track: Any = (),
    risk: float | None = None,
    max_rate: Any = (),
    safe_action: Any = (),
    run_for: int | None = None,
    baseline: Given | Sequence[Given] | None = None,
    baseline_arg: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score the agent before and after each stage of adaptation. The agent does not change."""
    recipe_of(tasks)
    asked: dict[str, Any] = {
        "track": track,
        "limit": limit,
        "risk": risk,
        "max_rate": max_rate,
        "safe_action": safe_action,
    }
    options = EvalOptions(num_tasks, stages, episodes, split, deterministic, seed, run_for, **asked)
    layout = Layout(workers, num_envs, worker_timeout, ray, device)
    if layout.conflicts:
        warn(TIMEOUT_CONFLICT)
    family = family_for(agent.algorithm, as_family(tasks))
    baselines = baselines_of(baseline, baseline_arg)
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
    *,
    with_random: bool = False,
) -> DetailedEvaluation:
    """Each baseline is tuned on training tasks, for at least as many steps as the agent had."""
    options = with_own_specifications(options, agent.algorithm)
    baselines = [each.held_like(agent.algorithm, agent.spec) for each in baselines]
    for baseline in baselines:
        try_baseline(baseline, family, layout)
    ours = detailed_evaluation(
        agent, family, options, layout, on_progress, 0, on_episodes, with_margins=True
    )
    if not (baselines or with_random):
        return ours
    board, steps = Scoreboard([0]), agent._checkpoint.progress.env_steps
    board.add(ours.summary.algorithm, "method", [ours], steps)
    tuned = [tune(baseline, family, layout, steps) for baseline in baselines]
    # No function or class can have this name, so it cannot clash with a baseline's.
    board.add_others(
        tuned, agent._config, family, options, layout, "random play", with_margins=True
    )
    result = board.comparison(steps)
    ours = ours._replace(comparison=result)
    if not baselines:
        return ours
    scored = tuple(result.with_role("baseline"))
    versus = {each.name: result.methods[0].versus[each.name] for each in scored}
    summary = replace(ours.summary, baselines=scored, versus=versus, verdict=result.verdict)
    return ours._replace(summary=summary)


class Scoreboard:
    """Collects controllers that were scored on the same tasks and starts, once for each seed."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._entries: list[tuple[Method, Sequence[DetailedEvaluation]]] = []

    def add(
        self, name: str, role: Role, seeds: Sequence[DetailedEvaluation], steps: float, **more: Any
    ) -> None:
        method = over_seeds([each.summary._as_method() for each in seeds])
        method = replace(method, name=name, role=role, trained_steps=steps, **more)
        self._entries.append((method, seeds))

    def add_others(
        self,
        baselines: Sequence[Tuned],
        like: Config,
        family: Family,
        options: EvalOptions,
        layout: Layout,
        random_name: str = "random",
        *,
        with_margins: bool = False,
    ) -> None:
        """Score the baselines and then random play, on the tasks that the run `like` is given."""

        def scored(name: str, actor: Any, layout: Layout, **changes: Any) -> list[Any]:
            agent, own = fixed_agent(actor, like, family), replace(options, stages=None, **changes)
            with activity.doing(f"evaluating {name}"):
                wanted = with_margins and name != random_name
                return [
                    detailed_evaluation(agent, family, own, layout, None, n, with_margins=wanted)
                    for n in self._seeds
                ]

        for each in baselines:
            name, arguments = each.baseline.name, as_json_value(each.arguments)
            seeds = scored(name, each.actor(family), layout.without_ray())
            self.add(name, "baseline", seeds, each.steps, algorithm=name, arguments=arguments)
        seeds = scored(random_name, RandomActor(family.spec), layout, run_for=None)
        self.add(random_name, "random", seeds, 0, algorithm="random")

    def comparison(self, steps: int) -> Comparison:
        def leads(ours: Sequence[DetailedEvaluation], stage: int) -> dict[str, Estimate]:
            others = ((method, seeds) for method, seeds in self._entries if seeds is not ours)
            return {method.name: _lead(ours, seeds, stage) for method, seeds in others}

        methods = tuple(
            replace(method, versus=leads(seeds, -1), first_versus=leads(seeds, 0))
            for method, seeds in self._entries
        )
        last = self._entries[-1][1][0].summary  # random play's, as a learner may override an option
        scoring = (all_held_out(methods), last.tasks, last.episodes, last.deterministic)
        return Comparison(last.env, last.split, *scoring, (*self._seeds,), steps, methods).judged()


def _lead(
    ours: Sequence[DetailedEvaluation], theirs: Sequence[DetailedEvaluation], stage: int
) -> Estimate:
    """Paired by task for one seed, and Welch's over several."""
    if len(ours) == 1:
        return Estimate.of(ours[0].returns[stage] - theirs[0].returns[stage])
    return Estimate.of_difference(
        *([x.returns[stage].mean() for x in own] for own in (ours, theirs))
    )

"""Prepare, train and score several learners beside the baselines, for `compare` and `study`."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.files import read_text, write_atomically
from quickstudy.core.types import Names
from quickstudy.plants.checks.fingerprint import Fingerprint
from quickstudy.proof.comparison_results import Comparison, write_comparison
from quickstudy.proof.evaluate import Scoreboard
from quickstudy.proof.held_out import (
    DetailedEvaluation,
    EvalOptions,
    detailed_evaluation,
    fitted_to,
    require_room_to_score,
    specifications_of,
)
from quickstudy.proof.scores import Role
from quickstudy.runs.agent import Agent, load
from quickstudy.runs.baselines.baseline import Baseline
from quickstudy.runs.baselines.tuning import Tuned, tune
from quickstudy.runs.baselines.vetting import try_baseline
from quickstudy.runs.loop import Callback
from quickstudy.runs.run import Run, prepare_run
from quickstudy.runs.storage.config import Budget, Config, recipe_to_json
from quickstudy.runs.storage.folder import COMPARISON_FILE, RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.sampling.layout import Layout
from quickstudy.studies.entrants import Entrant

_START_FILE = "start.sha256"
_ANNEAL = "anneal_iterations"
_RESTORE = "Restore it, or give a new folder with --out."

# Given a run's title and its preset, a context that holds the callback for its training.
Watch = Callable[[str, str | None], AbstractContextManager[Callback]]


class Learner(NamedTuple):
    """An entrant's run with one seed."""

    name: str
    role: Role
    run: Run
    folder: RunFolder

    def agent(self) -> Agent:
        return load(self.folder.name, algorithm=self.run.algorithm)

    def train(self, callback: Callback) -> None:
        """Resumes if the folder already holds a run."""
        start = self.run.start
        if start is not None and start.policy is not None:
            write_atomically(
                self.folder.path.with_name(_START_FILE), start.policy_digest().encode()
            )
        start = None if self.folder.holds_run() else start
        replace(self.run, folder=self.folder, start=start).train(callback, Timetable())


def compare(
    entrants: Sequence[Entrant],
    family: Family,
    folder: RunFolder,
    seeds: range,
    steps: int,
    options: EvalOptions,
    watch: Watch,
    baselines: Sequence[Baseline] = (),
) -> Comparison:
    """Runs that the folder already holds are kept, and resumed if they have fewer than `steps`."""
    is_begun = (folder.path / COMPARISON_FILE).exists
    if not is_begun():
        folder.require_unused()
    learners, options = prepare(entrants, folder, steps, seeds), fitted_to(family, options)
    layout = learners[0].run.config.layout
    check_before_training(learners, baselines, family, options, layout)
    with folder.locked():
        if not is_begun():
            folder.require_unused()  # another command may have got in first
            write_comparison(folder, None)
        # Seed by seed, so that an interruption leaves every method with about as many seeds.
        for each in sorted(learners, key=lambda each: each.run.config.run.seed):
            config = each.run.config
            if config.budget.share_used(each.folder.progress()) < 1:
                with watch(f"{each.name}, seed {config.run.seed}", config.preset) as callback:
                    each.train(callback)
        most = math.ceil(max(map(_mean_steps, _by_name(learners))))
        tuned = [tune(baseline, family, layout, most) for baseline in baselines]
        result, _ = score(learners, tuned, family, options, steps)
        write_comparison(folder, result)
    return result


def prepare(
    entrants: Sequence[Entrant],
    root: RunFolder,
    steps: int,
    seeds: range | None = None,
    hides_reward: bool = False,
    probe: Callable[[Family], Fingerprint] = Fingerprint.of,
    names: Names | None = None,
) -> list[Learner]:
    """A run for each entrant and seed, in NAME/seed-N. Without `seeds` it is one run, in NAME.

    `probe` fingerprints the simulator, and may check it on the same episodes.
    """
    learners: list[Learner] = []
    for name, role, settings, family, anneals in entrants:
        # The entrants share one simulator, so only the first checks and fingerprints it.
        first = learners[0].run if learners else None
        budgeted = settings._replace(budget=Budget(steps=steps))
        run = prepare_run(budgeted, family, None, None, first, names, hides_reward)
        with activity.doing(f"trying {family.name} out"):
            layout = run.config.layout
            fingerprint = first.fingerprint if first else layout.probed(probe, family.plain)
        for seed in seeds or [settings.run.seed]:
            config = replace(run.config, run=replace(run.config.run, seed=seed))
            folder = RunFolder(Path(root.name, name, f"seed-{seed}" if seeds else ""))
            if folder.holds_run():  # its networks were shaped by what the probes found then
                spec = replace(config.spec, task=folder.read_config().spec.task)
                config = replace(config, spec=spec)
            own = replace(run, config=config, fingerprint=fingerprint)
            learners.append(Learner(name, role, _annealed(own, folder) if anneals else own, folder))
            _require_resumable(learners[-1])
    return learners


def check_before_training(
    learners: Sequence[Learner],
    baselines: Sequence[Baseline],
    family: Family,
    options: EvalOptions,
    layout: Layout,
) -> dict[str, np.ndarray]:
    """Refuse options, limits and baselines that scoring would fail on, before time is spent.

    Returns each baseline's actions in a trial episode, by which an edited baseline is recognised.
    """
    family.sample(np.random.default_rng(0), 1, options.split or "test")
    if options.stages and not any(each.run.plan.stages for each in learners):
        raise InputError("None of these algorithms adapts, so there are no --stages.")
    for run in (each.run for each in learners):
        stages = run.plan.stages and (options.stages or run.plan.stages)
        sizes = options.tasks or 1, options.episodes or 1, stages
        require_room_to_score(run.plan, run.config.spec, *sizes)
    specifications_of(options, learners[0].run.config.spec.names, family)  # which may refuse them
    taken = {"random", *(each.name for each in learners)}
    if clash := [each.name for each in baselines if each.name in taken]:
        raise InputError(f"The comparison already has a {clash[0]}. Rename the baseline.")
    return {each.name: try_baseline(each, family, layout) for each in baselines}


def score(
    learners: Sequence[Learner],
    tuned: Sequence[Tuned],
    family: Family,
    options: EvalOptions,
    steps: int,
    layout: Layout | None = None,
    agents: Mapping[str, Agent] | None = None,
) -> tuple[Comparison, DetailedEvaluation]:
    """Score the learners, the baselines and random play on the same tasks, and judge them.

    Also returns the first learner's evaluation. Without a `layout`, each run uses its own.
    `agents` are the learners', by name, if they have been loaded already.
    """
    groups, like = _by_name(learners), learners[0].run.config
    board, evaluations = Scoreboard([each.run.config.run.seed for each in groups[0]]), []
    for group in groups:
        for each in group:
            run, seed = each.run, each.run.config.run.seed
            own = options if run.plan.stages else replace(options, stages=None)
            with activity.doing(f"evaluating {each.name}, seed {seed}"):
                where = layout or run.config.layout
                agent = agents[each.name] if agents else each.agent()
                evaluations.append(detailed_evaluation(agent, run.family, own, where, None, seed))
        board.add(each.name, each.role, evaluations[-len(group) :], _mean_steps(group))
    board.add_others(tuned, like, family, options, layout or like.layout)
    return board.comparison(steps), evaluations[0]


def _by_name(learners: Sequence[Learner]) -> list[list[Learner]]:
    names = dict.fromkeys(each.name for each in learners)
    return [[each for each in learners if each.name == name] for name in names]


def _mean_steps(seeds: Sequence[Learner]) -> float:
    return float(np.mean([each.folder.progress().env_steps for each in seeds]))


def _annealed(run: Run, folder: RunFolder) -> Run:
    """Decay a control's learning rate over the budget. A constant rate would weaken the control."""
    iterations: Any = math.ceil((run.config.budget.steps or 1) / (run.plan.tasks * run.plan.rows))
    if folder.holds_run():  # --steps may have grown since
        iterations = folder.read_config().options.get(_ANNEAL)
    algorithm = replace(run.algorithm, **{_ANNEAL: iterations})  # type: ignore[type-var]
    config = replace(run.config, options={**run.config.options, _ANNEAL: iterations})
    return replace(run, algorithm=algorithm, config=config)


def _require_resumable(learner: Learner) -> None:
    """A run that has begun must go on with the same settings, simulator and inputs."""
    folder, run, inputs = learner.folder, learner.run, learner.run.config.inputs
    if not folder.holds_run():
        return folder.require_unused()
    recorded = folder.read_config()
    # An option that was added after the run was stored counts as having its default.
    defaults = {x.name: x.default for x in dataclasses.fields(run.algorithm)}  # type: ignore[arg-type]
    was = _settings(replace(recorded, options={**defaults, **recorded.options}))
    now = _settings(run.config)
    if name := next((name for name in now | was if was.get(name) != now.get(name)), None):
        raise InputError(
            f"{folder.name} has {name} {was.get(name)}, not {now.get(name)}. Repeat the command "
            "that began it, or give a new folder with --out."
        )
    if run.simulator_changed(folder):
        raise InputError(
            f"{run.family.name} has changed since {folder.name} was trained on it, in its "
            f"episodes, its numbers or its code. {_RESTORE}"
        )
    steps = run.config.budget.steps or 0
    if (recorded.budget.steps or np.inf) > steps and (
        done := learner.folder.progress().env_steps
    ) > steps:
        raise InputError(
            f"{folder.name} has trained for {done} steps, so a comparison at {steps} would not be "
            "fair. Raise --steps, or give a new folder with --out."
        )
    assert run.start is not None
    # A run without a checkpoint reads its demonstrations anew.
    shown = run.start.demonstrations if "last" in folder.checkpoint_names() else None
    if shown is not None and not all(map(np.array_equal, folder.load_demonstrations(), shown)):
        raise InputError(
            f"{inputs.demos} has changed since {folder.name} learned from it. {_RESTORE}"
        )
    digest, source = folder.path.with_name(_START_FILE), inputs.init or inputs.skills
    if digest.exists() and read_text(digest).strip() != run.start.policy_digest():
        raise InputError(f"{source} has changed since {folder.name} started from it. {_RESTORE}")
    return None


def _settings(config: Config) -> dict[str, Any]:
    named = {"algorithm": config.algorithm, **recipe_to_json(config.recipe), **config.options}
    # These settings do not affect the training data, so they may change.
    del named["import_path"], named["on_failure"], named["allow_no_effect"]
    named["hide_reward"] = config.spec.hides_reward
    named["on_end"] = named["on_end"] if named["on_end"] == "failure" else None
    return json.loads(json.dumps(named | vars(config.run) | vars(config.inputs), default=repr))

"""Train several methods and seeds at one step budget, and score them on the same tasks."""

import dataclasses
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.files import read_text, write_atomically
from quickstudy.plants.checks.fingerprint import Fingerprint
from quickstudy.proof.baselines.baseline import Baseline
from quickstudy.proof.baselines.tuning import Tuned, tune
from quickstudy.proof.baselines.vetting import try_baseline
from quickstudy.proof.comparison_results import Comparison, Scored
from quickstudy.proof.evaluate import score_baseline, score_random
from quickstudy.proof.held_out import (
    EvalOptions,
    detailed_evaluation,
    fitted_to,
    require_room_to_score,
)
from quickstudy.proof.limits import Limits
from quickstudy.runs.agent import load
from quickstudy.runs.loop import Callback
from quickstudy.runs.run import Run, fingerprint_of, prepare_run
from quickstudy.runs.settings import StartingPoint
from quickstudy.runs.storage.config import Budget, Config, Progress, as_json_value, recipe_to_json
from quickstudy.runs.storage.folder import COMPARISON_FILE, RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.studies.entrants import Entrant

CSV_FILE = "results.csv"
_START_FILE = "start.sha256"
_ANNEAL = "anneal_iterations"

# Given a run's title and its preset, a context that holds the callback for its training.
Watch = Callable[[str, str | None], AbstractContextManager[Callback]]


class _Seed(NamedTuple):
    """An entrant's run with one seed."""

    entrant: Entrant
    config: Config
    folder: RunFolder
    start: StartingPoint
    fingerprint: Fingerprint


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
    """Runs that the folder already holds are kept, and trained on where they fall short."""
    _require_own_folder(folder)
    runs: list[_Seed] = []
    for entrant in entrants:
        runs += _runs_of(entrant, folder, seeds, steps, runs[0].fingerprint if runs else None)
    options = fitted_to(family, options)
    _require_scorable(entrants, options)
    Limits(options.limit, family)  # which refuses one that names nothing
    require_own_names(baselines, [entrant.name for entrant in entrants])
    like = runs[0].config
    for baseline in baselines:
        try_baseline(baseline, family, like.layout)
    with claimed_folder(folder):
        # Seed by seed, so that what an interruption leaves is a comparison too.
        for run in sorted(runs, key=lambda run: run.config.run.seed):
            _train(run, watch)
        by_name = ([run for run in runs if run.entrant.name == each.name] for each in entrants)
        scored = [_scored(own, options) for own in by_name]
        most = math.ceil(max(each.trained_steps for each in scored))
        tuned = [tune(baseline, family, like.layout, most) for baseline in baselines]
        scored += scored_others(tuned, family, like, seeds, options)
        result = Comparison.of(scored, seeds, steps)
        write_comparison(folder, result)
    return result


def _require_scorable(entrants: Sequence[Entrant], options: EvalOptions) -> None:
    """Now, and not once all the training is done."""
    entrants[0].family.sample(np.random.default_rng(0), 1, options.split or "test")
    specs = [entrant.family.spec for entrant in entrants]
    plans = [
        entrant.settings.algorithm.plan(spec) for entrant, spec in zip(entrants, specs, strict=True)
    ]
    if options.stages and not any(plan.stages for plan in plans):
        raise InputError("None of these algorithms adapts, so there are no --stages.")
    for plan, spec in zip(plans, specs, strict=True):
        stages = plan.stages and (options.stages or 0)
        require_room_to_score(plan, spec, options.tasks or 1, options.episodes or 1, stages)


def _runs_of(
    entrant: Entrant, root: RunFolder, seeds: range, steps: int, fingerprint: Fingerprint | None
) -> Iterator[_Seed]:
    settings = entrant.settings._replace(budget=Budget(steps=steps))
    prepared = prepare_run(settings, entrant.family, None)
    config, start = prepared.config, prepared.start
    assert start is not None
    fingerprint = fingerprint or fingerprint_of(entrant.family, config.layout)
    entrant = entrant._replace(settings=settings._replace(algorithm=prepared.algorithm))
    for seed in seeds:
        seeded = dataclasses.replace(config, run=dataclasses.replace(config.run, seed=seed))
        folder = RunFolder(f"{root.name.rstrip('/')}/{entrant.name}/seed-{seed}")
        run = _Seed(entrant, seeded, folder, start, fingerprint)
        run = _annealed_to_budget(run) if entrant.anneals_to_budget else run
        if run.folder.holds_run():
            require_same_settings(folder, run.config, run.entrant.settings.algorithm)
            require_same_simulator(folder, dataclasses.replace(prepared, fingerprint=fingerprint))
            _require_fair_budget(run)
            _require_same_demonstrations(run)
            _require_same_start(run)
        else:
            run.folder.require_unused()
        yield run


def _annealed_to_budget(run: _Seed) -> _Seed:
    """A control whose rate has not fallen when the steps run out would flatter the others."""
    config, settings = run.config, run.entrant.settings
    if run.folder.holds_run():  # --steps may have grown since
        iterations = run.folder.read_config().options.get(_ANNEAL)
    else:
        plan = settings.algorithm.plan(config.spec)
        iterations = math.ceil((config.budget.steps or 1) / (plan.tasks * plan.rows))
    algorithm = dataclasses.replace(settings.algorithm, **{_ANNEAL: iterations})  # type: ignore[type-var]
    return run._replace(
        entrant=run.entrant._replace(settings=settings._replace(algorithm=algorithm)),
        config=dataclasses.replace(config, options={**config.options, _ANNEAL: iterations}),
    )


def require_same_settings(folder: RunFolder, wanted: Config, algorithm: Any) -> None:
    def settings(config: Config) -> dict[str, Any]:
        named = {"algorithm": config.algorithm, **recipe_to_json(config.recipe), **config.options}
        # These change no step that was learned from.
        del named["import_path"], named["on_failure"], named["allow_no_effect"]
        named["hide_reward"] = config.spec.hides_reward
        named["on_end"] = named["on_end"] if named["on_end"] == "failure" else None
        return json.loads(json.dumps(named | vars(config.run) | vars(config.inputs), default=repr))

    recorded = folder.read_config()
    # An option that is newer than the run has its default there.
    options = dataclasses.fields(algorithm)
    defaults = {x.name: x.default for x in options}
    completed = dataclasses.replace(recorded, options={**defaults, **recorded.options})
    was, now = settings(completed), settings(wanted)
    for name in now | was:
        if was.get(name) != now.get(name):
            raise InputError(
                f"{folder.name} has {name} {was.get(name)}, not {now.get(name)}. Repeat the "
                "command that began it, or give a new folder with --out."
            )


def require_same_simulator(folder: RunFolder, run: Run) -> None:
    if run.simulator_changed(folder):
        raise InputError(
            f"{run.family.name} has changed since {folder.name} was trained on it, in its "
            "episodes, its numbers or its code. Restore it, or give a new folder with --out."
        )


def _require_fair_budget(run: _Seed) -> None:
    recorded = run.folder.read_config()
    steps, trained = run.config.budget.steps or 0, _progress(run).env_steps
    if trained > steps and (recorded.budget.steps or np.inf) > steps:
        raise InputError(
            f"{run.folder.name} has trained for {trained} steps, so a comparison at {steps} would "
            "not be fair. Raise --steps, or give a new folder with --out."
        )


def _require_same_demonstrations(run: _Seed) -> None:
    """The same path may hold other steps by now. A run that never began reads them anew."""
    now = run.start.demonstrations
    if now is None or "last" not in run.folder.checkpoint_names():
        return
    if not all(map(np.array_equal, run.folder.load_demonstrations(), now)):
        raise InputError(
            f"{run.config.inputs.demos} has changed since {run.folder.name} learned from it. "
            "Restore it, or give a new folder with --out."
        )


def _require_same_start(run: _Seed) -> None:
    """The run that --init or --skills names may have been trained on since."""
    file, inputs = run.folder.path.with_name(_START_FILE), run.config.inputs
    if file.exists() and read_text(file).strip() != run.start.policy_digest():
        raise InputError(
            f"{inputs.init or inputs.skills} has changed since {run.folder.name} started from it. "
            "Restore it, or give a new folder with --out."
        )


def _train(run: _Seed, watch: Watch) -> None:
    entrant, config, folder, start, fingerprint = run
    begun = folder.holds_run()
    if begun and config.budget.share_used(_progress(run)) >= 1:
        return
    if start.policy is not None:
        write_atomically(folder.path.with_name(_START_FILE), start.policy_digest().encode())
    with watch(f"{entrant.name}, seed {config.run.seed}", config.preset) as callback:
        algorithm, family = entrant.settings.algorithm, entrant.family
        Run(algorithm, family, config, folder, None if begun else start, fingerprint).train(
            callback, Timetable()
        )


def _progress(run: _Seed) -> Progress:
    if "last" not in run.folder.checkpoint_names():
        return Progress()
    last = load(run.folder.name, checkpoint="last", algorithm=run.entrant.settings.algorithm)
    return last._checkpoint.progress


def _scored(runs: list[_Seed], options: EvalOptions) -> Scored:
    entrant, evaluations = runs[0].entrant, []
    if not entrant.settings.algorithm.plan(entrant.family.spec).stages:
        options = dataclasses.replace(options, stages=None)
    for own, config, folder, *_ in runs:
        agent = load(folder.name, algorithm=own.settings.algorithm)
        layout, seed = config.layout, config.run.seed
        with activity.doing(f"evaluating {entrant.name}, seed {seed}"):
            evaluations.append(detailed_evaluation(agent, own.family, options, layout, repeat=seed))
    steps = float(np.mean([_progress(run).env_steps for run in runs]))
    return Scored(entrant.name, entrant.role, entrant.settings.name, evaluations, steps)


def scored_others(
    baselines: Sequence[Tuned], family: Family, like: Config, seeds: range, options: EvalOptions
) -> list[Scored]:
    """The baselines, and then random play."""
    scored, layout = [], like.layout
    for each in baselines:
        name, arguments = each.baseline.name, as_json_value(each.arguments)
        with activity.doing(f"evaluating {name}"):
            own = [score_baseline(each, like, family, options, layout, seed) for seed in seeds]
        scored.append(Scored(name, "baseline", name, own, each.steps, arguments))
    own = [score_random(like, family, options, layout, seed) for seed in seeds]
    return [*scored, Scored("random", "random", "random", own, 0)]


def require_own_names(baselines: Sequence[Baseline], taken: Collection[str]) -> None:
    if clash := [each.name for each in baselines if each.name in (*taken, "random")]:
        raise InputError(f"The comparison already has a {clash[0]}. Rename the baseline.")


def write_comparison(folder: RunFolder, result: Comparison) -> None:
    write_atomically(folder.path / CSV_FILE, result.to_csv().encode())
    _write_document(folder, result.to_dict())


def _require_own_folder(folder: RunFolder) -> None:
    if not (folder.path / COMPARISON_FILE).exists():
        folder.require_unused()


@contextmanager
def claimed_folder(folder: RunFolder) -> Iterator[None]:
    with folder.locked():
        _require_own_folder(folder)
        if not (folder.path / COMPARISON_FILE).exists():
            _write_document(folder, {"methods": []})
        yield


def _write_document(folder: RunFolder, document: dict[str, Any]) -> None:
    text = json.dumps({"format_version": 2, **document}, indent=2) + "\n"
    write_atomically(folder.path / COMPARISON_FILE, text.encode())

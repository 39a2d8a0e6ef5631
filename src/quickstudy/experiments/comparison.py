"""Train several methods and seeds at one step budget, and score them on the same tasks."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.actors.basic import RandomActor
from quickstudy.agents.agent import Agent, load
from quickstudy.core import activity
from quickstudy.core.capabilities import Capabilities
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.text_files import read_text
from quickstudy.core.types import Metrics, Plan, Spec, Task
from quickstudy.evaluation.held_out import (
    EvalOptions,
    fitted_to,
    require_room_to_score,
    run_evaluation,
)
from quickstudy.evaluation.results import Evaluation
from quickstudy.experiments.comparison_results import Comparison, Method
from quickstudy.experiments.entrants import Entrant
from quickstudy.storage.budget import Budget, Progress
from quickstudy.storage.checkpoint import Checkpoint
from quickstudy.storage.config import Config, recipe_to_json
from quickstudy.storage.files import write_atomically
from quickstudy.storage.folder import COMPARISON_FILE, RunFolder
from quickstudy.training.loop import Callback
from quickstudy.training.run import Run, prepare_run
from quickstudy.training.starting_point import StartingPoint
from quickstudy.training.timetable import Timetable

CSV_FILE = "results.csv"
_START_FILE = "start.sha256"

# Given a run's title and its preset, a context that holds the callback for its training.
Watch = Callable[[str, str | None], AbstractContextManager[Callback]]


class _Seed(NamedTuple):
    """An entrant's run with one seed."""

    entrant: Entrant
    config: Config
    folder: RunFolder
    start: StartingPoint


def compare(
    entrants: Sequence[Entrant],
    family: Family,
    folder: RunFolder,
    seeds: range,
    steps: int,
    options: EvalOptions,
    watch: Watch,
) -> Comparison:
    """Runs that the folder already holds are kept, and trained on where they fall short."""
    _require_own_folder(folder)
    runs = [run for entrant in entrants for run in _runs_of(entrant, folder, seeds, steps)]
    options = fitted_to(family, options)
    _require_scorable(entrants, options)
    with _claimed(folder):
        # Seed by seed, so that what an interruption leaves is a comparison too.
        for run in sorted(runs, key=lambda run: run.config.run.seed):
            _train(run, watch)
        methods = [
            _method([run for run in runs if run.entrant is entrant], options)
            for entrant in entrants
        ]
        random = _score_random_play(family, runs[0].config, seeds, options)
        methods.append(Method.of("random", "random", "random", random, [0] * len(seeds)))
        result = Comparison.of(methods, random[0], seeds, steps)
        write_atomically(folder.path / CSV_FILE, result.to_csv().encode())
        _write_document(folder, result.to_dict())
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


def _runs_of(entrant: Entrant, root: RunFolder, seeds: range, steps: int) -> Iterator[_Seed]:
    settings = entrant.settings._replace(budget=Budget(steps=steps))
    prepared = prepare_run(settings, entrant.family, None)
    config, start = prepared.config, prepared.start
    assert start is not None
    for seed in seeds:
        seeded = dataclasses.replace(config, run=dataclasses.replace(config.run, seed=seed))
        folder = RunFolder(f"{root.name.rstrip('/')}/{entrant.name}/seed-{seed}")
        run = _Seed(entrant, seeded, folder, start)
        if run.folder.holds_run():
            _require_same_settings(run)
            _require_same_demonstrations(run)
            _require_same_start(run)
        else:
            run.folder.require_unused()
        yield run


def _require_same_settings(run: _Seed) -> None:
    def settings(config: Config) -> dict[str, Any]:
        named = {"algorithm": config.algorithm, **recipe_to_json(config.recipe), **config.options}
        del named["import_path"]
        return json.loads(json.dumps(named | vars(config.run) | vars(config.inputs), default=repr))

    recorded = run.folder.read_config()
    # An option that is newer than the run has its default there.
    options = dataclasses.fields(run.entrant.settings.algorithm)  # type: ignore[arg-type]
    defaults = {x.name: x.default for x in options}
    completed = dataclasses.replace(recorded, options={**defaults, **recorded.options})
    was, now = settings(completed), settings(run.config)
    for name in now:
        if was.get(name) != now[name]:
            raise InputError(
                f"{run.folder.name} has {name} {was.get(name)}, not {now[name]}. Repeat the "
                "command that began it, or give a new folder with --out."
            )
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
    entrant, config, folder, start = run
    begun = folder.holds_run()
    if begun and config.budget.share_used(_progress(run)) >= 1:
        return
    if start.policy is not None:
        write_atomically(folder.path.with_name(_START_FILE), start.policy_digest().encode())
    with watch(f"{entrant.name}, seed {config.run.seed}", config.preset) as callback:
        algorithm, family = entrant.settings.algorithm, entrant.family
        Run(algorithm, family, config, folder, None if begun else start).train(
            callback, Timetable()
        )


def _progress(run: _Seed) -> Progress:
    if "last" not in run.folder.checkpoint_names():
        return Progress()
    last = load(run.folder.name, checkpoint="last", algorithm=run.entrant.settings.algorithm)
    return last._checkpoint.progress


def _method(runs: list[_Seed], options: EvalOptions) -> Method:
    entrant, evaluations = runs[0].entrant, []
    if not entrant.settings.algorithm.plan(entrant.family.spec).stages:
        options = dataclasses.replace(options, stages=None)
    for _, config, folder, _ in runs:
        agent = load(folder.name, algorithm=entrant.settings.algorithm)
        layout, seed = config.layout, config.run.seed
        with activity.doing(f"evaluating {entrant.name}, seed {seed}"):
            evaluations.append(run_evaluation(agent, entrant.family, options, layout, repeat=seed))
    steps = [_progress(run).env_steps for run in runs]
    return Method.of(entrant.name, entrant.role, entrant.settings.name, evaluations, steps)


@dataclass(frozen=True)
class RandomPlay:
    """As an algorithm, so that it is scored exactly as the others are."""

    capabilities = Capabilities(masks=True, teams="whole")

    def plan(self, spec: Spec) -> Plan:
        return Plan(tasks=20, episodes=1, stages=0)

    def init(self, spec: Spec, key: PRNGKeyArray) -> RandomActor:
        return RandomActor(spec)

    def iterate(
        self, state: RandomActor, collect: Collect, key: PRNGKeyArray
    ) -> tuple[Any, Metrics]:
        return state, {}

    def adapt(
        self, state: RandomActor, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> Any:
        return state

    def actor(self, state: RandomActor, deterministic: bool = False) -> Actor:
        return state


def _score_random_play(
    family: Family, config: Config, seeds: range, options: EvalOptions
) -> list[Evaluation]:
    untrained = Checkpoint(RandomActor(family.spec), Progress(), np.zeros(0, np.uint64))
    agent = Agent(RandomPlay(), config, untrained)
    options = dataclasses.replace(options, stages=None)
    return [run_evaluation(agent, family, options, config.layout, repeat=seed) for seed in seeds]


def _require_own_folder(folder: RunFolder) -> None:
    if not (folder.path / COMPARISON_FILE).exists():
        folder.require_unused()


@contextmanager
def _claimed(folder: RunFolder) -> Iterator[None]:
    with folder.locked():
        _require_own_folder(folder)
        if not (folder.path / COMPARISON_FILE).exists():
            _write_document(folder, {"methods": []})
        yield


def _write_document(folder: RunFolder, document: dict[str, Any]) -> None:
    text = json.dumps({"format_version": 1, **document}, indent=2) + "\n"
    write_atomically(folder.path / COMPARISON_FILE, text.encode())

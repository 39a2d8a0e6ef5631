"""The one way to start training: `prepare_run` checks and resolves, and `Run.train` trains."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from quickstudy.core import activity
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family
from quickstudy.core.options import worked_out
from quickstudy.core.protocols import Algorithm
from quickstudy.core.specifications import Specifications, Specified
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.types import Names, Plan, Spec, Steps
from quickstudy.export.provenance import ranges
from quickstudy.learning.registry import capabilities_of
from quickstudy.plants.checks.fairness import only_in_reward
from quickstudy.plants.checks.findings import require_trainable
from quickstudy.plants.checks.fingerprint import Fingerprint
from quickstudy.plants.checks.refusals import require_same_spaces, require_suitable
from quickstudy.plants.column_names import column_names
from quickstudy.plants.families import family_for
from quickstudy.plants.goals import GoalInterface, open_goals
from quickstudy.plants.info_fields import info_shapes, require_measurable
from quickstudy.plants.recipe import recipe_of
from quickstudy.runs.agent import Agent, initial_state, method_for, restore_algorithm
from quickstudy.runs.baselines.baseline import Baseline
from quickstudy.runs.baselines.vetting import try_baseline
from quickstudy.runs.constant_columns import warn_of_constant_columns
from quickstudy.runs.forecast import paced
from quickstudy.runs.loop import Callback, TrainingLoop
from quickstudy.runs.memory import (
    require_iteration_within_budget,
    require_memory_for_run,
    require_room_for_envs,
)
from quickstudy.runs.own_algorithm import require_possible
from quickstudy.runs.settings import (
    Settings,
    StartingPoint,
    name_of,
    read_baseline,
    read_inputs,
    require_wanted,
)
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.checkpoint import Checkpoint, replay_in
from quickstudy.runs.storage.config import (
    Budget,
    Config,
    Progress,
    default_budget,
    recipe_to_json,
    recordable,
)
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.sampling.jax_setup import on_device, set_up_jax
from quickstudy.sampling.layout import TIMEOUT_CONFLICT, Layout
from quickstudy.sampling.sampler import sampler_for


@dataclasses.dataclass(frozen=True)
class Run:
    """Checked, and ready to train."""

    algorithm: Algorithm[Any]
    family: Family
    config: Config
    folder: RunFolder | None
    start: StartingPoint | None  # None resumes from the folder
    fingerprint: Fingerprint | None = None  # of the simulator, to detect an edit on resuming
    baseline: Baseline | None = None  # that the first iteration starts from

    def train(self, callback: Callback | None, timetable: Timetable) -> tuple[Agent, Progress]:
        """Returns the agent that validated best, and the progress at the last iteration."""
        if self.start is None:
            assert self.folder is not None
            with self.folder.locked():
                return self._resume(self.folder, callback, timetable)
        timetable.start(self.algorithm, self.config, self.family, Progress())
        with self.folder.created(self.config) if self.folder else contextlib.nullcontext():
            first = self._first_checkpoint(self.start)
            return self._loop(first, first, self.start.demonstrations, callback, timetable)

    def simulator_changed(self, folder: RunFolder) -> bool:
        def again() -> Fingerprint:
            return _fingerprint(self.family, self.config.layout)

        departs = self.fingerprint and self.fingerprint.departs_from(folder.path, again)
        if departs is None:  # no fingerprint: compare the class names, as the file may have moved
            if self.fingerprint is not None:
                warn(f"{folder.name} has no fingerprint, so an edited simulator would go unseen.")
            names = (folder.read_config().env_name, self.family.name)
            return len({name.rpartition(":")[2] for name in names}) > 1
        return departs

    @property
    def plan(self) -> Plan:
        return self.algorithm.plan(self.config.spec)

    def _resume(
        self, folder: RunFolder, callback: Callback | None, timetable: Timetable
    ) -> tuple[Agent, Progress]:
        config, recorded = self.config, folder.read_config()
        last, best, demonstrations = self._saved(folder)
        progress = last.progress
        timetable.start(self.algorithm, config, self.family, progress)
        if config.budget.share_used(progress) >= 1:
            warn(
                f"{folder.name} stopped early, as more training would not help."
                if progress.stopped_early
                else f"{folder.name} has already used this budget, with {progress.iteration} "
                "iterations. Budgets are totals: give a larger one to train on."
            )
            trust.remember(trust.environment_code(config.recipe))
            return Agent(self.algorithm, config, best), progress

        last = last._replace(state=folder.replay.load(last.state))
        replay = replay_in(last.state)
        has_rows = replay is not None and replay.written.any()
        if has_rows and (
            _dynamics(recorded) != _dynamics(config) or self.simulator_changed(folder)
        ):
            raise InputError(
                f"The environment has changed, and {folder.name}'s replay buffer holds the old "
                "one's steps. Restore the environment, or to go on from the networks alone, delete "
                f"{Path(folder.name, 'checkpoints', 'replay')}."
            )
        folder.write_config(config)
        try:
            return self._loop(last, best, demonstrations, callback, timetable)
        except InputError:
            folder.write_config(recorded)  # the new settings were refused
            raise

    def _saved(self, folder: RunFolder) -> tuple[Checkpoint, Checkpoint, Steps | None]:
        """The last checkpoint, the best, and the demonstrations."""
        if "last" in folder.checkpoint_names() or folder.has_metrics():
            template = self._first_checkpoint(StartingPoint()).state
            last, best = (folder.load(name, template) for name in ("last", "best"))
            return last, best, folder.load_demonstrations() if self.plan.demonstrations else None
        # The run was killed before its first checkpoint.
        require_wanted(self.config.algorithm, self.algorithm, self.family, self.config.inputs)
        start = read_inputs(self.algorithm, self.family, self.config.inputs)
        first = self._first_checkpoint(start)
        return first, first, start.demonstrations

    def _first_checkpoint(self, start: StartingPoint) -> Checkpoint:
        algorithm, config = self.algorithm, self.config
        if self.folder is not None and start.demonstrations is not None:
            self.folder.save_demonstrations(start.demonstrations)
        with on_device(config.layout.device):
            state = initial_state(algorithm, config.spec, config.run.seed)
        if start.policy is not None:
            state = algorithm._started_from(state, start.policy)  # type: ignore[attr-defined]
        return Checkpoint(state, Progress(), start.seen_tasks)

    def _loop(
        self,
        last: Checkpoint,
        best: Checkpoint,
        demonstrations: Steps | None,
        callback: Callback | None,
        timetable: Timetable,
    ) -> tuple[Agent, Progress]:
        config, method = self.config, method_for(self.algorithm, self.config.spec)
        trust.remember(trust.environment_code(config.recipe))
        if self.folder is not None and self.fingerprint is not None:
            self.fingerprint.save(self.folder.path)
        with _goals_for(self.plan, self.family) as goals:
            info = info_shapes(self.family, self.plan.info)
            info |= {} if goals is None else {name: x.shape for name, x in goals.info.items()}
            with sampler_for(self.family, config.layout, info) as sampler:
                given = (goals, demonstrations, self.baseline, self.folder, last, best, timetable)
                loop = TrainingLoop(method, config, sampler, *given)
                loop.run(callback)
        warn_of_constant_columns(method.actor(loop.best.state), config.spec)
        return Agent(self.algorithm, config, loop.best), loop.last.progress


def prepare_run(
    settings: Settings,
    family: Family,
    folder: RunFolder | None,
    recorded: Spec | None = None,
    tried: Run | None = None,
    names: Names | None = None,
    hides_reward: bool = False,
) -> Run:
    """Make every check that can be made before training, and resolve every default.

    `recorded` is the spec of a run that resumes. `tried` is an earlier run on the same simulator,
    whose checks of the simulator are then not repeated. `names` replace the simulator's own.
    `hides_reward` hides it whatever the recipe says.
    """
    resumes = recorded is not None
    recipe_of(family)  # which refuses what is no task family
    algorithm, layout, inputs = settings.algorithm, settings.layout, settings.inputs
    name = name_of(algorithm)
    if folder is not None and not resumes:
        folder.require_unused()
    set_up_jax()
    require_suitable(name, algorithm, family)
    family = family_for(algorithm, family)
    recipe = dataclasses.replace(recordable(recipe_of(family)), reveal_task=family.reveals_task)
    layout.require_available()
    without_effect: tuple[str, ...] = ()
    if not resumes:
        without_effect = tried.config.without_effect if tried else _check_simulator(family, layout)
        require_wanted(name, algorithm, family, inputs)

    hides_reward |= recipe.hide_reward or bool(recorded and recorded.hides_reward)
    spec = dataclasses.replace(family.spec, hides_reward=hides_reward)
    if recorded is not None:  # the stored networks' shapes depend on these fields
        spec = dataclasses.replace(spec, task=recorded.task, names=recorded.names)
    elif capabilities_of(type(algorithm)).reads_tasks:
        known = tried and tried.config.spec.task
        spec = dataclasses.replace(spec, task=known or _task_space(family, layout, hides_reward))
    if isinstance(algorithm, Specified):
        if not resumes:
            spec = dataclasses.replace(
                spec, names=names or layout.probed(column_names, family.plain)
            )
        if spec.names:
            algorithm = algorithm.tracking(family.set_points, spec.names)
        require_measurable(Specifications.of(algorithm, spec).limits, family)
    algorithm = worked_out(paced(algorithm, family, settings.budget, layout), spec)
    plan = algorithm.plan(spec)
    require_possible(name, plan)
    if not resumes:
        require_iteration_within_budget(plan, family, settings.budget, layout)
    require_memory_for_run(algorithm, family)
    info_shapes(family, plan.info)  # which refuses a field that the environment lacks
    with _goals_for(plan, family):  # which refuses an environment that has none
        pass
    require_room_for_envs(plan, family, layout)
    config = Config(
        algorithm=settings.name,
        algorithm_import_path=settings.import_path,
        preset=settings.preset,
        options=dataclasses.asdict(algorithm),
        env_name=family.name,
        recipe=recipe,
        spec=spec,
        run=settings.run.resolved(plan, spec.horizon),
        budget=settings.budget or default_budget(plan),
        layout=layout.resolved(family, plan.tasks * plan.episodes, at_once=plan.rows > 0),
        inputs=inputs.recordable(),
        traits=family.traits,
        without_effect=without_effect,
        trained_on=ranges(
            recipe.vary, family.variation.units["train"] if recipe.conditions else ()
        ),
    )
    is_kept = folder is not None and plan.replay_bytes > 0
    fingerprint = _fingerprint(family, config.layout) if is_kept else None
    if resumes:
        return Run(algorithm, family, config, folder, None, fingerprint)
    between_validations = plan.rows * (config.run.validate_every or 0)
    if (family.has_instances or family.has_lanes) and 0 < between_validations < spec.horizon:
        warn(
            f"Each validation restarts the episodes, so training will never get past step "
            f"{between_validations} of {spec.horizon}. Raise --validate-every."
        )
    trust.remember(trust.algorithm_code(settings.name, settings.import_path, config.options))
    if baseline := read_baseline(inputs):
        baseline = baseline.held_like(algorithm, spec)
        try_baseline(baseline, family, config.layout)
        trust.remember(trust.baseline_code(config.inputs.baseline))
    start = read_inputs(algorithm, family, inputs)
    return Run(algorithm, family, config, folder, start, fingerprint, baseline)


def prepare_to_resume(
    folder: RunFolder, family: Family, algorithm: Any, budget: Budget, layout: Layout
) -> Run:
    """The recorded run, with this budget and layout. `algorithm` is None for a built-in one."""
    recorded = folder.read_config()
    if recorded.adaptation is not None:
        raise InputError(
            f"{folder.name} is an adapted run. Resume the run that it came from, or take it "
            "further with `quickstudy adapt`."
        )
    algorithm = restore_algorithm(recorded, algorithm)
    family = family_for(algorithm, family)
    require_same_spaces(recorded.spec, family)
    settings = Settings(
        algorithm,
        recorded.algorithm,
        recorded.algorithm_import_path,
        recorded.run,
        budget or recorded.budget,
        layout,
        recorded.inputs,
        recorded.preset,
    )
    run = prepare_run(settings, family, folder, recorded.spec)
    # The trust in a user's class is tied to its options as they were recorded.
    config = dataclasses.replace(
        run.config, options=recorded.options, without_effect=recorded.without_effect
    )
    baseline = None
    if recorded.inputs.baseline is not None and not folder.has_metrics():
        trust.require_trust(trust.baseline_code(recorded.inputs.baseline), folder.name, False)
        baseline = read_baseline(recorded.inputs)
        baseline = baseline and baseline.held_like(run.algorithm, config.spec)
    return dataclasses.replace(run, config=config, baseline=baseline)


def _fingerprint(family: Family, layout: Layout) -> Fingerprint:
    """Of the unwrapped simulator. The wrappers' options are compared with the other settings."""
    return layout.probed(Fingerprint.of, family.plain)


def _check_simulator(family: Family, layout: Layout) -> tuple[str, ...]:
    """Returns the keys that had no effect, so that no result claims to cover them."""
    if layout.conflicts:
        warn(TIMEOUT_CONFLICT)
    with activity.doing(f"trying {family.name} out"):
        found = require_trainable(family, layout)
    for _, problem in found.problems:
        warn(problem)
    return tuple(name for name, key in found.keys.items() if not key.effect)


def _task_space(family: Family, layout: Layout, hides_reward: bool) -> TaskSpace | None:
    space, plain = family.task_space(), family.plain
    if space is None or not space.numbers or hides_reward or family.reveals_task:
        return space
    if not plain.has_keys:
        return space.with_reward_only(plain.reward_only)
    # An actor never sees where an episode ended, so no model can explain the last reward to it.
    with activity.doing(f"trying {family.name} out"):
        return space.with_reward_only(layout.probed(only_in_reward, plain, False))


def _goals_for(
    plan: Plan, family: Family
) -> contextlib.AbstractContextManager[GoalInterface | None]:
    return open_goals(family) if plan.hindsight else contextlib.nullcontext()


def _dynamics(config: Config) -> tuple[Any, ...]:
    recipe = recipe_to_json(config.recipe)
    parts = ("env_args", "vary", "conditions")
    is_charged = config.recipe.on_end == "failure"
    return config.recipe.real_plant, is_charged, *(recipe[part] for part in parts)

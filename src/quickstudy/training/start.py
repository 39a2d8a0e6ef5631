"""Start a run, or go on with one."""

import contextlib
import dataclasses
import os
from typing import Any

from quickstudy.agents.agent import Agent, restore_algorithm
from quickstudy.algorithms.registry import builtin_name, check_algorithm_class
from quickstudy.algorithms.teams.team_method import method_for
from quickstudy.checks.findings import require_trainable
from quickstudy.checks.refusals import require_memory, require_same_spaces, require_suitable
from quickstudy.core import activity
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family, as_family
from quickstudy.core.protocols import Algorithm, TaskFamily
from quickstudy.envs.goals import GoalInterface, open_goals
from quickstudy.envs.info_fields import info_shapes
from quickstudy.envs.tasks.recipe import recipe_of
from quickstudy.sampling.device import Device, on_device
from quickstudy.sampling.jax_setup import set_up_jax
from quickstudy.sampling.layout import TIMEOUT_CONFLICT, Layout
from quickstudy.sampling.run_keys import run_key
from quickstudy.sampling.sampler import sampler_for
from quickstudy.storage import trust
from quickstudy.storage.budget import Budget, Progress, default_budget, limits_minutes
from quickstudy.storage.checkpoint import Checkpoint
from quickstudy.storage.config import Config, RunOptions, recipe_to_json, recordable
from quickstudy.storage.folder import RunFolder
from quickstudy.storage.inputs import Inputs
from quickstudy.training.loop import Callback, TrainingLoop
from quickstudy.training.memory import require_memory_for_run
from quickstudy.training.starting_point import (
    Materials,
    read_materials,
    require_wanted,
    with_skills,
)
from quickstudy.training.timetable import Timetable


def train(
    algorithm: Algorithm[Any],
    tasks: TaskFamily,
    *,
    iterations: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    workers: int | None = None,
    num_envs: int | None = None,
    worker_timeout: float | None = None,
    validate_every: int | None = None,
    validation_tasks: int | None = None,
    keep_every: int | None = None,
    ray: str | None = None,
    device: Device | None = None,
    demos: Any = None,
    init: Any = None,
    reset_std: bool = False,
    skills: Any = None,
) -> Agent:
    """Train until the first of the given totals, and return the agent that validated best.

    `callback` gets each iteration's metrics. With `out`, the run is saved as it goes. `demos` is a
    path or a list of episodes, and `init` and `skills` are each a run's path or an agent.
    """
    timetable = Timetable(asked=minutes is not None)
    if isinstance(algorithm, type):
        raise InputError(f"Pass an instance of the algorithm: {algorithm.__name__}().")
    check_algorithm_class(type(algorithm))
    if num_envs is not None and hasattr(algorithm, "num_envs"):  # as one flag sets both
        algorithm = dataclasses.replace(algorithm, num_envs=num_envs)  # type: ignore[type-var]
    folder = None if out is None else RunFolder(out)
    run = RunOptions(seed, validate_every, validation_tasks, keep_every)
    budget = Budget(iterations, steps, minutes)
    layout = Layout(workers, num_envs, worker_timeout, ray, device)
    inputs = Inputs(demos, None, init, reset_std, skills)
    algorithm = with_skills(algorithm, inputs)
    tasks = as_family(tasks)
    config = prepare_run(algorithm, tasks, run, budget, layout, folder, inputs)
    materials = read_materials(algorithm, tasks, inputs)
    given = (algorithm, config, tasks, folder, callback, timetable)
    return start_run(*given, materials=materials)[0]


def resume(
    run: str | os.PathLike[str],
    tasks: TaskFamily,
    *,
    iterations: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    callback: Callback | None = None,
    algorithm: Any = None,
    ray: str | None = None,
    device: Device | None = None,
    worker_timeout: float | None = None,
) -> Agent:
    """Go on from a run's last checkpoint, to new totals or to those that it was started with."""
    folder = RunFolder(run)
    config = folder.read_config()
    budget = Budget(iterations, steps, minutes) or config.budget
    layout = config.layout.relaunched(ray=ray, device=device, worker_timeout=worker_timeout)
    config = dataclasses.replace(config, budget=budget, layout=layout)
    algorithm = restore_algorithm(config, algorithm)
    asked = minutes is not None or limits_minutes(budget, algorithm.plan(config.spec))
    return resume_run(
        algorithm, config, as_family(tasks), folder, callback, Timetable(asked=asked)
    )[0]


def prepare_run(
    algorithm: Algorithm[Any],
    family: Family,
    run: RunOptions,
    budget: Budget,
    layout: Layout,
    folder: RunFolder | None,
    inputs: Inputs,
) -> Config:
    """Make every check that can be made before training, and resolve every default."""
    recipe = recordable(recipe_of(family))
    name = builtin_name(type(algorithm)) or type(algorithm).__name__
    if folder is not None:
        folder.require_unused()
    set_up_jax()
    require_suitable(name, algorithm, family)
    layout.require_available()
    if layout.conflicts:
        warn(TIMEOUT_CONFLICT)
    with activity.doing(f"trying {family.name} out"):
        for _, problem in require_trainable(family, layout):
            warn(problem)

    plan = algorithm.plan(family.spec)
    require_wanted(name, algorithm, family, inputs)
    _require_room(algorithm, family, layout)
    run = run.resolved(plan, family.spec.horizon)
    between_validations = plan.rows * (run.validate_every or 0)
    if family.backend == "host" and 0 < between_validations < family.spec.horizon:
        warn(
            f"Each validation restarts the episodes, so training will never get past step "
            f"{between_validations} of {family.spec.horizon}. Raise --validate-every."
        )
    return Config(
        algorithm=name,
        options=dataclasses.asdict(algorithm),  # type: ignore[call-overload]
        env_name=family.name,
        recipe=recipe,
        spec=family.spec,
        run=run,
        budget=budget or default_budget(plan),
        layout=layout.resolved(family, plan.tasks * plan.episodes, at_once=plan.rows > 0),
        inputs=inputs.recordable(),
        traits=family.traits,
    )


def start_run(
    algorithm: Algorithm[Any],
    config: Config,
    family: Family,
    folder: RunFolder | None,
    callback: Callback | None,
    timetable: Timetable,
    *,
    materials: Materials,
) -> tuple[Agent, Progress]:
    timetable.draw_up(algorithm, config, family, Progress())
    with contextlib.nullcontext() if folder is None else folder.created(config):
        first = _begin(algorithm, config, folder, materials)
        return _train(
            algorithm, config, family, folder, first, first, materials, callback, timetable
        )


def resume_run(
    algorithm: Algorithm[Any],
    config: Config,
    family: Family,
    folder: RunFolder,
    callback: Callback | None,
    timetable: Timetable,
) -> tuple[Agent, Progress]:
    recipe = recordable(recipe_of(family))
    if config.adaptation is not None:
        raise InputError(
            f"{folder.name} is an adapted run. Resume the run that it came from, or take it "
            "further with `quickstudy adapt`."
        )
    require_same_spaces(config.spec, family)
    require_suitable(config.algorithm, algorithm, family)
    config.layout.require_available()
    _require_room(algorithm, family, config.layout)
    plan = algorithm.plan(family.spec)
    config = dataclasses.replace(
        config,
        env_name=family.name,
        recipe=recipe,
        spec=family.spec,
        run=config.run.resolved(plan, family.spec.horizon),
        budget=config.budget or default_budget(plan),
        layout=config.layout.resolved(family, plan.tasks * plan.episodes, at_once=plan.rows > 0),
        traits=family.traits,
    )
    with folder.locked():
        if "last" in folder.checkpoint_names() or folder.has_metrics():
            template = _begin(algorithm, config, None, Materials()).state
            last, best = (folder.load(name, template) for name in ("last", "best"))
            materials = Materials(folder.load_demonstrations() if plan.demonstrations else None)
        else:  # it was killed as it began
            require_wanted(config.algorithm, algorithm, family, config.inputs)
            materials = read_materials(algorithm, family, config.inputs)
            last = best = _begin(algorithm, config, folder, materials)
        timetable.draw_up(algorithm, config, family, last.progress)
        if config.budget.share_used(last.progress) >= 1:
            warn(
                f"{folder.name} stopped early, as more training would not help."
                if last.progress.stopped_early
                else f"{folder.name} has already used this budget, with {last.progress.iteration} "
                "iterations. Budgets are totals: give a larger one to train on."
            )
            trust.remember(trust.environment_code(config.recipe))
            return Agent(algorithm, config, best), last.progress

        recorded = folder.read_config()
        last = last._replace(state=folder.replay.load(last.state))
        if (
            plan.replay_bytes
            and last.progress.iteration
            and _dynamics(recorded) != _dynamics(config)
        ):
            warn(
                "The environment has changed, and the replay buffer still holds the old one's "
                "steps. To drop them, delete the run's checkpoints/replay folder."
            )
        folder.write_config(config)
        try:
            return _train(
                algorithm, config, family, folder, last, best, materials, callback, timetable
            )
        except InputError:
            folder.write_config(recorded)  # the new settings were refused
            raise


def _dynamics(config: Config) -> tuple[Any, ...]:
    recipe = recipe_to_json(config.recipe)
    return config.env_name, recipe["env_args"], recipe["vary"], recipe["conditions"]


def _train(
    algorithm: Algorithm[Any],
    config: Config,
    family: Family,
    folder: RunFolder | None,
    last: Checkpoint,
    best: Checkpoint,
    materials: Materials,
    callback: Callback | None,
    timetable: Timetable,
) -> tuple[Agent, Progress]:
    trust.remember(trust.environment_code(config.recipe))
    with _goals_for(algorithm, family) as goals:
        info = info_shapes(family, algorithm.plan(family.spec).info)
        info |= {} if goals is None else {name: x.shape for name, x in goals.info.items()}
        with sampler_for(family, config.layout, info) as sampler:
            given = (goals, materials.demonstrations, folder, last, best, timetable)
            loop = TrainingLoop(method_for(algorithm, config.spec), config, sampler, *given)
            loop.run(callback)
    return Agent(algorithm, config, loop.best), loop.last.progress


def _goals_for(
    algorithm: Algorithm[Any], family: Family
) -> contextlib.AbstractContextManager[GoalInterface | None]:
    wanted = algorithm.plan(family.spec).hindsight
    return open_goals(family) if wanted else contextlib.nullcontext()


def _begin(
    algorithm: Algorithm[Any], config: Config, folder: RunFolder | None, materials: Materials
) -> Checkpoint:
    if folder is not None and materials.demonstrations is not None:
        folder.save_demonstrations(materials.demonstrations)
    with on_device(config.layout.device):
        state = method_for(algorithm, config.spec).init(
            config.spec, run_key(config.run.seed, "init")
        )
    if materials.start is not None:
        state = algorithm._started_from(state, materials.start)  # type: ignore[attr-defined]
    return Checkpoint(state, Progress(), materials.seen_tasks)


def _require_room(algorithm: Algorithm[Any], family: Family, layout: Layout) -> None:
    plan = algorithm.plan(family.spec)
    require_memory_for_run(algorithm, family)
    info_shapes(family, plan.info)
    with _goals_for(algorithm, family):  # which refuses an environment that has none
        pass
    slots = plan.tasks * plan.episodes
    if plan.rows and (layout.num_envs or slots) < slots:
        raise InputError(
            f"This run keeps {slots} environments alive, so --num-envs cannot be {layout.num_envs}."
        )
    live = min(layout.num_envs or (slots if plan.rows else 0), slots)
    if layout.ray is None and (cost := family.known_cost):
        needed = live * cost.memory_bytes
        require_memory(needed, f"{live} copies of {family.name}", "Lower --num-envs.")

"""Try a task family out, and say what would spoil a run on it."""

from typing import Any, Literal, NamedTuple

import numpy as np

from quickstudy.actors.basic import RandomActor
from quickstudy.checks.scenarios import ONE_START
from quickstudy.checks.survey import Survey, survey
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.family import Family
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Task
from quickstudy.envs.adapters.host.family import HostFamily
from quickstudy.envs.adapters.host.instance import OWN_TASK
from quickstudy.envs.keys.parameters import listed
from quickstudy.envs.keys.routes import Attribute
from quickstudy.pools.isolated import call_isolated
from quickstudy.sampling.layout import Layout, can_use_workers
from quickstudy.sampling.run_keys import run_key
from quickstudy.sampling.sampler import Sampler

Topic = Literal["seeding", "episodes", "instances", "tasks"]
Problems = list[tuple[Topic, str]]


class Key(NamedTuple):
    route: str  # how it reaches the simulator, in words
    effect: bool


class Findings(NamedTuple):
    problems: Problems
    keys: dict[str, Key]
    refusal: str | None = None  # why it cannot be trained on


def require_trainable(family: Family, layout: Layout) -> Problems:
    """Warnings, by topic. A family that cannot be trained on raises."""
    found = try_out(family, layout)
    if found.refusal is not None:
        raise InputError(found.refusal)
    return found.problems


def try_out(family: Family, layout: Layout) -> Findings:
    """An environment that cannot be run at all raises."""
    if not family.has_keys:  # a benchmark, which our tests cover
        return Findings([], {})
    plain = family.plain
    on_host = family.backend == "host"
    problems, keys, own_differ = _try_host(plain, layout) if on_host else _try_fields(plain)

    inert = [name for name, key in keys.items() if not key.effect]
    parameters = family.parameters() if inert else {}
    problems += [("tasks", _inert(name, keys[name], parameters)) for name in inert]
    # A key with one value is not meant to make tasks differ.
    varied = [name for name, each in plain.variation.usual.items() if not each.is_constant]
    if not varied or own_differ or family.recipe.allow_no_effect or set(varied) - set(inert):
        return Findings(problems, keys)
    reasons = " ".join(_inert(name, keys[name], parameters) for name in varied)
    refusal = (
        f"No key has an effect on {family.name}, so there is nothing to adapt to. {reasons} If "
        f"the effect is too rare for random actions to meet, pass --allow-no-effect."
        + listed(parameters, varied[0])
    )
    return Findings(problems, keys, refusal)


def _try_host(family: HostFamily, layout: Layout) -> tuple[Problems, dict[str, Key], bool]:
    if layout.workers != 0 and can_use_workers(family):
        found = call_isolated(survey, family, layout.side_by_side, timeout=layout.worker_timeout)
    else:
        found = survey(family, layout.side_by_side)
    found.applied_to(family)
    if (wrapper := found.habits.normalizer) is not None:
        raise InputError(
            f"{family.name} is wrapped in {wrapper}, whose running statistics differ between "
            "instances and would be in no checkpoint or export. Remove it: quickstudy normalizes "
            "observations and rewards by itself."
        )
    effects = dict(found.effects)
    own_differ = family.blueprint.own_tasks and effects.pop(OWN_TASK)
    keys = {name: Key(str(family.blueprint.route(name)), x) for name, x in effects.items()}
    return _host_problems(family, found), keys, own_differ


def _host_problems(family: HostFamily, found: Survey) -> Problems:
    name, habits, routes = family.name, found.habits, family.blueprint.routes
    unwatched = [k for k, x in routes.items() if isinstance(x, Attribute) and x.origin is None]
    candidates: list[tuple[bool, Topic, str]] = [
        (
            found.horizon.guessed,
            "episodes",
            f"{name} declares no step limit, so episodes are cut at {found.horizon.steps} steps, "
            "twice the longest trial episode. Set your own with --horizon N.",
        ),
        (
            not habits.reproducible,
            "seeding",
            f"{name} gave different episodes for the same seed and actions, so runs will not "
            "repeat. Call super().reset(seed=seed), and draw from self.np_random.",
        ),
        (
            habits.reseeds,
            "seeding",
            f"{name}'s reset seeds itself with a constant. {ONE_START} Pass on the seed that it "
            "is given: super().reset(seed=seed).",
        ),
        (
            habits.remembers,
            "seeding",
            f"An episode of {name} depends on the ones before it, even with the same seed, so "
            "results will depend on --workers and --num-envs. Have reset clear all its state.",
        ),
        (
            habits.traits.one_per_process,
            "instances",
            f"Instances of {name} share state, such as one engine, so each live instance gets a "
            "process of its own. It is faster if each has its own: check module variables, class "
            "attributes and connections, and that a factory makes a new object.",
        ),
        (
            habits.traits.rebuilds,
            "instances",
            f"A task leaves a trace in {name}: tasks A, B and A do not give A's episode twice. So "
            "it is rebuilt for each task. It is faster if a task is set from the nominal values.",
        ),
        (
            bool(unwatched),
            "tasks",
            f"{name} is not made anew by a constructor that can be watched, so whatever it has "
            f"derived from {', '.join(unwatched)} keeps its old value. Name its class instead.",
        ),
        (
            family.blueprint.own_tasks and not found.effects[OWN_TASK],
            "tasks",
            f"The tasks of {name}.sample_tasks do not differ: they had no effect on any "
            "observation or reward in trial episodes. Check reset_task or set_task.",
        ),
    ]
    return [(topic, message) for holds, topic, message in candidates if holds]


def _try_fields(family: Any) -> tuple[Problems, dict[str, Key], bool]:
    rng, varied = np.random.default_rng(0), {**family.variation.usual, **family.variation.ood}
    drawn = list({task_id(task): task for task in family.sample(rng, 64, "train")}.values())
    problems: Problems = []
    if family.varies and len(drawn) == 1 and not family.variation.units:
        problem = f"The tasks of {family.name} do not differ: 64 draws all gave the same one."
        problems.append(("tasks", problem))
    if not varied and (problems or family.is_builtin):  # which saves a compilation
        return problems, {}, not problems

    key, actor = run_key(0, "evaluate"), RandomActor(family.spec)
    is_vector = family.backend == "vector"
    with Sampler(family) as sampler:

        def differ(tasks: list[Task]) -> bool:
            rollouts = (sampler.episodes(actor, [task], key, slots=16) for task in tasks[:8])
            return len({each.final_obs.tobytes() + each.reward.tobytes() for each in rollouts}) > 1

        if is_vector and differ([drawn[0]] * 2):
            problem = (
                f"{family.name} gave different episodes for the same seed and actions, so runs "
                "will not repeat, and a key without effect goes unnoticed. Have reset use its seed."
            )
            problems.append(("seeding", problem))
        fixed = {name: drawn[0][name] for name in family.variation.usual}
        has_own = len({task_id({**task, **fixed}) for task in drawn}) > 1
        own_differ = has_own and differ([{**task, **fixed} for task in drawn])
        if has_own and not own_differ:
            problem = (
                f"The tasks of {family.name} do not differ: they had no effect on any observation "
                "or reward in trial episodes. Check that reset and step use the task."
            )
            problems.append(("tasks", problem))
        keys = {
            name: Key(
                str(family.blueprint.route(name)) if is_vector else "a field of the task",
                differ([{**drawn[0], name: np.asarray(each.sample(rng))} for _ in range(8)]),
            )
            for name, each in varied.items()
        }
    return problems, keys, own_differ


def _inert(name: str, key: Key, parameters: dict[str, object]) -> str:
    is_known = name in parameters or key.route.startswith("an attribute")
    offer = "" if is_known else suggestion(name, parameters)
    return (
        f"Tasks do not differ in {name} ({key.route}): varying it had no effect on any observation "
        f"or reward in trial episodes.{offer}"
    )

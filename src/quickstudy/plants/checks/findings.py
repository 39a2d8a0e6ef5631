"""Try a task family out, and say what would spoil a run on it."""

import inspect
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

from quickstudy.core import errors
from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.family import Family
from quickstudy.core.masks import require_no_stray_mask
from quickstudy.core.tasks import task_id
from quickstudy.core.user_code import is_users_file
from quickstudy.plants.adapters.host.family import HostFamily
from quickstudy.plants.adapters.host.instance import OWN_TASK
from quickstudy.plants.checks.effects import Case, Effect, EffectTest, action_effects, key_groups
from quickstudy.plants.checks.survey import ONE_START, Survey, survey
from quickstudy.plants.keys.parameters import listed
from quickstudy.plants.recording import Episode, Script, Trial, alike, trial_tasks
from quickstudy.sampling.batched_actor import PythonActor
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import Sampler

Topic = Literal["spaces", "seeding", "episodes", "instances", "tasks"]
Problems = list[tuple[Topic, str]]

_SLOTS, _ROW_SECONDS = 8, 1e-3  # of a batched family's trial episodes
_TOO_RARE = "If the effect is too rare for trial episodes to meet, pass --allow-no-effect."


class Key(NamedTuple):
    route: str  # how it reaches the simulator, in words
    effect: bool


class Findings(NamedTuple):
    problems: Problems
    keys: dict[str, Key]
    refusal: str | None = None  # why it cannot be trained on


class _Tried(NamedTuple):
    problems: Problems
    keys: dict[str, Effect]
    actions: dict[str, Effect]
    own_tasks: Effect  # True as well if the simulator draws no tasks itself
    draws_tasks: bool


def require_trainable(family: Family, layout: Layout) -> Findings:
    """Like `try_out`, but a refusal is raised."""
    found = try_out(family, layout)
    if found.refusal is not None:
        raise InputError(found.refusal)
    return found


def try_out(family: Family, layout: Layout) -> Findings:
    """Probe the simulator. One that cannot be run at all raises."""
    if not family.has_keys:  # a benchmark, which our tests cover
        return Findings([], {})
    plain = family.plain
    tried = _try_host(plain, layout) if family.has_instances else _try_batched(plain)
    problems, is_allowed = tried.problems, family.recipe.allow_no_effect
    if dead := [name for name, effect in tried.actions.items() if not effect]:
        problem = (
            f"Moving {errors.listed(dead)} changed no observation or reward of {family.name} in "
            "trial episodes. Check that step passes each action on to the plant."
        )
        # A package's simulator may have a spare action, as FetchReach has, which no user can mend.
        is_spare = len(dead) < len(tried.actions) and _is_from_a_package(plain)
        if False in tried.actions.values() and not (is_allowed or is_spare):
            raise InputError(f"{problem} {_TOO_RARE}")
        problems.append(("spaces", problem))

    keys = {name: Key(plain.route_of(name), bool(x)) for name, x in tried.keys.items()}
    inert = [name for name, key in keys.items() if not key.effect]
    parameters = family.parameters() if inert else {}
    reasons = [_inert(name, keys[name], parameters) for name in inert]
    if not tried.own_tasks:
        reasons.append(
            f"The tasks that {family.name} draws do not differ: they had no effect on any "
            "observation or reward in trial episodes. Check that reset and step use the task."
        )
    problems += [("tasks", reason) for reason in reasons]

    # A key with one value is not meant to make tasks differ.
    varied = [name for name, each in plain.variation.usual.items() if not each.is_constant]
    differ = any(tried.keys[name] for name in varied) or (tried.draws_tasks and tried.own_tasks)
    if is_allowed or differ or not (varied or tried.own_tasks is False):
        return Findings(problems, keys)
    refusal = f"No key has an effect on {family.name}, so there is nothing to adapt to."
    refusal = " ".join([refusal, *reasons, _TOO_RARE]) + listed(parameters, "".join(inert[:1]))
    return Findings(problems, keys, refusal)


def _is_from_a_package(family: Family) -> bool:
    source = family.blueprint.build if isinstance(family, HostFamily) else None
    module = inspect.getmodule(getattr(source, "creator", None))
    return bool(file := getattr(module, "__file__", None)) and not is_users_file(file)


def _try_host(family: HostFamily, layout: Layout) -> _Tried:
    found = layout.isolating().probed(survey, family, layout.side_by_side)
    found.applied_to(family)
    keys = dict(found.effects)
    own_tasks = keys.pop(OWN_TASK) if family.blueprint.own_tasks else True
    return _Tried(
        _host_problems(family, found), keys, found.actions, own_tasks, family.blueprint.own_tasks
    )


def _host_problems(family: HostFamily, found: Survey) -> Problems:
    name, habits = family.name, found.habits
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
            habits.traits.remembers,
            "instances",
            f"An episode of {name} depends on the ones before it, even with the same seed, so it "
            "is rebuilt for each episode. It is faster if reset clears all its state.",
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
    ]
    return [(topic, message) for holds, topic, message in candidates if holds]


def _try_batched(family: Any) -> _Tried:
    require_no_stray_mask(family.name, *family.spaces)
    varied = {**family.variation.usual, **family.variation.ood}
    drawn = list({task_id(task): task for task in trial_tasks(family)}.values())
    problems: Problems = []
    if family.varies and len(drawn) == 1 and not family.variation.units:
        problem = f"The tasks of {family.name} do not differ: 64 draws all gave the same one."
        problems.append(("tasks", problem))
    if family.is_builtin and not varied:  # which saves a compilation
        return _Tried(problems, {}, {}, True, True)

    with Sampler(family) as sampler:
        play, usual = partial(_play_batch, sampler), Case(drawn[0], Trial(0))
        test = EffectTest(family, play, drawn[0], _ROW_SECONDS)
        if family.has_lanes and not alike(play(usual, 50), play(usual, 50)):
            test.look_for_noise()
            problem = (
                f"{family.name} gave different episodes for the same seed and actions, so runs "
                "will not repeat. Have reset use its seed."
            )
            problems.append(("seeding", problem))
        fixed = {name: drawn[0][name] for name in family.variation.usual}
        own = list({task_id(x): x for x in ({**task, **fixed} for task in drawn)}.values())
        return _Tried(
            problems,
            {name: test.of_key(key_groups(family, name, drawn)) for name in varied},
            {} if family.is_builtin else action_effects(family, test, drawn),
            family.is_builtin or len(own) == 1 or test.of_key([own]),
            len(own) > 1,
        )


class _Scripted(PythonActor):
    def __init__(self, family: Family, trial: Trial) -> None:
        self._family, self._trial, self._seeds = family, trial, count(_SLOTS * trial.actions)

    def player(self, seed: int = 0) -> Script:
        return Script(self._family, self._trial._replace(actions=next(self._seeds)))


def _play_batch(sampler: Sampler, case: Case, steps: int, _: Episode | None = None, /) -> Episode:
    """Several episodes side by side, as the rows of one."""
    actor, key = _Scripted(sampler.family, case.trial), run_key(case.trial.seed or 0, "evaluate")
    rows = min(steps, sampler.spec.horizon)
    played = sampler.episodes(actor, [case.task], key, slots=_SLOTS, rows=rows)
    obs = np.concatenate([played.obs[0, :, :1], played.final_obs[0]], axis=1)
    rewards = np.r_[0.0, played.reward[0].sum(axis=0, dtype=float)]
    length = played.valid[0].sum(axis=1).max() + 1
    return Episode(np.concatenate(obs, axis=1)[:length], rewards[:length], False, False)


def _inert(name: str, key: Key, parameters: dict[str, object]) -> str:
    is_known = name in parameters or key.route.startswith("an attribute")
    offer = "" if is_known else suggestion(name, parameters)
    return (
        f"Tasks do not differ in {name} ({key.route}): varying it had no effect on any observation "
        f"or reward in trial episodes.{offer}"
    )

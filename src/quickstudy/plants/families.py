"""Recognize an environment's kind, and make the task family that suits it."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from quickstudy.core.errors import InputError, blamed_on
from quickstudy.core.extensions import extension
from quickstudy.core.family import Family
from quickstudy.core.protocols import Algorithm, TaskFamily
from quickstudy.core.teams import Mode
from quickstudy.core.types import Spec
from quickstudy.plants.adapters import gymnax_env
from quickstudy.plants.adapters.compiled import CompiledEnv, CompiledFamily
from quickstudy.plants.adapters.host.family import HostFamily
from quickstudy.plants.adapters.host.instance import Blueprint
from quickstudy.plants.adapters.host.sources import Source, is_kept
from quickstudy.plants.adapters.mujoco import MujocoEnv, MujocoFamily
from quickstudy.plants.adapters.ode.systems import is_control_system
from quickstudy.plants.adapters.vector import VectorFamily
from quickstudy.plants.conditions import read_conditions
from quickstudy.plants.distributions import Distribution
from quickstudy.plants.names import META_WORLD_PREFIX, with_default_arguments
from quickstudy.plants.recipe import OnEnd, OnFailure, Recipe, recipe_of
from quickstudy.plants.transforms.real_plant import RealPlant
from quickstudy.plants.transforms.revealed import revealed
from quickstudy.plants.transforms.wrapped import Charged
from quickstudy.sampling.jax_setup import set_up_jax

_BATCHED = (CompiledEnv, MujocoEnv)
_STATES = {"x", "y", "z", "state", "states"}  # what a derivative's argument is usually called
_ARGUMENTS = dict.fromkeys(_STATES, "x") | {"t": "t", "time": "t", "u": "u", "inputs": "u"}


def make_family(recipe: Recipe) -> Family:
    family = _plain_family(recipe)
    if not (family.has_instances and family.has_keys):  # only a user's own simulator has these
        if recipe.multi_agent:
            raise InputError(f"{family.name} has one agent, so it takes no --multi-agent.")
        if recipe.discount_rate is not None:
            raise InputError(f"{family.name}'s steps all take the same time. Use --gamma.")
        if recipe.on_failure == "end":
            raise InputError(
                f"--on-failure end is for a simulator that Python steps, and {family.name} is "
                "stepped in batches. Have it end the episode itself, with a cost."
            )
    elif family.team is not None:
        for option, is_given in (
            ("--reveal-task", recipe.reveal_task),
            ("--on-failure end", recipe.on_failure == "end"),
            ("--hide-reward", recipe.hide_reward),
        ):
            if is_given:
                raise InputError(
                    f"{option} does not work with several agents or with --discount-rate."
                )
    return with_options(family, recipe)


def with_options(plain: Family, recipe: Recipe) -> Family:
    """The plain family inside the wrappers that the recipe asks for."""
    family = Charged(plain) if recipe.on_end == "failure" else plain
    if recipe.real_plant:
        family = RealPlant(family, recipe)
    return revealed(family) if recipe.reveal_task else family


def family_for(algorithm: Algorithm[Any], family: Family) -> Family:
    """An oracle gets the family that reveals its tasks."""
    plan = algorithm.plan(Spec(*family.spaces, horizon=1))
    if not plan.told_task or family.reveals_task:
        return family
    return make_family(dataclasses.replace(recipe_of(family), reveal_task=True))


def _plain_family(recipe: Recipe) -> Family:
    env = recipe.env
    if isinstance(env, str) and env.startswith(META_WORLD_PREFIX):
        return extension("MetaWorldFamily")(recipe)
    if isinstance(env, str) and env.startswith(gymnax_env.PREFIX):
        return gymnax_env.gymnax_family(recipe)
    if isinstance(env, _BATCHED):
        return _batched_family(recipe, env)
    if hasattr(env, "step") and not isinstance(env, type):
        raise InputError(
            "Many copies of the environment are needed, so pass its class, or a function that "
            "makes one, as in qs.tasks(lambda: MyEnv())."
        )
    if not (isinstance(env, str) or callable(env)):
        raise InputError(f"{env!r} is not an environment's name, class or factory.")

    source = Source(env, recipe.label, recipe.import_path)
    _refuse_bare_equations(source, recipe)
    if (batched := _as_batched(source, recipe)) is not None:
        return batched
    blueprint = Blueprint(source, {}, setter=recipe.setter, reset_seed=recipe.reset_seed)
    return HostFamily(recipe, blueprint, recipe.horizon or source.declared_horizon)


def _refuse_bare_equations(source: Source, recipe: Recipe) -> None:
    given, name = {*recipe.env_args, *recipe.vary}, source.name.rpartition(":")[2]
    needed = [k for k, x in source.signature[0].items() if x.default is x.empty and k not in given]
    if is_control_system(source.creator):
        kind, equations = "a python-control system", f"    system = {name}\n"
    elif inspect.isfunction(source.creator) and len(needed) > 1 and _STATES & {*needed[:2]}:
        kind, arguments = "a derivative", ", ".join(_ARGUMENTS.get(x, "p") for x in needed)
        equations = (
            '    parameters = {"area": 1.0}\n    states = {"level": (0.5, 2.0)}\n\n'
            f"    def derivative(self, t, x, u, p):\n        return {name}({arguments})\n"
        )
    else:
        return
    raise InputError(
        f"{source.name} is {kind}, and not yet a simulator. Put it in a class, with your own names "
        "and ranges, and name that:\n\nclass Plant(qs.OdeEnv):\n"
        '    step_size, max_episode_steps = 1.0, 100\n    inputs = {"pump": (0.0, 1.0)}\n'
        f'    set_points = {{"level": (0.5, 2.0)}}\n{equations.rstrip()}'
    )


def require_known(recipe: Recipe) -> None:
    """Refuse a name that leads to no environment, without building one."""
    if not recipe.env.startswith((META_WORLD_PREFIX, gymnax_env.PREFIX)):
        Source(recipe.env, recipe.label, recipe.import_path)


def live_family(env: Any, trained: Recipe) -> HostFamily:
    """A family of one: the user's own live environment, as it stands."""
    recipe = Recipe(env, multi_agent=trained.multi_agent, discount_rate=trained.discount_rate)
    return HostFamily(recipe, Blueprint(lambda: env, {}, borrowed=True), trained.horizon)


def _batched_family(recipe: Recipe, env: CompiledEnv | MujocoEnv) -> Family:
    if isinstance(env, CompiledEnv):
        return CompiledFamily(recipe, env)
    # Other libraries use these names with other ranges and scales, so a run records the defaults.
    arguments = with_default_arguments(recipe.env, recipe.env_args)
    return MujocoFamily(dataclasses.replace(recipe, env_args=arguments), env)


def _as_batched(source: Source, recipe: Recipe) -> Family | None:
    """The family of a compiled, MuJoCo or vector environment. None for any other simulator."""
    if isinstance(source.creator, type):
        if issubclass(source.creator, VectorEnv):
            return VectorFamily(recipe, source)
        if not issubclass(source.creator, _BATCHED):
            return None
        source.check_arguments(recipe.env_args)
        if missing := sorted(getattr(source.creator, "__abstractmethods__", ())):
            raise InputError(f"{source.name} needs a method {missing[0]}. Define it.")
        with blamed_on(f"{source.name} failed while starting"):
            env = source(**recipe.env_args)
        return _batched_family(recipe, env)

    # Only calling a factory shows what it makes.
    named, rng, vector_args = source.signature[0], np.random.default_rng(0), dict[str, Any]()
    if "num_envs" in named:
        drawn = {key: x for key, x in recipe.vary.items() if key in named and x.kind != "scale"}
        vector_args = {"num_envs": 1} | {key: x.sample(rng) for key, x in drawn.items()}
    try:
        env = source(**vector_args | dict(recipe.env_args))
    except Exception:
        return None  # the factory may need a varied argument; HostFamily reports other errors
    if isinstance(env, _BATCHED):
        return _batched_family(recipe, source(**recipe.env_args) if vector_args else env)
    if hasattr(env, "close") and not is_kept(source, env):
        env.close()
    return VectorFamily(recipe, source) if isinstance(env, VectorEnv) else None


def tasks(
    env: Any,
    *,
    vary: Mapping[str, Distribution | str] | None = None,
    vary_ood: Mapping[str, Distribution | str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    horizon: int | None = None,
    reset_seed: int | None = None,
    setter: Callable[[Any, Mapping[str, Any]], None] | None = None,
    reveal_task: bool = False,
    multi_agent: Mode | None = None,
    discount_rate: float | None = None,
    conditions: str | os.PathLike[str] | None = None,
    on_failure: OnFailure = "stop",
    allow_no_effect: bool = False,
    hide_reward: bool = False,
    sensor_noise: float | Sequence[float] | Distribution | str | None = None,
    action_delay: int | Distribution | str | None = None,
    action_lag: float | Distribution | str | None = None,
    sensor_bias: float | Sequence[float] | Distribution | str | None = None,
    redraw_every: int | None = None,
    drift: int | None = None,
    on_end: OnEnd | None = None,
) -> TaskFamily:
    """A task family from a name, a class or a function that makes an environment.

    Each key of `vary` is a constructor argument, an attribute, a path inside either, or
    `reset.KEY`. `conditions` is a CSV file with a column for each key. With `setter`, the drawn
    values go to setter(env, values) instead. With `reveal_task`, observations are dicts of the
    environment's "observation" and the "task", whose values are vectors. With `hide_reward`,
    training uses the reward and the controller does without it.
    """
    given = dict(locals())  # each argument is the recipe's field of that name
    set_up_jax()
    given |= {name: dict(given[name] or {}) for name in ("env_args", "vary", "vary_ood")}
    given["conditions"] = read_conditions(conditions)
    return make_family(Recipe(**given).pinned())

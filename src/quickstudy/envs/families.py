"""Recognize an environment's kind, and make the task family that suits it."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from quickstudy.core.errors import InputError, blamed_on
from quickstudy.core.family import Family
from quickstudy.core.protocols import Algorithm
from quickstudy.core.types import Spec
from quickstudy.envs.adapters.compiled import gymnax_env
from quickstudy.envs.adapters.compiled.compiled_env import CompiledEnv
from quickstudy.envs.adapters.compiled.family import CompiledFamily
from quickstudy.envs.adapters.host.family import HostFamily
from quickstudy.envs.adapters.host.instance import Blueprint
from quickstudy.envs.adapters.host.sources import Source, is_kept
from quickstudy.envs.adapters.meta_world import goals as meta_world
from quickstudy.envs.adapters.meta_world.family import MetaWorldFamily
from quickstudy.envs.adapters.mujoco.family import MujocoFamily
from quickstudy.envs.adapters.mujoco.mujoco_env import MujocoEnv
from quickstudy.envs.adapters.vector.family import VectorFamily
from quickstudy.envs.charged import Charged
from quickstudy.envs.names import with_default_arguments
from quickstudy.envs.real_plant.family import RealPlant
from quickstudy.envs.revealed import revealed
from quickstudy.envs.tasks.recipe import Recipe, recipe_of

_BATCHED = (CompiledEnv, MujocoEnv)


def make_family(recipe: Recipe) -> Family:
    family = _plain_family(recipe)
    if not (family.backend == "host" and family.has_keys):  # only a user's own simulator has these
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
    if isinstance(env, str) and env.startswith(meta_world.PREFIX):
        return MetaWorldFamily(recipe)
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
    if (batched := _as_batched(source, recipe)) is not None:
        return batched
    blueprint = Blueprint(source, {}, setter=recipe.setter, reset_seed=recipe.reset_seed)
    return HostFamily(recipe, blueprint, recipe.horizon or source.declared_horizon)


def require_known(recipe: Recipe) -> None:
    """Refuse a name that leads to no environment, without building one."""
    if not recipe.env.startswith((meta_world.PREFIX, gymnax_env.PREFIX)):
        Source(recipe.env, recipe.label, recipe.import_path)


def live_family(env: Any, trained: Recipe) -> HostFamily:
    """A family of one: the user's own live environment, as it stands."""
    recipe = Recipe(env, multi_agent=trained.multi_agent, discount_rate=trained.discount_rate)
    return HostFamily(recipe, Blueprint(lambda: env, {}, borrowed=True), trained.horizon)


def _batched_family(recipe: Recipe, env: CompiledEnv | MujocoEnv) -> Family:
    if isinstance(env, CompiledEnv):
        return CompiledFamily(recipe, env)
    # The same names mean other ranges and scales elsewhere, so a run records ours.
    arguments = with_default_arguments(recipe.env, recipe.env_args)
    return MujocoFamily(dataclasses.replace(recipe, env_args=arguments), env)


def _as_batched(source: Source, recipe: Recipe) -> Family | None:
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
    named, rng, for_lanes = source.signature[0], np.random.default_rng(0), dict[str, Any]()
    if "num_envs" in named:
        drawn = {key: x for key, x in recipe.vary.items() if key in named and x.kind != "scale"}
        for_lanes = {"num_envs": 1} | {key: x.sample(rng) for key, x in drawn.items()}
    try:
        env = source(**for_lanes | dict(recipe.env_args))
    except Exception:
        return None  # it may need a varied argument; if not, the host family reports the error
    if isinstance(env, _BATCHED):
        return _batched_family(recipe, source(**recipe.env_args) if for_lanes else env)
    if hasattr(env, "close") and not is_kept(source, env):
        env.close()
    return VectorFamily(recipe, source) if isinstance(env, VectorEnv) else None

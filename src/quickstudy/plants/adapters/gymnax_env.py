"""gymnax's environments on the compiled back end. A task overrides some of their parameters."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.core.errors import InputError, import_extra, install_line, suggestion
from quickstudy.core.spaces import describe_space, without_bounds
from quickstudy.core.tasks import Task
from quickstudy.plants.adapters.compiled import CompiledEnv, CompiledFamily
from quickstudy.plants.recipe import Recipe

PREFIX = "gymnax/"

_STEP_LIMIT = "max_steps_in_episode"
# Parameters that gymnax derives from others, but does not recompute when those change.
_DERIVED = {
    "CartPole": {
        "total_mass": lambda params: params.masscart + params.masspole,
        "polemass_length": lambda params: params.masspole * params.length,
    }
}


class _GymnaxEnv(CompiledEnv):
    def __init__(self, env: Any, params: Any, given: Collection[str]) -> None:
        self.env, self.params = env, params
        self.derived = [name for name in _DERIVED.get(type(env).__name__, ()) if name not in given]
        self.observation_space = env.observation_space(params)
        self.action_space = env.action_space(params)
        self.horizon = int(getattr(params, _STEP_LIMIT))

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {}

    def reset(self, task: Task, key: PRNGKeyArray) -> tuple[Any, Any]:
        obs, state = self.env.reset_env(key, self._params(task))
        return state, obs

    def step(
        self, task: Task, state: Any, action: Array, key: PRNGKeyArray
    ) -> tuple[Any, Any, Float[Array, ""], Bool[Array, ""], dict[str, Array]]:
        # Unlike `step`, this neither resets nor applies the time limit. The sampler does both.
        obs, state, *rest = self.env.step_env(key, state, action, self._params(task))
        return state, obs, *rest

    def _params(self, task: Task) -> Any:
        params, formulas = self.params.replace(**task), _DERIVED.get(type(self.env).__name__, {})
        return params.replace(**{x: formulas[x](params) for x in self.derived if x not in task})


def gymnax_family(recipe: Recipe) -> CompiledFamily:
    env, params = _make(recipe.env, recipe.env_args)
    defaults = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    varied = {**recipe.vary_ood, **recipe.vary}
    if _STEP_LIMIT in varied:
        raise InputError(
            f"All tasks share one step limit. Set it with --horizon, not {_STEP_LIMIT}."
        )
    numbers = {k: x for k, x in defaults.items() if np.asarray(x).dtype.kind in "biuf"}
    del numbers[_STEP_LIMIT]
    family = CompiledFamily(recipe, _GymnaxEnv(env, params, recipe.env_args), numbers)

    rng = np.random.default_rng(0)
    for key, distribution in (*family.variation.usual.items(), *family.variation.ood.items()):
        for _ in range(8):
            value = _checked(recipe.env, params, key, distribution.sample(rng))
            changed = params.replace(**{key: value})
            if _spaces(env, changed) != _spaces(env, params):
                raise InputError(
                    f"All tasks must share their spaces, but varying {key} changes "
                    f"{recipe.label}'s. Keep it fixed."
                )
    return family


def _spaces(env: Any, params: Any) -> tuple[Any, Any]:
    observation = without_bounds(describe_space(env.observation_space(params)))
    return observation, describe_space(env.action_space(params))


def _make(name: str, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """Each argument is one of the environment's parameters, or else its constructor's."""
    gymnax = import_extra("gymnax", "gymnax", f"{name} needs gymnax")
    if not hasattr(gymnax.environments.environment.Environment, "is_truncated"):
        install = install_line("gymnax")
        raise InputError(f"This gymnax cannot tell a time limit from an ending. {install}")
    known = [PREFIX + each for each in gymnax.registered_envs]
    if name not in known:
        offer = suggestion(name, known) or f" There are: {', '.join(known)}."
        raise InputError(f"There is no environment {name!r}.{offer}")

    try:
        env, params = gymnax.make(name.removeprefix(PREFIX))
        fields = [field.name for field in dataclasses.fields(params)]
        names = [*fields, *inspect.signature(type(env)).parameters]
        for key in sorted(arguments.keys() - set(names)):
            raise InputError(
                f"{name} takes no argument {key!r}.{suggestion(key, names)} "
                f"It takes: {', '.join(names)}."
            )
        if built_with := {key: x for key, x in arguments.items() if key not in fields}:
            env, params = gymnax.make(name.removeprefix(PREFIX), **built_with)
        values = {k: _checked(name, params, k, x) for k, x in arguments.items() if k in fields}
        params = params.replace(**values)
        jax.eval_shape(lambda key: env.reset_env(key, params), jax.random.key(0))
    except InputError:
        raise
    except (OSError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"Cannot make {name}: {error}. Check each --env-arg.") from error
    return env, params


def _checked(name: str, params: Any, key: str, value: Any) -> Any:
    """Check a value's shape. A count must be whole, since gymnax compares some for equality."""
    array, shape = np.asarray(value), np.shape(getattr(params, key))
    if array.dtype.kind not in "biuf" or array.shape != shape:
        wanted = f"numbers of shape {shape}" if shape else "a number"
        raise InputError(f"{name}'s {key} must be {wanted}, not {value!r}.")
    is_count = params.__dataclass_fields__[key].type in (int, bool)
    if is_count and (array % 1).any():
        raise InputError(
            f"{name}'s {key} must be a whole number, not {value}. To vary it, use choice(...)."
        )
    return array if array.ndim else value

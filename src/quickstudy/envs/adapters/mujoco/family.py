"""A task family made from a batched MuJoCo environment."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, blamed_on
from quickstudy.core.options import checked_value
from quickstudy.core.spaces import Box
from quickstudy.envs.adapters.mujoco.mujoco_env import MujocoEnv, import_mujoco
from quickstudy.envs.adapters.mujoco.simulations import FACTORS, MujocoSimulations
from quickstudy.envs.random_play import worst_reward
from quickstudy.envs.tasks.field_tasks import FieldTasks
from quickstudy.envs.tasks.recipe import Recipe


class MujocoFamily(FieldTasks):
    """Beside the environment's own fields, a task may hold factors on the model's dynamics."""

    backend = "native"
    env: MujocoEnv
    _worst_reward: float | None = None

    def __init__(self, recipe: Recipe, env: MujocoEnv) -> None:
        self.env, self.model = env, _load_model(recipe.label, env)
        super().__init__(recipe, env, dict.fromkeys(FACTORS, 1.0))
        for key in FACTORS.keys() & self.own_fields.keys():
            self._field(key, self.own_fields[key])
        horizon = checked_value("horizon", recipe.horizon or env.horizon, int, at_least=1)

        probe = self.open_batch(num_envs=2, threads=1)
        probe.assign([self.own_fields] * 2)
        size = probe.reset(np.arange(2), np.zeros(2, np.uint64)).shape[1]
        observation = Box((size,), (-np.inf,), (np.inf,), "float32")
        self.spaces = observation, _action_space(self.model, env.action_scale)
        self.known_horizon = horizon

    def open_batch(self, num_envs: int, threads: int) -> MujocoSimulations:
        reset_seed = self.recipe.reset_seed
        return MujocoSimulations(self.name, self.env, self.model, num_envs, threads, reset_seed)

    def worst_reward(self) -> float:
        if self._worst_reward is None:  # most runs never diverge, and so never ask
            self._worst_reward = worst_reward(self)
        return self._worst_reward

    def _field(self, key: str, value: Any) -> np.ndarray:
        array = super()._field(key, value)
        lowest: Mapping[str, Any] = {"above": 0} if key == "mass" else {"at_least": 0}
        if key in FACTORS:
            subject = f"As a factor on the model's own value, {key}"
            checked_value(subject, array.tolist(), float, **lowest)
        return array


def _load_model(name: str, env: MujocoEnv) -> Any:
    mujoco = import_mujoco(name)
    if not isinstance(getattr(env, "model_file", None), str | os.PathLike):
        raise InputError(f"{name} needs a model_file attribute: the path of its MJCF file.")
    checked_value(f"{name}'s frame_skip", env.frame_skip, int, at_least=1)
    checked_value(f"{name}'s action_scale", env.action_scale, float, above=0)

    path = _folder_of(env) / Path(env.model_file).expanduser()
    if not path.is_file():
        raise InputError(f"{name}'s model_file {path} does not exist.")
    if path.suffix not in (".xml", ".urdf"):
        raise InputError(f"MuJoCo reads MJCF only from a name that ends in .xml. Rename {path}.")
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        with blamed_on(f"{name}.edit_model failed"):
            env.edit_model(spec)
        # Gymnasium's cheetah sets this, and the compiler would warn that it is deprecated.
        total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
        model = spec.compile()
    except ValueError as error:
        raise InputError(f"MuJoCo cannot load {path}: {' '.join(str(error).split())}") from error
    if total_mass > 0:
        mujoco.mj_setTotalmass(model, total_mass)
        mujoco.mj_setConst(model, mujoco.MjData(model))
    if not model.nu:
        raise InputError(f"{path} has no actuator, so there is no action to take. Add one.")
    for noise, size in (("position_noise", model.nq), ("velocity_noise", model.nv)):
        if np.shape(getattr(env, noise)) not in ((), (size,)):
            raise InputError(f"{name}'s {noise} must be one number, or {size}.")
    return model


def _folder_of(env: MujocoEnv) -> Path:
    owner = next((cls for cls in type(env).__mro__ if "model_file" in vars(cls)), type(env))
    try:
        return Path(inspect.getfile(owner)).parent
    except (OSError, TypeError):  # defined in a REPL
        return Path()


def _action_space(model: Any, scale: float) -> Box:
    """A policy's ±1 spans a bounded space. For any other scale, the simulations do the mapping."""
    bounded = model.actuator_ctrllimited.astype(bool) & (scale == 1)
    low, high = np.where(bounded[:, None], model.actuator_ctrlrange, [-np.inf, np.inf]).T
    return Box((model.nu,), tuple(low.tolist()), tuple(high.tolist()), "float32")

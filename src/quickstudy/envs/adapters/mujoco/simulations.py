"""Many simulations of one model, which MuJoCo's own threads step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, raised_by_user_code
from quickstudy.core.keyed_noise import keyed_normal, keyed_uniform
from quickstudy.core.types import BatchStep, Task
from quickstudy.envs.adapters.mujoco.mujoco_env import (
    MujocoEnv,
    batch_module,
    import_mujoco,
    model_field,
)

# The fields of the model that each factor of a task multiplies.
FACTORS = {
    "mass": ("body_mass", "body_inertia"),
    "friction": ("geom_friction", "pair_friction"),
    "damping": ("dof_damping",),
    "gravity": ("opt.gravity",),
}

# MuJoCo flags a state only past 1e10, and only when the next step begins.
_LARGEST_STATE = 1e6


class MujocoSimulations:
    def __init__(
        self,
        name: str,
        env: MujocoEnv,
        model: Any,
        num_envs: int,
        threads: int,
        reset_seed: int | None,
    ) -> None:
        self._mujoco = mujoco = import_mujoco(name)
        self._name, self._env, self._model, self._reset_seed = name, env, model, reset_seed
        try:
            self._data = batch_module().Batch(model, num_envs, threads)
        except ValueError as error:
            raise InputError(f"MuJoCo cannot batch {name}'s model. Change it: {error}") from error
        self._frame_skip = int(env.frame_skip)
        self._failure = batch_module().SimulationError
        self.state = [self._data.state]
        self._qpos, self._qvel, self._ctrl = map(self._data.bind, ("qpos", "qvel", "ctrl"))
        self._seconds = env.frame_skip * model.opt.timestep
        self._scaled: set[str] = set()
        self._task: Task = {}

        limited = model.actuator_ctrllimited.astype(bool)
        low, high = np.where(limited[:, None], model.actuator_ctrlrange, [-1, 1]).T
        self._centre, self._half_range = (low + high) / 2, (high - low) / 2
        self._limit = np.where(limited, 1, np.inf)
        kinds = mujoco.mjtWarning
        bad = (kinds.mjWARN_BADQPOS, kinds.mjWARN_BADQVEL, kinds.mjWARN_BADQACC)
        full = (kinds.mjWARN_CONTACTFULL, kinds.mjWARN_CNSTRFULL)  # it then drops contacts
        self._bad_warnings = [kind.value for kind in (*bad, *full)]

    def assign(self, tasks: Sequence[Task]) -> None:
        self._task = {key: np.array([task[key] for task in tasks]) for key in tasks[0]}
        self._scaled |= FACTORS.keys() & self._task.keys()
        for key in self._scaled:  # also those of earlier tasks, which go back to 1
            factors = self._task.get(key, np.ones(len(tasks)))
            for field in FACTORS[key]:
                if (usual := model_field(self._model, field)).size:
                    self._data.expand(field)[:] = np.multiply.outer(factors, usual)
        if self._scaled:
            self._data.set_const()
        # A derived field is filled in only once it has been asked for, and is zero until then.
        self._data.forward(np.zeros(1, np.int32))
        with np.errstate(all="ignore"):
            self._ask_environment(np.zeros_like(self._qpos))

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        if self._reset_seed is not None:
            seeds = np.full_like(seeds, self._reset_seed)
        env, model = self._env, self._model
        self._data.reset(env_ids, stage=self._mujoco.mjtStage.mjSTAGE_NONE.value)
        self._qpos[env_ids] += env.position_noise * (2 * keyed_uniform(seeds, model.nq) - 1)
        self._qvel[env_ids] += env.velocity_noise * keyed_normal(~seeds, model.nv)
        self._data.forward(env_ids)
        return self._call(env.observe, 2)

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        if (scale := self._env.action_scale) != 1:
            actions = np.clip(actions / scale, -self._limit, self._limit)
            actions = self._centre + self._half_range * actions
        self._ctrl[:] = actions
        self._before, self._failed = self._qpos.copy(), []
        try:
            self._data.step(env_ids, self._frame_skip)
        except self._failure as error:
            self._failed = error.ids

    def outcome(self) -> BatchStep:
        diverged = np.zeros(self._data.nsim, bool)
        diverged[self._failed] = True
        # On a bad number the engine resets to a plausible state, and only its counters tell.
        if self._data.warning.any():
            diverged |= self._data.warning[:, self._bad_warnings, 1].any(axis=1)
        for values in (self._qpos, self._qvel):
            if not (sizes := np.abs(values)).max() < _LARGEST_STATE:
                diverged |= ~(sizes.max(axis=1) < _LARGEST_STATE)
        with np.errstate(all="ignore"):
            return BatchStep(
                *self._ask_environment((self._qpos - self._before) / self._seconds), diverged
            )

    def _ask_environment(self, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        env, task = self._env, self._task
        return (
            self._call(env.observe, 2),
            self._call(env.reward, 1, task, velocity),
            self._call(env.terminated, 1, task),
        )

    def _call(self, method: Callable[..., Any], axes: int, *arguments: Any) -> np.ndarray:
        try:
            result = np.asarray(method(*arguments[:1], self._data, *arguments[1:]))
        except Exception as error:
            raise raised_by_user_code(f"{self._name}.{method.__name__} failed", error) from error
        if result.ndim != axes or len(result) != self._data.nsim:
            each = "a row" if axes == 2 else "one value"
            raise InputError(
                f"{self._name}.{method.__name__} must give {each} for each of the "
                f"{self._data.nsim} simulations, not shape {result.shape}."
            )
        return result

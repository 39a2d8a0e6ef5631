"""Many simulations of one MuJoCo model, which MuJoCo's own threads step.

A user derives from `MujocoEnv`. `MujocoFamily` draws its tasks, and `MujocoSimulations` runs them.
"""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, blamed_on, import_extra, raised_by_user_code
from quickstudy.core.options import checked_value
from quickstudy.core.randomness import keyed_normal, keyed_uniform
from quickstudy.core.spaces import Box
from quickstudy.core.tasks import Task
from quickstudy.core.types import BatchStep, Split
from quickstudy.plants.adapters.field_tasks import FieldTasks
from quickstudy.plants.recipe import Recipe
from quickstudy.plants.recording import worst_reward

# The fields of the model that each factor of a task multiplies.
FACTORS = {
    "mass": ("body_mass", "body_inertia"),
    "friction": ("geom_friction", "pair_friction"),
    "damping": ("dof_damping",),
    "gravity": ("opt.gravity",),
}
_LARGEST_STATE = 1e6  # MuJoCo flags a state only past 1e10, and only when the next step begins


class MujocoEnv(ABC):
    """A task family on one MuJoCo model, written for many simulations at once.

    Every array has a leading axis of simulations: those of `data`, which is a
    `mujoco.batch.Batch`, and the values of `task`. Actions are the actuators' controls.
    """

    model_file: str | os.PathLike[str]  # MJCF; a relative path starts at the class's own file
    horizon: int = 100
    frame_skip: int = 5
    position_noise: float = 0.0  # uniform, on each coordinate at a reset
    velocity_noise: float = 0.0  # normal
    action_scale: float = 1.0  # the size of a policy's output that gives full control

    def edit_model(self, spec: Any) -> None:  # noqa: B027, optional
        """Change the `mujoco.MjSpec` before it is compiled."""

    def sample_task(self, rng: np.random.Generator) -> Task:
        """A dict of numbers and NumPy arrays, with the same shapes every time."""
        return {}

    def task_sets(self) -> Mapping[Split, Sequence[Task]]:
        """Fixed tasks for some splits. The other splits draw from `sample_task`."""
        return {}

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos, data.qvel], axis=1)

    @abstractmethod
    def reward(self, task: Task, data: Any, velocity: np.ndarray) -> np.ndarray:
        """After a step. `velocity` is the change of `qpos` over it, per second."""

    def terminated(self, task: Task, data: Any) -> np.ndarray:
        return np.zeros(data.nsim, bool)


def import_mujoco(name: str) -> Any:
    return import_extra("mujoco", "mujoco", f"{name} needs MuJoCo")


def batch_module() -> Any:
    """`mujoco.batch`, or our substitute for older versions, such as the one Meta-World pins."""
    try:
        return import_module("mujoco.batch")
    except ModuleNotFoundError:
        return import_module("quickstudy.plants.adapters.plain_batch")


def model_field(model: Any, name: str) -> np.ndarray:
    return getattr(model.opt if name.startswith("opt.") else model, name.removeprefix("opt."))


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
        full = (kinds.mjWARN_CONTACTFULL, kinds.mjWARN_CNSTRFULL)  # contacts were dropped
        self._bad_warnings = [kind.value for kind in (*bad, *full)]

    def assign(self, tasks: Sequence[Task]) -> None:
        self._task = {key: np.array([task[key] for task in tasks]) for key in tasks[0]}
        self._scaled |= FACTORS.keys() & self._task.keys()
        for key in self._scaled:  # the factors of earlier tasks too, which go back to 1
            factors = self._task.get(key, np.ones(len(tasks)))
            for field in FACTORS[key]:
                if (usual := model_field(self._model, field)).size:
                    self._data.expand(field)[:] = np.multiply.outer(factors, usual)
        if self._scaled:
            self._data.set_const()
        # The batch fills in only the derived fields that have been read, so read them once now.
        self._data.forward(np.zeros(1, np.int32))
        with np.errstate(all="ignore"):
            self._evaluate(np.zeros_like(self._qpos))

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
        # On a bad number MuJoCo resets to a plausible state, which only its warning counts show.
        if self._data.warning.any():
            diverged |= self._data.warning[:, self._bad_warnings, 1].any(axis=1)
        for values in (self._qpos, self._qvel):
            if not (sizes := np.abs(values)).max() < _LARGEST_STATE:
                diverged |= ~(sizes.max(axis=1) < _LARGEST_STATE)
        with np.errstate(all="ignore"):
            velocity = (self._qpos - self._before) / self._seconds
            return BatchStep(*self._evaluate(velocity), diverged)

    def _evaluate(self, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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

"""The class that a batched MuJoCo environment derives from."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from quickstudy.core.errors import import_extra
from quickstudy.core.types import Split, Task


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
    """Meta-World pins a MuJoCo that has none of its own."""
    try:
        return import_module("mujoco.batch")
    except ModuleNotFoundError:
        return import_module("quickstudy.envs.adapters.mujoco.plain_batch")


def model_field(model: Any, name: str) -> np.ndarray:
    return getattr(model.opt if name.startswith("opt.") else model, name.removeprefix("opt."))

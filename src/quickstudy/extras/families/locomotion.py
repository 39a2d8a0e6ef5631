"""Gymnasium's cheetah and ant, with the tasks of the MAML paper as pytorch-maml-rl defines them."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from quickstudy.core.options import checked_value
from quickstudy.core.tasks import Task
from quickstudy.plants.adapters.mujoco import MujocoEnv, import_mujoco

_MODELS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"


class Actuated(MujocoEnv):
    """A built-in MuJoCo family, whose `action_scale` is an --env-arg."""

    def __init__(self, action_scale: float = 1.0) -> None:
        self.action_scale = action_scale


class Cheetah(Actuated):
    """Runs forward. Subclasses override `progress`, the reward for speed."""

    model_file = _MODELS / "half_cheetah.xml"
    position_noise = velocity_noise = 0.1

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[:, 1:], data.qvel, data.xpos[:, 1]], axis=1)

    def reward(self, task: Task, data: Any, velocity: np.ndarray) -> np.ndarray:
        return self.progress(task, velocity[:, 0]) - 0.05 * _squared(data.ctrl)

    def progress(self, task: Task, speed: np.ndarray) -> np.ndarray:
        return speed


class CheetahDir(Cheetah):
    def sample_task(self, rng: np.random.Generator) -> Task:
        return _direction(rng)

    def progress(self, task: Task, speed: np.ndarray) -> np.ndarray:
        return task["direction"] * speed


class CheetahVel(Cheetah):
    def __init__(self, action_scale: float = 1.0, max_speed: float = 2.0) -> None:
        super().__init__(action_scale)
        self.max_speed = checked_value("--env-arg max_speed", max_speed, float, above=0)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"velocity": rng.uniform(0, self.max_speed)}

    def progress(self, task: Task, speed: np.ndarray) -> np.ndarray:
        return -np.abs(speed - task["velocity"])


class Ant(Actuated):
    """Runs along x, and must not fall or jump. Subclasses override `progress`."""

    model_file = _MODELS / "ant.xml"
    position_noise = velocity_noise = 0.1

    def edit_model(self, spec: Any) -> None:
        # MuJoCo works out the contact forces on bodies only if a sensor needs them.
        mujoco = import_mujoco("ant")
        spec.body("torso").add_site(name="centre")
        kinds = {"type": mujoco.mjtSensor.mjSENS_FORCE, "objtype": mujoco.mjtObj.mjOBJ_SITE}
        spec.add_sensor(objname="centre", **kinds)

    def observe(self, data: Any) -> np.ndarray:
        parts = [data.qpos, data.qvel, _contact_forces(data), data.xmat[:, 1], data.xpos[:, 1]]
        return np.concatenate(parts, axis=1)

    def reward(self, task: Task, data: Any, velocity: np.ndarray) -> np.ndarray:
        costs = 0.005 * _squared(data.ctrl) + 0.0005 * _squared(_contact_forces(data))
        return self.progress(task, data.qpos[:, :2], velocity[:, 0]) + 0.05 - costs

    def terminated(self, task: Task, data: Any) -> np.ndarray:
        return (data.qpos[:, 2] < 0.2) | (data.qpos[:, 2] > 1.0)

    def progress(self, task: Task, position: np.ndarray, speed: np.ndarray) -> np.ndarray:
        return speed


class AntDir(Ant):
    def sample_task(self, rng: np.random.Generator) -> Task:
        return _direction(rng)

    def progress(self, task: Task, position: np.ndarray, speed: np.ndarray) -> np.ndarray:
        return task["direction"] * speed


class AntVel(Ant):
    def __init__(self, action_scale: float = 1.0, max_speed: float = 3.0) -> None:
        super().__init__(action_scale)
        self.max_speed = checked_value("--env-arg max_speed", max_speed, float, above=0)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"velocity": rng.uniform(0, self.max_speed)}

    def progress(self, task: Task, position: np.ndarray, speed: np.ndarray) -> np.ndarray:
        return 1 - np.abs(
            speed - task["velocity"]
        )  # the offset keeps an early fall from paying off


class AntPos(Ant):
    def __init__(self, action_scale: float = 1.0, max_distance: float = 3.0) -> None:
        super().__init__(action_scale)
        self.max_distance = checked_value("--env-arg max_distance", max_distance, float, above=0)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"goal": rng.uniform(-self.max_distance, self.max_distance, size=2)}

    def progress(self, task: Task, position: np.ndarray, speed: np.ndarray) -> np.ndarray:
        return 4 - np.abs(position - task["goal"]).sum(axis=1)


def _direction(rng: np.random.Generator) -> Task:
    return {"direction": 2.0 * rng.integers(2) - 1}


def _contact_forces(data: Any) -> np.ndarray:
    return np.clip(data.cfrc_ext, -1, 1).reshape(data.nsim, -1)


def _squared(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)

"""TESP's tasks (Lan et al. 2019): bring a body to a hidden goal, from fixed sets of goals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.tasks import Task
from quickstudy.core.types import Split
from quickstudy.extras.families.locomotion import Actuated, Ant
from quickstudy.extras.families.navigation import goal_sets
from quickstudy.plants.adapters.mujoco import import_mujoco

_NEAR, _FAR = (0.2, 1.1), (1.1, 1.5)
_REACH = 1.6


class _Reaching(Actuated):
    horizon = 200
    tolerance: float
    spacing = 0.1

    def sample_task(self, rng: np.random.Generator) -> Task:
        goals = self.task_sets()["train"]
        return goals[int(rng.integers(len(goals)))]

    def task_sets(self) -> Mapping[Split, Sequence[Task]]:
        return goal_sets(_NEAR, _FAR, self.spacing)

    def reward(self, task: Task, data: Any, velocity: np.ndarray) -> np.ndarray:
        return -self._distance(task, data) - 0.0005 * np.square(data.ctrl).sum(axis=1)

    def terminated(self, task: Task, data: Any) -> np.ndarray:
        return self._distance(task, data) < self.tolerance

    def position(self, data: Any) -> np.ndarray:
        return data.qpos[:, :2]

    def _distance(self, task: Task, data: Any) -> np.ndarray:
        return np.linalg.norm(self.position(data) - task["goal"], axis=1)


class Reacher2(_Reaching):
    """A planar arm, long enough for the farthest goal."""

    model_file = "arm.xml"
    links, tolerance = 2, 0.06

    def edit_model(self, spec: Any) -> None:
        mujoco, body, length = import_mujoco("reacher"), spec.worldbody, _REACH / self.links
        for link in range(self.links):
            body = body.add_body(pos=[length if link else 0, 0, 0])
            body.add_joint(name=f"joint{link}")
            body.add_geom(fromto=[0, 0, 0, length, 0, 0])
            spec.add_actuator(target=f"joint{link}", trntype=mujoco.mjtTrn.mjTRN_JOINT)
        body.add_site(name="tip", pos=[length, 0, 0])

    def observe(self, data: Any) -> np.ndarray:
        parts = [np.cos(data.qpos), np.sin(data.qpos), data.qvel, self.position(data)]
        return np.concatenate(parts, axis=1)

    def position(self, data: Any) -> np.ndarray:
        # From the angles: the engine's own positions lag the state by a substep.
        headings = np.exp(1j * np.cumsum(data.qpos, axis=1))
        tip = _REACH * headings.mean(axis=1)
        return np.stack([tip.real, tip.imag], axis=1)


class Reacher4(Reacher2):
    links, tolerance, spacing = 4, 0.11, 0.11


class Wheeled(_Reaching):
    """Two driven wheels, which steer by turning at different speeds."""

    model_file = "wheeled.xml"
    tolerance = 0.02

    def observe(self, data: Any) -> np.ndarray:
        heading = data.qpos[:, 3:4]
        parts = [data.qpos[:, :2], np.cos(heading), np.sin(heading), data.qvel]
        return np.concatenate(parts, axis=1)


class AntGoal(_Reaching):
    """Gymnasium's ant. A fall does not end the episode, or falling would avoid the step costs."""

    model_file = Ant.model_file
    tolerance = 0.03

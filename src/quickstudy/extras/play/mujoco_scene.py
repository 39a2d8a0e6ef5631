"""MuJoCo's renderer: a scene of a batched family, and the search for an OpenGL that works."""

import copy
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.tasks import Task, describe_task
from quickstudy.extras.play.scene import PANEL_SIDE
from quickstudy.plants.adapters.mujoco import MujocoFamily, import_mujoco

_ENV_IDS = np.zeros(1, np.int32)
_UNCOLOURED = (0.5, 0.5, 0.5, 1.0)  # MuJoCo's default, in which a body and its floor look alike
_BODY_COLOUR, _FLOOR_COLOUR = (0.2, 0.45, 0.9, 1.0), (1.0, 1.0, 1.0, 1.0)
_GOAL_COLOUR = (0.1, 0.9, 0.35, 1.0)

GL_VARIABLE = "MUJOCO_GL"

_PROBE_SECONDS = 60
_PROBE = """
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
with mujoco.Renderer(model, 8, 8) as renderer:
    renderer.update_scene(mujoco.MjData(model))
    renderer.render()
"""


class MujocoScene:
    """A task with a goal is seen from above, and any other by the model's camera named "track"."""

    def __init__(self, family: MujocoFamily, task: Task) -> None:
        self._mujoco = mujoco = import_mujoco(family.name)
        self._family, self._task = family, task
        self._simulations = family.open_batch(num_envs=1, threads=1)
        self._simulations.assign([task])
        self._model = model = copy.copy(family.model)
        model.vis.global_.offwidth = model.vis.global_.offheight = PANEL_SIDE
        model.vis.headlight.ambient[:] = 0.4
        plain = (model.geom_rgba == _UNCOLOURED).all(axis=1) & (model.geom_matid < 0)
        is_floor = model.geom_type[plain, None] == mujoco.mjtGeom.mjGEOM_PLANE.value
        model.geom_rgba[plain] = np.where(is_floor, _FLOOR_COLOUR, _BODY_COLOUR)
        self._data = mujoco.MjData(model)
        self._renderer: Any = None

        goal = np.asarray(task.get("goal", ()), float)
        self._goal = np.append(goal, 0)[:3] if goal.shape in ((2,), (3,)) else None
        self._camera: Any = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        self._radius = model.stat.extent
        if self._goal is not None:  # the model's own extent may be mostly floor
            mujoco.mj_forward(model, self._data)
            spans = np.linalg.norm(self._data.geom_xpos, axis=1) + model.geom_rbound
            self._radius = float(max([np.linalg.norm(goal), *spans])) or self._radius
        if self._camera < 0 or self._goal is not None:
            self._camera = mujoco.MjvCamera()
            self._camera.lookat[:] = model.stat.center * (self._goal is None)
            self._camera.distance, self._camera.elevation = 3.5 * self._radius, -55
            model.vis.map.zfar = max(model.vis.map.zfar, 20 * self._radius / model.stat.extent)

    def reset(self, seed: int) -> Any:
        return self._simulations.reset(_ENV_IDS, np.array([seed], np.uint64))[0]

    def step(self, action: Any) -> tuple[Any, float, bool]:
        self._simulations.advance(_ENV_IDS, action[None])
        obs, reward, terminated, diverged = (x[0] for x in self._simulations.outcome()[:4])
        if diverged:
            raise RunError(
                f"{self._family.name}'s physics diverged on {describe_task(self._task)}. Try "
                "another --seed, or lower the model's timestep."
            )
        return obs, float(reward), bool(terminated)

    def draw(self) -> np.ndarray:
        mujoco, model, data = self._mujoco, self._model, self._data
        if self._renderer is None:
            self._renderer = mujoco.Renderer(model, PANEL_SIDE, PANEL_SIDE)
        state = self._simulations.state[0][0]
        mujoco.mj_setState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        mujoco.mj_forward(model, data)
        self._renderer.update_scene(data, self._camera)
        # Shadows and reflections take most of a software renderer's time.
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._renderer.scene.flags[effect] = False
        shapes, radius = mujoco.mjtGeom, self._radius
        if self._goal is not None:
            self._add(shapes.mjGEOM_SPHERE, [0.05 * radius] * 3, self._goal, _GOAL_COLOUR)
        if shapes.mjGEOM_PLANE.value not in model.geom_type:
            below = model.stat.center - [0, 0, 2 * model.stat.extent]
            self._add(shapes.mjGEOM_BOX, [10 * radius, 10 * radius, 1e-3], below, _FLOOR_COLOUR)
        return self._renderer.render()

    def fps(self) -> float:
        return 1 / (self._family.env.frame_skip * self._model.opt.timestep)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()

    def _add(self, shape: Any, size: Any, place: Any, colour: Any) -> None:
        scene, upright = self._renderer.scene, np.eye(3).ravel()
        if scene.ngeom < scene.maxgeom:
            geom, rgba = scene.geoms[scene.ngeom], np.array(colour, np.float32)
            self._mujoco.mjv_initGeom(geom, shape, np.array(size), place, upright, rgba)
            geom.specular = 0
            scene.ngeom += 1


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def working_backend() -> str | None:
    """The first value of MUJOCO_GL that draws. MuJoCo reads it once, as it is imported, and a
    failed attempt can abort, so each attempt has a process of its own."""
    candidates = [os.environ.get(GL_VARIABLE, "")]
    if candidates == [""] and sys.platform == "linux":
        candidates = ["glfw"] * has_display() + ["egl", "osmesa"]
    command = [sys.executable, "-P", "-c", _PROBE]
    for backend in candidates:
        environment = os.environ | {GL_VARIABLE: backend}
        with suppress(subprocess.SubprocessError):
            subprocess.run(
                command, env=environment, capture_output=True, timeout=_PROBE_SECONDS, check=True
            )
            return backend
    return None


def no_opengl(name: str) -> InputError:
    fix = "Install the graphics driver, and run it from a desktop."
    if sys.platform == "linux":
        fix = "Install Mesa's software renderer: apt install libosmesa6, or the like."
    if chosen := os.environ.get(GL_VARIABLE):
        fix = f"{fix} {GL_VARIABLE} is set to {chosen}; unset it, and play tries each way there is."
    return InputError(f"Drawing {name} needs OpenGL, and MuJoCo could not start it. {fix}")

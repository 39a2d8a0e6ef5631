"""Find a way for MuJoCo to draw. A failed attempt can abort, so each has a process of its own."""

import os
import subprocess
import sys
from contextlib import suppress

from quickstudy.core.errors import InputError

VARIABLE = "MUJOCO_GL"

_PROBE_SECONDS = 60
_PROBE = """
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
with mujoco.Renderer(model, 8, 8) as renderer:
    renderer.update_scene(mujoco.MjData(model))
    renderer.render()
"""


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def working_backend() -> str | None:
    """The first value of MUJOCO_GL that draws. MuJoCo reads it once, as it is imported."""
    candidates = [os.environ.get(VARIABLE, "")]
    if candidates == [""] and sys.platform == "linux":
        candidates = ["glfw"] * has_display() + ["egl", "osmesa"]
    for backend in candidates:
        command, environment = (
            [sys.executable, "-P", "-c", _PROBE],
            os.environ | {VARIABLE: backend},
        )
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
    if chosen := os.environ.get(VARIABLE):
        fix = f"{fix} {VARIABLE} is set to {chosen}; unset it, and play tries each way there is."
    return InputError(f"Drawing {name} needs OpenGL, and MuJoCo could not start it. {fix}")

"""Open the scene that suits a family. Renderers crash and hang, so most run in a child process."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from typing import Any

from quickstudy.core.errors import InputError, RunError, blamed_on
from quickstudy.core.family import Family
from quickstudy.core.tasks import Task
from quickstudy.core.watchdog import STARTUP_SECONDS
from quickstudy.extras.play import mujoco_scene
from quickstudy.extras.play.host_scene import HostScene
from quickstudy.extras.play.mujoco_scene import MujocoScene
from quickstudy.extras.play.scene import Scene, Undrawable
from quickstudy.plants.adapters.host.sources import Source
from quickstudy.sampling import process


@contextmanager
def staged(family: Family, task: Task, timeout: float, in_process: bool) -> Iterator[Scene]:
    """Open a scene and draw one frame, so that an undrawable one is refused before sampling."""
    plain = family.plain
    if family.has_lanes:
        raise InputError(f"{family.name} is a vector environment. To play, name a single one.")
    with ExitStack() as stack:
        scene: Any
        if family.is_compiled:
            from quickstudy.extras.play.compiled_scene import CompiledScene  # a child needs no JAX

            scene, lacks_opengl = CompiledScene(plain, task), False
        elif not process.SUPPORTED or (in_process and "mujoco" not in sys.modules):
            if "mujoco" in sys.modules and mujoco_scene.working_backend() is None:
                raise mujoco_scene.no_opengl(family.name)
            scene, lacks_opengl = stack.enter_context(closing(_scene(plain, task))), False
        else:
            scene, lacks_opengl = _in_child(plain, task, timeout, stack)
        scene.reset(0)
        try:
            scene.draw()  # an environment that imports MuJoCo may still draw by other means
        except (InputError, RunError) as error:
            if lacks_opengl and not isinstance(error, Undrawable):
                raise mujoco_scene.no_opengl(family.name) from None
            raise
        yield scene


def _scene(family: Any, task: Task) -> Scene:
    kind: Any = HostScene if family.has_instances else MujocoScene
    return kind(family, task)


def _in_child(family: Any, task: Task, timeout: float, stack: ExitStack) -> tuple[Scene, bool]:
    """The scene, and whether it uses MuJoCo without OpenGL. MuJoCo picks its OpenGL on import,
    so a simulator that turns out to import it is started again with a working one."""
    if family.has_instances:
        scene = stack.enter_context(closing(_ChildScene(family, task, timeout, {})))
        if not scene.uses_mujoco():
            return scene, False
        scene.close()
    backend = mujoco_scene.working_backend()
    # With OpenGL switched off, drawing raises an error and does not abort.
    settings = {mujoco_scene.GL_VARIABLE: "disable" if backend is None else backend}
    scene = _ChildScene(family, task, timeout, settings, quiet=backend is None)
    return stack.enter_context(closing(scene)), backend is None


class _ChildScene:
    """A proxy that forwards each method call to a scene in a child process."""

    def __init__(
        self, family: Any, task: Task, timeout: float, settings: dict[str, str], quiet: bool = False
    ) -> None:
        self._name, self._timeout = family.name, timeout
        self._called: set[str] = set()
        # Unpickling a Source imports the user's file, which defines a MuJoCo family's class.
        recipe, is_host = family.recipe, family.has_instances
        code = None if is_host else Source(recipe.env, recipe.label, recipe.import_path)
        # Unpickling the family imports the simulator, so the child first applies `settings`.
        self._child = process.Child(_serve, process.pack((code, family, task)), settings, quiet)

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self._call(method, arguments)

    def close(self) -> None:
        self._child.stop()

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        # A method's first call may import or compile.
        timeout = max(self._timeout, 0 if method in self._called else STARTUP_SECONDS)
        self._called.add(method)
        self._child.send(pickle.dumps((method, arguments)))
        try:
            if self._child.connection.poll(timeout):
                return self._child.receive()
            self._child.stop(wait=False)
            fate = f"hung for {timeout:.0f} s (see --worker-timeout)"
        except process.WorkerLost as lost:
            fate = str(lost)
        doing = {"draw": "in render", "step": "in step"}.get(method, "while starting")
        raise RunError(f"{self._name}'s process {fate} {doing}.")


def _serve(connection: Connection, packed: bytes, settings: dict[str, str], quiet: bool) -> None:
    os.environ.update(settings)
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if not mujoco_scene.has_display():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        with blamed_on("Playing failed"), closing(_scene(*pickle.loads(packed)[1:])) as scene:
            while True:
                try:
                    method, arguments = connection.recv()
                except (EOFError, ConnectionError):  # the parent has hung up
                    return
                connection.send_bytes(process.pack(getattr(scene, method)(*arguments)))
    except (InputError, RunError) as error:
        connection.send(error)

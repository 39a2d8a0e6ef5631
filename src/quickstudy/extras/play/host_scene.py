"""An ordinary Python environment, drawn by its own `render`."""

import inspect
import math
import numbers
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from quickstudy.core.errors import InputError, blamed_on
from quickstudy.core.family import Family
from quickstudy.core.randomness import seed_globals
from quickstudy.core.tasks import Task, describe_task
from quickstudy.extras.families.wildfire import FIRES, Wildfire
from quickstudy.extras.play.scene import (
    INSTALL,
    USE_EVAL,
    USUAL_FPS,
    Sketch,
    checked_picture,
    undrawable,
)
from quickstudy.plants.wrappers import find_in_layers, layers, unwrapped

_MODE = "rgb_array"
_FIX = f'Give it a render method that returns an RGB array when render_mode is "{_MODE}".'


class HostScene:
    def __init__(self, family: Family, task: Task) -> None:
        self._name, self._where = family.name, f"on {describe_task(task)}"
        with blamed_on(f"{self._name} failed while starting {self._where}"):
            _require_mode(self._name, family.env_class)
            self._instance = family.open_to_render(task)
        self._env = env = self._instance.env
        for layer in layers(env):  # a factory may have had no way to pass the mode on
            if getattr(layer, "render_mode", _MODE) != _MODE:
                with suppress(AttributeError):  # a wrapper's render_mode is read-only
                    layer.render_mode = _MODE

    def reset(self, seed: int) -> Any:
        seed_globals(seed)
        with blamed_on(f"{self._name} failed in reset {self._where}"):
            return self._instance.reset(seed)

    def step(self, action: Any) -> tuple[Any, float, bool]:
        with blamed_on(f"{self._name} failed in step {self._where}"):
            obs, reward, terminated, truncated, _ = self._instance.step(action)
            return obs, float(np.asarray(reward).item()), bool(terminated or truncated)

    def draw(self) -> np.ndarray | Sketch:
        if isinstance(self._env, Wildfire):
            return _wildfire(self._env)
        with blamed_on(f"{self._name} failed in render {self._where}"):
            return checked_picture(self._name, self._rendered())

    def fps(self) -> float:
        if isinstance(self._env, Wildfire):
            return 4.0  # decisions in a second
        metadata = _metadata(self._env)
        fps = metadata.get("render_fps", metadata.get("video.frames_per_second"))
        is_usable = isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf
        return float(fps or 0) if is_usable else USUAL_FPS

    def close(self) -> None:
        self._instance.close()

    def uses_mujoco(self) -> bool:
        return "mujoco" in sys.modules

    def _rendered(self) -> Any:
        env, name = self._env, self._name
        _require_mode(name, env)
        fix = USE_EVAL if type(env).__module__.startswith("quickstudy.") else _FIX
        if not callable(getattr(env, "render", None)):
            raise undrawable(name, "it has no render method", fix)
        renders = (getattr(layer, "render", None) for layer in (env, unwrapped(env)))
        is_old_gym = any("mode" in inspect.signature(x).parameters for x in renders if callable(x))
        try:
            return env.render(mode=_MODE) if is_old_gym else env.render()
        except NotImplementedError:
            raise undrawable(name, "it has no render method", fix) from None
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            cause = str(error.__cause__ or error)
            advice = INSTALL if "pygame" in cause else "Install that with pip."
            raise InputError(f"{name} needs a package to draw itself ({cause}). {advice}") from None
        except Exception as error:
            if "display" not in type(error).__name__.lower():  # pyglet's NoSuchDisplayException
                raise
            raise InputError(
                f"{name} needs a display to draw itself ({error}). On a server, install Xvfb "
                "(apt install xvfb), and put xvfb-run before the command."
            ) from None


def _metadata(env: Any) -> Mapping[str, Any]:
    found = find_in_layers(env, "metadata")
    return found if isinstance(found, Mapping) else {}


def _require_mode(name: str, env: Any) -> None:
    modes = _metadata(env).get("render_modes") or _metadata(env).get("render.modes")
    if modes and _MODE not in modes:
        raise undrawable(name, f"it renders only as {', '.join(map(str, modes))}", _FIX)


def _wildfire(env: Any) -> Sketch:
    kinds = np.where(env.burning, "bad", "spent").tolist()
    spots = [((x.real, x.imag), 0.01, kind) for x, kind in zip(FIRES, kinds, strict=True)]
    # A cluster's three fires are too close to tell apart, so those that burn are drawn last.
    spots.sort(key=lambda spot: spot[2] == "bad")
    return Sketch([(x.real, x.imag) for x in env.places], spots, area=((-1, -1), (1, 1)))

"""A compiled environment, a step at a time, and sketches of the built-in ones."""

from typing import Any

import jax
import numpy as np

from quickstudy.core.errors import blamed_on
from quickstudy.core.tasks import Task
from quickstudy.extras.families.navigation import Navigation
from quickstudy.extras.families.rover import Gather, Maze, Rover
from quickstudy.extras.play.scene import USE_EVAL, USUAL_FPS, Sketch, checked_picture, undrawable
from quickstudy.plants.adapters.compiled import CompiledFamily


class CompiledScene:
    def __init__(self, family: CompiledFamily, task: Task) -> None:
        self._env: Any = family.env
        self._name, self._task, self._reset_seed = family.name, task, family.recipe.reset_seed
        self._renders = hasattr(family.env, "render")
        if not self._renders and not isinstance(family.env, Navigation | Rover):
            is_ours = type(family.env).__module__.startswith("quickstudy.")
            fix = "Give it a method render(task, state) that returns an RGB array."
            raise undrawable(self._name, "it has no picture", USE_EVAL if is_ours else fix)
        self._step = jax.jit(
            lambda task, state, action, seed: self._env.step(
                task, state, action, jax.random.key(seed)
            )
        )

    def reset(self, seed: int) -> Any:
        self._rng = np.random.default_rng(seed)
        key = jax.random.key(seed if self._reset_seed is None else self._reset_seed)
        with blamed_on(f"{self._name} failed in reset"):
            self._state, obs = jax.device_get(jax.jit(self._env.reset)(self._task, key))
        return obs

    def step(self, action: Any) -> tuple[Any, float, bool]:
        seed = self._rng.integers(2**32, dtype=np.uint32)
        with blamed_on(f"{self._name} failed in step"):
            outcome = self._step(self._task, self._state, np.asarray(action), seed)
        self._state, obs, reward, terminated, _ = jax.device_get(outcome)
        return obs, float(reward.item()), bool(terminated)

    def draw(self) -> np.ndarray | Sketch:
        if not self._renders:
            return _sketch(self._env, self._task, self._state)
        with blamed_on(f"{self._name} failed in render"):
            return checked_picture(self._name, self._env.render(self._task, self._state))

    def fps(self) -> float:
        return USUAL_FPS

    def close(self) -> None:
        pass


def _sketch(env: Navigation | Rover, task: Task, state: Any) -> Sketch:
    if isinstance(env, Navigation):
        return Sketch([state], [(task["goal"], 0.01, "goal")])
    if isinstance(env, Maze):
        walls = [*_fence(env.ground[0][0], env.ground[1][0]), env.wall]
        return Sketch([state[:2]], [(np.mean(env.end, axis=0), 1.0, "goal")], walls, env.ground)
    if isinstance(env, Gather):
        (body, items, left), half = state, env.half_width
        spots = [(items[n], env.reach, "good" if n < 8 else "bad") for n in np.flatnonzero(left)]
        return Sketch([body[:2]], spots, _fence(-half, half), ((-half, -half), (half, half)))
    return Sketch([state[:2]])


def _fence(low: float, high: float) -> list[Any]:
    start, stop = low - 0.2, high + 0.2
    sides = [((start, start), (low, stop)), ((high, start), (stop, stop))]
    return sides + [(first[::-1], second[::-1]) for first, second in sides]

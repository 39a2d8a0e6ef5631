"""A body with momentum, on open ground and in two tasks with sparse rewards.

All three observations begin with the position and the velocity, so skills carry over.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from quickstudy.core.options import checked_value
from quickstudy.core.tasks import Task
from quickstudy.plants.adapters.compiled import CompiledEnv

_TOP_SPEED = 0.1  # in a step, along each axis
_DRAG = 0.1  # the share of the velocity that is lost in a step

Outcome = tuple[Any, Array, Array, Array, dict[str, Array]]


def _box(size: int, bound: float = np.inf) -> spaces.Box:
    return spaces.Box(-bound, bound, (size,), np.float32)


def _moved(body: Array, force: Array, is_free: Any) -> Array:
    """`body` is the position and the velocity. A wall stops the motion along its own axis."""
    position, velocity = body[:2], (1 - _DRAG) * body[2:] + _DRAG * _TOP_SPEED * force
    for axis in np.eye(2, dtype=np.float32):
        free = is_free(position + axis * velocity)
        velocity = jnp.where(free, velocity, (1 - axis) * velocity)
        position += axis * velocity
    return jnp.concatenate([position, velocity])


def _is_inside(place: Array, box: Any) -> Array:
    low, high = np.array(box)
    return jnp.all((low < place) & (place < high))


class Rover(CompiledEnv):
    """Open ground with no reward, to learn skills on."""

    observation_space, action_space, horizon = _box(4), _box(2, 1), 50

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {}

    def reset(self, task: Task, key: Array) -> tuple[Any, Array]:
        velocity = jax.random.uniform(key, (2,), minval=-_TOP_SPEED, maxval=_TOP_SPEED)
        body = jnp.concatenate([jnp.zeros(2), velocity])
        return body, body

    def step(self, task: Task, state: Any, action: Array, key: Array) -> Outcome:
        body = _moved(state, action, lambda _: True)
        return body, body, jnp.float32(0), jnp.array(False), {}


class Maze(Rover):
    """A U of corridors two wide. The far end pays 1, and ends the episode."""

    horizon = 400
    # Each is a box, by its lower left and upper right corners.
    ground, wall, end = ((-1, -1), (5, 5)), ((-1, 1), (3, 3)), ((-1, 3), (1, 5))

    def reset(self, task: Task, key: Array) -> tuple[Any, Array]:
        position = jax.random.uniform(key, (2,), minval=-0.2, maxval=0.2)
        body = jnp.concatenate([position, jnp.zeros(2)])
        return body, body

    def step(self, task: Task, state: Any, action: Array, key: Array) -> Outcome:
        def is_free(place: Array) -> Array:
            return _is_inside(place, self.ground) & ~_is_inside(place, self.wall)

        body = _moved(state, action, is_free)
        arrived = _is_inside(body[:2], self.end)
        return body, body, arrived.astype(jnp.float32), arrived, {"success": arrived}


class Gather(Rover):
    """Eight apples pay 1 each, and eight bombs cost 1. Eight sectors show the nearest of each.

    The items lie in a ring that begins `nearest` from the start. Random actions stray about 2.
    """

    observation_space, horizon = _box(20), 400
    half_width, ring_width, reach, sight = 10.0, 4.0, 0.5, 5.0

    def __init__(self, nearest: float = 6.0) -> None:
        farthest = self.half_width - self.ring_width
        self.nearest = checked_value("gather's nearest", nearest, float, above=0, at_most=farthest)

    def reset(self, task: Task, key: Array) -> tuple[Any, Array]:
        distance_key, angle_key = jax.random.split(key)
        distance = self.nearest + self.ring_width * jax.random.uniform(distance_key, (16, 1))
        angle = jax.random.uniform(angle_key, (16,), maxval=2 * np.pi)
        items = distance * jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1)
        state = (jnp.zeros(4), items, jnp.ones(16, bool))
        return state, self._observe(*state)

    def step(self, task: Task, state: Any, action: Array, key: Array) -> Outcome:
        body, items, left = state
        body = _moved(body, action, lambda place: jnp.all(jnp.abs(place) < self.half_width))
        taken = left & (jnp.linalg.norm(items - body[None, :2], axis=1) < self.reach)
        reward = (taken[:8].sum() - taken[8:].sum()).astype(jnp.float32)
        state = (body, items, left & ~taken)
        return state, self._observe(*state), reward, jnp.array(False), {}

    def _observe(self, body: Array, items: Array, left: Array) -> Array:
        offsets = items - body[None, :2]
        nearness = left * jnp.maximum(1 - jnp.linalg.norm(offsets, axis=1) / self.sight, 0)
        sectors = jnp.round(jnp.arctan2(offsets[:, 1], offsets[:, 0]) * 4 / np.pi) % 8
        readings = nearness[:, None] * (sectors[:, None] == np.arange(8)[None])
        return jnp.concatenate([body, readings.reshape(2, 8, 8).max(axis=1).ravel()])

"""One slot of a compiled environment, with a time limit, a quota and same-step resets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from quickstudy.core.errors import InputError
from quickstudy.core.protocols import Dynamics
from quickstudy.core.types import NO_SUCCESS_FLAG, InfoShapes, Step, Task


class SlotState(NamedTuple):
    env: Any
    steps: Array  # of this episode
    episodes: Array  # finished


class CompiledPool(NamedTuple):
    """Pure functions for the sampler to `vmap` and `scan`. With `quota` None a slot never stops."""

    dynamics: Dynamics
    info_shapes: InfoShapes
    quota: int | None

    def reset(self, task: Task, key: Array) -> tuple[SlotState, Step]:
        env, obs = self.dynamics.reset(task, key)
        zero, no, yes = jnp.zeros((), jnp.int32), jnp.zeros((), bool), jnp.ones((), bool)
        info = {name: jnp.zeros(shape, jnp.float32) for name, shape in self.info_shapes}
        step = Step(obs, obs, jnp.float32(0), no, no, yes, yes, jnp.int8(0), info)
        return SlotState(env, zero, zero), step

    def step(
        self, task: Task, slot: SlotState, action: Array, key: Array
    ) -> tuple[SlotState, Step]:
        step_key, reset_key = jax.random.split(key)
        env, final_obs, reward, terminated, info = self.dynamics.step(
            task, slot.env, action, step_key
        )
        terminated = jnp.asarray(terminated, bool).reshape(())
        truncated = slot.steps + 1 >= self.dynamics.spec.horizon
        ended = terminated | truncated
        episodes = slot.episodes + ended.astype(jnp.int32)

        obs = final_obs
        if self.quota != 1:  # a slot that stops after one episode needs no reset
            env, obs = jax.tree.map(
                lambda fresh, old: jnp.where(ended, fresh, old),
                self.dynamics.reset(task, reset_key),
                (env, obs),
            )
        step = Step(
            obs=obs,
            final_obs=final_obs,
            reward=jnp.asarray(reward, jnp.float32).reshape(()),
            terminated=terminated,
            truncated=truncated,
            first=ended,
            active=jnp.ones((), bool) if self.quota is None else episodes < self.quota,
            success=_success(info),
            info={name: _field(info, name, shape) for name, shape in self.info_shapes},
        )
        return SlotState(env, jnp.where(ended, 0, slot.steps + 1), episodes), step


def _success(info: dict[str, Array]) -> Array:
    flag = info.get("success", info.get("is_success"))
    return jnp.int8(NO_SUCCESS_FLAG) if flag is None else jnp.asarray(flag, bool).astype(jnp.int8)


def _field(info: dict[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    value = jnp.asarray(info[name], jnp.float32) if name in info else jnp.zeros(shape, jnp.float32)
    if value.shape != shape:
        raise InputError(f"info[{name!r}] has shape {value.shape}, but {shape} was declared.")
    return value

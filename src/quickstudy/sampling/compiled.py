"""Collect from a compiled environment: act and step inside one `lax.scan`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core import activity
from quickstudy.core.episodes import success_flag
from quickstudy.core.errors import InputError, RunError, raised_by_user_code
from quickstudy.core.protocols import Dynamics
from quickstudy.core.tasks import Task
from quickstudy.core.types import NO_SUCCESS_FLAG, InfoShapes, Percept, Rollout, Step
from quickstudy.sampling.bank import describe_place
from quickstudy.sampling.batched_actor import (
    ActorForm,
    Players,
    PythonActor,
    Stop,
    filled,
    initial_memory,
    plain_arrays,
    require_fitting_action,
    take_apart,
)
from quickstudy.sampling.request import Request, action_key, assemble, environment_key


class SlotState(NamedTuple):
    env: Any
    steps: Array  # of this episode
    episodes: Array  # finished


class CompiledPool(NamedTuple):
    """One slot, with a time limit and same-step resets. With `quota` None it never stops."""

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
    flag = success_flag(info)
    return jnp.int8(NO_SUCCESS_FLAG) if flag is None else jnp.asarray(flag, bool).astype(jnp.int8)


def _field(info: dict[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    value = jnp.asarray(info[name], jnp.float32) if name in info else jnp.zeros(shape, jnp.float32)
    if value.shape != shape:
        raise InputError(f"info[{name!r}] has shape {value.shape}, but {shape} was declared.")
    return value


class CompiledBackend:
    def __init__(
        self, name: str, dynamics: Dynamics, info_shapes: InfoShapes, max_envs: int
    ) -> None:
        self._name, self._dynamics, self._info_shapes = name, dynamics, info_shapes
        self._max_envs = max_envs
        self.stopped_at: Stop | None = None

    def collect(self, request: Request) -> Rollout:
        pool = CompiledPool(self._dynamics, self._info_shapes, request.quota)
        form, arrays = take_apart(request.actor, len(request.tasks))
        tasks = _stacked(request.tasks)
        (waves,) = request.waves(1, self._max_envs)
        parts = []
        for wave in waves:
            activity.advance(wave.real_tasks * wave.real_slots * request.rows)
            wave_tasks = jax.tree.map(itemgetter(wave.tasks), tasks)
            inputs = (form.for_tasks(arrays, wave.tasks), wave_tasks, wave.take(request.streams))
            start = self.stopped_at if request.resume else None
            if form.in_python is not None:
                parts.append((wave, _in_python(pool, form.in_python, request.rows, *inputs[1:])))
                continue
            try:
                self.stopped_at, part = _run(pool, form, request.rows, *inputs, start)
            except InputError:
                raise
            except Exception as error:
                where = f"Compiling {self._name} with the actor failed"
                raise raised_by_user_code(where, error) from error
            parts.append((wave, part))
        rollout = assemble(request, parts)
        self._check_finite(request, rollout)
        return rollout

    def close(self) -> None:
        self.stopped_at = None

    def _check_finite(self, request: Request, rollout: Rollout) -> None:
        fields = (rollout.obs, rollout.action, rollout.reward[..., None], rollout.final_obs)
        if all(np.isfinite(field).all() for field in fields):
            return
        bad = np.stack([~np.isfinite(field).all(axis=-1) for field in fields], axis=-1)
        task, slot, row, field = np.argwhere(bad)[0]
        starts = np.flatnonzero(rollout.first[task, slot, : row + 1])
        step = row + 1 - (starts[-1] if len(starts) else 0)
        what = ("an observation", "an action", "a reward", "an observation")[field]
        culprit = "The policy" if field == 1 else self._name
        place = describe_place(culprit, step if field else 0, request.tasks[task])
        raise RunError(f"{place} gave {what} with NaN or infinity.")


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([each[key] for each in values]) for key in values[0]}
    return np.array(values)


@partial(jax.jit, static_argnums=0)
def _reset(pool: CompiledPool, tasks: Any, streams: Any) -> tuple[Any, Step]:
    def one(task: Any, stream: Any) -> Any:
        return pool.reset(task, environment_key(stream, 0))

    return jax.vmap(jax.vmap(one, in_axes=(None, 0)))(tasks, streams)


@partial(jax.jit, static_argnums=0)
def _step(
    pool: CompiledPool, tasks: Any, streams: Any, slots: Any, actions: Any, row: Any
) -> tuple[Any, Step]:
    def one(task: Any, stream: Any, slot: Any, action: Any) -> Any:
        return pool.step(task, slot, action, environment_key(stream, row + 1))

    return jax.vmap(jax.vmap(one, in_axes=(None, 0, 0, 0)))(tasks, streams, slots, actions)


def _in_python(
    pool: CompiledPool, actor: PythonActor, rows: int, tasks: Any, streams: Any
) -> Rollout:
    """A call for each row, on the same random numbers as the scan."""

    def flat_slots(step: Step) -> Step:
        return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:2]), *x.shape[2:]), step)

    players = Players(actor, streams, pool.dynamics.spec.action.policy_action)
    (slots, step), played = _reset(pool, tasks, streams), list[Rollout]()
    before = jax.device_get(step)
    while len(played) < rows and before.active.any():
        actions = players.act(flat_slots(before))
        slots, step = _step(pool, tasks, streams, slots, actions, len(played))
        after = jax.device_get(step)
        played.append(Rollout.of_transitions(before, actions, {}, after))
        before = after
    players.observe(flat_slots(before))
    return jax.tree.map(lambda *each: np.stack(each, axis=2), *played)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    pool: CompiledPool,
    form: ActorForm,
    rows: int,
    arrays: Any,
    tasks: Any,
    streams: Any,
    start: Stop | None,
) -> tuple[Any, Rollout]:
    memory = initial_memory(form, arrays, streams)
    slots, step = _reset(pool, tasks, streams)
    if start is not None:
        slots, step = filled((slots, step), start.get("slots", []))
        memory = filled(memory, start.get("memory", []))

    def one_row(carry: Any, row: Any) -> tuple[Any, Rollout]:
        def act(actor: Any, memory: Any, percept: Percept, stream: Any) -> Any:
            return actor.act(memory, percept, action_key(stream, row))

        slots, before, memory = carry
        percept = Percept(before.obs, before.reward, before.first)
        action, memory, extras = form.over_slots(act)(arrays, memory, percept, streams)
        require_fitting_action(action, *pool.dynamics.spec.action.policy_action)
        slots, after = _step(pool, tasks, streams, slots, action, row)
        return (slots, after, memory), Rollout.of_transitions(before, action, extras, after)

    carry, rollout = jax.lax.scan(one_row, (slots, step, memory), jnp.arange(rows))
    stop = {"slots": plain_arrays(carry[:2]), "memory": plain_arrays(carry[2])}
    return stop, jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), rollout)._replace(memory=memory)

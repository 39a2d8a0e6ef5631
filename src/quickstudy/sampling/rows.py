"""What the back ends outside JAX share: one compiled actor call for each row of records."""

import math
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import RunError
from quickstudy.core.types import Percept, Rollout, Step
from quickstudy.sampling.bank import Job, is_finite
from quickstudy.sampling.batched_actor import ActorForm, Players, require_fitting_action
from quickstudy.sampling.request import Request, Usage, action_key, host_seed
from quickstudy.sampling.waves import Wave

Row = tuple[np.ndarray, dict[str, Any]]  # the actions, and the actor's extras

_ROWS_WORTH_A_TRANSFER = 16


class RowActor:
    """An actor on the slots of one wave."""

    def __init__(
        self, form: ActorForm, arrays: list[Any], streams: Any, record: np.dtype, usage: Usage
    ) -> None:
        self._arrays, self._streams, self._usage = arrays, streams, usage
        self._players, obs, action = None, record["obs"], record["action"]
        if (actor := form.in_python) is not None:
            self._players = Players(actor, streams.shape[:2], (action.shape, action.base))
            return
        self._act = _compiled_act(form, obs, action)
        # Each argument of a compiled call costs a transfer, so a row's percepts go in one array.
        shape = (math.prod(streams.shape[:2]), (obs.itemsize + 3) // 4 + 3)
        self._packed = packed = np.zeros(shape, np.int32)
        self._obs = packed.view(obs.base)[:, : obs.shape[0]]
        self._reward = packed.view(np.float32)[:, -3]
        self._first, self._row = packed[:, -2], packed[:, -1]

    def act(self, memory: Any, step: Step, row: int) -> tuple[Row, Any]:
        """Also gives the next memory. `step` has one axis of slots."""
        if self._players is not None:
            return (self._players.act(step), {}), None
        activity.advance(int(np.count_nonzero(step.active)))
        start = time.perf_counter()
        self._obs[...], self._reward[...], self._first[...] = step.obs, step.reward, step.first
        self._row.fill(row)
        action, memory, extras = self._act(self._arrays, memory, self._packed, self._streams)
        action = np.asarray(action)
        self._usage.policy_seconds += time.perf_counter() - start
        if action.dtype.kind == "f" and not is_finite(action):
            raise RunError("The policy gave an action with NaN or infinity.")
        return (action, extras), memory

    def finish(self, step: Step) -> None:
        """With the results of the last actions."""
        if self._players is not None:
            self._players.observe(step)


def held_for(rows: int, arrays: list[Any]) -> list[Any]:
    """A compiled call transfers a NumPy array every time, but faster than `device_put` does."""
    return jax.device_put(arrays) if rows >= _ROWS_WORTH_A_TRANSFER else arrays


def jobs_of(request: Request, wave: Wave, attempt: int = 0) -> list[Job | None]:
    return [
        Job(request.tasks[task], host_seed(request.streams[task, slot]) ^ attempt)
        if i < wave.real_tasks and j < wave.real_slots
        else None
        for i, task in enumerate(wave.tasks)
        for j, slot in enumerate(wave.slots)
    ]


def rollout_of(wave: Wave, steps: Step, rows: list[Row], memory: Any) -> Rollout:
    """`steps` is [slots, rows + 1], with the step before the first row."""

    def joined(*each: Any) -> np.ndarray:
        return np.moveaxis(np.array([np.asarray(x) for x in each]), 0, 2)

    def part(rows: slice) -> Step:
        return jax.tree.map(lambda x: x.reshape(*wave.shape, *x.shape[1:])[:, :, rows], steps)

    action, extras = jax.tree.map(joined, *rows)
    rollout = Rollout.of_transitions(part(np.s_[:-1]), action, extras, part(np.s_[1:]))
    return rollout._replace(memory=memory)


@lru_cache(maxsize=64)
def _compiled_act(form: ActorForm, obs_type: np.dtype, action_type: np.dtype) -> Callable[..., Any]:
    """Not static arguments, which would be hashed and compared at every row."""

    return jax.jit(partial(_act, form, obs_type, action_type))


def _act(
    form: ActorForm,
    obs_type: np.dtype,
    action_type: np.dtype,
    arrays: list[Any],
    memory: Any,
    percepts: Any,
    streams: Any,
) -> Any:
    def one_slot(actor: Any, memory: Any, packed: Any, stream: Any) -> Any:
        obs = packed[:-3].view(obs_type.base)[: obs_type.shape[0]]
        percept = Percept(obs, packed[-3].view(np.float32), packed[-2] > 0)
        return actor.act(memory, percept, action_key(stream, packed[-1]))

    percepts = percepts.reshape(*streams.shape[:2], -1)
    outputs = form.over_slots(one_slot)(arrays, memory, percepts, streams)
    require_fitting_action(outputs[0], action_type.shape, action_type.base)
    return outputs

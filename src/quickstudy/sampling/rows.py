"""What the back ends outside JAX share: one compiled actor call for each row."""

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
from quickstudy.sampling.batched_actor import (
    ActorForm,
    Players,
    initial_memory,
    is_per_task,
    require_fitting_action,
    same_layout,
    take_apart,
)
from quickstudy.sampling.jax_setup import quick_jit
from quickstudy.sampling.request import Request, Usage, action_key, host_seed
from quickstudy.sampling.waves import Wave

_ROWS_WORTH_A_TRANSFER = 16
# With one slot on each, tasks are padded to a multiple of this. A few more rows cost microseconds,
# and another size of batch takes a second to compile.
_TASKS = 10


class RowActor:
    """An actor on the slots of one wave. It keeps its memory, and the rows that it has played."""

    def __init__(self, request: Request, wave: Wave, record: np.dtype, usage: Usage) -> None:
        actor, self._shape, self._usage = request.actor, wave.shape, usage
        # What only sets the first memory need not be part of the step, nor of its compiled form.
        is_apart = hasattr(actor, "apart_from_start")
        acting, start = actor.apart_from_start() if is_apart else (actor, None)
        form, arrays = take_apart(acting, len(request.tasks))
        if request.quota and wave.shape[1] == 1 and not (0 in form.axes or form.in_python):
            wave = wave._replace(tasks=np.pad(wave.tasks, (0, -len(wave.tasks) % _TASKS), "edge"))
        held = [*form.for_tasks(arrays, wave.tasks), wave.take(request.streams)]
        # A compiled call transfers a NumPy array every time, but faster than `device_put` does.
        *arrays, streams = jax.device_put(held) if request.rows >= _ROWS_WORTH_A_TRANSFER else held
        self._arrays, self._streams, self.count = arrays, streams, 0
        self.memory = (
            _in_each_slot(start, wave) if is_apart else initial_memory(form, arrays, streams)
        )
        self._rows: list[tuple[np.ndarray, dict[str, Any]]] = []  # the actions and the extras
        self._players, obs, action = None, record["obs"], record["action"]
        if (actor := form.in_python) is not None:
            self._players = Players(actor, streams, (action.shape, action.base))
            return
        self._act = _compiled_act(form, obs, action)
        # Each argument of a compiled call costs a transfer, so a row's percepts go in one array.
        shape = (math.prod(streams.shape[:2]), (obs.itemsize + 3) // 4 + 3)
        self._packed = np.zeros(shape, np.int32)
        packed = self._packed[: math.prod(self._shape)]
        self._obs = packed.view(obs.base)[:, : obs.shape[0]]
        self._reward = packed.view(np.float32)[:, -3]
        self._first, self._row = packed[:, -2], packed[:, -1]

    def go_on_from(self, memory: Any) -> None:
        """Take over the memory of an earlier collection, unless that was another actor's."""
        if same_layout(self.memory, memory):
            self.memory = memory

    def act(self, step: Step) -> np.ndarray:
        """The actions, as [slots, action]. `step` has one axis of slots."""
        self._before = self.memory
        if not self._rows:
            self._first_memory = self.memory
        row = self._compiled_row(step) if self._players is None else (self._players.act(step), {})
        self._rows.append(row)
        self.count += 1
        return row[0].reshape(len(step.active), -1)

    def undo(self) -> None:
        """Forget the last row, whose step was lost."""
        self.memory, self.count = self._before, self.count - 1
        self._rows.pop()

    def rollout(self, steps: Step, last: Step) -> Rollout:
        """Hand over the rows played so far. `steps` is [slots, rows + 1], and ends with `last`."""

        def joined(*each: Any) -> np.ndarray:
            return np.moveaxis(np.array([np.asarray(x) for x in each]), 0, 2)

        def part(rows: slice) -> Step:
            return jax.tree.map(lambda x: x.reshape(*self._shape, *x.shape[1:])[:, :, rows], steps)

        if self._players is not None:
            self._players.observe(last)
        (action, extras), self._rows = jax.tree.map(joined, *self._rows), []
        rollout = Rollout.of_transitions(part(np.s_[:-1]), action, extras, part(np.s_[1:]))
        return rollout._replace(memory=self._first_memory)

    def _compiled_row(self, step: Step) -> tuple[np.ndarray, dict[str, Any]]:
        activity.advance(int(np.count_nonzero(step.active)))
        start = time.perf_counter()
        self._obs[...], self._reward[...], self._first[...] = step.obs, step.reward, step.first
        self._row.fill(self.count)
        action, self.memory, extras = self._act(
            self._arrays, self.memory, self._packed, self._streams
        )
        action = np.asarray(action)[: self._shape[0]]
        self._usage.policy_seconds += time.perf_counter() - start
        if action.dtype.kind == "f" and not is_finite(action):
            raise RunError("The policy gave an action with NaN or infinity.")
        return action, extras


def _in_each_slot(start: Any, wave: Wave) -> Any:
    """In NumPy, since compiling it would take as long as a short evaluation."""

    def repeated(x: Any) -> np.ndarray:
        own = np.asarray(x)[wave.tasks] if is_per_task(start) else np.asarray(x)[None]
        return np.broadcast_to(own[:, None], (*wave.shape, *own.shape[1:])).copy()

    return jax.tree.map(repeated, start.value if is_per_task(start) else start)


def jobs_of(request: Request, wave: Wave, attempt: int = 0) -> list[Job | None]:
    return [
        Job(request.tasks[task], host_seed(request.streams[task, slot]) ^ attempt)
        if i < wave.real_tasks and j < wave.real_slots
        else None
        for i, task in enumerate(wave.tasks)
        for j, slot in enumerate(wave.slots)
    ]


@lru_cache(maxsize=64)
def _compiled_act(form: ActorForm, obs_type: np.dtype, action_type: np.dtype) -> Callable[..., Any]:
    """Bound here, since static arguments would be hashed at every row."""
    return quick_jit(partial(_act, form, obs_type, action_type))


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

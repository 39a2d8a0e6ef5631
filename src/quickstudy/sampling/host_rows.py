"""What the back ends outside JAX share: one compiled actor call for each row of records."""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import RunError
from quickstudy.core.types import Percept, Rollout
from quickstudy.pools.bank import Job
from quickstudy.pools.records import as_step, stack_records
from quickstudy.sampling.batched_actor import ActorForm, require_fitting_action
from quickstudy.sampling.python_actor import Players
from quickstudy.sampling.request import Request, Usage, action_key, host_seed
from quickstudy.sampling.waves import Wave

Row = tuple[np.ndarray, dict[str, np.ndarray]]  # the actions, and the actor's extras

_ROWS_WORTH_A_TRANSFER = 16


class RowActor:
    """An actor on the slots of one wave."""

    def __init__(
        self, form: ActorForm, arrays: list[Any], streams: Any, records: np.ndarray, usage: Usage
    ) -> None:
        self._arrays, self._streams, self._usage = arrays, streams, usage
        self._players, action = None, records.dtype["action"]
        if (actor := form.in_python) is not None:
            self._players = Players(actor, streams.shape[:2], (action.shape, action.base))
        else:
            self._act = _compiled_act(form, records.dtype["obs"], action)

    def act(self, memory: Any, records: np.ndarray, row: int) -> tuple[np.ndarray, Any, Any]:
        if self._players is not None:
            return self._players.act(as_step(records)), None, {}
        activity.advance(int(np.count_nonzero(records["active"])))
        start = time.perf_counter()
        percepts = _pack_percepts(records, row)
        action, memory, extras = self._act(self._arrays, memory, percepts, self._streams)
        action = np.asarray(action)
        self._usage.policy_seconds += time.perf_counter() - start
        if action.dtype.kind == "f" and not np.isfinite(action).all():
            raise RunError("The policy gave an action with NaN or infinity.")
        return action, memory, extras

    def finish(self, records: np.ndarray) -> None:
        """With the results of the last actions."""
        if self._players is not None:
            self._players.observe(as_step(records))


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


def rollout_of(wave: Wave, steps: list[np.ndarray], rows: list[Row], memory: Any) -> Rollout:
    """`steps` has the records before the first row too."""
    block = stack_records(steps).reshape(*wave.shape, -1)
    action, extras = jax.tree.map(lambda *each: np.stack(each, axis=2), *rows)
    before, after = as_step(block[:, :, :-1]), as_step(block[:, :, 1:])
    return Rollout.of_transitions(before, action, extras, after)._replace(memory=memory)


def _pack_percepts(records: np.ndarray, row: int) -> np.ndarray:
    """Each argument of a compiled call costs a transfer, so everything goes in one array."""
    obs = records["obs"]
    packed = np.empty((len(records), (obs[0].nbytes + 3) // 4 + 3), np.int32)
    packed.view(obs.dtype)[:, : obs.shape[1]] = obs
    packed.view(np.float32)[:, -3] = records["reward"]
    packed[:, -2], packed[:, -1] = records["first"], row
    return packed


@lru_cache(maxsize=64)
def _compiled_act(form: ActorForm, obs_type: np.dtype, action_type: np.dtype) -> Callable[..., Any]:
    """Not static arguments, which would be hashed and compared at every row."""

    def one_slot(actor: Any, memory: Any, packed: Any, stream: Any) -> Any:
        obs = packed[:-3].view(obs_type.base)[: obs_type.shape[0]]
        percept = Percept(obs, packed[-3].view(np.float32), packed[-2] > 0)
        return actor.act(memory, percept, action_key(stream, packed[-1]))

    def act(arrays: list[Any], memory: Any, percepts: Any, streams: Any) -> Any:
        percepts = percepts.reshape(*streams.shape[:2], -1)
        outputs = form.over_slots(one_slot)(arrays, memory, percepts, streams)
        require_fitting_action(outputs[0], action_type.shape, action_type.base)
        return outputs

    return jax.jit(act)

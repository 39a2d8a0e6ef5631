"""One collection, as the sampler hands it to a back end, and the random streams of its slots.

Every stream of a run is named by its seed, its purpose and a counter. So there is no generator
state to save, and evaluating cannot disturb training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.options import checked_value
from quickstudy.core.tasks import Task
from quickstudy.core.types import Rollout
from quickstudy.sampling.waves import Wave, plan_shares, plan_waves

# Philox compiles several times faster than JAX's default generator on a CPU.
GENERATOR = "philox4x32"

_key_data = jax.jit(jax.random.key_data)  # three times as fast as without

# A purpose's position is part of its stream: add new ones at the end.
Purpose = Literal["init", "train", "validate", "evaluate", "adapt", "control", "record"]


def checked_seed(seed: int) -> int:
    return checked_value("seed", seed, int, at_least=0)


def run_key(seed: int, purpose: Purpose, *counters: int) -> PRNGKeyArray:
    path = (get_args(Purpose).index(purpose), *counters)
    words = np.random.SeedSequence(checked_seed(seed), spawn_key=path).generate_state(2)
    return jax.random.wrap_key_data(jax.device_put(words), impl=GENERATOR)


def numpy_rng(key: PRNGKeyArray, *purpose: int) -> np.random.Generator:
    return np.random.default_rng([*np.asarray(_key_data(key)).tolist(), *purpose])


def slot_streams(key: PRNGKeyArray, tasks: int, slots: int) -> np.ndarray:
    """[K, E, 5] words: two key a slot's actions, two its compiled environment, and one seeds its
    host environment. They belong to the slot, whichever worker or wave runs it."""
    return numpy_rng(key).integers(2**32, size=(tasks, slots, 5), dtype=np.uint32)


def task_streams(key: PRNGKeyArray, numbers: range, slots: int) -> np.ndarray:
    """Like `slot_streams`, but a task's streams follow from its number, whatever its batch."""
    words = np.asarray(jax.random.key_data(key)).tolist()
    generators = (np.random.default_rng([*words, number]) for number in numbers)
    return np.array([rng.integers(2**32, size=(slots, 5), dtype=np.uint32) for rng in generators])


def action_key(stream: Any, row: Any) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.wrap_key_data(stream[:2], impl=GENERATOR), row)


def environment_key(stream: Any, row: Any) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.wrap_key_data(stream[2:4], impl=GENERATOR), row)


def host_seed(stream: np.ndarray) -> int:
    return int(stream[4]) >> 1  # some simulators take a signed 32-bit seed


class Request(NamedTuple):
    actor: Any
    tasks: Sequence[Task]
    streams: np.ndarray
    rows: int
    quota: int | None  # None: slots never stop
    resume: bool  # go on from the last request, without a reset

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tasks), self.streams.shape[1]

    def waves(self, shards: int, max_envs: int) -> list[list[Wave]]:
        """Slots that never stop are all live at once. The sampler has checked that they fit."""
        if self.quota is None:
            return [[share] for share in plan_shares(*self.shape, shards)]
        return plan_waves(*self.shape, shards, max_envs)


@dataclass
class Usage:
    """Totals since the sampler opened. A compiled back end fuses the policy into the environment's
    program, so there all its time counts as the environment's."""

    env_steps: int = 0
    environment_seconds: float = 0.0
    policy_seconds: float = 0.0
    worker_restarts: int = 0
    divergences: int = 0
    failures: int = 0  # episodes that --on-failure or a divergence ended
    episodes: int = 0  # that ended
    compile_seconds: float = 0.0  # part of the other times


def assemble(request: Request, parts: Sequence[tuple[Wave, Rollout]]) -> Rollout:
    """Join the waves' rollouts, which may have stopped early, and zero the padding."""
    waves, rollouts = zip(*parts, strict=True)

    def join_rows(*blocks: Any) -> np.ndarray:
        whole = np.zeros((*request.shape, request.rows, *blocks[0].shape[3:]), blocks[0].dtype)
        for wave, block in zip(waves, blocks, strict=True):
            wave.put(whole[:, :, : block.shape[2]], np.asarray(block))
        return whole

    def join_memory(*blocks: Any) -> np.ndarray:
        whole = np.zeros((*request.shape, *blocks[0].shape[2:]), blocks[0].dtype)
        for wave, block in zip(waves, blocks, strict=True):
            wave.put(whole, np.asarray(block))
        return whole

    rows = jax.tree.map(join_rows, *(each._replace(memory=None) for each in rollouts))
    if not rows.valid.all():
        padding = np.nonzero(~rows.valid)
        for array in jax.tree.leaves(rows):
            array[padding] = 0
    return rows._replace(memory=jax.tree.map(join_memory, *(each.memory for each in rollouts)))

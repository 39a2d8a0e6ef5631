"""What each transform does to a step, written once for one environment, a batch and JAX.

`xp` is the array library. A worker imports this file, so JAX is only ever passed in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.episodes import charge
from quickstudy.core.tasks import LATER, Task
from quickstudy.plants.transforms.imperfections import Imperfections

Fields = Callable[..., Any]  # (task, xp) -> the named vectors that reveal the task


@dataclass(frozen=True)
class Rules:
    """The transforms around a plain family. The default is none."""

    charges: bool = False  # with `--on-end failure`
    imperfections: Imperfections | None = None
    own_keys: tuple[str, ...] = ()  # of a task: drawn imperfections
    fields: Fields | None = None  # with `--reveal-task`
    is_endless: bool = False  # the simulator's own time limit is ignored

    def for_simulator(self, task: Task) -> Task:
        return {key: x for key, x in task.items() if key != LATER and key not in self.own_keys}


def charged(reward: Any, fails: Any, left: Any, worst: Any, xp: Any) -> tuple[Any, Any]:
    """The reward, with a failure's charge for the steps `left`, and the episode's worst so far."""
    return reward + xp.where(fails, charge(worst, left, xp), 0), xp.minimum(worst, reward)


def queued(sent: Any, action: Any, xp: Any) -> Any:
    """`sent` holds the latest actions, the newest first, so `sent[delay]` is the one that acts."""
    return xp.concatenate([xp.asarray(action, sent.dtype).reshape(1, *sent.shape[1:]), sent[:-1]])


def lagged(state: Any, action: Any, lag: Any, xp: Any) -> tuple[Any, Any]:
    """A first-order lag's mean output over a step, which the plant gets, and its state after it.

    The state starts at a random action, since a controller may take over in any state.
    """
    decay, gap = xp.exp(-1 / xp.maximum(lag, 1e-9)), state - action
    return action + gap * lag * (1 - decay), action + gap * decay


def sensed(obs: Any, columns: Any, errors: Any) -> Any:
    """Flat observations, with `errors` added to the columns."""
    if not isinstance(obs, np.ndarray):
        return obs.at[columns].add(errors)
    obs = obs.copy()
    obs.T[columns] += errors.T  # NumPy indexes the first axis fastest
    return obs


def shown(fields: Fields, task: Task, xp: Any = np) -> Any:
    """The columns that reveal a task."""
    return xp.concatenate([*fields(task, xp).values()])

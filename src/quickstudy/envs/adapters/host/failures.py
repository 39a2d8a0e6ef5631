"""`--on-failure end`: a step that raises, or that gives NaN or infinity, ends its episode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.rewards import charge, one_number
from quickstudy.core.spaces import describe_space
from quickstudy.core.types import FAILED
from quickstudy.envs.adapters.host.instance import HostInstance
from quickstudy.envs.keys.writing import private_copy

_LARGEST = float(np.finfo(np.float32).max)


class EndingOnFailure:
    """Where rewards are costs, ending early would pay. So a failure is charged the worst reward
    known, for each step that the episode had left."""

    def __init__(self, host: HostInstance, name: str, horizon: int, worst_reward: float) -> None:
        self._host, self._name, self._horizon, self._known_worst = host, name, horizon, worst_reward
        self._flatten = describe_space(host.env.observation_space).flatten
        self._stream = np.random.default_rng(0)
        self.error: BaseException | None = None  # that ended the last episode
        self.step: Callable[[Any], Any] = self._step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self._stream = np.random.default_rng(seed)
        if self.error is not None:  # its solver may be left in any state
            self._host.rebuild()
            seed = int(self._stream.integers(2**31)) if seed is None else seed
        self.error, self._left, self._worst = None, self._horizon, self._known_worst
        obs = self._host.reset(seed)
        self._last = private_copy(obs)
        return obs

    def _step(self, action: Any) -> tuple[Any, ...]:
        try:
            obs, reward, *rest = self._host.step(action)
        except (InputError, RunError):  # such as an FMU that may not be called again
            raise
        except (Exception, SystemExit) as error:
            return self._failure(error)
        reward = reward if isinstance(reward, float) else one_number(reward, self._name)
        with np.errstate(over="ignore"):
            is_finite = abs(reward) < _LARGEST and np.isfinite(self._flatten(obs)).all()
        if not is_finite:
            return self._failure(FloatingPointError("step gave NaN or infinity"))
        self._left, self._worst = self._left - 1, min(self._worst, reward)
        self._last = obs.copy() if isinstance(obs, np.ndarray) else private_copy(obs)
        return obs, reward, *rest

    def _failure(self, error: BaseException) -> tuple[Any, ...]:
        self.error = error
        return self._last, charge(self._worst, max(self._left, 1)), True, False, FAILED

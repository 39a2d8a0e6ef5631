"""One live vector environment. It hides where each autoreset mode leaves its observations."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError, raised_by_user_code
from quickstudy.core.spaces import Box, Group, Space, SpaceMismatch
from quickstudy.core.types import NO_SUCCESS_FLAG, BatchStep, Task
from quickstudy.envs.adapters.host.instance import HostInstance
from quickstudy.envs.wrappers import unwrapped

_ARRAYS = "Each condition reaches it as an array with an entry for each lane."


def pool_config(env: Any) -> Mapping[str, Any]:
    """EnvPool's settings. Any other simulator has none."""
    core = unwrapped(env)
    return core.config if hasattr(core, "all_env_ids") else {}


class Lanes:
    """`Simulations` whose lanes all move in each step, and which cannot be copied."""

    def __init__(self, family: Any, num_envs: int) -> None:
        self._family, self._count, self._space = family, num_envs, family.spaces[0]
        self._instance: Any = None
        self._close: Callable[[], Any] = lambda: None
        self._values: Task = {}
        self._diverged = np.zeros(num_envs, bool)
        self.state: list[np.ndarray] = []

    def assign(self, tasks: Sequence[Task]) -> None:
        """They take effect at the next reset of all lanes."""
        self._values = {key: np.array([task[key] for task in tasks]) for key in tasks[0]}
        self._is_assigned = False

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Of all lanes, or of those that the simulator is due to start anew."""
        try:
            if len(env_ids) == self._count:
                self._obs = self._flat(self._reset_all(int(seeds[0]) % 2**31))
            elif self._family.autoreset == "Disabled":
                mask = np.isin(np.arange(self._count), env_ids)
                self._obs = self._flat(self._instance.env.reset(options={"reset_mask": mask})[0])
        except (Exception, SystemExit) as error:
            raise self._blamed("reset", error) from error
        return self._obs

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        try:
            obs, reward, terminated, truncated, info = self._instance.step(actions)
            final = self._obs = self._flat(obs)
            success = _success(info) if info else NO_SUCCESS_FLAG
            if self._family.autoreset == "SameStep" and (ended := terminated | truncated).any():
                final = final.copy()
                final[ended] = [self._space.flatten(each) for each in info["final_obs"][ended]]
                success = np.where(ended, _success(info.get("final_info", {})), success)
            # Copies, since a simulator may write into the same arrays at every step.
            reward, terminated = np.array(reward, np.float32), np.array(terminated, bool)
            truncated = np.array(truncated, bool)
            if not reward.shape == terminated.shape == truncated.shape == (self._count,):
                raise SpaceMismatch(f"the reward and both flags need the shape ({self._count},)")
        except (Exception, SystemExit) as error:
            raise self._blamed("step", error) from error
        self._outcome = BatchStep(final, reward, terminated, self._diverged, truncated, success)

    def outcome(self) -> BatchStep:
        return self._outcome

    def _reset_all(self, seed: int) -> Any:
        if not self._is_assigned:
            if self._instance is None:
                self._build()
            # EnvPool takes a seed only when it is made.
            if self._family.takes_seed and pool_config(self._instance.env):
                self._build(seed=seed % 2**30)
            self._instance.assign(self._values)
            self._is_assigned = True
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            return self._instance.reset(seed)

    def _build(self, **more: int) -> None:
        self._close()
        blueprint = self._family.blueprint
        arguments = {**blueprint.arguments, "num_envs": self._count, **more}
        self._instance = HostInstance(
            dataclasses.replace(blueprint, arguments=arguments), self._values
        )
        self._close = weakref.finalize(self, self._instance.close)
        if (made := self._instance.env.num_envs) != self._count:
            raise InputError(
                f"{self._family.name} was asked for num_envs={self._count}, and made {made} lanes. "
                "Pass that argument on."
            )

    def _flat(self, obs: Any) -> np.ndarray:
        return _flattened(self._space, obs, self._count)

    def _blamed(self, method: str, error: BaseException) -> Exception:
        where = f"{self._family.name} failed in {method}"
        if isinstance(error, InputError | RunError):
            return type(error)(*error.args)
        if isinstance(error, SpaceMismatch):
            return RunError(f"{where}: {error}.")
        return raised_by_user_code(where, error, _ARRAYS * bool(self._values))


def _flattened(space: Space, batch: Any, count: int) -> np.ndarray:
    if isinstance(space, Group):
        parts = batch if space.keys is None else [batch[key] for key in space.keys]
        pairs = zip(space.members, parts, strict=True)
        return np.hstack([_flattened(member, part, count) for member, part in pairs])
    if (shape := np.shape(batch)) != (count, *space.shape):
        raise SpaceMismatch(f"expected observations of shape {(count, *space.shape)}, not {shape}")
    if isinstance(space, Box) and not space.is_image:
        return np.array(batch, np.float32).reshape(count, -1)
    return np.array([space.flatten(each) for each in batch])


def _success(info: Mapping[str, Any]) -> Any:
    """`_name` says which lanes have reported `name`."""
    for name in ("success", "is_success"):
        if name in info:
            return np.where(
                info.get(f"_{name}", True), np.asarray(info[name], bool), NO_SUCCESS_FLAG
            )
    return NO_SUCCESS_FLAG

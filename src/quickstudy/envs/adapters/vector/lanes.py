"""One live vector environment. It hides where each autoreset mode leaves its observations."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError, raised_by_user_code
from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import Box, Group, Space, SpaceMismatch, unflattened, without_mask
from quickstudy.core.types import NO_SUCCESS_FLAG, BatchStep, Task
from quickstudy.core.watchdog import Watched
from quickstudy.envs.adapters.host.instance import HostInstance
from quickstudy.envs.adapters.vector.masks import LaneMasks, by_lane, require_no_late_mask
from quickstudy.envs.wrappers import unwrapped

_ARRAYS = "Each condition reaches it as an array with an entry for each lane."


def pool_config(env: Any) -> Mapping[str, Any]:
    """EnvPool's settings. Any other simulator has none."""
    core = unwrapped(env)
    return core.config if hasattr(core, "all_env_ids") else {}


class Lanes:
    """`Simulations` whose lanes all move in each step, and which cannot be copied."""

    def __init__(self, family: Any, num_envs: int) -> None:
        self._family, self._count, self._space = family, num_envs, without_mask(family.spaces[0])
        self.instance: Any = None
        self.close: Callable[[], Any] = lambda: None
        self._watched = Watched(family.name)
        self._values: Task = {}
        self._all, self._diverged = np.arange(num_envs), np.zeros(num_envs, bool)
        self._masks = LaneMasks(family, num_envs) if flag_span(*family.spaces) else None
        self.state: list[np.ndarray] = []

    def assign(self, tasks: Sequence[Task]) -> None:
        """They take effect at the next reset of all lanes."""
        self._values = {key: np.array([task[key] for task in tasks]) for key in tasks[0]}
        self._is_assigned = False

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Of all lanes, or of those that the simulator is due to start anew."""
        try:
            if len(env_ids) == self._count:
                with self._watched:
                    obs = self._reset_all(int(seeds[0]) % 2**31)
                self._obs = self._seen(obs, self.instance.reset_info, env_ids)
            elif self._family.autoreset == "Disabled":
                mask = np.isin(self._all, env_ids)
                with self._watched:
                    obs, info = self.instance.env.reset(options={"reset_mask": mask})
                self._obs = self._seen(obs, info, env_ids)
        except (Exception, SystemExit) as error:
            raise self._blamed("reset", error) from error
        return self._obs

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        """All lanes move, but the actions of those not in `env_ids` do not matter."""
        if self._masks is not None:
            actions = self._masks.allowed(actions, env_ids)
        try:
            with self._watched:
                obs, reward, terminated, truncated, info = self.instance.step(actions)
            final = self._obs = self._seen(obs, info, self._all)
            success = self._success(info)
            if self._family.autoreset == "SameStep" and (ended := terminated | truncated).any():
                final, last_obs = final.copy(), by_lane(info, "final_obs")
                if isinstance(info, list):
                    last_info: Any = [each.get("final_info", {}) for each in info]
                else:
                    last_info = info.get("final_info", {})
                success = np.where(ended, self._success(last_info), success)
                for lane in np.flatnonzero(ended).tolist():
                    final[lane, : self._space.size] = self._space.flatten(last_obs[lane])
                if self._masks is not None:
                    self._masks.show_last(final, last_info, np.flatnonzero(ended))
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
        self.take_tasks(seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            return self.instance.reset(seed)

    def take_tasks(self, seed: int) -> None:
        if self._is_assigned:
            return
        try:
            if self.instance is None:
                self._build()
            # EnvPool takes a seed only when it is made.
            if self._family.takes_seed and pool_config(self.instance.env):
                self._build(seed=seed % 2**30)
            self.instance.assign(self._values)
        except (Exception, SystemExit) as error:
            raise self._blamed("taking its tasks", error) from error
        self._is_assigned = True

    def _seen(self, obs: Any, info: Any, lanes: np.ndarray) -> np.ndarray:
        flat = _flattened(self._space, obs, self._count)
        if self._masks is None:
            require_no_late_mask(self._family, info)
            return flat
        return self._masks.shown(self.instance, flat, info, lanes)

    def _success(self, info: Any) -> Any:
        if not (flags := by_lane(info, "success") or by_lane(info, "is_success")):
            return NO_SUCCESS_FLAG
        success = np.full(self._count, NO_SUCCESS_FLAG)
        success[list(flags)] = list(map(bool, flags.values()))
        return success

    def _build(self, **more: int) -> None:
        self.close()
        blueprint = self._family.blueprint
        arguments = {**blueprint.arguments, "num_envs": self._count, **more}
        self.instance = HostInstance(
            dataclasses.replace(blueprint, arguments=arguments), self._values
        )
        self.close = weakref.finalize(self, self.instance.close)
        if (made := self.instance.env.num_envs) != self._count:
            raise InputError(
                f"{self._family.name} was asked for num_envs={self._count}, and made {made} lanes. "
                "Pass that argument on."
            )

    def _blamed(self, method: str, error: BaseException) -> Exception:
        where = f"{self._family.name} failed in {method}"
        if isinstance(error, InputError | RunError):
            return type(error)(*error.args)
        if isinstance(error, SpaceMismatch):
            return RunError(f"{where}: {error}.")
        return raised_by_user_code(where, error, _ARRAYS * bool(self._values))


class OneLane:
    """A vector environment of one lane, with the methods that trial episodes call."""

    def __init__(self, family: Any, task: Task) -> None:
        self._lanes, self._space = Lanes(family, 1), family.spaces[0]
        self._lane, self._stream = np.zeros(1, int), np.random.default_rng(0)
        self.step: Callable[[Any], Any] = self._step
        self.assign(task)

    @property
    def env(self) -> Any:
        return self._lanes.instance.env

    def assign(self, task: Task) -> None:
        self._task = task
        self._lanes.assign([task])
        self._lanes.take_tasks(0)

    def reset(self, seed: int | None) -> Any:
        if pool_config(self.env):  # which takes its seed along with its tasks
            self._lanes.assign([self._task])
        seeds = self._stream.integers(2**31, size=1) if seed is None else np.array([seed])
        return unflattened(self._space, self._lanes.reset(self._lane, seeds)[0])

    def seed(self, seed: int) -> None:
        self._stream = np.random.default_rng(seed)

    def close(self) -> None:
        self._lanes.close()

    def _step(self, action: Any) -> tuple[Any, ...]:
        self._lanes.advance(self._lane, np.asarray(action)[None])
        obs, reward, terminated, _, truncated, _ = self._lanes.outcome()
        return unflattened(self._space, obs[0]), reward[0], terminated[0], truncated[0], {}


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

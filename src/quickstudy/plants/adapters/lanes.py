"""One live vector environment. It hides where each autoreset mode leaves its observations."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError, raised_by_user_code
from quickstudy.core.masks import (
    allows_action,
    best_allowed,
    flag_span,
    flat_mask,
    late_mask,
    unusable_mask,
)
from quickstudy.core.spaces import Box, Choices, Group, Masked, Space, SpaceMismatch, without_mask
from quickstudy.core.tasks import Task
from quickstudy.core.types import NO_SUCCESS_FLAG, BatchStep
from quickstudy.core.watchdog import Watched
from quickstudy.plants.adapters.host.instance import HostInstance
from quickstudy.plants.recording import BatchOfOne
from quickstudy.plants.wrappers import find_in_layers, unwrapped

KEY, _METHOD = "action_mask", "action_masks"
_ARRAYS = "Each condition reaches it as an array with an entry for each lane."


class LaneMasks:
    """Reads the lanes' action masks. An episode's last step needs no mask, so one that cannot be
    used is an error only once an action follows it."""

    def __init__(self, family: Any, lanes: int) -> None:
        self._family, (observation, self._action) = family, family.spaces
        self._is_apart = isinstance(observation, Masked)
        self._columns = slice(*flag_span(*family.spaces) or ())
        self._flags = np.zeros((lanes, sum(self._action.counts)), bool)

    def shown(
        self, instance: HostInstance, obs: np.ndarray, info: Any, lanes: np.ndarray
    ) -> np.ndarray:
        """Read these lanes' masks. Gives the flat observations, with the masks in them."""
        if not self._is_apart:
            self._flags = obs[:, self._columns] > 0
            return obs
        with instance.loans:
            masks = _called(instance.env) if self._family.calls_masks else by_lane(info, KEY)
        self._flags[lanes] = [self._flat(masks.get(lane)) for lane in lanes]
        return np.hstack([obs, self._usable(self._flags)])

    def show_last(self, obs: np.ndarray, last_info: Any, lanes: np.ndarray) -> None:
        """Write in the masks of lanes that restarted in the step that ended their episode."""
        if self._is_apart:
            masks = by_lane(last_info, KEY)
            flags = np.array([self._flat(masks.get(lane)) for lane in lanes])
            obs[lanes, self._columns] = self._usable(flags)

    def allowed(self, actions: np.ndarray, acting: np.ndarray) -> np.ndarray:
        """An idle lane is stepped too, so it gets an action that its mask allows."""
        if not allows_action(self._action, self._flags[acting]).all():
            problem = f"its action mask allows no action, or does not fit {self._action}"
            raise unusable_mask(self._family.name, problem)
        actions = actions.copy()
        for lane in np.setdiff1d(np.arange(len(actions)), acting):
            actions[lane] = self._action.legal(best_allowed(self._action, self._flags[lane]))
        return actions

    def _flat(self, mask: Any) -> np.ndarray:
        try:
            return flat_mask(self._action, mask)
        except SpaceMismatch:
            return np.zeros(self._flags.shape[1], bool)

    def _usable(self, flags: np.ndarray) -> np.ndarray:
        return flags | ~allows_action(self._action, flags)[:, None]


def by_lane(info: Any, name: str) -> dict[int, Any]:
    """A field of `info`. `_name` says which lanes have reported it, unless `info` is a list."""
    if isinstance(info, list):
        return {lane: each[name] for lane, each in enumerate(info) if name in each}
    if not info or name not in info:
        return {}
    values = info[name]
    reported = np.broadcast_to(info.get(f"_{name}", True), len(values))
    return {lane: values[lane] for lane in np.flatnonzero(reported).tolist()}


def _called(env: Any) -> dict[int, Any]:
    if callable(method := find_in_layers(env, _METHOD)):
        return dict(enumerate(method()))
    if not hasattr(core := unwrapped(env), "envs"):  # its members are in other processes
        return dict(enumerate(core.call(_METHOD)))
    masks: dict[int, Any] = dict.fromkeys(range(len(core.envs)), ())
    for lane, member in enumerate(core.envs):
        with suppress(Exception):  # it may fail once the episode is over
            masks[lane] = find_in_layers(member, _METHOD)()
    return masks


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
        """The tasks take effect at the next reset of all lanes."""
        self._values = {key: np.array([task[key] for task in tasks]) for key in tasks[0]}
        self._is_assigned = False

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Reset all lanes, or those that the simulator is due to start anew."""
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
            if isinstance(self._family.spaces[1], Choices) and by_lane(info, KEY):
                raise late_mask(self._family.name)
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


class OneLane(BatchOfOne):
    """A vector environment of one lane, for trial episodes."""

    @property
    def env(self) -> Any:
        return self.batch.instance.env

    def assign(self, task: Task) -> None:
        self._task = task
        self.batch.assign([task])
        self.batch.take_tasks(0)

    def reset(self, seed: int | None) -> Any:
        if pool_config(self.env):  # EnvPool takes its seed along with its tasks
            self.batch.assign([self._task])
        return super().reset(seed)

    def close(self) -> None:
        self.batch.close()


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

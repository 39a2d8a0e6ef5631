"""Many host environments stepped in a loop: the inside of a worker, or of the in-process pool."""

from collections import defaultdict
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.episodes import one_number, success_flag
from quickstudy.core.errors import ON_FAILURE, InputError, RunError, raised_by_user_code
from quickstudy.core.family import Family
from quickstudy.core.protocols import Instance
from quickstudy.core.spaces import SpaceMismatch, flat_dtype, vector_shape
from quickstudy.core.tasks import Task, describe_task, task_id
from quickstudy.core.types import FAILED, NO_SUCCESS_FLAG, InfoShapes, Spec, Step


def record_dtype(spec: Spec, info_shapes: InfoShapes) -> np.dtype:
    """One environment's step as a record, so that a pool's step can be copied at once."""
    size, obs_dtype = spec.observation.size, flat_dtype(spec.observation)
    action_shape, action_dtype = spec.action.policy_action
    return np.dtype(
        [
            ("obs", obs_dtype, (size,)),
            ("final_obs", obs_dtype, (size,)),
            ("action", action_dtype, action_shape),
            ("reward", np.float32),
            ("info", [(name, np.float32, shape) for name, shape in info_shapes]),
            *((name, bool) for name in ("terminated", "truncated", "first", "active", "diverged")),
            ("failed", bool),
            ("success", np.int8),
        ],
        align=True,
    )


def copy_records(records: np.ndarray) -> np.ndarray:
    # NumPy copies a structured array field by field, many times slower than it copies bytes.
    return records.view(np.uint8).copy().view(records.dtype)


def is_finite(values: np.ndarray) -> bool:
    # On the few numbers of a row, `all` takes twice as long.
    return np.count_nonzero(np.isfinite(values)) == values.size


def describe_place(name: str, step: int, task: Task) -> str:
    return f"{name} {f'at step {step}' if step else 'in reset'} on {describe_task(task)}"


def require_finite(
    values: np.ndarray, what: str, place: Callable[[int], str], advice: str = ""
) -> None:
    """`values` has a row for each environment, and `place` describes where one of them is."""
    if not is_finite(values):
        env_id = int(np.argwhere(~np.isfinite(values))[0, 0])
        raise RunError(f"{place(env_id)} gave {what} with NaN or infinity. {advice}".rstrip())


def stack_records(rows: list[np.ndarray]) -> Step:
    """[envs, rows], the order of a rollout, so that each field is then read front to back."""
    whole = np.dtype((np.void, rows[0].itemsize))
    return as_step(np.stack([row.view(whole) for row in rows], axis=1).view(rows[0].dtype))


def as_step(records: np.ndarray) -> Step:
    *fields, info = [records[name] for name in Step._fields]
    return Step._make([*fields, {name: info[name] for name in info.dtype.names or ()}])


class Job(NamedTuple):
    """What one environment is to run."""

    task: Task
    seed: int


class BankSettings(NamedTuple):
    family: Family
    name: str
    spec: Spec
    info_shapes: InfoShapes


class Bank:
    """Reads actions from `records` and writes each step there.

    `current[0]` is the environment that is running, which shows where a hang or a crash was.
    """

    def __init__(
        self, settings: BankSettings, current: MutableSequence[int], where: str = ""
    ) -> None:
        self._family, self._name, self._spec, self._info_shapes = settings
        self._current, self._where = current, where
        self._open: list[tuple[int, Instance]] = []
        self._flat_shape = vector_shape(self._spec.observation)

    def reset(self, records: np.ndarray, jobs: Sequence[Job | None], quota: int | None) -> None:
        """Start an environment for each job. It stops after `quota` episodes, if there is one."""
        self._jobs, self._quota = jobs, quota
        self._running = [env_id for env_id, job in enumerate(jobs) if job is not None]
        self._episodes = [0] * len(jobs)
        self._row, self._started_at = 0, [0] * len(jobs)
        self._flagged: list[int] = self._running.copy()  # those with a flag set in the last step

        records.view(np.uint8)[:] = 0
        self._out = as_step(records)
        self._actions, self._failed = records["action"], records["failed"]
        self._out.active[self._running] = self._out.first[self._running] = True
        try:
            self._instances = self._assign(jobs)
            for env_id, job in enumerate(jobs):
                if job is not None:
                    self._reset_env(env_id, job.seed)
                    if self._info_shapes:  # for a baseline's first action
                        info = getattr(self._instances[env_id], "reset_info", None)
                        self._record_info(env_id, info or {})
        except (Exception, SystemExit) as error:
            raise self._blamed(error) from error

    def step(self) -> None:
        out = self._out
        self._row += 1
        for env_id in self._flagged:
            out.terminated[env_id] = out.truncated[env_id] = out.first[env_id] = False
            self._failed[env_id] = False
        out.success.fill(NO_SUCCESS_FLAG)
        for field in out.info.values():
            field.fill(0)
        try:
            self._flagged = self._step_running_envs()
            require_finite(out.final_obs, "an observation", self.place, ON_FAILURE)
            require_finite(out.reward, "a reward", self.place, ON_FAILURE)

            out.obs[:] = out.final_obs
            for env_id in self._flagged:
                self._episodes[env_id] += 1
                if self._episodes[env_id] == self._quota:
                    out.active[env_id] = False
                    self._running.remove(env_id)
                else:
                    out.first[env_id] = True
                    self._reset_env(env_id, None)
        except (Exception, SystemExit) as error:
            raise self._blamed(error) from error

    def close(self) -> None:
        while self._open:
            self._open.pop()[1].close()

    def _step_running_envs(self) -> list[int]:
        """Returns those whose episode ended. This is the hot loop, so it uses locals."""
        out, instances = self._out, self._instances
        current, started_at = self._current, self._started_at
        final_obs, rewards = out.final_obs, out.reward
        flatten, flat_shape = self._spec.observation.flatten, self._flat_shape
        expired = self._row - self._spec.horizon

        # These are fresh arrays, so an environment may keep or edit the action that it is given.
        actions = self._spec.action.legal(self._actions)
        ended = []
        for env_id in self._running:
            current[0] = env_id
            obs, reward, terminated, truncated, info = instances[env_id].step(actions[env_id])
            is_flat = type(obs) is np.ndarray and obs.shape == flat_shape
            final_obs[env_id] = obs if is_flat else flatten(obs)
            rewards[env_id] = (
                reward if isinstance(reward, float) else one_number(reward, self._name)
            )
            if terminated or truncated or started_at[env_id] == expired:
                out.terminated[env_id] = bool(terminated)
                out.truncated[env_id] = bool(truncated) or started_at[env_id] == expired
                self._failed[env_id] = info is FAILED
                ended.append(env_id)
            if info and (self._info_shapes or "success" in info or "is_success" in info):
                self._record_info(env_id, info)
        return ended

    def _record_info(self, env_id: int, info: dict[str, Any]) -> None:
        if (flag := success_flag(info)) is not None:
            self._out.success[env_id] = bool(flag)
        for name, shape in self._info_shapes:
            if name in info:
                if (found := np.shape(info[name])) != shape:
                    raise InputError(f"info[{name!r}] has shape {found}, but {shape} was declared.")
                self._out.info[name][env_id] = info[name]

    def _reset_env(self, env_id: int, seed: int | None) -> None:
        self._current[0] = env_id
        self._started_at[env_id] = self._row
        obs = self._spec.observation.flatten(self._instances[env_id].reset(seed))
        if not is_finite(obs):
            raise RunError(f"{self.place()} gave an observation with NaN or infinity.")
        self._out.obs[env_id] = obs

    def _assign(self, jobs: Sequence[Job | None]) -> dict[int, Instance]:
        """Give each job an instance, if possible one that already holds its task."""
        by_task = defaultdict(list)
        for index, (held, _) in enumerate(self._open):
            by_task[held].append(index)
        distinct = {id(job.task): job.task for job in jobs if job is not None}
        ids = {address: task_id(task) for address, task in distinct.items()}
        wanted = {env_id: (job.task, ids[id(job.task)]) for env_id, job in enumerate(jobs) if job}
        chosen = {
            env_id: by_task[key].pop(0) for env_id, (_, key) in wanted.items() if by_task[key]
        }

        spare = [index for indices in by_task.values() for index in indices]
        for env_id, (task, key) in wanted.items():
            if env_id in chosen:
                continue
            self._current[0] = env_id
            if spare:
                chosen[env_id] = index = spare.pop()
                instance = self._open[index][1]
                self._open[index] = (-1, instance)  # it holds no known task until `assign` returns
                instance.assign(task)
                self._open[index] = (key, instance)
            elif self._open and self._family.traits.one_per_process:
                raise InputError(
                    f"Instances of {self._name} share state, so each needs a process, and this run "
                    f"keeps {len(wanted)} alive in one. Leave out --workers, or lower --num-envs."
                )
            else:
                chosen[env_id] = len(self._open)
                self._open.append((key, self._family.open(task)))
        return {env_id: self._open[index][1] for env_id, index in chosen.items()}

    def place(self, env_id: int | None = None) -> str:
        """Where an environment is, by default the one that is running."""
        env_id = max(self._current[0], 0) if env_id is None else env_id
        job, step = self._jobs[env_id], self._row - self._started_at[env_id]
        assert job is not None
        return describe_place(self._name, step, job.task) + self._where

    def _blamed(self, error: BaseException) -> Exception:
        if isinstance(error, InputError | RunError):
            return type(error)(*error.args)
        if isinstance(error, SpaceMismatch):
            return RunError(
                f"{self.place()} gave an observation that does not fit its space: {error}."
            )
        in_step = self._row > self._started_at[max(self._current[0], 0)]
        return raised_by_user_code(f"{self.place()} failed", error, ON_FAILURE * in_step)

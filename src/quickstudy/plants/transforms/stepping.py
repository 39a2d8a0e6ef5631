"""Apply a family's `Rules` to one live environment, or to a batch of them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from quickstudy.core.episodes import one_number, success_flag
from quickstudy.core.randomness import keyed_bits, keyed_normal, keyed_uniform
from quickstudy.core.spaces import unflattened, without_mask
from quickstudy.core.tasks import LATER, Task, changes_at, conditions_at
from quickstudy.core.types import FAILED, TRUE_OBSERVATION, BatchStep
from quickstudy.plants.transforms.rules import Rules, charged, lagged, queued, sensed, shown


def _idle_actions(family: Any, count: int) -> np.ndarray:
    """What the plant gets until the first delayed action arrives, in the simulator's own units."""
    space, idle = family.spaces[1], family.rules.imperfections.idle
    return space.legal(np.array([idle] * count, space.policy_action[1]))


class TransformedInstance:
    def __init__(self, family: Any, task: Task) -> None:
        self._family, self._space = family, family.plain.spaces[0]
        self._rules: Rules = family.rules
        self._real = real = self._rules.imperfections
        self._columns = np.array(real.columns if real else (), int)
        self._sent = deque[Any]()
        self._lagging: Any = None
        self._stream = np.random.default_rng(0)
        self._task = self._conditions = task  # the conditions are those of the next step
        self._inner = family.plain.open(self._rules.for_simulator(task))
        self.step: Any = self._step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def assign(self, task: Task) -> None:
        self._change(self._task)  # an environment that is kept must be as it was built
        self._inner.assign(self._rules.for_simulator(task))
        self._task = self._conditions = task

    def reset(self, seed: int | None) -> Any:
        if seed is not None and self._real:
            self._stream = np.random.default_rng([seed, 1])  # apart from the simulator's own
        self._change(self._task)
        self._steps, self._shown = 0, None
        if self._real:
            self._noise, delay, self._lag, self._bias = self._real.of_task(self._task)
            self._sent = deque(_idle_actions(self._family, delay) if delay else ())
            if size := len(self._real.lagging):
                self._lagging = (
                    self._family.spaces[1].legal(self._stream.uniform(-1, 1, size)).ravel()
                )
        if self._rules.charges:
            self._horizon = self._family.plain.spec.horizon
            self._worst = self._family.worst_reward()
        return self._observed(self._inner.reset(seed))

    def _step(self, action: Any) -> tuple[Any, ...]:
        rules, self._steps = self._rules, self._steps + 1
        if self._sent:  # a deque is several times faster than `queued` on one action
            self._sent.append(action)
            action = self._sent.popleft()
        if self._lagging is not None:
            mean, self._lagging = lagged(self._lagging, action.ravel(), self._lag, np)
            action = mean.astype(action.dtype).reshape(action.shape)
        obs, reward, terminated, truncated, info = self._inner.step(action)
        if rules.charges:
            reward = reward if isinstance(reward, float) else one_number(reward, self._family.name)
            # --on-failure has already charged a step that FAILED.
            fails = terminated and info is not FAILED and not success_flag(info)
            if fails or reward < self._worst:  # any other step would only pay for NumPy's calls
                left = self._horizon - self._steps
                reward, self._worst = charged(reward, fails, left, self._worst, np)
        if changes_at(self._task, self._steps):
            self._change(conditions_at(self._task, self._steps))
        if len(self._columns) and info is not FAILED:
            info = {**(info or {}), TRUE_OBSERVATION: self._space.flatten(obs)}
        return self._observed(obs), reward, terminated, truncated and not rules.is_endless, info

    def _change(self, conditions: Task) -> None:
        if conditions is not self._conditions:
            self._inner.change(self._rules.for_simulator(conditions))
            self._conditions, self._shown = conditions, None

    def _observed(self, obs: Any) -> Any:
        if len(self._columns):
            draws = self._stream.standard_normal(len(self._columns))
            flat = sensed(self._space.flatten(obs), self._columns, draws * self._noise + self._bias)
            obs = unflattened(self._space, flat)
        if self._rules.fields is None:
            return obs
        self._shown = self._shown or self._rules.fields(self._conditions)
        return self._family.with_task(obs, self._shown)


class TransformedBatch:
    def __init__(self, family: Any, num_envs: int, threads: int) -> None:
        self._rules: Rules = family.rules
        self._real = self._rules.imperfections
        self._inner, self._actions = family.plain.open_batch(num_envs, threads), family.spaces[1]
        self._own = without_mask(family.plain.spaces[0]).size  # the task goes before a mask
        has_memory = self._real or self._rules.charges
        self._autoreset = family.plain.autoreset if family.has_lanes and has_memory else None
        self._resetting = np.zeros(num_envs, bool)  # lanes that spend the next row on their reset
        self._steps, self._left = np.zeros((2, num_envs), np.int64)
        self._seeds, self._worst = np.zeros(num_envs, np.uint64), np.zeros(num_envs)
        self.state = list(self._inner.state)  # checkpoints depend on its order
        if self._rules.charges:
            self._fresh = family.plain.spec.horizon, family.worst_reward()
            self.state += [self._left, self._worst]
        if self._real:
            self._idle = _idle_actions(family, self._real.longest_delay + 1)
            self._sent = np.stack([self._idle] * num_envs)
            self.state += [self._sent, self._steps, self._seeds]
            self._lagging = np.zeros((num_envs, len(self._real.lagging)))
            self.state += [self._lagging] * bool(self._real.lagging)

    def assign(self, tasks: Sequence[Task]) -> None:
        self._tasks, self._legs = tasks, np.zeros(0)
        if self._real:
            noises, delays, lags, biases = zip(*map(self._real.of_task, tasks), strict=True)
            self._noises, self._biases = (
                np.array([np.broadcast_to(x, len(self._real.columns)) for x in levels])
                for levels in (noises, biases)
            )
            self._lags = np.array(lags)
            self._delays = np.arange(len(tasks)), np.array(delays, int)
        if LATER not in tasks[0]:  # `reset` assigns the tasks that have a course
            self._take_on(tasks)

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        self._steps[env_ids], self._seeds[env_ids], self._resetting[env_ids] = 0, seeds, False
        self._restart(env_ids)
        self._follow_courses()
        return self._observed(self._inner.reset(env_ids, seeds))

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        self._follow_courses()  # which has work only after `state` was written back
        if self._real:
            sent = self._sent.swapaxes(0, 1)
            sent[...] = queued(sent, actions, np)
            actions = self._sent[self._delays]
            if self._real.lagging:
                flat = actions.reshape(self._lagging.shape)
                mean, self._lagging[:] = lagged(self._lagging, flat, self._lags, np)
                actions = mean.astype(actions.dtype).reshape(actions.shape)
            self._steps[env_ids] += 1
        if self._rules.charges:
            self._left[env_ids] -= 1
        self._inner.advance(env_ids, actions)

    def outcome(self) -> BatchStep:
        step = self._inner.outcome()
        terminated, reward = step.terminated.astype(bool), step.reward
        if self._rules.charges:
            fails = terminated & np.not_equal(step.success, 1)
            reward, self._worst[:] = charged(reward, fails, self._left, self._worst, np)
            reward = reward.astype(step.reward.dtype)
        if self._autoreset:  # a lane may restart with no call of `reset`
            ended = terminated | step.truncated
            self._restart(self._resetting if self._autoreset == "NextStep" else ended)
            self._resetting = ended
        self._follow_courses()
        return step._replace(obs=self._observed(step.obs), reward=reward)

    def _restart(self, env_ids: np.ndarray) -> None:
        if self._rules.charges:
            self._left[env_ids], self._worst[env_ids] = self._fresh
        if self._real:
            self._sent[env_ids] = self._idle
        if self._real and (size := len(self._real.lagging)):
            draws = keyed_uniform(keyed_bits(~self._seeds, self._steps), size)
            self._lagging[env_ids] = self._actions.legal(2 * draws - 1).reshape(-1, size)[env_ids]

    def _follow_courses(self) -> None:
        """Give the simulators their present conditions, if those have changed."""
        if course := self._tasks[0].get(LATER):
            legs = self._steps // (1 if course["glides"] else course["steps"])
            if not np.array_equal(legs, self._legs):
                self._legs = legs
                self._take_on([*map(conditions_at, self._tasks, self._steps.tolist())])

    def _take_on(self, conditions: Sequence[Task]) -> None:
        self._inner.assign([*map(self._rules.for_simulator, conditions)])
        if (fields := self._rules.fields) is not None:
            self._shown = np.stack([shown(fields, each) for each in conditions])

    def _observed(self, obs: np.ndarray) -> np.ndarray:
        if self._real and (columns := list(self._real.columns)):
            draws = keyed_normal(keyed_bits(self._seeds, self._steps), len(columns))
            obs = sensed(obs.astype(float), columns, draws * self._noises + self._biases)
        if self._rules.fields is None:
            return obs
        return np.hstack([obs[:, : self._own], self._shown, obs[:, self._own :]])

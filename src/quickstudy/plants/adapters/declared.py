"""What `OdeEnv` and `FmuEnv` share: a class that declares a plant's inputs, outputs and goals."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Protocol

import gymnasium
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.plants.keys.parameters import right_names

_SET_POINT = "_set_point"
_HOLD = (0.3, 0.6)  # of a set-point, as a share of the episode: long enough for the plant to rest
_USUAL_STEPS = 100  # in place of an episode's length, where the class gives none


class Plant(Protocol):
    """The equations or the FMU behind a `DeclaredEnv`."""

    action_space: gymnasium.Space[Any]
    action_names: list[str]
    output_names: list[str]  # of the flat outputs
    state_names: list[str]  # the keys that set where it starts

    def named(self) -> dict[str, Any]: ...

    def update(self, values: Mapping[str, Any]) -> None: ...

    def start(
        self, rng: np.random.Generator, drawn: Mapping[str, Any], options: Mapping[str, Any]
    ) -> list[float]:
        """Gives the outputs. `options` override the keys, and those override `drawn`."""

    def advance(self, action: Any, values: dict[str, Any]) -> tuple[list[float], bool]:
        """Gives the outputs, and whether the plant asks to end. It fills in `values`."""

    def close(self) -> None: ...


class DeclaredEnv(gymnasium.Env[np.ndarray, Any]):
    """A keyword argument sets a parameter of the plant, or else a number of the class."""

    inputs: Mapping[str, tuple[Any, Any]]  # the action: each variable with its range
    outputs: Sequence[str]  # the observation
    set_points: Mapping[str, tuple[float, float]] | None = None  # outputs to hold, in these ranges
    step_size: float | None = None
    max_episode_steps: int | None = None

    def reward(self, values: Mapping[str, Any]) -> float:
        """After a step. By default, minus each error as a share of its set-point's range."""
        total = 0.0
        for name, (low, high) in self.__ranges.items():
            total -= abs(values[name] - values[name + _SET_POINT]) / (high - low)
        return total

    def terminated(self, values: Mapping[str, Any]) -> bool:
        return False

    def start_values(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """Values for one episode, such as a random first state. A key that is set wins."""
        return {}

    # Private names are mangled, because a subclass may well have a `_steps` or a `_plant`.
    def __init__(self, /, *, render_mode: str | None = None, **parameters: Any) -> None:
        self.render_mode, name = render_mode, type(self).__name__
        self._require_declared("inputs", Mapping, '{"valve": (0.0, 1.0)}')
        if type(self).reward is DeclaredEnv.reward and not self.set_points:
            raise InputError(
                f"{name} needs a method reward(self, values), or set-points, as in: "
                'set_points = {"level": (0.5, 2.0)}'
            )
        self.__plant = self._declared_plant(parameters)
        self.__steps, self.__in_episode = 0, False
        self.__connect()

    def named_parameters(self) -> Mapping[str, Any]:
        """Every name that can be a key, with its present value."""
        return self.__plant.named()

    def named_states(self) -> list[str]:
        """The keys that set where an episode starts."""
        return self.__plant.state_names

    def tracked_columns(self) -> tuple[tuple[int, int], ...]:
        """The index of each output that has a set-point, and of that set-point."""
        names = self.__plant.output_names
        return tuple((names.index(x), len(names) + n) for n, x in enumerate(self.__ranges))

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Set keys. A state's, and all of an FMU's, hold from the next `reset` on."""
        space = self.__plant.action_space
        self.__plant.update(values)
        if self.__plant.action_space is not space:  # an FMU's arrays have been resized
            self.__in_episode = False
            self.__connect()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """`options` are keys for this episode alone."""
        super().reset(seed=seed)
        self.__steps, self.__in_episode, rng = 0, False, self.np_random
        outputs = self.__plant.start(rng, self.start_values(rng) or {}, options or {})
        self.__wanted: dict[str, float] = {}
        self.__due = dict.fromkeys(self.__ranges, 0)
        self.__in_episode = True
        return self.__observation(outputs), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.__in_episode:
            raise gymnasium.error.ResetNeeded("The plant is not running. Call reset first.")
        self.__in_episode, values = False, _Values(self.__wanted)  # in case the plant fails
        outputs, ended = self.__plant.advance(action, values)
        self.__steps, self.__in_episode = self.__steps + 1, not ended
        if self.__elements:
            values.update((name, outputs[place]) for name, place in self.__elements)
        reward, terminated = self.reward(values), bool(self.terminated(values)) or ended
        truncated = not terminated and self.__steps >= (self.max_episode_steps or math.inf)
        info = {name: values[name] for name in self.__hidden if name in values}
        return self.__observation(outputs), reward, terminated, truncated, info

    def close(self) -> None:
        self.__in_episode = False
        self.__plant.close()

    def _declared_plant(self, parameters: dict[str, Any]) -> Plant:
        raise NotImplementedError

    def _require_declared(self, attribute: str, kinds: Any, example: str) -> None:
        if not (isinstance(value := getattr(self, attribute, None), kinds) and value):
            name = type(self).__name__
            raise InputError(f"{name} needs `{attribute}`, as in: {attribute} = {example}")

    def _take_declared_numbers(self, parameters: dict[str, Any], keys: Any) -> None:
        """Move the arguments that are no `keys`, but numbers of the class, to attributes."""
        for name in [x for x in parameters if x not in keys]:
            declared = getattr(type(self), name, "")
            if isinstance(declared, Real) or name in ("step_size", "max_episode_steps"):
                setattr(self, name, parameters.pop(name))

    def __observation(self, outputs: list[float]) -> np.ndarray:
        """The set-points in it are those for the next step."""
        for name, due in self.__due.items():
            if due <= self.__steps:
                hold = self.np_random.uniform(*_HOLD) * (self.max_episode_steps or _USUAL_STEPS)
                self.__due[name] = self.__steps + math.ceil(hold)
                self.__wanted[name + _SET_POINT] = self.np_random.uniform(*self.__ranges[name])
        return np.array([*outputs, *self.__wanted.values()])

    def __connect(self) -> None:
        plant, cls = self.__plant, type(self)
        self.__ranges = ranges(cls.__name__, "set_points", self.set_points or {})
        for name, (low, high) in self.__ranges.items():
            if name not in plant.output_names:
                raise InputError(
                    f"{cls.__name__} has a set-point for {name!r}, which it does not measure."
                    + right_names(name, plant.output_names, "outputs")
                )
            if low == high:
                raise InputError(
                    f"In `set_points`, give {name} a range. To hold it at one value, write a "
                    f"reward, and give --track {name}={low:g}."
                )
        # A reward finds an array under its own name, and a tracked element under the column's.
        self.__elements = [(x, plant.output_names.index(x)) for x in self.__ranges if "[" in x]
        self.__hidden = [x for x in plant.state_names if x not in plant.output_names]
        names = [*plant.output_names, *(name + _SET_POINT for name in self.__ranges)]
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(names),), np.float64)
        self.action_space = plant.action_space
        for attribute, own in (("observation_names", names), ("action_names", plant.action_names)):
            if not hasattr(cls, attribute):
                setattr(self, attribute, own)


def ranges(owner: str, attribute: str, given: Any) -> dict[str, tuple[float, float]]:
    """Checked ranges by name. One number stands for a range of no width."""
    if not isinstance(given, Mapping):
        raise InputError(f'Give {owner}\'s `{attribute}` as a dict, as in {{"level": (0.5, 2.0)}}.')
    found = {}
    for name, ends in given.items():
        try:
            low, high = map(float, (ends, ends) if isinstance(ends, Real) else ends)
            if not (isinstance(name, str) and math.isfinite(high - low) and low <= high):
                raise ValueError
        except (TypeError, ValueError):
            raise InputError(
                f"In `{attribute}`, give {name} a finite range as (low, high), not {ends!r}."
            ) from None
        found[name] = low, high
    return found


def positive_step(owner: str, step_size: Any) -> float:
    if not (isinstance(step_size, Real) and 0 < float(step_size) < math.inf):
        raise InputError(f"Give a positive `step_size`: the time in {owner} between two actions.")
    return float(step_size)


class _Values(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise InputError(
            f"`values` has no {name!r}: a variable must be in `outputs` to be read."
            + right_names(str(name), self, "names")
        )

"""An actor that is ordinary Python, such as a user's PID, and so cannot be compiled."""

from typing import Any, Protocol

import numpy as np

from quickstudy.core import activity
from quickstudy.core.types import Step


class Player(Protocol):
    """Plays one slot."""

    def act(self, obs: np.ndarray, first: bool) -> np.ndarray:
        """From a flat observation to an action as a policy gives it."""

    def observe(self, reward: float, done: bool) -> None: ...


class PythonActor:
    """The sampler takes it wherever it takes an `Actor`, apart from Ray and collecting by rows."""

    def player(self) -> Player:
        raise NotImplementedError

    def initial_memory(self) -> None:
        return None


class Players:
    """Those of one wave. Unlike a compiled actor, none is ever called on padding."""

    def __init__(self, actor: PythonActor, shape: tuple[int, ...], action: Any) -> None:
        """`action` is the shape and the dtype of one."""
        self._actor, self._shape, self._action = actor, shape, action
        self._players: dict[int, Player] = {}
        self._acted: list[int] = []

    def act(self, step: Step) -> np.ndarray:
        """`step` has one axis of slots."""
        self.observe(step)
        self._acted = np.flatnonzero(step.active).tolist()
        activity.advance(len(self._acted))
        actions = np.zeros((len(step.active), *self._action[0]), self._action[1])
        for slot in self._acted:
            if slot not in self._players:
                self._players[slot] = self._actor.player()
            actions[slot] = self._players[slot].act(step.obs[slot], bool(step.first[slot]))
        return actions.reshape(*self._shape, -1)

    def observe(self, step: Step) -> None:
        for slot in self._acted:
            done = bool(step.terminated[slot] or step.truncated[slot])
            self._players[slot].observe(float(step.reward[slot]), done)
        self._acted = []

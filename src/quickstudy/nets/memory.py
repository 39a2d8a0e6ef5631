"""What a policy's memory must provide."""

from abc import abstractmethod
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax

State = TypeVar("State")


class Memory(eqx.Module, Generic[State]):
    """Sums up a history in a state. `x` is any pytree that the memory understands.

    It is an abstract module, as Equinox's modules cannot inherit from a `typing.Protocol`.
    """

    @abstractmethod
    def initial_state(self) -> State:
        """Of an empty history."""

    @abstractmethod
    def step(self, state: State, x: Any) -> tuple[State, Any]:
        """The next state, and an output."""

    def sequence(self, state: State, xs: Any) -> tuple[State, Any]:
        """The last state, and every output. `xs` and the outputs have a leading time axis."""
        return jax.lax.scan(lambda state, x: self.step(state, x), state, xs)

"""What a team needs of the live environment beneath it."""

from collections.abc import Mapping
from typing import Any, Protocol

from quickstudy.core.protocols import Instance


class Simulator(Instance, Protocol):
    env: Any  # the user's own object
    reset_info: Mapping[Any, Any]

    def seed(self, seed: int) -> None: ...

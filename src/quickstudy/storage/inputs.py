"""What a run starts from besides its options: demonstrations, or another run's policy or skills."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.core.options import checked_value


@dataclass(frozen=True)
class Inputs:
    demos: Any = None  # a path, or from Python a list of episodes
    columns: Mapping[str, str | Sequence[str]] | None = None
    init: Any = None  # a run's path, or from Python an agent
    reset_std: bool = False
    skills: Any = None  # like `init`

    def __post_init__(self) -> None:
        checked_value("reset_std", self.reset_std, bool)
        if self.columns and self.demos is None:
            raise InputError("--columns needs --demos.")
        if self.reset_std and self.init is None:
            raise InputError("--reset-std needs --init.")

    def recordable(self) -> "Inputs":
        """A Python object is recorded as empty text: it was given, and cannot be found again."""

        def path(source: Any) -> str | None:
            if isinstance(source, str | os.PathLike):
                return source and str(Path(source).expanduser().absolute())  # type: ignore[return-value]
            return None if source is None else ""

        paths = {name: path(getattr(self, name)) for name in ("demos", "init", "skills")}
        return dataclasses.replace(self, **paths)  # type: ignore[arg-type]

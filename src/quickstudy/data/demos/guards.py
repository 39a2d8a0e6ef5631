"""What a reader checks before it trusts a file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quickstudy.core.errors import InputError, QuickstudyWarning, import_extra

LARGEST_BYTES = 2 << 30

PICKLE_ADVICE = (
    "Loading one can run any code, so quickstudy never does. If you trust it, load it yourself "
    "and save it with numpy.savez(file, observations=..., actions=..., rewards=..., dones=...)."
)


class SequenceGuess(QuickstudyWarning):
    """Each observation has its own action, but which step follows which is a guess.

    Cloning does not depend on that, and adapting does.
    """


class UnmarkedEpisode(SequenceGuess):
    """Nothing marks an ending, so all the rows are taken for one episode."""


def guess(message: str, kind: type[SequenceGuess] = SequenceGuess) -> None:
    warnings.warn(message, kind, stacklevel=2)


def require_within_limit(name: object, size: float) -> None:
    if size > LARGEST_BYTES:
        raise InputError(
            f"{name} holds {size / 2**30:,.1f} GiB or more once unpacked, and the limit for "
            f"demonstrations is {LARGEST_BYTES >> 30} GiB. Give fewer episodes."
        )


@contextmanager
def damage_reported(name: object, kind: str) -> Iterator[None]:
    """Around a parser, which may raise nearly anything on a broken file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{name} is a truncated or damaged {kind} ({' '.join(problem.split())[:200]}). Copy "
            "or download it again."
        ) from error


def from_extra(module: str, purpose: str) -> Any:
    return import_extra(module, "demos", f"{purpose} needs {module}")

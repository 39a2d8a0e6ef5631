"""The exception and warning classes, and helpers that word their messages."""

import difflib
import os
import re
import shlex
import subprocess
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from quickstudy.core.watchdog import Watched

ON_FAILURE = "If it may fail now and then, --on-failure end ends such an episode and goes on."

# What a POSIX shell or cmd.exe would still act on between double quotes.
_SPECIAL_IN_QUOTES = re.compile(r'["$`!]|\\(\\|\n|$)')


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Something failed while running: the environment, a worker or the disk."""


class Hang(RunError):
    """A user's code hung, or crashed its process repeatedly. The work is not retried."""


class QuickstudyWarning(UserWarning):
    """The run goes on, but its result may not be what the user wants."""


def warn(message: str) -> None:
    warnings.warn(message, QuickstudyWarning, stacklevel=2)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or nothing if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def listed(names: Iterable[str], last: str = "or") -> str:
    """The names as in "a, b or c"."""
    *others, final = names
    return f"{', '.join(others)} {last} {final}" if others else final


def install_line(extra: str) -> str:
    """How to install an extra. Not from PyPI, where a package of this name would not be ours."""
    return f'In quickstudy\'s folder, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str, need: str) -> Any:
    """A module that an optional extra installs. `need` begins the refusal if it is missing."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"{need} ({error}). {install_line(extra)}") from error


def raised_by_user_code(where: str, error: BaseException, advice: str = "") -> RunError:
    """A RunError with the traceback in its text, as pickling it in a worker drops the object."""
    text = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"{where}:\n{text}\n{advice}".rstrip())


@contextmanager
def blamed_on(where: str) -> Iterator[None]:
    """Watch a user's code for hangs and errors. `where` is as in "Oven failed while starting"."""
    try:
        with Watched(where.replace(" failed", "", 1), starting=True):
            yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise raised_by_user_code(where, error) from error


def shell_word(word: str) -> str:
    """A word of a command that a message offers, quoted for both a POSIX shell and cmd.exe."""
    if shlex.quote(word) == word:
        return word
    if not _SPECIAL_IN_QUOTES.search(word):
        return f'"{word}"'
    # No quoting suits both, so this machine's shell decides.
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(shell_word, words))

"""Commands that a message offers, quoted so that cmd.exe takes them as well as a POSIX shell."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable

# What a POSIX shell or cmd.exe would still act on between double quotes.
_ACTIVE = re.compile(r'["$`!]|\\(\\|\n|$)')


def shell_word(word: str) -> str:
    if shlex.quote(word) == word:
        return word
    if not _ACTIVE.search(word):
        return f'"{word}"'
    # No quoting suits both, so this machine's shell decides.
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(shell_word, words))

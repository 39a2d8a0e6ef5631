"""Run the command in a forked child, and watch over it.

Native code in a simulator can crash its process, hang where Python cannot interrupt it, or print
the same line thousands of times. Only another process can answer that with a clear message.
"""

import mmap
import os
import re
import select
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

from quickstudy.core import watchdog

_MOST_OF_A_FORM = 20  # lines that differ only in their numbers
_MOST_REMEMBERED = 100_000
_LONGEST_LINE = 1 << 16
_FORWARDED = (signal.SIGINT, signal.SIGTERM)
_EXIT_SECONDS = 20.0

_status = mmap.mmap(-1, 1)  # the command's exit status plus one, once it has finished


def supervised() -> None:
    """Fork, and return only in the child, whose descriptors 1 and 2 then lead to the parent."""
    (prints, to_parent), (lifeline, _held_open) = os.pipe(), os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    if not (child := os.fork()):
        os.close(prints)
        os.close(_held_open)
        watchdog.end_with_parent(lifeline, os.getpid())
        for descriptor in (1, 2):
            os.dup2(to_parent, descriptor)
        os.close(to_parent)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
        return
    os.close(to_parent)
    for number in _FORWARDED:
        signal.signal(number, lambda number, frame: os.kill(child, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    os._exit(_watch(child, _Prints(prints)))


def finished(status: int) -> None:
    """The status stands, even if a library then crashes or hangs as it is unloaded."""
    _status[0] = 1 + status


class _Prints:
    """What simulators print goes on to stderr, and each line only once."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._begun = descriptor, b""
        self._shown, self._forms, self._left_out = set[bytes](), Counter[bytes](), 0

    def relay(self, seconds: float) -> bool:
        """Pass on what arrives within `seconds`, and say whether anything did."""
        is_ready = select.select([self._descriptor], [], [], seconds)[0]
        new = os.read(self._descriptor, _LONGEST_LINE) if is_ready else b""
        lines = (self._begun + new).splitlines(keepends=True)
        goes_on = new and not new.endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE
        self._begun = lines.pop() if goes_on else b""
        _say(b"".join(line for line in lines if self._is_new(line)))
        return bool(new)

    def finish(self) -> None:
        for _ in range(16):  # a program that the simulator left running may never stop printing
            if not self.relay(0):
                break
        if self._left_out:
            _say(f"({self._left_out:,} repeated lines from the simulator are left out.)\n".encode())

    def _is_new(self, line: bytes) -> bool:
        form = re.sub(rb"[\s\d.eE+-]*\d[\s\d.]*", b"0", line)
        if line in self._shown or self._forms[form] >= _MOST_OF_A_FORM:
            self._left_out += bool(line.strip())
            return False
        if len(self._shown) < _MOST_REMEMBERED:
            self._shown.add(line)
            self._forms[form] += 1
        return True


def _watch(child: int, prints: _Prints) -> int:
    page, hang, worked_at = watchdog.own_page(), None, 0.0
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        prints.relay(watchdog.POLL_SECONDS)
        worked_at = worked_at if _status[0] and worked_at else time.monotonic()
        if (hang := hang or page.hang()) or time.monotonic() > worked_at + _EXIT_SECONDS:
            os.kill(child, signal.SIGKILL)
    for number in _FORWARDED:
        signal.signal(number, signal.SIG_IGN)
    prints.finish()
    if _status[0]:
        return _status[0] - 1
    code = os.waitstatus_to_exitcode(ended[1])
    if code in (-signal.SIGINT, -signal.SIGTERM):
        return 130
    message = hang or page.crash(watchdog.fate(code))
    if message is None and code < 0:
        message = f"The command {watchdog.fate(code)}."
    if message is None:
        return code
    cursor = "\x1b[?25h" * sys.stderr.isatty()  # which the progress bar hides
    _say(f"{cursor}error: {message} What a run had saved is kept.\n".encode())
    return 1


def _say(text: bytes) -> None:
    with suppress(OSError):  # whoever read stderr has gone
        sys.stderr.buffer.write(text)
        sys.stderr.buffer.flush()

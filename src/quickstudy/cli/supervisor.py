"""Run the command in a forked child, which the parent process supervises.

Native code in a simulator can crash its process, hang where Python cannot interrupt it, or print
the same line thousands of times. Only another process can then give a clear message.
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

_MOST_SIMILAR_LINES = 20  # shown, of those that differ only in their numbers
_MOST_REMEMBERED = 100_000
_LONGEST_LINE = 1 << 16
_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_EXIT_SECONDS = 20.0  # that a finished child has to exit, before it is killed

_status = mmap.mmap(-1, 1)  # shared with the parent: 0, or the finished command's exit status + 1


def supervised() -> None:
    """Fork, and return only in the child, whose descriptors 1 and 2 then lead to the parent."""
    (output, to_parent), (lifeline, _held_open) = os.pipe(), os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
    if not (child := os.fork()):
        os.close(output)
        os.close(_held_open)
        watchdog.end_with_parent(lifeline, os.getpid())
        for descriptor in (1, 2):
            os.dup2(to_parent, descriptor)
        os.close(to_parent)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
        return
    os.close(to_parent)
    for number in _FORWARDED_SIGNALS:
        signal.signal(number, lambda number, frame: os.kill(child, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
    os._exit(_watch(child, _OutputFilter(output)))


def finished(status: int) -> None:
    """Record the exit status, which holds even if a library then crashes or hangs at exit."""
    _status[0] = 1 + status


class _OutputFilter:
    """Copies what the child prints to stderr, without repeated lines."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._partial_line = descriptor, b""
        self._shown, self._patterns, self._left_out = set[bytes](), Counter[bytes](), 0

    def relay(self, seconds: float) -> bool:
        """Pass on what arrives within `seconds`, and say whether anything did."""
        is_ready = select.select([self._descriptor], [], [], seconds)[0]
        new = os.read(self._descriptor, _LONGEST_LINE) if is_ready else b""
        lines = (self._partial_line + new).splitlines(keepends=True)
        is_partial = new and not new.endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE
        self._partial_line = lines.pop() if is_partial else b""
        _say(b"".join(line for line in lines if self._is_new(line)))
        return bool(new)

    def finish(self) -> None:
        for _ in range(16):  # a program that the simulator left running may never stop printing
            if not self.relay(0):
                break
        if self._left_out:
            _say(f"({self._left_out:,} repeated lines from the simulator are left out.)\n".encode())

    def _is_new(self, line: bytes) -> bool:
        pattern = re.sub(rb"[\s\d.eE+-]*\d[\s\d.]*", b"0", line)
        if line in self._shown or self._patterns[pattern] >= _MOST_SIMILAR_LINES:
            self._left_out += bool(line.strip())
            return False
        if len(self._shown) < _MOST_REMEMBERED:
            self._shown.add(line)
            self._patterns[pattern] += 1
        return True


def _watch(child: int, output: _OutputFilter) -> int:
    """Wait for the child, kill it if it hangs, and give the command's exit status."""
    page, hang, last_working = watchdog.own_page(), None, 0.0
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        output.relay(watchdog.POLL_SECONDS)
        last_working = last_working if _status[0] and last_working else time.monotonic()
        if (hang := hang or page.hang()) or time.monotonic() > last_working + _EXIT_SECONDS:
            os.kill(child, signal.SIGKILL)
    for number in _FORWARDED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    output.finish()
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
    cursor = "\x1b[?25h" * sys.stderr.isatty()  # show the cursor, which the progress bar hid
    _say(f"{cursor}error: {message} What a run had saved is kept.\n".encode())
    return 1


def _say(text: bytes) -> None:
    with suppress(OSError):  # stderr's pipe is closed
        sys.stderr.buffer.write(text)
        sys.stderr.buffer.flush()

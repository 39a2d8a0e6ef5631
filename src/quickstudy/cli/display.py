"""Show what a command is doing: a bar on a terminal, and otherwise a line now and then.

The display has its own thread, so it keeps updating during a compilation or a slow constructor.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from quickstudy.core import activity, watchdog
from quickstudy.core.activity import Activity

_TICK_SECONDS = 0.25
_FIRST_LINE_SECONDS, _LINE_SECONDS = 5.0, 10.0
_BRIEF_SECONDS = 1.0  # younger activities are not shown, as the line would flicker
_OVERDUE_SECONDS = 1.5  # past a deadline, before the process is ended

_redraws: list[Callable[[], None]] = []


@contextlib.contextmanager
def displayed(command: str, process_started: float | None = None) -> Iterator[None]:
    """Show progress during the block. With `process_started`, overdue work ends the process."""
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(activity.doing(command, listener=_say))
        root.started = process_started or root.started
        draw = stack.enter_context(_bar(root)) if sys.stderr.isatty() else Lines(root).draw
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(_TICK_SECONDS):
                with contextlib.suppress(OSError):  # stderr's pipe is closed
                    draw()
                if process_started is not None and (reason := overdue(root)):
                    _end_process(reason)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(finished.set)
        yield


def redraw() -> None:
    for each in _redraws:
        each()


def status(root: Activity) -> tuple[float | None, str]:
    """The share of the work that is done, if that is known, and a line about it."""
    now, (_, *inner) = time.monotonic(), root.chain()
    reporting = [each for each in inner if each.share is not None and each.text]
    lasting = [x for x in inner if x.share is None and now - x.started >= _BRIEF_SECONDS][-1:]
    shown = [*reporting[-1:], *lasting] or [root]
    shares = (x.share if x.share is not None else _share_of_steps(x) for x in shown)
    share = next((each for each in shares if each is not None), None)
    return share, "; ".join(_described(each, now, each is root and bool(inner)) for each in shown)


def overdue(root: Activity) -> str:
    """The error of work that is past its deadline, which a compiled call cannot check itself."""
    if watchdog.own_page().calling():  # a hang has a timeout and a message of its own
        return ""
    late = time.monotonic() - _OVERDUE_SECONDS
    return next((x.overdue for x in root.chain() if x.overdue and x.deadline < late), "")


class Lines:
    """Prints the status every few seconds, where stderr is not a terminal."""

    def __init__(self, root: Activity) -> None:
        self._root, self._due = root, root.started + _FIRST_LINE_SECONDS

    def draw(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _LINE_SECONDS
            _say(status(self._root)[1])


def _share_of_steps(each: Activity) -> float | None:
    return each.steps / each.expected_steps if each.steps < each.expected_steps else None


def _described(each: Activity, now: float, is_root: bool) -> str:
    age = f"{now - each.started:.0f} s"
    if each.share is not None:
        return each.text + (f": {each.steps:,} steps in {age}" if each.steps else "")
    if not each.steps or is_root:  # which counts only the steps outside all other activities
        return f"{each.text}: {age}"
    of = f" of about {each.expected_steps:,.0f}" if each.steps < each.expected_steps else ""
    return f"{each.text}: {each.steps:,}{of} steps in {age}"


def _say(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # one write, as threads share it


def _end_process(reason: str) -> None:
    """Exit at once. Checkpoints are written atomically, and workers end with their parent."""
    if _redraws:
        reason += "\x1b[?25h"  # show the cursor, which the bar hid
    _say(f"error: {reason}")
    os._exit(1)


@contextlib.contextmanager
def _bar(root: Activity) -> Iterator[Callable[[], None]]:
    from rich.console import Console  # slow to import, and a pipe needs none of it
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def row() -> Any:
        (share, text), table = status(root), Table.grid(padding=(0, 1))
        table.add_row(ProgressBar(None if share is None else 1, share or 0, width=12), Text(text))
        return table

    console = Console(file=sys.stderr)
    with Live(console=console, get_renderable=row, auto_refresh=False, transient=True) as live:
        _redraws.append(live.refresh)
        try:
            yield live.refresh
        finally:
            _redraws.pop()

"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from quickstudy.core.types import Metrics
from quickstudy.runs import budget

_LINE_SECONDS = 10.0
_RECENT_ITERATIONS = 20

Show = Callable[[float, str], None]


@contextlib.contextmanager
def progress_display(title: str) -> Iterator[Show]:
    if sys.stderr.isatty():
        columns = (BarColumn(bar_width=12), TextColumn("{task.description}", markup=False))
        console = Console(file=sys.stderr)
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(title, total=1)
            yield lambda share, text: bar.update(task, completed=share, description=text)
        return

    due = time.monotonic() + _LINE_SECONDS

    def show_line(share: float, text: str) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _LINE_SECONDS
            print(text, file=sys.stderr, flush=True)

    yield show_line


@contextlib.contextmanager
def training_progress(limits: budget.Budget) -> Iterator[Callable[[Metrics], None]]:
    recent: deque[budget.Progress] = deque(maxlen=_RECENT_ITERATIONS)

    with progress_display("starting") as show:

        def report(metrics: Metrics) -> None:
            counts = (int(metrics["iteration"]), int(metrics["env_steps"]))
            recent.append(budget.Progress(*counts, metrics["seconds"]))
            earlier, now = recent[0] if len(recent) > 1 else budget.Progress(), recent[-1]
            seconds, share = now.seconds - earlier.seconds, min(limits.share_used(now), 1)
            pace = max(share - limits.share_used(earlier), 1e-9) / seconds
            left = timedelta(seconds=round(min((1 - share) / pace, 1e9)))
            returns = (metrics[name] for name in ("return_before", "return") if name in metrics)
            show(
                share,
                f"iteration {now.iteration}  return {' -> '.join(f'{x:.4g}' for x in returns)}  "
                f"{(now.env_steps - earlier.env_steps) / seconds:,.0f} steps/s  {left} left",
            )

        yield report


@contextlib.contextmanager
def evaluation_progress() -> Iterator[Callable[[float], None]]:
    with progress_display("evaluating") as show:
        yield lambda share: show(share, f"evaluating {share:.0%}")

"""What training and evaluation say of their progress, for `display.py` to show."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta

from quickstudy.cli.display import redraw
from quickstudy.core import activity
from quickstudy.core.types import Metrics
from quickstudy.sampling.jax_setup import compile_seconds
from quickstudy.storage import budget

_RECENT_ITERATIONS = 20

Show = Callable[[float, str], None]


@contextlib.contextmanager
def progress_display(title: str) -> Iterator[Show]:
    with activity.doing(title) as own:

        def show(share: float, text: str) -> None:
            own.share, own.text = share, text

        yield show
        redraw()


@contextlib.contextmanager
def training_progress(
    limits: budget.Budget, seconds_left: Callable[[], float | None] = lambda: None
) -> Iterator[Callable[[Metrics], None]]:
    """`seconds_left` is of a limit on the whole command, if there is one."""
    recent: deque[tuple[budget.Progress, float]] = deque(maxlen=_RECENT_ITERATIONS)
    started = time.monotonic() - compile_seconds()

    with progress_display("starting") as show:

        def report(metrics: Metrics) -> None:
            counts = (int(metrics["iteration"]), int(metrics["env_steps"]))
            now = budget.Progress(*counts, metrics["seconds"])
            recent.append((now, time.monotonic() - compile_seconds()))
            if len(recent) > 1:
                (earlier, since), until = recent[0], recent[-1][1]
                iterations, steps = counts[0] - earlier.iteration, counts[1] - earlier.env_steps
            else:  # a resumed run's earlier iterations took about as many steps
                since, until, iterations, steps = started, recent[0][1], 1, counts[1] // counts[0]
            seconds = max(until - since, 1e-3)
            left = limits.seconds_left(now, iterations / seconds, steps / seconds)
            share = min(limits.share_used(now), 1)
            if (bound := seconds_left()) is not None:
                left = min(left, bound)
                share = now.seconds / (now.seconds + left + 1e-9)
            returns = (metrics[name] for name in ("return_before", "return") if name in metrics)
            show(
                share,
                f"iteration {now.iteration}  return {' -> '.join(f'{x:.4g}' for x in returns)}  "
                f"{steps / seconds:,.0f} steps/s  {timedelta(seconds=round(min(left, 1e9)))} left",
            )

        yield report


@contextlib.contextmanager
def evaluation_progress() -> Iterator[Callable[[float], None]]:
    with progress_display("evaluating") as show:
        yield lambda share: show(share, f"evaluating {share:.0%}")

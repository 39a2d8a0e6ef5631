"""Run a probe of a user's environment in a child, where a crash or a hang cannot take us along."""

import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from quickstudy.core import watchdog
from quickstudy.core.activity import advance
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.tasks import describe_task
from quickstudy.core.types import Task
from quickstudy.pools.process import MOST_RESTARTS, Child, WorkerLost

T = TypeVar("T")

_PULSE_SECONDS = 0.1


class _Pulse(NamedTuple):
    activity: str
    steps: int  # since the last


def call_isolated(function: Callable[..., T], *arguments: Any, timeout: float | None) -> T:
    """function(*arguments, pulse), where it calls pulse(task, step) as a sign of life."""
    timeout = timeout or watchdog.patience.get().default_timeout()
    for _ in range(1 + MOST_RESTARTS):
        child = Child(_answer, function, arguments)
        activity, patience = "while starting", max(timeout, watchdog.STARTUP_SECONDS)
        try:
            while child.connection.poll(patience):
                message = child.receive()
                if not isinstance(message, _Pulse):
                    return message
                advance(message.steps)
                activity, patience = message.activity, timeout + _PULSE_SECONDS
            child.stop(wait=False)
            fate = f"hung for {patience:.0f} s (see --worker-timeout)"
        except WorkerLost as lost:
            fate = str(lost)
        finally:
            child.stop()
    raise RunError(
        f"A worker {fate} {activity}, in each of {1 + MOST_RESTARTS} trials of the environment. "
        "To debug it in this process, use --workers 0."
    )


def _answer(connection: Connection, function: Callable[..., Any], arguments: Any) -> None:
    due, steps = 0.0, 0

    def pulse(task: Task, step: int) -> None:
        nonlocal due, steps
        steps += step > 0
        if step == 0 or time.monotonic() > due:
            connection.send(_Pulse(f"on {describe_task(task)}", steps))
            due, steps = time.monotonic() + _PULSE_SECONDS, 0

    try:
        connection.send(function(*arguments, pulse))
    except (InputError, RunError) as error:
        connection.send(error)

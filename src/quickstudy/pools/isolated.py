"""Run a probe of a user's environment in a child, where a crash or a hang cannot take us along."""

import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.tasks import describe_task
from quickstudy.core.types import Task
from quickstudy.pools.process import MOST_RESTARTS, STARTUP_SECONDS, Child, WorkerLost

T = TypeVar("T")

_PULSE_SECONDS = 0.1


class _Pulse(NamedTuple):
    activity: str


def call_isolated(function: Callable[..., T], *arguments: Any, timeout: float) -> T:
    """function(*arguments, pulse), where it calls pulse(task, step) as a sign of life."""
    for _ in range(1 + MOST_RESTARTS):
        child = Child(_answer, function, arguments)
        activity, patience = "while starting", max(timeout, STARTUP_SECONDS)
        try:
            while child.connection.poll(patience):
                message = child.receive()
                if not isinstance(message, _Pulse):
                    return message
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
    due = 0.0

    def pulse(task: Task, step: int) -> None:
        nonlocal due
        if step == 0 or time.monotonic() > due:
            connection.send(_Pulse(f"on {describe_task(task)}"))
            due = time.monotonic() + _PULSE_SECONDS

    try:
        connection.send(function(*arguments, pulse))
    except (InputError, RunError) as error:
        connection.send(error)

"""Learn in one thread while the simulator runs in another."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")


@contextmanager
def in_background(work: Callable[[Callable[[], None]], Result]) -> Iterator[Future[Result]]:
    """`work` is given a function to call often, which ends it if the block has failed.

    It keeps the deadline of the present activity, and never outlives the block.
    """
    abandoned = threading.Event()

    def check() -> None:
        if abandoned.is_set():
            raise CancelledError

    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(contextvars.copy_context().run, work, check)
            yield future
            future.result()
        finally:
            abandoned.set()

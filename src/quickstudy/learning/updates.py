"""Take many small updates in one compiled loop, in a thread beside the simulator."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from quickstudy.core import activity
from quickstudy.core.types import AnyArray, Metrics

Learner = TypeVar("Learner")
Report = dict[str, Float[AnyArray, ""]]


def polyak(target: Learner, online: Learner, rate: float) -> Learner:
    """Move a target network toward the one that is trained."""
    return jax.tree.map(lambda old, new: old + rate * (new - old), target, online)


@jax.jit
def working_copy(learner: Learner) -> Learner:
    """For `learn` to overwrite, so that the state before an iteration can still be saved."""
    return jax.tree.map(jnp.copy, learner)


def learn(
    update: Callable[..., tuple[Learner, Report]],
    settings: Any,
    learner: Learner,
    shared: Any,
    gather: Callable[[], Any],
    block: int,
    count: int,
) -> tuple[Learner, list[Report]]:
    """Take `count` updates: `update(settings, learner, shared, sample)`, compiled for `settings`.

    `gather` gives `block` samples at a time. The reports are totals, for `mean_report`.
    `learner` is used up: it must be a `working_copy`, or what this gave before.
    """
    reports = []
    for done in range(0, count, block):
        activity.advance()
        samples, taken = gather(), np.int32(min(block, count - done))
        learner, report = _updates(update, settings, learner, shared, samples, taken)
        reports.append({"updates": taken} | {name: float(x) for name, x in report.items()})
    return learner, reports


def mean_report(reports: list[Report]) -> Metrics:
    if not reports:
        return {"updates": 0}
    totals = {name: float(np.sum([each[name] for each in reports])) for name in reports[0]}
    updates = totals.pop("updates")
    return {"updates": updates, **{name: total / updates for name, total in totals.items()}}


def repeated(
    update: Callable[..., Any],
    settings: Any,
    learner: Any,
    shared: Any,
    samples: Any,
    count: Int[AnyArray, ""],
) -> tuple[Any, Report]:
    def one(number: Int[AnyArray, ""], learner: Any) -> tuple[Any, Report]:
        return update(settings, learner, shared, jax.tree.map(lambda x: x[number], samples))

    def step(number: Int[AnyArray, ""], carry: tuple[Any, Report]) -> tuple[Any, Report]:
        learner, report = one(number, carry[0])
        return learner, jax.tree.map(jnp.add, carry[1], report)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, 0, learner)[1])
    return jax.lax.fori_loop(0, count, step, (learner, zeros))


_updates = jax.jit(repeated, static_argnums=(0, 1), donate_argnums=2)


# Learn in one thread while the simulator runs in another.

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

"""Gradient updates: Adam, its schedule, and compiled loops of many updates in a thread."""

import contextvars
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.core import activity
from quickstudy.core.types import AnyArray, Metrics
from quickstudy.learning.arrays import host_rng
from quickstudy.sampling.jax_setup import quick_jit

Learner = TypeVar("Learner")
Result = TypeVar("Result")
Report = dict[str, Float[AnyArray, ""]]
Parameters = TypeVar("Parameters")

_LOWEST_SHARE = 0.05  # of an annealed value; with zero, a run could not be extended
# Adam's β₂. The usual 0.999 averages squared gradients over about 1,000 steps, which is longer
# than some whole runs, and in RL their size drifts as the policy changes. This takes about 100.
_BETA_2 = 0.99


class TrainState(NamedTuple, Generic[Parameters]):
    """Parameters with Adam's state for them."""

    parameters: Parameters
    adam: Any

    @staticmethod
    def of(parameters: Parameters) -> "TrainState[Parameters]":
        shapes = jax.eval_shape(_optimizer(math.inf).init, parameters)
        return TrainState(parameters, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    @property
    def steps(self) -> Int[AnyArray, ""]:
        return self.adam[-1].count

    def after_steps(self, steps: Int[AnyArray, ""]) -> "TrainState[Parameters]":
        """With this count, for a schedule to go on from."""
        *others, adam = self.adam
        return self._replace(adam=(*others, adam._replace(count=np.array(steps))))

    def stepped(
        self,
        gradient: Parameters,
        rate: Float[AnyArray, ""],
        max_grad_norm: Float[AnyArray, ""] = math.inf,
    ) -> "TrainState[Parameters]":
        direction, adam = _optimizer(max_grad_norm).update(gradient, self.adam)
        return TrainState(jax.tree.map(lambda x, d: x - rate * d, self.parameters, direction), adam)


adam_step = jax.jit(TrainState.stepped)


def _optimizer(max_grad_norm: Float[AnyArray, ""]) -> Any:
    import optax  # slow to load, and every run imports this module

    # As one vector, an update is a few operations and not a few for each array.
    unclipped = max_grad_norm is math.inf
    clipped = optax.identity() if unclipped else optax.clip_by_global_norm(max_grad_norm)
    return optax.flatten(optax.chain(clipped, optax.scale_by_adam(b2=_BETA_2)))


def annealed(iteration: Int[AnyArray, ""], length: int) -> float:
    """The factor of a linear decay over `length` iterations."""
    return max(1 - int(iteration) / length, _LOWEST_SHARE)


def minibatch_order(key: PRNGKeyArray, items: int, size: int, epochs: int) -> np.ndarray:
    """Indices [steps, about `size`]. The few items left over differ from epoch to epoch."""
    rng = host_rng(key)
    count = max(items // size, 1)
    shuffled = rng.permuted(np.tile(np.arange(items, dtype=np.int32), (epochs, 1)), axis=1)
    return shuffled[:, : items - items % count].reshape(epochs * count, -1)


def descend(
    loss: Callable[[Parameters, Any], tuple[Float[Array, ""], dict[str, Array]]],
    train_state: TrainState[Parameters],
    batch: Any,
    order: Int[AnyArray, "steps minibatch"],
    rate: Float[AnyArray, ""],
    max_grad_norm: Float[AnyArray, ""],
) -> tuple[TrainState[Parameters], dict[str, Array]]:
    """One step on each minibatch of `order`. Also returns the means of `loss`'s reports."""

    def step(train_state: TrainState[Parameters], indices: Int[AnyArray, " minibatch"]) -> Any:
        minibatch = jax.tree.map(lambda x: x[indices], batch)
        gradient, report = jax.grad(loss, has_aux=True)(train_state.parameters, minibatch)
        return train_state.stepped(gradient, rate, max_grad_norm), report

    train_state, reports = jax.lax.scan(step, train_state, order)
    return train_state, {name: values.mean() for name, values in reports.items()}


def polyak(target: Learner, online: Learner, rate: float) -> Learner:
    """Move a target network toward the one that is trained."""
    return jax.tree.map(lambda old, new: old + rate * (new - old), target, online)


@jax.jit
def working_copy(learner: Learner) -> Learner:
    """A copy for `learn` to overwrite, so that the state before an iteration stays intact."""
    return jax.tree.map(jnp.copy, learner)


def learn(
    update: Callable[..., tuple[Learner, Report]],
    settings: Any,
    learner: Learner,
    shared: Any,
    gather: Callable[[], Any],
    block: int,
    count: int,
    *,
    is_heavy: bool = False,
) -> tuple[Learner, list[Report]]:
    """Take `count` updates: `update(settings, learner, shared, sample)`, compiled for `settings`.

    `gather` gives `block` samples at a time. The reports are totals, for `mean_report`.
    `learner`'s buffers are donated, so it must be a `working_copy` or an earlier result.
    `is_heavy` asks for the slower compilation, which pays for the many updates of critics.
    """
    reports, updates = [], _heavy_updates if is_heavy else _updates
    for done in range(0, count, block):
        activity.advance()
        samples, taken = gather(), np.int32(min(block, count - done))
        learner, report = updates(update, settings, learner, shared, samples, taken)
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
    """Update on the first `count` of `samples`, in one traced loop, and sum the reports."""

    # It is called once for the report's shape and once in the loop, and so traced only once.
    traced = jax.jit(partial(update, settings), inline=True)

    def one(number: Int[AnyArray, ""], learner: Any) -> tuple[Any, Report]:
        return traced(learner, shared, jax.tree.map(lambda x: x[number], samples))

    def step(number: Int[AnyArray, ""], carry: tuple[Any, Report]) -> tuple[Any, Report]:
        learner, report = one(number, carry[0])
        return learner, jax.tree.map(jnp.add, carry[1], report)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, 0, learner)[1])
    return jax.lax.fori_loop(0, count, step, (learner, zeros))


_updates, _heavy_updates = (
    jit(repeated, static_argnums=(0, 1), donate_argnums=2) for jit in (quick_jit, jax.jit)
)


@contextmanager
def in_background(work: Callable[[Callable[[], None]], Result]) -> Iterator[Future[Result]]:
    """Run `work(check)` in a thread. It should call `check` often, which raises once the block
    has failed. The thread keeps the present activity's deadline, and never outlives the block.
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

"""Try a baseline before anything is trained, and refuse one that would lose unfairly.

A simulation runs far faster than a plant, and many episodes run at once. A controller that reads
the wall clock, or keeps its state outside its instance, would be crippled by that.
"""

import datetime
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.randomness import seeded_globals
from quickstudy.learning.actors import RandomActor
from quickstudy.plants.adapters.host.comparing import seeded_entropy
from quickstudy.plants.wrappers import seed_own_generators
from quickstudy.runs.baselines.baseline import Baseline, BaselineActor
from quickstudy.runs.baselines.tuning import candidate
from quickstudy.sampling.batched_actor import Player
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import sampler_for

_STEPS, _TRIAL_SECONDS = 200, 0.5
_FEWEST_STEPS = 5
_CLOCKS = [
    getattr(time, x + unit) for x in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")
]
_DATETIME = datetime.datetime
_TICKS = (1e-4, 1.0, 3600.0)  # seconds that a step seems to take
_SECONDS_PER_READING = 1e-3  # that the mock clock advances
# Real pauses, for a clock that cannot be set, such as NumPy's.
_PAUSES, _PAUSE_SECONDS = 5, 0.02


def try_baseline(baseline: Baseline, family: Family, layout: Layout) -> np.ndarray:
    """Returns the baseline's actions in a trial episode, by which an edit is recognised."""
    if family.team is not None:
        raise InputError("--baseline is for one agent, with no --discount-rate.")
    actor = candidate(baseline, np.full(len(baseline.tuned), 0.5)).actor(family)
    key, horizon = run_key(0, "train"), family.spec.horizon
    with sampler_for(family, layout.without_ray()) as sampler, layout.patience():
        tasks, rows = sampler.draw(1, key), min(horizon, _FEWEST_STEPS)
        played = sampler.episodes(actor, tasks, key, slots=1, rows=rows)
        seen, start = played.obs[played.valid], time.perf_counter()
        actions = _actions(actor, seen)
        # An episode may rest at its set-point, so random actions supply more varied observations.
        step = (time.perf_counter() - start) / len(seen) / 2 + (family.known_cost or [0])[0]
        rows = min(horizon, _STEPS, max(int(_TRIAL_SECONDS / step), _FEWEST_STEPS))
        wild = sampler.episodes(RandomActor(family.spec), tasks, key, slots=1, rows=rows)
        _require_repeatable(actor, np.concatenate([seen, wild.obs[wild.valid]]))
    return actions


def _require_repeatable(actor: BaselineActor, observations: np.ndarray) -> None:
    name, usual = actor.baseline.name, _actions(actor, observations)

    def differs(**changes: Any) -> bool:
        return not np.array_equal(usual, _actions(actor, observations, **changes), equal_nan=True)

    cure = (
        "Give it the simulator's step as its sample time, as with simple-pid's "
        "PID(sample_time=None) and pid(value, dt=STEP)."
    )
    if not differs() and (differs(pauses=_PAUSES) or any(differs(tick=x) for x in _TICKS[1:])):
        raise InputError(
            f"The baseline {name} depends on the wall clock, and a simulation runs far faster than "
            f"a plant, so it would lose unfairly. {cure}"
        )
    if differs(interleaved=True):
        raise InputError(
            f"The baseline {name} gives other actions for the same observations, so it would lose "
            "unfairly. If it keeps state in its module or class, which episodes would share, make "
            f"it a class that keeps that on self. If it reads the wall clock: {cure}"
        )


def _actions(
    actor: BaselineActor,
    observations: np.ndarray,
    tick: float = _TICKS[0],
    pauses: int = 0,
    interleaved: bool = False,
) -> np.ndarray:
    """The baseline's actions, with seeded randomness and a mock clock that advances by `tick`.

    If `interleaved`, a second instance acts between steps, which exposes shared state.
    """
    module, actions = sys.modules.get(getattr(actor.baseline.code, "__module__", "")), []
    now, readings = 1e6, itertools.count()

    def clock() -> float:
        """Advances on each reading, or a solver that runs until a deadline would never stop."""
        return now + _SECONDS_PER_READING * next(readings)

    with _clocks_reading(clock), seeded_entropy():
        with seeded_globals(0):
            ours, other = actor.player(), actor.player() if interleaved else None
        for step, obs in enumerate(observations):
            now += tick
            time.sleep(_PAUSE_SECONDS * (0 < step <= pauses))
            for player, shown in ((other, observations[-1 - step]), (ours, obs)):
                if player:
                    with seeded_globals(step):
                        for owner in (module, actor.baseline.code, getattr(player, "own", None)):
                            seed_own_generators(owner, step)
                        action = _action_or_nan(actor, player, shown, first=not step)
            actions.append(action)
    return np.concatenate(actions)


def _action_or_nan(
    actor: BaselineActor, player: Player, obs: np.ndarray, first: bool
) -> np.ndarray:
    """A baseline may never meet these observations in closed loop, so a failure is no error."""
    try:
        return player.act(obs, first, {name: np.zeros(x) for name, x in actor.info_shapes})
    except RunError:
        return np.array([np.nan])


@contextmanager
def _clocks_reading(now: Callable[[], float]) -> Iterator[None]:
    """Mock the clocks for this thread, including those that modules have imported by name."""
    thread: int | None = threading.get_ident()

    def stand_in(real: Any) -> Callable[[], Any]:
        def clock() -> Any:
            if threading.get_ident() != thread:
                return real()
            return int(now() * 1e9) if real.__name__.endswith("_ns") else now()

        return clock

    class AnyDatetime(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, _DATETIME)

    class Datetime(_DATETIME, metaclass=AnyDatetime):
        @classmethod
        def now(cls, tz: Any = None) -> Any:
            return _DATETIME.fromtimestamp(time.time(), tz)

        @classmethod
        def utcnow(cls) -> Any:
            return cls.now(datetime.UTC).replace(tzinfo=None)

    stand_ins: dict[int, Any] = {id(x): stand_in(x) for x in _CLOCKS}
    stand_ins[id(_DATETIME)] = Datetime
    skipped = {*sys.stdlib_module_names, "quickstudy"}
    users = [x for k, x in sys.modules.items() if k.split(".")[0] not in skipped]
    with ExitStack() as stack:
        for module in (time, datetime, *users):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in stand_ins:
                    stack.enter_context(mock.patch.object(module, name, stand_ins[id(value)]))
        try:
            yield
        finally:
            thread = None  # a module that was imported meanwhile has kept a stand-in

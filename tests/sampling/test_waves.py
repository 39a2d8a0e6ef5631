import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from quickstudy.core.family import Family
from quickstudy.core.types import Cost, Spec
from quickstudy.sampling import layout
from quickstudy.sampling.waves import plan_waves


@settings(max_examples=300)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 9), st.integers(1, 200))
def test_every_slot_runs_once_within_the_cap(tasks, slots, shards, lanes):
    plan = plan_waves(tasks, slots, shards, lanes)
    numbers = np.arange(tasks * slots).reshape(tasks, slots)
    waves = [wave for share in plan for wave in share]
    rebuilt = np.full_like(numbers, -1)
    for wave in waves:
        wave.put(rebuilt, wave.take(numbers))

    np.testing.assert_array_equal(rebuilt, numbers)
    assert sum(wave.real_tasks * wave.real_slots for wave in waves) == numbers.size
    (shape,) = {wave.shape for wave in waves}
    assert all(plan) and len(plan) <= shards and len(plan) * np.prod(shape) <= lanes


def test_every_worker_gets_an_equal_share():
    for tasks, slots in ((20, 20), (1, 64), (2, 8)):
        shares = [
            sum(w.real_tasks * w.real_slots for w in s) for s in plan_waves(tasks, slots, 4, 64)
        ]
        assert shares == [tasks * slots // 4] * 4


class Priced(Family):
    name, backend, spec = "priced", "host", Spec(None, None, 100)

    def __init__(self, *cost):
        self.cost = lambda: Cost(*cost)

    def open(self, task):
        raise AssertionError("choosing a layout needs no instance")


def test_defaults_follow_the_cost(monkeypatch):
    monkeypatch.setattr(layout, "usable_cores", lambda: 4)
    monkeypatch.setattr(layout, "usable_memory", lambda: 16 << 30)

    def chosen(slots, *cost):
        found = layout.Layout().resolved(Priced(*cost), slots)
        return found.workers, found.max_envs

    assert chosen(8, 5e-6, 1e-4, 0)[0] == 0  # too cheap to wake a process for
    assert chosen(400, 5e-5, 1e-4, 0) == (4, 256)
    assert chosen(400, 5e-5, 1.0, 0) == (4, 64)  # slow to build
    assert chosen(400, 1e-2, 1e-4, 1 << 30) == (2, 2)  # large

"""PettingZoo's environments by their ids."""

import sys
from pathlib import Path

import pettingzoo
import pytest
from helpers import assert_same, played

import quickstudy as qs

pytestmark = pytest.mark.skipif(not hasattr(pettingzoo, "make"), reason="it has no registry yet")

SPREAD = "mpe2.simple_spread_v4:parallel_env"


@pytest.mark.parametrize(
    ("name", "factory", "workers"),
    [
        ("mpe/simple_spread-v4", SPREAD, 1),
        ("mpe/simple_spread_v4", SPREAD, 0),
        ("classic/tictactoe", "pettingzoo.classic.tictactoe_v3:env", 0),
    ],
)
def test_an_id_plays_as_its_factory_does(name, factory, workers):
    by_id, by_factory = (qs.tasks(each, horizon=5) for each in (name, factory))
    assert by_id.spec == by_factory.spec
    assert_same(played(by_id, [{}], workers=workers), played(by_factory, [{}]))


def test_an_id_of_the_users_own_keeps_its_registered_arguments(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("zoo.py").write_text(
        "import pettingzoo\npair = dict(N=2)\n"
        f"pettingzoo.register('parallel', 'own/pair_v0', {SPREAD!r}, max_cycles=7, kwargs=pair)"
    )
    spec = qs.tasks("zoo.py:own/pair_v0").spec
    assert (len(spec.team.agents), spec.horizon) == (2, 7)
    assert len(qs.tasks("own/pair-v0", env_args={"N": 4}).spec.team.agents) == 4


def test_a_wrong_id_is_answered_with_the_right_one():
    with pytest.raises(qs.InputError, match="Did you mean classic/tictactoe-v3"):
        qs.tasks("classic/tictactoe-v2")

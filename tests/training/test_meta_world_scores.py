"""Meta-World's scores, on made-up episodes. These need no Meta-World."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quickstudy as qs
from quickstudy.core.episodes import steps_to_success
from quickstudy.extras.meta_world import meta_world_scores


@given(st.lists(st.lists(st.integers(-1, 1), min_size=1, max_size=4), min_size=4, max_size=4))
def test_steps_to_success_match_a_slow_count(episodes):
    first, valid, success = np.zeros((3, 1, 2, 8), int)
    for slot, (one, two) in enumerate((episodes[:2], episodes[2:])):
        first[0, slot, [0, len(one)]] = valid[0, slot, : len(one + two)] = 1
        success[0, slot, : len(one + two)] = one + two
    rollout = qs.Rollout(*[None] * 12)._replace(first=first > 0, valid=valid > 0, success=success)
    expected = [flags.index(1) + 1 if 1 in flags else len(flags) for flags in episodes]
    assert steps_to_success(rollout, 2).ravel().tolist() == expected


def scores_of(goals, episodes=3, adaptation=10):
    """Two classes. The first goal of one succeeds in five steps, and all others fail."""
    tasks = [{"name": name, "goal": goal} for goal in range(goals) for name in ("push", "door")]
    succeeded = np.zeros((len(tasks), episodes), bool)
    succeeded[0] = True
    steps = np.where(succeeded, 5, 500)
    return meta_world_scores(tasks, 100.0 * succeeded, succeeded, steps, adaptation, [])


def test_every_goal_counts_equally_however_soon_it_finishes():
    scores = scores_of(40)
    assert [(each["name"], each["success"]) for each in scores.classes] == [
        ("door", 0),
        ("push", 1 / 40),
    ]
    assert scores.goals[0] == {"name": "push", "goal": 0, "return": 100, "success": 1}
    assert scores.first_to_finish_success == 1 / 8  # four rounds of ten for each class
    assert not scores.departures


@pytest.mark.parametrize(
    ("sizes", "departure"),
    [((39,), "39 of 40 goals"), ((40, 1), "1 scored"), ((40, 3, 20), "20 episodes to adapt")],
)
def test_a_departure_from_the_protocol_is_named(sizes, departure):
    assert departure in scores_of(*sizes).notes()[-1]


def test_without_meta_world_the_install_line_is_given(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld", None)
    result = cli("check metaworld/ML10")
    assert result.status == 2 and 'pip install ".[metaworld]"' in result.err

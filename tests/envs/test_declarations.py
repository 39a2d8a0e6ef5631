"""What a family declares holds when its task is revealed, and a user's own needs none of it."""

import pytest
from helpers import SMALL, assert_same, line_tasks, played, simulator

import quickstudy as qs
from quickstudy.core.types import Traits
from quickstudy.plants.names import FAMILIES, builtin_class


@pytest.mark.parametrize("name", FAMILIES)
def test_each_built_in_name_leads_to_a_class(name):
    assert isinstance(builtin_class(name), type)


def test_a_revealed_family_answers_for_the_plain_one():
    family = qs.tasks(str(simulator("Line")), vary={"goal": "uniform(-1,1)"}, reveal_task=True)
    assert (family.backend, family.reveals_task, family.plain.reveals_task) == ("host", True, False)
    assert family.known_cost is None and not family.is_examined
    family.plain.adopt(Traits(rebuilds=True))
    assert family.is_examined and family.traits.rebuilds
    assert family.plain.cost() == family.known_cost
    assert "goal" in family.parameters() and list(family.variation.usual) == ["goal"]


class Fixed(qs.TaskFamily):
    """One task of another family, with only the members that the release asked for."""

    name = spec = spaces = varies = None

    def __init__(self, family, *members):
        for name in ("name", "spec", "spaces", "varies", "task_from", "recipe", *members):
            setattr(self, name, getattr(family, name))

    def sample(self, rng, count, split):
        return [{"goal": 0.5}] * count


def test_a_users_own_family_samples_and_trains():
    plain, tasks = line_tasks(), [{"goal": 0.5}]
    own = Fixed(plain, "open", "cost")
    assert_same(played(own, tasks), played(plain, tasks))
    agent = qs.train(qs.MAML(**SMALL), own, iterations=1, workers=0)
    assert not qs.evaluate(agent, own, num_tasks=4, episodes=2, workers=0).held_out

"""What a family declares holds when its task is revealed."""

import pytest
from helpers import simulator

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

"""Abilities follow from what a class declares or inherits, and not from its name."""

from dataclasses import dataclass

import numpy as np
import pytest
from helpers import differ
from masked_simulators import Barred
from pucks import Host
from sizes import small_options
from team_simulators import Echo

import quickstudy as qs
from quickstudy.extras.demos.fitting import adapted_state
from quickstudy.learning.registry import (
    ALGORITHMS,
    algorithm_class,
    capabilities_of,
    check_algorithm_class,
    option_aliases,
)
from quickstudy.plants.checks.refusals import require_suitable
from quickstudy.runs.own_algorithm import guarded
from quickstudy.runs.settings import require_wanted
from quickstudy.runs.storage.config import Inputs

every_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


def subclass(name, **members):
    return dataclass(frozen=True, kw_only=True)(type("Mine", (algorithm_class(name),), members))


def mine(name):
    return subclass(name)(**small_options(name))


def passes(requirement, *arguments):
    try:
        requirement("Mine", *arguments)
    except qs.InputError:
        return False
    return True


def host(name, **arguments):
    actions = "discrete" if name == "dqn" else "box"
    varied = {"goal": "uniform(-1,1)"}
    return qs.tasks(Host, env_args={"actions": actions, **arguments}, vary=varied)


@every_algorithm
def test_a_subclass_declares_all_that_its_parent_does(name):
    check_algorithm_class(subclass(name))
    parent = algorithm_class(name).capabilities
    assert capabilities_of(subclass(name)) == parent


def test_which_subclasses_control_a_team():
    family = qs.tasks(Echo, env_args={"free": True}, vary={"flip": "choice(0,1)"})
    able = {name for name in ALGORITHMS if passes(require_suitable, mine(name), family)}
    assert able == {"maml", "meta-sgd", "promp", "reptile", "rl2", "ppo", "trpo", "a2c"}


def test_which_subclasses_discount_by_elapsed_time():
    family = qs.tasks(Host, discount_rate=0.1)
    able = {name for name in ALGORITHMS if passes(require_suitable, mine(name), family)}
    assert able == {"ppo", "trpo", "a2c"}


@pytest.mark.parametrize(
    ("option", "expected"), [("init", {"ppo", "trpo", "a2c", "mcpo"}), ("skills", {"manager"})]
)
def test_which_subclasses_start_from_another_run(option, expected):
    def starts(name):
        demos = "demos.npz" if name in ("bc", "mcpo") else None
        return passes(require_wanted, mine(name), host(name), Inputs(demos, **{option: "run"}))

    assert set(filter(starts, ALGORITHMS)) == expected


def test_subclasses_honour_masks_themselves_and_a_strangers_class_is_guarded():
    spec = qs.tasks(Barred).spec
    for algorithm in map(mine, ALGORITHMS):
        assert guarded(algorithm, spec) is algorithm
    undeclared = subclass("ppo", capabilities=qs.Capabilities())()
    assert guarded(undeclared, spec) is not undeclared


@pytest.mark.parametrize("name", ["belief", "rl2", "pearl"])
def test_a_subclass_adapts_to_recorded_episodes(name):
    agent = qs.train(mine(name), host(name), iterations=1, workers=0)
    episodes = [qs.Episode(np.zeros((5, 4)), np.zeros((4, 2)), np.ones(4))]
    after, *used = adapted_state("Mine", agent, episodes, (None, None, None), 1)
    assert used == [1, 4] and differ(*map(agent.algorithm.actor, (after, agent.state)))


def test_a_subclass_of_skills_is_scored_as_skills_and_serves_a_subclass_of_manager():
    family = qs.tasks(Host)
    skills = qs.train(mine("skills"), family, iterations=1, workers=0)
    assert qs.evaluate(skills, family, episodes=2, workers=0).skills is not None
    manager = qs.train(mine("manager"), family, iterations=1, workers=0, skills=skills)
    assert manager.algorithm.num_skills == 2


def test_a_subclass_keeps_aliases_unless_it_has_an_option_of_that_name():
    assert option_aliases(subclass("tesp"))["eta"] == "embedding_penalty"
    own = subclass("tesp", eta=0.5, __annotations__={"eta": float})
    assert "eta" not in option_aliases(own) and "tau" in option_aliases(own)


def test_a_subclass_keeps_a_limit_on_actions_unless_it_declares_otherwise():
    family = qs.tasks(Host, env_args={"actions": "discrete"})
    with pytest.raises(qs.InputError, match="needs continuous actions"):
        require_suitable("Mine", mine("sac"), family)
    assert passes(require_suitable, subclass("sac", capabilities=qs.Capabilities())(), family)


def test_a_wrong_declaration_is_refused():
    with pytest.raises(qs.InputError, match="teams must be one of none, shared"):
        qs.Capabilities(teams=True)
    claiming = subclass("ppo", capabilities=qs.Capabilities(adapts_to_recorded=True))
    with pytest.raises(qs.InputError, match="need _adapt_to_recorded"):
        check_algorithm_class(claiming)
    annotated = {"capabilities": qs.Capabilities}
    with pytest.raises(qs.InputError, match="have an annotation"):
        check_algorithm_class(
            subclass("ppo", capabilities=qs.Capabilities(), __annotations__=annotated)
        )


@pytest.mark.parametrize("name", ["maml", "tesp"])
def test_a_subclass_that_declares_images_takes_them_as_a_vector(name):
    family = host(name, images=True)
    assert not passes(require_suitable, mine(name), family)
    declaring = subclass(name, capabilities=qs.Capabilities(images=True))(**small_options(name))
    agent = qs.train(declaring, family, iterations=1, workers=0)
    normalizer = agent.algorithm.actor(agent.state).normalizer
    assert normalizer.rows and len(normalizer.mean) == family.spec.observation.size

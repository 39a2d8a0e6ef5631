"""Turning an environment into a task family."""

import types
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import key, problems_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from simulators import Line, OldGym, OwnTasks, box

import quickstudy as qs
from quickstudy.core.tasks import task_id
from quickstudy.plants.distributions import parse_distribution, parse_literal
from quickstudy.sampling.layout import Layout

ANY = qs.uniform(1, 2)


def problems(env, **options):
    return problems_of(qs.tasks(env, **options), Layout(workers=0))


def opened(env, task, **options):
    family = qs.tasks(env, **options)
    return family.open(family.task_from(task)).env


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("uniform(2,14)", stats.uniform(2, 12)),
        (" LogUniform( 1e-2 , 10 ) ", stats.loguniform(0.01, 10)),
        ("normal(-3,0.5)", stats.norm(-3, 0.5)),
    ],
)
def test_draws_follow_their_distribution(text, reference):
    rng, distribution = np.random.default_rng(0), parse_distribution(text)
    assert (
        stats.kstest([distribution.sample(rng) for _ in range(2000)], reference.cdf).pvalue > 0.01
    )


def test_choices_and_vectors():
    rng = np.random.default_rng(0)
    choice = parse_distribution("choice(wet,'dry road',3,true)")
    assert {choice.sample(rng) for _ in range(99)} == {"wet", "dry road", 3, True}
    vectors = np.array(
        [parse_distribution("uniform([0,10],[1,11])").sample(rng) for _ in range(99)]
    )
    assert (np.floor(vectors) == [0, 10]).all() and np.ptp(vectors[:, 1] - vectors[:, 0]) > 1


literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.lists(literals, min_size=1, max_size=3))
def test_text_round_trips(values):
    assert parse_literal(repr(values[0])) == values[0]
    assert parse_distribution(str(qs.choice(*values))) == qs.choice(*values)


@pytest.mark.parametrize(
    "text",
    [
        *("uniform(2)", "uniform(5,1)", "uniform(a,b)", "uniform(0,inf)", "uniform(1,2,3)"),
        *("uniform([0,0],[1,1,1])", "loguniform(0,1)", "normal(0,-1)", "choice()", "unifrom(1,2)"),
        *("3", "", "uniform(1,2", "uniform(-1e308,1e308)", "choice(open('made','w'))"),
    ],
)
def test_bad_distributions_are_refused(text):
    with pytest.raises(qs.InputError):
        parse_distribution(text)
    assert not Path("made").exists()


def test_values_are_never_evaluated():
    assert parse_literal("open('made','w')") == "open('made','w')"
    assert parse_literal("models/arm.xml") == "models/arm.xml"
    assert not Path("made").exists()


def test_equal_tasks_share_an_id():
    assert task_id({"a": np.array([1.0, 2]), "b": 3}) == task_id({"b": 3.0, "a": [1, 2]})
    assert task_id({"a": 0.1}) != task_id({"a": 0.1 + 1e-12})
    large = np.zeros(5000)
    assert task_id({"a": large}) != task_id({"a": np.where(np.arange(5000) == 2500, 1, large)})


def test_a_key_is_a_constructor_argument_before_it_is_an_attribute():
    class Doubling(Line):
        def __init__(self, goal):
            super().__init__(2 * goal)

    env = opened(Doubling, {"goal": 2, "gain": 3}, vary={"goal": ANY})
    assert (env.goal, env.gain) == (4, 3)


def test_keys_pass_through_kwargs_or_else_become_attributes():
    class Swallowing(Line):
        def __init__(self, **ignored):
            super().__init__()

    env = opened(lambda **kwargs: gym.make("Pendulum-v1", **kwargs), {"g": 3, "m": 2}).unwrapped
    assert (env.g, env.m, env.spec.kwargs) == (3, 2, {"g": 3})
    assert opened(Swallowing, {"gain": 3}).gain == 3


def test_dotted_paths_reach_into_objects_dicts_and_arrays():
    class Deep(Line):
        def __init__(self):
            super().__init__()
            self.model = types.SimpleNamespace(mass=np.ones(3), table={"drag": 1}, wind=np.zeros(2))

    task = {"model.mass[1]": 5, "model.table.drag": 6, "model.wind": 7}
    model = opened(lambda: gym.Wrapper(Deep()), task).unwrapped.model
    assert (model.mass.tolist(), model.table, model.wind.tolist()) == (
        [1, 5, 1],
        {"drag": 6},
        [7, 7],
    )
    for path in ("model.mass[3]", "model.__class__", "step"):
        with pytest.raises(qs.InputError, match="neither"):
            qs.tasks(Deep, vary={path: ANY})


def test_an_engine_inside_an_environment_is_not_taken_for_its_core():
    class Composed(Line):
        def __init__(self):
            super().__init__()
            self.env = gym.make("Pendulum-v1")

    assert opened(Composed, {"gain": 3}).gain == 3


def test_an_unknown_key_gets_a_suggestion():
    with pytest.raises(qs.InputError, match=r"neither.*Did you mean gravity"):
        qs.tasks("CartPole-v1", vary={"gravty": ANY})
    with pytest.raises(qs.InputError, match=r"neither.*or a path such as"):
        qs.tasks(Line, vary={"xyzzy": ANY})


@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
def test_a_key_inside_an_attribute_gets_its_path_suggested(holder):
    class Configured(Line):
        def __init__(self):
            super().__init__()
            self.settings = holder(power=8.0)

    with pytest.raises(qs.InputError, match=r"Did you mean settings\.power\?"):
        qs.tasks(Configured, vary={"power": ANY})


def test_a_setter_gets_the_values_in_place_of_the_attributes():
    def setter(env, task):
        cart = env.unwrapped
        cart.total_mass = task["masscart"] + cart.masspole

    cart = opened("CartPole-v1", {"masscart": 2}, vary={"masscart": ANY}, setter=setter).unwrapped
    assert (cart.masscart, cart.total_mass) == (1, 2.1)
    assert not problems("CartPole-v1", vary={"masscart": ANY}, setter=setter)


@pytest.mark.parametrize("option", ["vary", "vary_ood"])
def test_a_key_that_changes_the_spaces_is_refused(option):
    class Sized(Line):
        def __init__(self, limit=1.0):
            super().__init__()
            self.action_space = box(1, limit)

    with pytest.raises(qs.InputError, match="varying limit changes"):
        problems(Sized, **{option: {"limit": qs.choice(1.0, 2.0)}})


def test_own_tasks_that_do_nothing_are_refused():
    class Deaf(OwnTasks):
        def set_task(self, task):
            pass

    class DeafCompiled(qs.CompiledEnv):
        observation_space, action_space, horizon = box(1), box(1, 1), 2

        def sample_task(self, rng):
            return {"goal": rng.random()}

        def reset(self, task, key):
            return None, jnp.zeros(1)

        def step(self, task, state, action, key):
            return None, action, action[0], False, {}

    for env in (Deaf, DeafCompiled):
        with pytest.raises(qs.InputError, match="do not differ"):
            problems(env)
        assert [topic for topic, _ in problems(env, allow_no_effect=True)] == ["tasks"]
    assert not problems(OwnTasks) and not problems(OldGym)


class FixedSeed(OwnTasks):
    def __init__(self):
        super().__init__()
        self.rng, self.legacy = np.random.default_rng(0), np.random.RandomState(0)

    def sample_tasks(self, count):
        return [{"goal": self.rng.random() if i % 2 else self.legacy.rand()} for i in range(count)]


@pytest.mark.parametrize("env", [OwnTasks, OldGym, FixedSeed])
def test_own_tasks_repeat_and_keep_their_splits_apart(env):
    draws = [
        qs.Sampler(qs.tasks(env)).draw(9, key(), split) for split in ("train", "train", "test")
    ]
    assert draws[0] == draws[1]
    assert len({task_id(task) for tasks in draws for task in tasks}) == 18


def test_own_tasks_combine_with_varied_keys_and_can_be_named():
    env = opened(OwnTasks, {"goal": 0.5, "gain": 2}, vary={"gain": ANY})
    assert (env.goal, env.gain) == (0.5, 2)
    assert opened(OldGym, {"task": 0.25}).goal == 0.25
    with pytest.raises(qs.InputError, match=r"--task goal=\.\.\."):
        opened(OwnTasks, {"gaol": 1})


def test_an_unseeded_environment_draws_a_warning():
    class Unseeded(Line):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    assert [topic for topic, _ in problems(Unseeded)] == ["seeding"]


def test_the_horizon_is_given_declared_probed_or_asked_for():
    class Endless(Line):
        max_episode_steps = None

    assert qs.tasks("Pendulum-v1").spec.horizon == 200
    assert qs.tasks(OldGym).spec.horizon == 8
    bare_cart = "gymnasium.envs.classic_control:CartPoleEnv"
    assert [topic for topic, _ in problems(bare_cart)] == ["episodes"]
    with pytest.raises(qs.InputError, match="--horizon"):
        problems(Endless)
    with qs.Sampler(qs.tasks("Pendulum-v1", horizon=230), workers=0) as sampler:
        rollout = sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=1)
    assert rollout.valid.sum() == 230


def test_a_step_limit_that_varies_needs_a_horizon():
    vary = {"max_episode_steps": qs.choice(5, 20)}
    with pytest.raises(qs.InputError, match="--horizon"):
        problems(Line, vary=vary)


def test_kwargs_do_not_hide_a_misspelt_key():
    def swallowing(**kwargs):
        return Line(kwargs.get("goal", 0))

    with pytest.raises(qs.InputError, match="Did you mean goal"):
        opened(swallowing, {"gaol": 1}, vary={"goal": ANY})
    with pytest.raises(qs.InputError, match="'wind', and giving it changed nothing"):
        opened(swallowing, {"wind": 1}, vary={"goal": ANY})
    assert opened(swallowing, {"goal": 0}).goal == 0  # the simulator's own value
    with pytest.raises(qs.InputError, match="'wind'"):
        qs.tasks(lambda **kwargs: Line(**kwargs), env_args={"wind": 1})


def test_an_id_without_a_version_means_the_newest():
    assert qs.tasks("CartPole").spec.horizon == 500

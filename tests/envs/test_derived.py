"""However a simulator gets from an attribute to its physics, the key's value gets there too."""

import functools
import os
import sys
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import assert_same_episodes, played, problems_of
from plants import Slider
from reaching import SOME, Loaded, assert_reaches, loaded

import quickstudy as qs
from quickstudy.plants.checks.findings import try_out
from quickstudy.sampling.layout import Layout

HERE = Layout(workers=0)


def drawn(family, count=3):
    return family.sample(np.random.default_rng(0), count, "train")


@pytest.mark.parametrize("fixed", [{}, {"masscart": 2.0}])
def test_two_of_cartpoles_attributes(fixed):
    def by_hand(task):
        cart = CartPoleEnv()
        vars(cart).update(fixed | task)
        cart.total_mass = cart.masspole + cart.masscart
        cart.polemass_length = cart.masspole * cart.length
        return cart

    family = qs.tasks("CartPole-v1", vary={"masspole": SOME, "length": SOME}, env_args=fixed)
    assert not problems_of(family, HERE)
    assert_same_episodes(family, drawn(family), by_hand)


@pytest.mark.parametrize(
    ("env", "key", "values"),
    [
        ("Pendulum-v1", "max_speed", "uniform(1,3)"),
        ("CartPole-v1", "theta_threshold_radians", "uniform(0.1,0.3)"),
    ],
)
def test_a_key_may_move_the_observations_bounds(env, key, values):
    assert not problems_of(qs.tasks(env, vary={key: values}), HERE)


class FromArgument(Loaded):
    def __init__(self, cargo):
        self.load, self.mass = cargo, 1 + cargo


class FromParentsArgument(FromArgument):
    def __init__(self):
        super().__init__(1.0)


class ByKwargs(Loaded):
    def __init__(self, **kwargs):
        self.load = 1.0
        self.mass = 1 + self.load
        for name, value in kwargs.items():
            setattr(self, name, value)


class Cached(Loaded):
    def __init__(self):
        self.load = 1.0

    @functools.cached_property
    def mass(self):
        return 1 + self.load


class ByName(Loaded):
    load = 1.0
    mass = property(lambda self: 1 + ByName.load)

    def __init__(self):
        pass


class ByClassMethod(Loaded):
    load = 1.0

    def __init__(self):
        self.mass = self.weigh()

    @classmethod
    def weigh(cls):
        return 1 + cls.load


class ByDefaultArgument(Loaded):
    load = 1.0

    def __init__(self, cargo=load):
        self.mass = 1 + cargo

    def own_load(self, *, cargo=load):
        return cargo


class Base(Loaded):
    load = 1.0

    def __init__(self):
        pass


class Heir(Base):
    mass = 1 + Base.load


class Body:
    def __init__(self, load=1.0):
        self.load, self.mass = load, 1 + load


class ByGetattr(Loaded):
    def __init__(self):
        self.body = Body()

    def __getattr__(self, name):
        return getattr(vars(self).get("body"), name)


class ByProperty(Loaded):
    mass = property(lambda self: self._body.mass)
    load = property(lambda self: self._body.load)

    def __init__(self):
        self._body = Body()


class BySettableProperty(ByProperty):
    @ByProperty.load.setter
    def load(self, value):
        self._body.load = value


@pytest.mark.parametrize(
    "env",
    [
        *(FromParentsArgument, ByKwargs, Cached, ByName, ByClassMethod, ByDefaultArgument, Heir),
        *(ByGetattr, ByProperty, BySettableProperty),
    ],
)
def test_what_is_derived_follows(env):
    assert_reaches(env, "load", loaded)
    assert_same_episodes(qs.tasks(env), [{}], lambda _: loaded(1.0))


class InBody(Base):
    load = 1.0
    mass = 1 + load


class Weighed(Base):
    load = 1.0
    tare = 1 + load
    mass = property(lambda self: Weighed.tare)


@pytest.mark.parametrize(("env", "key"), [(InBody, "mass"), (Weighed, "tare")])
def test_a_derived_constant_that_is_a_key_itself_has_its_own_value(env, key):
    family = qs.tasks(env, vary={"load": SOME, key: SOME})
    tasks = [{"load": 3.0, key: 2.5}, {key: 1.5, "load": 2.0}]
    assert_same_episodes(family, tasks, lambda task: Slider(task[key], 0.1 * task["load"]))


def test_an_inner_constructors_argument():
    assert_reaches(ByGetattr, "body.load", loaded)


def test_instances_side_by_side_have_their_own_class_constants_in_workers_too():
    family = qs.tasks(ByName, vary={"load": SOME})
    for layout in ({"num_envs": 3}, {"workers": 1}):
        assert_same_episodes(family, drawn(family), lambda task: loaded(task["load"]), **layout)


def test_an_attribute_whose_other_form_is_used_too_is_refused():
    class Converted(Slider):
        def __init__(self):
            self.mass = 1000.0
            self.drag = self.mass / 4000
            self.mass /= 1000

    with pytest.raises(qs.InputError, match="even its own value would change drag"):
        qs.tasks(Converted, vary={"mass": SOME})


@pytest.mark.parametrize(
    "hide",
    [
        lambda load: lambda: load,
        lambda load: lambda kept=load: kept,
        lambda load: functools.partial(float, load),
    ],
)
def test_a_hidden_value_that_matters_only_late(hide):
    class Late(Slider):
        max_episode_steps = 120

        def __init__(self, **source):
            self.mass = source.get("given", 1.0)
            self.brake = hide(self.mass)

        def reset(self, **options):
            self.steps = 0
            return super().reset(**options)

        def step(self, action):
            self.steps += 1
            self.drag = self.brake() * (self.steps > 110)
            return super().step(action)

    assert_reaches(lambda: Late(), "mass", lambda x: Late(given=x))


def test_a_value_kept_from_a_late_first_use():
    class Lazy(Slider):
        max_episode_steps = 130

        def __init__(self):
            self.mass, self.drag, self.brake = 1.0, 0.0, None

        def reset(self, **options):
            self.steps, self.drag = 0, 0.0
            return super().reset(**options)

        def step(self, action):
            self.steps += 1
            if self.steps > 120:
                self.drag = self.brake = self.brake or self.mass
            return super().step(action)

    family = qs.tasks(Lazy, vary={"mass": SOME})
    assert "rebuilt for each task" in dict(problems_of(family, HERE))["instances"]


def test_a_value_kept_from_first_use_shows_through_noise():
    class Lazy(Slider):
        def __init__(self):
            self.mass, self.drag, self.weight = 1.0, 0.0, None

        def step(self, action):
            self.weight = self.weight or self.mass
            self.state[1] += self.weight * np.random.default_rng().normal(1, 0.1)
            return super().step(action)

    family = qs.tasks(Lazy, vary={"mass": SOME})
    assert "rebuilt for each task" in dict(problems_of(family, HERE))["instances"]


@pytest.mark.parametrize(
    ("change", "starts_again"),
    [
        (lambda env: env.mass * env.np_random.uniform(0.9, 1.1), False),
        (lambda env: min(env.mass, 1.0), False),
        (lambda env: env.mass * 1.5, True),
    ],
)
def test_a_reset_that_goes_on_from_the_attribute(change, starts_again):
    class GoingOn(Slider):
        def __init__(self, *, source=1.0):
            self.mass, self.drag, self.source = source, 0.0, source

        def reset(self, **options):
            started = super().reset(**options)
            if starts_again:
                self.mass = self.source
            self.mass = change(self)
            return started

    def by_hand(task):
        return GoingOn(source=task["mass"])

    family = qs.tasks(GoingOn, vary={"mass": "choice(2.5)"}, vary_ood={"mass": "scale(2,2)"})
    assert_same_episodes(family, [{"mass": 2.5}, {"mass": 0.5}], by_hand, quota=1)
    assert family.sample(np.random.default_rng(0), 1, "ood") == [{"mass": 2}]


class Engine:
    def __init__(self):
        self.load = 1.0
        self.mass = 1 + self.load


ENGINE, TABLE = Engine(), {"load": 1.0}


class OnEngine(Loaded):
    mass = property(lambda self: ENGINE.mass)

    def __init__(self):
        self.engine = ENGINE

    def own_load(self):
        return self.engine.load


class OnTable(Loaded):
    def __init__(self):
        self.mass = 1 + TABLE["load"]
        self.engine = TABLE

    def own_load(self):
        return self.engine["load"]


@pytest.mark.parametrize("env", [OnEngine, OnTable])
def test_a_parameter_of_an_engine_that_instances_share(env):
    assert_reaches(env, "engine.load", loaded)
    family = qs.tasks(env, vary={"engine.load": SOME})
    assert_same_episodes(family, drawn(family), lambda task: loaded(*task.values()), num_envs=3)
    assert (ENGINE.load, ENGINE.mass, TABLE["load"]) == (1, 2, 1)


def test_a_property_that_sets_a_shared_engine_leaves_it_as_it_was():
    class Forwarding(Loaded):
        mass = property(lambda self: 1 + TABLE["load"])
        load = property(lambda self: TABLE["load"], lambda self, x: TABLE.update(load=x))

        def __init__(self):
            pass

    assert_reaches(Forwarding, "load", loaded)
    assert TABLE["load"] == 1


def test_an_attribute_whose_variable_is_used_too_is_refused():
    class FromVariables(Slider):
        def __init__(self):
            load, table = 1.0, {"drag": 0.1}
            self.mass, self.drag = 1 + load, table["drag"]
            self.load, self.table = load, table

    for key in ("load", "table.drag"):
        with pytest.raises(qs.InputError, match="also uses its variable"):
            qs.tasks(FromVariables, vary={key: SOME})


def test_a_default_array_that_is_changed_in_place_does_not_compound():
    def make(factor=1.0, masses=np.ones(2)):  # noqa: B008
        masses *= factor
        return Slider(masses[0])

    assert_reaches(make, "factor", Slider)


def test_a_view_of_a_shared_array_is_left_alone():
    table = np.ones((2, 2))

    class Viewing(Slider):
        mass = property(lambda self: self.row[1])

        def __init__(self):
            self.row, self.drag = table[0], 0.0

    assert_reaches(Viewing, "row[1]", Slider)
    assert (table == 1).all()


def test_what_compounds_on_a_class_attribute_is_refused():
    class Sharing(Slider):
        masses = np.ones(2)

        def __init__(self, factor=1.0):
            self.masses *= factor
            super().__init__(self.masses[0])

    with pytest.raises(qs.InputError, match="share masses, and each new one changes it"):
        problems_of(qs.tasks(Sharing, vary={"factor": qs.uniform(1.1, 1.2)}), HERE)


class InGrams(Slider):
    def __init__(self, **kwargs):
        super().__init__(kwargs.get("mass", 1500.0) / 1000)


class InCelsius(Slider):
    def __init__(self, config=None):
        self.kelvin = (config or {}).get("heat", 20.0) + 273.15
        super().__init__(self.kelvin / 300)


class Heavier(Slider):
    def __init__(self, **kwargs):
        super().__init__(**{"mass": 4.0} | kwargs)


class Sized(Slider):
    def __init__(self, size=2.0):
        super().__init__(3 * size)


@pytest.mark.parametrize(
    ("env", "key", "own", "options"),
    [
        (InGrams, "mass", 1500, {}),
        (InGrams, "mass", 700, {"env_args": {"mass": 700}}),
        (InCelsius, "config.heat", 20, {}),
        (Heavier, "mass", 4, {}),
        (Sized, "mass", 15, {"env_args": {"size": 5}}),
        (Sized, "mass", 6, {"vary": {"size": SOME}}),
    ],
)
def test_scale_is_about_the_value_that_the_simulator_takes(env, key, own, options):
    vary = {key: "scale(2,2)", **options.get("vary", {})}
    family = qs.tasks(env, vary=vary, env_args=options.get("env_args", {}))
    assert drawn(family, 1)[0][key] == pytest.approx(2 * own)


def test_scale_is_refused_where_the_simulator_keeps_what_it_was_last_given():
    class Leaking(Slider):
        SETTINGS: ClassVar = {"mass": 1.0}

        def __init__(self, **kwargs):
            self.SETTINGS.update(kwargs)
            super().__init__(self.SETTINGS["mass"])

    with pytest.raises(qs.InputError, match="cannot be scaled"):
        qs.tasks(Leaking, vary={"mass": "scale(2,2)"})


def test_a_step_that_exits_is_a_failure_like_any_other():
    class Exiting(Slider):
        def step(self, action):
            return sys.exit("diverged") if action[0] > 0.5 else super().step(action)

    assert played(qs.tasks(Exiting, on_failure="end"), [{}] * 4).terminated.any()


class Noisy(Slider):
    """No seed reaches its noise."""

    def __init__(self, mass=1.0, colour=1.0):
        super().__init__(mass)

    def reset(self, *, seed=None, options=None):
        self.state = np.random.default_rng(list(os.urandom(8))).normal(0, 30, 2)
        return self.state.copy(), {}


class Centring(gym.ObservationWrapper):
    def __init__(self, env, is_log=False):
        super().__init__(env)
        self.mean, self.is_log = np.zeros(2), is_log

    def observation(self, obs):
        self.mean += 0.1 * (obs - self.mean)
        return obs if self.is_log else obs - self.mean


def test_running_statistics_show_through_noise():
    with pytest.raises(qs.InputError, match="Centring"):
        problems_of(qs.tasks(lambda mass: Centring(Noisy(mass)), vary={"mass": SOME}), HERE)
    logged = qs.tasks(lambda mass: Centring(Noisy(mass), is_log=True), vary={"mass": SOME})
    assert [topic for topic, _ in problems_of(logged, HERE)] == ["seeding"]


def test_a_small_effect_is_found_in_an_unseeded_simulator():
    class Gusty(Slider):
        def step(self, action):
            self.state += np.random.default_rng().normal(0, 3, 2)
            return super().step(action)

    class Damped(Noisy):
        def step(self, action):
            self.drag = 0.5 * self.mass
            return super().step(action)

    for env in (Gusty, Damped):
        assert try_out(qs.tasks(env, vary={"mass": qs.uniform(1, 1.1)}), HERE).keys["mass"].effect

"""Each form of key gives the episode of the simulator that was built by hand with that value."""

import argparse
import dataclasses
import types
from typing import ClassVar, NamedTuple

import gymnasium as gym
import numpy as np
import pydantic
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import played
from plants import Slider
from reaching import SOME, Loaded, assert_reaches, loaded
from scipy import stats

import quickstudy as qs
from quickstudy.plants.checks.findings import try_out
from quickstudy.sampling.layout import Layout


@dataclasses.dataclass(frozen=True)
class Frozen:
    mass: float = 1.0
    drag: float = 0.25
    doubled: float = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", 2 * self.mass)


@dataclasses.dataclass
class Mutable:
    mass: float = 1.0
    drag: float = 0.25

    def __post_init__(self):
        self.doubled = 2 * self.mass


class Validated(pydantic.BaseModel, frozen=True):
    mass: float = pydantic.Field(1.0, alias="Mass")
    drag: float = 0.25
    _doubled: float = pydantic.PrivateAttr()

    def model_post_init(self, context):
        self._doubled = 2 * self.mass

    @property
    def doubled(self):
        return self._doubled


class Plain:
    def __init__(self, mass=1.0, drag=0.25):
        self.mass, self.drag, self.doubled = mass, drag, 2 * mass


class Pair(NamedTuple):
    mass: float = 1.0
    drag: float = 0.25


RECORDS = [
    *(Frozen(), Mutable(), Validated(), Plain(), Pair()),
    *(kind(mass=1.0, drag=0.25) for kind in (types.SimpleNamespace, argparse.Namespace)),
]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_a_place_inside_an_argument(record):
    def make(settings={"body": record}):  # noqa: B006
        body = settings["body"]
        return Slider(getattr(body, "doubled", 2 * body.mass) / 2, body.drag)

    assert "argument settings" in assert_reaches(
        make, "settings.body.mass", lambda x: Slider(x, 0.25)
    )
    assert record.mass == 1


@pytest.mark.parametrize("gains", [[0.25, 1], (0.25, 1), np.array([0.25, 1])])
def test_an_entry_of_a_sequence(gains):
    assert_reaches(
        lambda gains=gains: Slider(gains[1], gains[0]), "gains[1]", lambda x: Slider(x, 0.25)
    )
    assert gains[1] == 1


DEFAULTS = {"body": {"mass": 1.0, "drag": 0.25}}


class Sparse(Slider):
    def __init__(self, config=None):
        super().__init__(((config or {}).get("body") or {}).get("mass", 1.0), 0.25)


class AllOrNothing(Slider):
    def __init__(self, config=None):
        self.params = config or DEFAULTS
        super().__init__(self.params["body"]["mass"], self.params["body"].get("drag", 0))


class ShallowlyMerged(Slider):
    def __init__(self, config=None):
        self.config = DEFAULTS | (config or {})
        super().__init__(self.config["body"]["mass"], self.config["body"].get("drag", 0))


class PassedOn(ShallowlyMerged):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


@dataclasses.dataclass(frozen=True)
class Settings:
    body: Frozen = dataclasses.field(default_factory=Frozen)


class Annotated(Slider):
    def __init__(self, config: Settings | None = None):
        body = (config or Settings()).body
        super().__init__(body.mass, body.drag)


@pytest.mark.parametrize("env", [Sparse, AllOrNothing, ShallowlyMerged, PassedOn, Annotated])
def test_an_argument_that_is_none_by_default_keeps_its_other_values(env):
    assert_reaches(env, "config.body.mass", lambda x: Slider(x, 0.25))
    assert DEFAULTS["body"]["mass"] == 1


def test_a_place_is_merged_into_what_env_arg_gave():
    given = {"config": {"body": {"mass": 4.0, "drag": 0.5}}}
    assert_reaches(AllOrNothing, "config.body.mass", lambda x: Slider(x, 0.5), 4.0, env_args=given)


def test_an_option_of_reset():
    class ByOptions(Slider):
        def reset(self, *, seed=None, options=None):
            self.mass = (options or {}).pop("load", 1.0)
            return super().reset(seed=seed)

    class Optionless(Slider):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    assert_reaches(lambda: gym.Wrapper(ByOptions()), "reset.load", Slider)
    with pytest.raises(qs.InputError, match="takes no options"):
        qs.tasks(Optionless, vary={"reset.load": SOME})


class InConstructor(Loaded):
    def __init__(self):
        self.load = 1.0
        self.mass = 1 + self.load


class InClass(Loaded):
    load = 1.0

    def __init__(self):
        self.mass = 1 + self.load


class InClassBody(Loaded):
    load, tare = 1.0, 1
    gross = tare + load
    mass: float = gross

    def __init__(self):
        pass


class InSlots(Loaded):
    __slots__ = ("load",)
    __init__ = InConstructor.__init__


class ByUpdate(Loaded):
    def __init__(self):
        vars(self).update(load=1.0)
        self.mass = 1 + self.load


class BehindProperty(Loaded):
    def __init__(self):
        self._load = 1.0
        self.mass = 1 + self._load

    @property
    def load(self):
        return self._load


class BySetter(BehindProperty):
    def __init__(self):
        self.load = 1.0

    @BehindProperty.load.setter
    def load(self, value):
        self._load, self.mass = value, 1 + value


class InReset(Loaded):
    def __init__(self):
        pass

    def reset(self, **options):
        self.load = 1.0
        self.mass = 1 + self.load
        return super().reset(**options)


class InClosure(Loaded):
    """No attribute shows the stale value."""

    def __init__(self):
        self.load = 1.0
        mass = 1 + self.load
        self.weigh = lambda: mass

    mass = property(lambda self: self.weigh())


class OnFirstUse(Loaded):
    def __init__(self):
        self.load, self.mass = 1.0, None

    def step(self, action):
        self.mass = self.mass or 1 + self.load
        return super().step(action)


@pytest.mark.parametrize(
    "env",
    [
        *(InConstructor, InClass, InClassBody, InSlots, ByUpdate, BehindProperty, BySetter),
        *(InReset, InClosure, OnFirstUse),
    ],
)
def test_what_is_derived_from_an_attribute_follows_it(env):
    before = dict(vars(env))
    assert_reaches(env, "load", loaded)
    assert dict(vars(env)) == before


class Wagon:
    def __init__(self):
        self.load = 1.0
        self.mass = 1 + self.load


class Train(Loaded):
    mass = property(lambda self: self.wagons[1].mass + self.wagons[0].mass - 2)

    def __init__(self):
        self.wagons = [Wagon(), Wagon(), Wagon()]

    def own_load(self):
        return self.wagons[1].load


class Recoupled(Train):
    def reset(self, **options):
        super().__init__()
        return super().reset(**options)


class CoupledLate(Recoupled):
    def __init__(self):
        self.wagons = None


@pytest.mark.parametrize("env", [Train, Recoupled, CoupledLate])
def test_one_of_several_objects_inside(env):
    assert_reaches(env, "wagons[1].load", loaded)


class InTable(Loaded):
    SHARED: ClassVar = {"load": 1.0}

    def __init__(self, shared=False):
        self.table = self.SHARED if shared else {}
        self.table.setdefault("load", 1.0)
        self.mass = 1 + self.table["load"]

    def own_load(self):
        return self.table["load"]


@pytest.mark.parametrize("shared", [False, True])
def test_an_entry_of_a_dict_that_is_an_attribute(shared):
    assert_reaches(InTable, "table.load", loaded, env_args={"shared": shared})
    assert InTable.SHARED == {"load": 1}


def test_whole_numbers_in_an_array_do_not_round_the_value():
    class Whole(Slider):
        mass = property(lambda self: self.sizes[1])

        def __init__(self):
            self.sizes, self.drag = np.array([1, 1]), 0.0

    assert_reaches(Whole, "sizes[1]", Slider)


def test_cartpole_derives_its_masses():
    def by_hand(mass):
        cart = CartPoleEnv()
        cart.masspole, cart.total_mass, cart.polemass_length = mass, mass + 1.0, mass * 0.5
        return cart

    assert "derived values follow" in assert_reaches("CartPole-v1", "masspole", by_hand, 0.1)


def test_an_attribute_is_set_in_place_where_that_is_the_same():
    class Resetting(Slider):
        def __init__(self):
            super().__init__()
            self.reset(seed=0)
            self.step(np.zeros(1))  # reads the mass, and keeps nothing of it

    for env, key in (("Pendulum-v1", "m"), (Resetting, "mass")):
        family = qs.tasks(env, vary={key: SOME})
        assert "in place" in try_out(family, Layout(workers=0)).keys[key].route
        instance = family.open({key: 2})
        first = instance.env
        instance.assign({key: 3})
        assert instance.env is first


def test_scale_is_log_uniform_about_the_given_or_the_own_value():
    def draws(env, key, **options):
        family = qs.tasks(env, vary={key: qs.scale(0.5, 4)}, **options)
        return np.array(
            [task[key] for task in family.sample(np.random.default_rng(0), 999, "test")]
        )

    for values, own in (
        (draws("Pendulum-v1", "g"), 10),
        (draws("Pendulum-v1", "g", env_args={"g": 3}), 3),
        (draws("gymnax/Pendulum-v1", "g"), 10),
    ):
        assert stats.kstest(values / own, stats.loguniform(0.5, 4).cdf).pvalue > 0.01
    vectors = draws(lambda gains=(1, -2): Slider(), "gains")
    assert (vectors[:, 1] == -2 * vectors[:, 0]).all()


@pytest.mark.parametrize(
    ("env", "key", "message"),
    [
        (Slider, "drag", "is 0.0 in the simulator"),
        (lambda road="wet": Slider(), "road", "cannot be scaled"),
        ("navigation", "goal", "draws its own goal"),
    ],
)
def test_what_cannot_be_scaled_is_refused(env, key, message):
    with pytest.raises(qs.InputError, match=message):
        qs.tasks(env, vary={key: "scale(0.5,2)"})


def test_a_wrong_key_gets_the_numbers_that_there_are():
    with pytest.raises(qs.InputError) as refusal:
        qs.tasks(Train, vary={"load": SOME})
    assert "Did you mean wagons[0].load?" in str(refusal.value)
    assert "\n  wagons[2].mass=2" in str(refusal.value) and "state" not in str(refusal.value)


def test_a_key_calls_nothing():
    class Trapped(Slider):
        def launch(self, name):
            raise SystemExit

    with pytest.raises(qs.InputError, match="neither"):
        qs.tasks(Trapped, vary={"launch(now).mass": SOME})


def test_workers_take_the_same_routes():
    family = qs.tasks(Recoupled, vary={"wagons[1].load": SOME})
    tasks = family.sample(np.random.default_rng(0), 3, "train")
    assert np.array_equal(played(family, tasks).obs, played(family, tasks, workers=1).obs)

"""Keys inside the records, classes and modules in which people keep a simulator's settings."""

import argparse
import dataclasses
import types
from functools import cached_property
from typing import NamedTuple

import numpy as np
import params
import pydantic
import pytest
from helpers import assert_same_episodes
from plants import Slider
from reaching import SOME, assert_reaches, loaded

import quickstudy as qs


def slider(config):
    """`loaded(config.load)`, if the mass has followed the load."""
    return Slider(config.mass, 0.1 * config.load)


@dataclasses.dataclass
class FilledIn:
    mass: float | None = None
    load: float = 1.0

    def __post_init__(self):
        if self.mass is None:
            self.mass = 1 + self.load


@dataclasses.dataclass
class Converting:
    load: float = 1.0
    tare: float = 1000.0  # given in grams

    def __post_init__(self):
        self.tare /= 1000
        self.mass = self.tare + self.load


class Validating(pydantic.BaseModel):
    load: float = 1.0
    tare: float = 0.5
    mass: float | None = None

    @pydantic.field_validator("tare")
    @classmethod
    def from_grams(cls, tare):
        return tare / 1000

    @pydantic.model_validator(mode="after")
    def fill_in(self):
        self.mass = self.mass or self.tare + self.load
        return self


class Argumentless:
    def __init__(self):
        self.load = 1.0
        self.mass = 1 + self.load


class OfConstants:
    load = 1.0
    mass = 1 + load


@dataclasses.dataclass(frozen=True)
class InBody:
    load: float = 1.0
    mass: float = 1 + load


@dataclasses.dataclass(frozen=True, slots=True)
class InSlottedBody:
    load: float = dataclasses.field(default=1.0)
    tare: float = 1.0
    mass: float = tare + 1.0

    def __post_init__(self):
        object.__setattr__(self, "mass", self.tare + self.load)


class InTupleBody(NamedTuple):
    load: float = 1.0
    mass: float = 1 + load


@dataclasses.dataclass
class Caching:
    load: float = 1.0

    @cached_property
    def mass(self):
        return 1 + self.load


class DerivedNamespace(argparse.Namespace):
    def __init__(self, load=1.0):
        super().__init__(load=load, mass=1 + load)


RECORDS = {
    **{cls.__name__: cls for cls in (FilledIn, Converting, Argumentless, OfConstants, InBody)},
    **{cls.__name__: cls for cls in (InSlottedBody, InTupleBody, Caching, DerivedNamespace)},
    "validated": lambda: Validating(tare=1000),
    "a class": lambda: OfConstants,
    "a module": lambda: params,
}


def as_default(record):
    return lambda config=record: slider(config)


def for_none(record):
    def make(config=None):
        config = config or record
        return slider(config)

    return make


def as_attribute(record):
    class Keeping(Slider):
        mass = property(lambda self: self.config.mass)
        drag = property(lambda self: 0.1 * self.config.load)

        def __init__(self):
            self.config = record

    return Keeping


@pytest.mark.parametrize("taking", [as_default, for_none, as_attribute])
@pytest.mark.parametrize("name", RECORDS)
def test_what_settings_derive_follows_the_key_and_they_stay_as_they_were(name, taking):
    record = RECORDS[name]()
    assert_reaches(taking(record), "config.load", loaded)
    assert (record.load, record.mass) == (1, 2)


@pytest.mark.parametrize(
    ("record", "by_hand"),
    [
        (FilledIn(load=4.0), loaded),
        (FilledIn(mass=7.0), lambda load: Slider(7.0, 0.1 * load)),
        (Converting(tare=3000), lambda load: Slider(3 + load, 0.1 * load)),
    ],
)
def test_what_a_record_was_given_is_kept(record, by_hand):
    assert_reaches(as_default(record), "config.load", by_hand, record.load)


@pytest.mark.parametrize("tare", [1000.0, 3000.0])
def test_a_field_that_is_converted_is_given_and_scaled_in_the_units_that_it_takes(tare):
    env = as_default(Converting(tare=tare))
    assert_reaches(env, "config.tare", lambda x: slider(Converting(tare=x)), tare)


def test_two_keys_in_one_record():
    family = qs.tasks(as_default(Converting()), vary={"config.load": SOME, "config.tare": SOME})
    tasks = family.sample(np.random.default_rng(0), 3, "train")
    assert_same_episodes(family, tasks, lambda task: slider(Converting(*task.values())))


def test_a_record_that_cannot_be_made_again_is_refused():
    class Forgetful:
        def __init__(self, tare=1.0):
            self.load = 1.0
            self.mass = tare + self.load

    with pytest.raises(qs.InputError, match="Forgetful works other values out from its load"):
        qs.tasks(as_default(Forgetful(tare=5.0)), vary={"config.load": SOME})


class ByItem(dict):
    __getattr__ = dict.__getitem__


class ByGet(dict):
    __getattr__ = dict.get


class OwnDict(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.__dict__ = self


@pytest.mark.parametrize("taking", [as_default, for_none, as_attribute])
@pytest.mark.parametrize("kind", [ByItem, ByGet, OwnDict, types.SimpleNamespace])
def test_entries_that_are_attributes(kind, taking):
    record = kind(mass=1.0, load=2.5)
    assert_reaches(taking(record), "config.mass", lambda x: Slider(x, 0.25))
    assert record.mass == 1


DEFAULTS = {"mass": 1.0, "drag": 0.25}


def from_constant(config=None):
    return Slider((config or DEFAULTS)["mass"], (config or DEFAULTS).get("drag", 0))


def from_literal(config=None):
    own = config or {"mass": 1.0, "drag": 0.25}
    return Slider(own["mass"], own.get("drag", 0))


def from_entries(config=None):
    """Its variable is no longer the argument."""
    config = Slider(**DEFAULTS | (config or {}))
    return Slider(config.mass, config.drag)


@pytest.mark.parametrize("env", [from_constant, from_literal, from_entries])
def test_defaults_that_the_simulator_does_not_keep(env):
    assert_reaches(env, "config.mass", lambda x: Slider(x, 0.25))


def test_a_modules_functions_see_each_instances_own_value():
    class OfModule(Slider):
        drag = property(lambda self: self.p.drag())

        def __init__(self, p=params):
            self.p, self.mass = p, p.mass

    assert_reaches(OfModule, "p.load", loaded)
    family = qs.tasks(OfModule, vary={"p.load": SOME})
    tasks = family.sample(np.random.default_rng(0), 2, "train")
    assert_same_episodes(family, tasks, lambda task: loaded(task["p.load"]), num_envs=2)

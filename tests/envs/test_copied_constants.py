"""A key whose value is a copy of a constant is refused if the constant has another way in."""

import itertools
import sys
from pathlib import Path

import pytest
from plants import Slider
from reaching import SOME, assert_reaches

import quickstudy as qs

HEAD = """
import dataclasses
import numpy as np
import numbers_of_ours as ours
from gymnasium.spaces import Box
from plants import Slider
MASS = 1.5
"""
OURS = "M = 1.5\nD = M / 6\nTABLE = {'m': 1.5}\nFROM_TABLE = TABLE['m'] / 6\n"


def simulator(top="", body="", takes="", sets="", numbers=itertools.count()):  # noqa: B008
    Path("numbers_of_ours.py").write_text(OURS)
    sys.modules.pop("numbers_of_ours", None)
    file = Path(f"sim{next(numbers)}.py").absolute()
    cls = f"class Sim(Slider):\n    {body}\n    def __init__(self, {takes}):\n        {sets}\n"
    file.write_text(f"{HEAD}{top}\n{cls}")
    return f"{file}:Sim"


BOTH = "self.mass, self.drag = "
STALE = {
    "module": ("DRAG = MASS / 6", "", "", BOTH + "MASS, DRAG"),
    "chain": ("A = MASS * 2\nif A:\n    DRAG = A / 12", "", "", BOTH + "float(MASS), DRAG"),
    "function": ("def f():\n    return MASS / 6\nDRAG = f()", "", "", BOTH + "MASS, DRAG"),
    "class": ("", "M = 1.5; D = M / 6", "", BOTH + "self.M, Sim.D"),
    "class from module": ("", "mass = MASS; D = MASS / 6", "", "self.drag = self.D"),
    "default": ("", "", "drag=MASS / 6", BOTH + "MASS, drag"),
    "argument": ("DRAG = MASS / 6", "", "mass=MASS", BOTH + "mass, DRAG"),
    "parent": ("DRAG = MASS / 6", "", "", "super().__init__(MASS, DRAG)"),
    "other module": ("", "", "", BOTH + "ours.M, ours.D"),
    "imported": ("from numbers_of_ours import M as N, D", "", "", BOTH + "N, D"),
    "star": ("from numbers_of_ours import *\nE = ours.M / 6", "", "", BOTH + "M, E"),
    "table": ("", "", "", BOTH + "ours.TABLE['m'], ours.FROM_TABLE"),
    "read again": ("", "", "", BOTH + "MASS, MASS / 6"),
    "of a class": (
        "class Base:\n    mass = 1.5\nDRAG = Base.mass / 6",
        "mass = Base.mass",
        "",
        "self.drag = DRAG",
    ),
}


@pytest.mark.parametrize("parts", STALE.values(), ids=STALE)
def test_what_would_keep_its_old_value_is_refused(parts):
    for options in ({"vary": {"mass": SOME}}, {"env_args": {"mass": 3.0}}):
        with pytest.raises(qs.InputError, match="Make mass an argument"):
            qs.tasks(simulator(*parts), **options)


def test_so_is_a_place_inside_settings():
    top = "DRAG = MASS / 6\n@dataclasses.dataclass\nclass Config:\n    mass: float = MASS"
    for takes in ("config=Config()", "config=None"):
        sets = "self.config = config or Config(); " + BOTH + "self.config.mass, DRAG"
        with pytest.raises(qs.InputError, match="DRAG is worked out from MASS at import"):
            qs.tasks(simulator(top, "", takes, sets), vary={"config.mass": SOME})


def test_so_is_a_factorys_variable():
    def make():
        load = 1.5
        return Slider(mass=load, drag=load / 6)

    with pytest.raises(qs.InputError, match="make also uses its variable load"):
        qs.tasks(make, vary={"mass": SOME})


SOUND = {
    "derived from the attribute": (
        "",
        "",
        "",
        "self.mass = MASS; self.drag = 0 * self.mass + 0.25",
    ),
    "for a baseline": (
        "KP = 3 / MASS\ndef pid(x):\n    return KP * x",
        "",
        "",
        BOTH + "MASS, 0.25",
    ),
    "an equal constant": ("SIZE = 1.5\nDRAG = SIZE / 6", "", "", BOTH + "MASS, DRAG"),
    "a second copy": ("", "", "", BOTH + "MASS, 0.25; self.trailer = MASS"),
    "a nominal value": ("", "", "mass=MASS", BOTH + "mass, MASS / 6"),
    "bounds": (
        "HIGH = 9 * MASS",
        "",
        "",
        BOTH + "MASS, 0.25; self.observation_space = Box(-HIGH, HIGH, (2,))",
    ),
}


@pytest.mark.parametrize("parts", SOUND.values(), ids=SOUND)
def test_a_constant_with_one_way_in_can_be_varied(parts):
    assert_reaches(simulator(*parts), "mass", lambda mass: Slider(mass, 0.25), own=1.5)


def test_an_object_that_is_not_built_anew_is_refused_if_it_derives_from_the_key():
    class Dragged(Slider):
        def __init__(self):
            self.mass = 1.0
            self.drag = self.mass / 4

    one = Dragged()
    with pytest.raises(qs.InputError, match="cannot be watched"):
        qs.tasks(lambda: one, vary={"mass": SOME})

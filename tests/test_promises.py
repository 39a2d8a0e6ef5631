"""What users of a release may rely on. Lines are added to samples/released.txt, never changed."""

import inspect
import operator
import re

import pytest
from helpers import REPOSITORY

import quickstudy as qs
from quickstudy.learning.registry import ALGORITHMS

LINES = (REPOSITORY / "tests" / "samples" / "released.txt").read_text().splitlines()
RELEASED = [line.split(":") for line in LINES if not line.startswith("#")]
NAMES = {name[3:]: words for name, words in RELEASED if name.startswith("qs.")}
FLAGS = {name: words for name, words in RELEASED if not name.startswith("qs.")}


@pytest.mark.parametrize("name", NAMES)
def test_a_released_name_takes_the_arguments_that_it_did(name):
    found = operator.attrgetter(name)(qs)
    assert name.split(".")[0] in qs.__all__
    positional, _, keywords = (part.split() for part in NAMES[name].partition("*"))
    if positional or keywords:
        now = {k: x for k, x in inspect.signature(found).parameters.items() if k != "self"}
        in_order = [k for k, x in now.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
        assert in_order[: len(positional)] == positional and not set(keywords) - set(now)
        added = [x for k, x in now.items() if k not in positional + keywords]
        assert not [x for x in added if x.default is x.empty and x.kind is not x.VAR_KEYWORD]


@pytest.mark.parametrize("command", FLAGS)
def test_a_released_command_has_the_flags_that_it_had(cli, command):
    shared = FLAGS["train"] if command.startswith("train ") else ""
    entries = re.findall(r"^  (-\S.*?)(?:  |$)", cli(command, "--help").out, re.MULTILINE)
    offered = set(re.findall(r"--([\w-]+)", " ".join(entries)))
    assert not set(f"{shared} {FLAGS[command]}".split()) - offered


def test_make_test_shows_that_each_algorithm_learns():
    sources = "".join(x.read_text() for x in (REPOSITORY / "tests" / "algorithms").glob("*.py"))
    marks = "".join(re.findall(r"mark\.learns\((.*?)\)", sources))
    assert set(re.findall(r'"(.+?)"', marks)) == set(ALGORITHMS)

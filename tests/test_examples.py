"""The examples that extend quickstudy from outside."""

import ast
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY, read_metrics

import quickstudy as qs

EXAMPLES = REPOSITORY / "examples"
CAVIA = "examples/cavia.py:CAVIA"
SIZES = "--meta-batch-size 10 --fast-batch-size 10 --horizon 20"


@pytest.fixture(autouse=True)
def _examples(_own_folder):
    shutil.copytree(EXAMPLES, "examples")


@pytest.mark.parametrize("name", ["cavia.py", "barge.py"])
def test_they_are_short_and_use_public_names_alone(name):
    source = (EXAMPLES / name).read_text()
    nodes = list(ast.walk(ast.parse(source)))
    imported = {x.module for x in nodes if isinstance(x, ast.ImportFrom)}
    imported |= {each.name for x in nodes if isinstance(x, ast.Import) for each in x.names}
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    used = {x.attr for x in attributes if getattr(x.value, "id", None) == "qs"}
    assert len(source.splitlines()) < 100
    assert [module for module in imported if "quickstudy" in module] == ["quickstudy"]
    assert used and used <= set(qs.__all__)


def test_the_meta_learner_adapts_and_has_every_command(cli):
    assert cli("train", CAVIA, "navigation", SIZES, "--iterations 40 --out whole").status == 0
    gain = cli("eval whole --tasks 50 --json").json["gain"]
    assert gain["low"] > 1.5

    assert cli("train", CAVIA, "navigation", SIZES, "--iterations 2 --out parts").status == 0
    assert cli("resume parts --iterations 4").status == 0
    returns = ([line["return"] for line in read_metrics(run)[:4]] for run in ("whole", "parts"))
    assert next(returns) == next(returns)

    assert cli("adapt whole --task goal=[0.4,-0.4] --out adapted").status == 0
    (scored,) = cli("eval adapted --episodes 10 --json").json["curve"]
    assert scored["return"]["mean"] > -8  # to stand still costs 11.3

    status, _, err = cli("train", CAVIA, "navigation --fast-batch-size 1")
    assert status == 2 and "--fast-batch-size above 1" in err


def test_the_compiled_family_trains_and_plays(cli):
    barge = "examples/barge.py:Barge --env-arg waves=0 --vary speed=choice(0) --allow-no-effect"
    evaluation = cli("train", CAVIA, barge, SIZES, "--iterations 1 --out barge --json").json
    assert evaluation["held_out"] and evaluation["curve"][0]["success"]["mean"] == 0
    assert evaluation["curve"][0]["return"]["mean"] == pytest.approx(-20)  # it cannot move

    result = cli("play barge --task compass_error=1 speed=0 --video barge.gif")
    assert result.out.count("return -20.00 in 20 steps") == 2 and Path("barge.gif").exists()

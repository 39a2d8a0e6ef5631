"""A stranger's run cannot run code unasked, and one's own never asks."""

import json
import sys
from pathlib import Path

import pytest
from helpers import GOALS, SIMULATORS, SMALL_FLAGS

import quickstudy as qs

QUICK = f"{GOALS} {SMALL_FLAGS} --iterations 1 --workers 0 --out run"
TELLTALE = "\nopen('imported', 'w').close()\n"
ALGORITHM = """
import dataclasses
import quickstudy as qs

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(qs.MAML):
    flavour: int = 1
"""


@pytest.fixture
def become_a_stranger(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def forget():
        monkeypatch.setenv("QUICKSTUDY_DATA_DIR", str(tmp_path / "stranger"))
        Path("imported").unlink()
        for name in set(sys.modules) - before:
            if name.startswith(("_quickstudy_", "local_sim")):
                del sys.modules[name]

    return forget


@pytest.mark.parametrize("env", ["sim.py:Line", "local_sim:Line"])
def test_an_environment_runs_only_once_trusted(cli, become_a_stranger, env):
    file = Path(env.partition(":")[0].removesuffix(".py") + ".py")
    file.write_text(SIMULATORS.read_text() + TELLTALE)
    assert cli("train maml", env, QUICK).status == 0
    file.write_text(file.read_text() + "# edited")
    assert cli("adapt run --task goal=1 --out adapted").status == 0
    assert cli("eval adapted").status == 0

    become_a_stranger()
    for command in (
        "eval run",
        "resume run",
        "adapt run --out a",
        "train --config run/config.json",
    ):
        result = cli(command)
        assert result.status == 2 and "--trust" in result.err
    assert qs.load("run").controller().act([0.0]).shape == (1,)
    assert not Path("imported").exists()

    assert cli("eval run --tasks 4 --trust").status == 0 and Path("imported").exists()
    assert cli("eval run --tasks 4").status == 0

    config = json.loads(Path("run/config.json").read_text())
    config["environment"]["env_args"] = {"offset": "1"}
    Path("run/config.json").write_text(json.dumps(config))
    assert "--trust" in cli("eval run").err


def test_an_algorithm_runs_only_once_trusted(cli, become_a_stranger):
    Path("method.py").write_text(ALGORITHM + TELLTALE)
    command = f"train method.py:Mine bandit --flavour 2 {SMALL_FLAGS} --iterations 1 --out run"
    assert cli(command).status == 0 and cli("eval run --tasks 4").status == 0

    become_a_stranger()
    assert "--trust" in cli("eval run").err and "--trust" in cli("train --config run").err
    with pytest.raises(qs.InputError, match="algorithm="):
        qs.load("run")
    assert not Path("imported").exists()

    namespace = {"__name__": __name__}
    exec(ALGORITHM, namespace)
    assert qs.load("run", algorithm=namespace["Mine"]).algorithm.flavour == 2


def test_a_registered_environment_needs_no_trust(cli, monkeypatch, tmp_path):
    cli("train maml Pendulum-v1 --horizon 4", QUICK.replace("goal", "g"))
    monkeypatch.setenv("QUICKSTUDY_DATA_DIR", str(tmp_path / "stranger"))
    assert cli("eval run --tasks 4").status == 0

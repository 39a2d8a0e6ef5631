"""Every algorithm with every back end, space and command. The table in the docs says what to
expect: each pair works, or is refused by name before any sampling. tests/cluster covers Ray."""

import re
from pathlib import Path

import numpy as np
import pytest
import sample_runs
from helpers import REPOSITORY, read_metrics
from pucks import Host
from sizes import small_options

import quickstudy as qs
from quickstudy.cli.main import COMMANDS
from quickstudy.cli.parser import as_typed
from quickstudy.core.options import flag
from quickstudy.learning.registry import ALGORITHMS

PUCKS = Path(__file__).with_name("pucks.py")
HOST = (Path(f"{PUCKS}:Host"), "--vary goal=uniform(-1,1) --workers 0")
TEAM = Path(f"{REPOSITORY}/tests/team_simulators.py:Echo")
# The column that decides each case, or None where it always works.
CASES = {
    "compiled": (None, Path(f"{PUCKS}:compiled")),
    "workers": (None, *HOST, "--workers 1"),
    "mujoco": ("Continuous", Path(f"{REPOSITORY}/examples/puck.py:Puck"), "--horizon 4"),
    "box": ("Continuous", *HOST),
    "discrete": ("Discrete", *HOST),
    "multi-discrete": ("Discrete", *HOST),
    "multi-binary": ("Discrete", *HOST),
    "images": ("Images", *HOST, "--env-arg images=true"),
    "timed": ("Timed steps", *HOST, "--discount-rate 0.1"),
    "team": ("Teams", TEAM, "--env-arg free=true --vary flip=choice(0,1) --workers 0"),
}
IN_TURNS = {
    *("belief", "meta-sgd", "promp", "reptile", "tesp", "pearl", "trpo", "a2c"),
    *("td3", "ddpg", "bc", "mcpo", "skills", "manager"),
}


def read_table():
    section = (REPOSITORY / "docs" / "methods.md").read_text().split("## What works with what")[1]
    lines = re.search(r"^\|.*?\n\n", section, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    (_, *columns), _, *rows = (line.replace("`", "").strip("| ").split(" | ") for line in lines)
    return {
        name: {column: cell == "yes" for column, cell in zip(columns, cells, strict=True)}
        for names, *cells in rows
        for name in names.split(", ")
    }


TABLE = read_table()


def test_the_table_has_every_algorithm():
    assert sorted(TABLE) == sorted(ALGORITHMS)


def usual_actions(name):
    return "box" if TABLE[name]["Continuous"] else "discrete"


def sizes(name):
    return " ".join(f"{flag(key)} {as_typed(x)}" for key, x in small_options(name).items())


def inputs(cli, name, env, **spaces):
    if name == "manager":
        assert cli("train skills", *env, sizes("skills"), "--iterations 1 --out skills").status == 0
        return "--skills skills"
    write_demonstrations(**spaces)
    return "--demos demos.npz" * (name in ("bc", "mcpo"))


def write_demonstrations(**spaces):
    env, rows = Host(**spaces), []
    env.action_space.seed(0)
    for episode in range(2):
        obs, _ = env.reset(seed=episode)
        for _ in range(4):
            action = env.action_space.sample()
            after, reward, *_ = env.step(action)
            rows.append((obs, action, reward, episode))
            obs = after
    columns = map(np.array, zip(*rows, strict=True))
    np.savez(
        "demos.npz", **dict(zip(("obs", "actions", "rewards", "episode"), columns, strict=True))
    )


@pytest.fixture
def refused(cli, monkeypatch):
    def check(name, *command):
        with monkeypatch.context() as patch:
            patch.setattr(qs.Sampler, "_collect", lambda *_: pytest.fail("it sampled"))
            result = cli(*command)
        assert result.status == 2 and f"error: {name} " in result.err, result.err

    return check


def pairs():
    """A refusal is cheap, and a run compiles. So some algorithms take the cases in turns."""
    for row, name in enumerate(ALGORITHMS):
        for turn, (case, (column, *_)) in enumerate(CASES.items(), row):
            works = column is None or TABLE.get(name, {}).get(column)
            skipped = works and name in IN_TURNS and turn % 3
            yield pytest.param(name, case, marks=[pytest.mark.exhaustive] if skipped else [])


@pytest.mark.parametrize(("name", "case"), list(pairs()))
def test_training(cli, refused, name, case):
    column, *env = CASES[case]
    actions = case if column == "Discrete" or case == "box" else usual_actions(name)
    env += [f"--env-arg actions={actions}"] * (case not in ("mujoco", "team"))
    command = ("train", name, *env, sizes(name), "--iterations 1 --out run --json")
    if column and not TABLE[name][column]:
        refused(name, *command)
    else:
        given = inputs(cli, name, env, actions=actions, images=case == "images")
        curve = cli(*command, given).json["curve"]
        assert np.isfinite(curve[-1]["return"]["mean"]) and read_metrics("run")[0]["env_steps"]
        assert (len(curve) > 1) == TABLE[name]["adapt"]


# Each of these goes through the commands by the same code as a method that is left in.
SIBLINGS = ("trpo", "a2c", "td3", "ddpg", "meta-sgd", "promp", "mcpo")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x in SIBLINGS)) for x in ALGORITHMS]
)
def test_commands(cli, refused, name):
    actions = usual_actions(name)
    env = (*HOST, f"--env-arg actions={actions}")
    given = inputs(cli, name, env, actions=actions)
    train = ("train", name, *env, sizes(name), given, "--iterations 1")
    assert cli(*train, "--out run").status == 0

    settings = (
        f"--set {name}.{k}={as_typed(x).replace(' ', ',')}" for k, x in small_options(name).items()
    )
    control = "--set ppo.rollout-steps=4" * (name not in ("ppo", "belief"))
    comparing = (*settings, control, given, "--steps 1 --seeds 1 --tasks 2 --no-oracle --out both")
    always = {
        "resume run --iterations 2": (),
        "eval run --tasks 2": (),
        f"compare {name}": (*env, *comparing),
        "report run --tasks 2 --out page.html": (),
        "play run --video film.gif": (),
        "export run policy.onnx": (),
        "demos record run --episodes 2 --out recorded.npz": (),
    }
    others = {"train", "adapt", "check", "list", "study", "fit"}
    assert {x.split()[0] for x in always} | others == set(COMMANDS)
    for command, rest in always.items():
        result = cli(command, *rest)
        assert result.status == 0, (command, result.err)
    assert len(read_metrics("run")) == len(qs.read_episodes("recorded.npz")) == 2
    assert all(Path(x).stat().st_size for x in ("page.html", "film.gif", "policy.onnx"))

    for column, how in (("adapt", "--task goal=0.5"), ("adapt --from", "--from recorded.npz")):
        command = ("adapt run", how, "--out", Path(column))
        if TABLE[name][column]:
            assert cli(*command).status == 0
            assert sample_runs.actions(column) != sample_runs.actions("run")
        else:
            refused(name, *command)

    if TABLE[name]["--init"]:
        assert cli(*train, "--init run --out again").status == 0
    else:
        assert cli("train ppo", *env, sizes("ppo"), "--iterations 1 --out first").status == 0
        refused(name, *train, "--init first --out again")

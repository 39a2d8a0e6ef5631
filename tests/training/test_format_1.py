"""Run folders of format 1 still open whole. Never write these samples again."""

import shutil

import numpy as np
import pytest
from helpers import REPOSITORY, read_metrics

import quickstudy as qs
from quickstudy.storage.folder import RunFolder

SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trained", [-0.00422036, -0.00787461]),
        ("adapted", [-0.00140623, -0.0073904]),
        ("rl2", [0.00369953, -0.0030687]),
        ("ppo", [0.00292437, -0.00291087]),
        ("tesp", [-0.00464668, -0.00189561]),
        ("sac", [-0.01086885, 0.00286846]),
        ("pearl", [0.00528097, -0.01717978]),
        ("bc", [0.28163844]),
        ("mcpo", [0.8259733]),
        ("manager", [-0.03679864, -0.05047967]),
    ],
)
def test_it_acts_as_it_did(name, expected):
    agent = qs.load(SAMPLES / name)
    size = agent.spec.observation.size
    obs = [0.1, -0.2] if size == 2 else np.linspace(-1, 1, size)
    np.testing.assert_allclose(agent.controller(deterministic=True).act(obs), expected, atol=1e-6)


def test_each_agent_of_a_team_acts_as_it_did():
    obs = {f"bus_{n}": np.linspace(-1, 1, 4) * (n - 2) for n in range(5)}
    actions = qs.load(SAMPLES / "team").controller(deterministic=True).act(obs)
    assert list(actions.values()) == [3, 0, 1, 0, 2]


@pytest.mark.parametrize(("name", "rows"), [("sac", [4] * 4), ("pearl", [12] * 2)])
def test_a_replay_buffer_opens_whole(name, rows):
    folder = RunFolder(SAMPLES / name)
    replay = folder.replay.load(folder.load("last", qs.load(folder.path).state).state).replay
    steps = replay.transitions(*replay.uniform_rows(np.random.default_rng(0), 50))
    assert replay.written.tolist() == rows and steps.action.all()
    np.testing.assert_allclose(steps.final_obs, steps.obs + 0.1 * steps.action, atol=1e-6)


@pytest.mark.parametrize("name", ["trained", "bc", "manager"])
def test_it_resumes_without_the_files_that_it_was_made_from(cli, name):
    shutil.copytree(SAMPLES / name, "old")
    assert cli("resume old --iterations 3").status == 0
    assert [line["iteration"] for line in read_metrics("old")] == [1, 2, 3]


def test_an_adapted_run_is_scored_on_its_task(cli):
    assert cli("eval", SAMPLES / "adapted", "--json").json["split"] == "adapted"

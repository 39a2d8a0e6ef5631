"""Run folders of every format open whole. Never write these samples again."""

import html
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sample_runs
from gymnasium.envs.classic_control import pendulum
from helpers import REPOSITORY, differ, read_metrics

import quickstudy as qs
from quickstudy.core.files import read_arrays, write_arrays
from quickstudy.learning.normalizer import Normalizer
from quickstudy.runs.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from quickstudy.runs.storage.config import FORMAT_VERSION, Progress
from quickstudy.runs.storage.folder import RunFolder

FORMATS = [REPOSITORY / "tests" / "samples" / f"format-{n + 1}" for n in range(FORMAT_VERSION)]
SAMPLES = FORMATS[0]
EXPECTED = {
    folder / name: expected
    for folder in FORMATS
    for name, expected in json.loads((folder / "expected.json").read_text()).items()
}


def short(run):
    return f"{run.parent.name}/{run.name}"


@pytest.mark.parametrize("run", EXPECTED, ids=short)
def test_it_acts_as_it_did(run):
    np.testing.assert_allclose(sample_runs.actions(run), EXPECTED[run]["actions"], 1e-4, 1e-5)


@pytest.mark.parametrize("run", [x for x in EXPECTED if x.name != "adapted"], ids=short)
def test_it_goes_on_as_it_would_have(run):
    found, expected = sample_runs.next_metrics(run, Path("old")), EXPECTED[run]["next_metrics"]
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-3, abs=1e-5)
    assert differ(*(qs.load(x, checkpoint="last").state for x in (run, "old")))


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


def test_an_adapted_run_adapts_further(cli):
    assert cli("adapt", SAMPLES / "adapted", "--out further").status == 0
    assert json.loads(Path("further/config.json").read_text())["adaptation"]["stages"] == 2


def test_a_comparison_goes_on_from_its_runs_and_eval_scores_them_as_it_does(cli):
    shutil.copytree(SAMPLES / "comparison", "old")
    assert cli("report old --no-eval").status == 0
    sizes = "--set maml.meta-batch-size=2 --set maml.fast-batch-size=2 " + " ".join(
        f"--set {name}.hidden-sizes=4" for name in ("maml", "ppo", "oracle")
    )
    options = "--horizon 4 --steps 1 --seeds 1 --tasks 3 --episodes 2 --workers 0 --out old --json"
    result = cli("compare maml Pendulum-v1 --vary g=uniform(2,14)", sizes, options)
    before = json.loads((SAMPLES / "comparison" / "comparison.json").read_text())
    for found, expected in zip(result.json["methods"], before["methods"], strict=True):
        assert found.keys() >= expected.keys() and found["name"] == expected["name"]
    for compared in result.json["methods"][:3]:
        name = compared["name"]
        curve = cli(f"eval old/{name}/seed-0 --tasks 3 --episodes 2 --json").json["curve"]
        found = [[stage["return"]["mean"] for stage in curve]]
        np.testing.assert_allclose(found, compared["returns_by_seed"], 1e-4)
        assert read_metrics(f"old/{name}/seed-0") == read_metrics(
            SAMPLES / f"comparison/{name}/seed-0"
        )


def test_eval_scores_a_stored_run_as_its_comparison_did(cli):
    folder = FORMATS[2] / "comparison"
    stored = json.loads((folder / "comparison.json").read_text())["methods"][0]
    (stage,) = cli("eval", folder / "ppo/seed-0", "--tasks 3 --episodes 1 --json").json["curve"]
    assert stage["return"] == pytest.approx(stored["curve"][0]["return"], rel=1e-4)


def test_a_study_is_reported_from_its_files(cli):
    assert cli("report", FORMATS[1] / "study", "--out page.html").status == 0
    page = Path("page.html").read_text()
    assert "-6.24 against -6.25" in page.replace("−", "-") and "Through a jump" in page
    assert "The controller beats" not in page, "its trips were never counted"


def test_a_study_with_specifications_keeps_its_verdict_and_its_figures(cli):
    folder = FORMATS[2] / "study"
    assert cli("report", folder, "--out page.html").status == 0
    stored, page = (
        json.loads((folder / "comparison.json").read_text()),
        Path("page.html").read_text(),
    )
    assert stored["verdict"]["headline"] in html.unescape(page)
    assert "Through a jump" in page and "obs[2]&lt;=7" in page


def test_a_comparison_keeps_its_verdict(cli):
    assert cli("report", FORMATS[2] / "comparison", "--no-eval --out page.html").status == 0
    written = json.loads((FORMATS[2] / "comparison" / "comparison.json").read_text())["verdict"]
    assert written["vetoes"] == ["limit"] and "Do not deploy" in Path("page.html").read_text()


def test_a_stored_fingerprint_still_tells_a_changed_simulator():
    shutil.copytree(FORMATS[2] / "sac", "old")
    tasks = qs.tasks("Pendulum-v1", vary={"g": "uniform(2,14)"}, horizon=4)
    edited = mock.patch.object(pendulum, "angle_normalize", lambda x: x / 2)
    with edited, pytest.raises(qs.InputError, match="The environment has changed"):
        qs.resume("old", tasks, iterations=3)
    assert qs.resume("old", tasks, iterations=3)


def test_a_checkpoint_from_before_format_3_still_reads_its_constant_columns():
    normalizer = Normalizer(np.float32([101325, 0]), np.float32([0, 0]), np.float32(1000))
    file, reading = Path("old.safetensors"), np.float32([101325.5, 1e-8])
    save_checkpoint(file, Checkpoint([normalizer], Progress(), np.zeros(0, np.uint64)))
    assert not load_checkpoint(file, [normalizer]).state[0](reading).any()

    arrays, text = read_arrays(file)
    write_arrays(file, {name: x for name, x in arrays.items() if name != "format"}, text)
    (old,) = load_checkpoint(file, [normalizer]).state
    np.testing.assert_allclose(old(reading), [0.5 / 0.101325, 1], rtol=1e-4)

"""A study from Python, from a simulator to C that closes the loop, and then its repeats."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from c_controller import CController
from helpers import REPOSITORY, read_metrics

import quickstudy as qs
from quickstudy.studies import study as studying

SMALL = {"hidden_sizes": (32, 32), "iteration_steps": 200, "num_tasks": 20, "out": "out"}
SIMULATOR = """
import settings
from process_plants import Breaking

class Plant(Breaking):
    def step(self, action):
        return super().step(settings.VALVE * action)
"""


@pytest.fixture
def tasks(monkeypatch):
    Path("sim.py").write_text(SIMULATOR)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def made(valve=1.0, **options):
        Path("settings.py").write_text(f"VALVE = {valve}")
        if "settings" in sys.modules:
            sys.modules["settings"].VALVE = valve
        vary = {"inflow": qs.uniform(0.3, 0.8)}
        return qs.tasks("sim.py:Plant", vary=vary, env_args={"fault": "nan"}, **options)

    yield made
    sys.modules.pop("settings", None)


def results():
    return {file.name: file.read_bytes() for file in Path("out").iterdir() if file.is_file()}


def closed_loop(act, plant):
    obs, total = plant.reset(seed=1)[0], 0.0
    for step in range(plant.max_episode_steps):
        obs, reward, *_ = plant.step(act(obs, step))
        total += reward
    return total


def test_a_study_gives_c_that_closes_the_loop_and_its_repeats_lose_nothing(tasks, monkeypatch):
    from process_plants import Tank, weak

    result = qs.study(tasks(), baseline=weak, steps=2400, **SMALL)
    verdict, agent = result.verdict, qs.load("out/belief")
    assert verdict.deploy and verdict.headline in Path("out/report.html").read_text()
    assert json.loads(Path("out/comparison.json").read_text())["verdict"]["vetoes"] == []
    assert agent.spec.hides_reward and result.methods[0].ended.mean == 0

    shutil.copytree("out", "firmware")
    in_c, in_python = CController("firmware/controller.c"), agent.controller(deterministic=True)
    scores = [
        closed_loop(act, Tank(0.7))
        for act in (
            lambda obs, step: in_c.step(obs, 0, not step)[1],
            lambda obs, step: (step and in_python.observe(None, False), in_python.act(obs))[1],
            lambda obs, step: weak(obs),
        )
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3) and scores[0] > scores[2] / 2

    before = results()
    with pytest.raises(qs.InputError, match="Plant has changed since out/belief was trained"):
        qs.study(tasks(valve=0.99), baseline=weak, steps=2400, **SMALL)
    with pytest.raises(qs.InputError, match=r"delete out/belief/checkpoints/replay"):
        qs.resume("out/belief", tasks(valve=0.99), steps=3000)
    assert results() == before

    # It trains on, with the flag that a NaN asks for, and is stopped just before its page.
    edited = before["controller.c"] + b"/* tuned on site */"
    Path("out/controller.c").write_bytes(edited)
    again = {"baseline": weak, "steps": 2600, "workers": 0, **SMALL, "num_tasks": 5}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(studying, "study_page", lambda *folders: exec("raise KeyboardInterrupt"))
        qs.study(tasks(on_failure="end"), **again)
    assert read_metrics("out/belief")[-1]["env_steps"] >= 2600
    assert results() == before | {"controller.c": edited, "study.json": results()["study.json"]}

    with pytest.warns(qs.QuickstudyWarning, match="controller.c was changed"):
        qs.study(tasks(on_failure="end"), **again)
    assert Path("out/edited/1/controller.c").read_bytes() == edited
    assert Path("out/edited/1/controller.h").read_bytes() == before["controller.h"]
    assert results()["controller.c"] not in (edited, before["controller.c"])


class Creeping:
    """Its action leaves the bounds long after the horizon. It also wants the reward."""

    def __init__(self):
        self.duty = 0.2

    def act(self, observation):
        self.duty += 0.01
        return [self.duty]

    def observe(self, reward, done):
        assert reward < 0


def test_a_baseline_that_fails_late_does_not_waive_the_long_run(tasks):
    result = qs.study(tasks(), baseline=Creeping, steps=200, workers=0, **SMALL)
    assert result.methods[0].long_run.steps == 200
    assert any(x.startswith("Creeping has no long run") for x in result.verdict.cautions)
    assert not qs.load("out/belief")._config.recipe.hide_reward, "or eval would hide it from both"


def test_a_study_of_minutes_tunes_its_baseline_and_gives_a_verdict(cli):
    plants = REPOSITORY / "tests" / "process_plants.py"
    result = cli(
        "study",
        Path(f"{plants}:SpillingWithError"),
        "--vary inflow=uniform(0.3,0.8) --on-end failure --baseline",
        Path(f"{plants}:PI"),
        "--baseline-arg kp=uniform(0,3) --hidden-sizes 32 32 --iteration-steps 200 --minutes 0.3",
        "--tasks 10 --out out --json",
    ).json
    ours, blind, oracle, baseline, random = result["methods"]
    assert ours["trained_steps"] > 0 and baseline["trained_steps"] > 0 < blind["trained_steps"]
    assert random["ended"]["mean"] > 0.3 and random["curve"][0]["return"]["high"] < -20
    assert oracle["curve"][0]["return"]["high"] < -20, "no episode may gain by spilling"
    trips = [max(stage["tripped"] for stage in x["curve"]) for x in (ours, baseline)]
    assert ("trips" in result["verdict"]["vetoes"]) == (trips[0] > trips[1])
    assert Path("out/report.html").exists() and Path("out/controller.c").exists()

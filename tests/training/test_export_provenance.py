"""An exported file goes to other people, so it tells only what the controller was trained on."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from export_cases import CASES, agent_of
from helpers import SMALL
from simulators import Line

import quickstudy as qs
from quickstudy.core.task_space import TaskSpace
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.storage.config import Adaptation

pytestmark = pytest.mark.filterwarnings("ignore::quickstudy.QuickstudyWarning")


def exported(agent):
    """All that its files hold, and the ONNX file's description."""
    for file in ("out.c", "out.onnx"):
        agent.export(file)
    texts = [Path(f"out.{end}").read_text(errors="replace") for end in ("c", "h", "onnx")]
    return "".join(texts), json.loads(onnx.load("out.onnx").metadata_props[0].value)


@pytest.mark.parametrize(
    "algorithm", [qs.Belief(hidden_sizes=(8,), buffer_size=2000), qs.MAML(**SMALL)], ids=type
)
def test_it_has_no_label_and_no_held_out_value(algorithm):
    rows = [f"SN-{n},{770100 + n},{goal:.5f}" for n, goal in enumerate(np.linspace(0.11, 0.93, 7))]
    Path("units.csv").write_text("\n".join(["serial,batch_code,goal", *rows]))
    tasks = qs.tasks(Line, conditions="units.csv")
    trained, tested, validated = (
        {task["goal"] for task in tasks.sample(np.random.default_rng(0), 20, split)}
        for split in ("train", "test", "validation")
    )
    assert min(tested | validated) < min(trained) or max(tested | validated) > max(trained)
    qs.train(algorithm, tasks, iterations=1, workers=0, out="run")

    text, about = exported(qs.load("run"))
    assert not [x for x in ("SN-", "serial", "batch_code", "770100", "units.csv") if x in text]
    span = f"measured units from {min(trained):g} to {max(trained):g}"
    assert about["trained_on"] == {"goal": span} and f"goal = {span}" in text


def test_it_has_no_folder_and_no_argument_of_the_simulator(monkeypatch):
    vary = {"weather": qs.choice("/clients/acme/dry.csv", "/clients/acme/wet.csv")}
    monkeypatch.setattr("export_cases.TASKS", TaskSpace.of([{"weather": ""}], vary))
    agent = agent_of(CASES["belief"])
    agent._config = dataclasses.replace(
        agent._config,
        algorithm="/clients/acme/learner.py:Own",
        recipe=Recipe("/clients/acme/oven.py:Oven", {"licence": "acme-key"}, vary),
        adaptation=Adaptation({"weather": "/clients/acme/wet.csv"}, 1, 5),
    )
    text, about = exported(agent)
    assert "acme" not in text
    assert about["algorithm"] == "learner.py:Own"
    assert about["trained_on"] == {"weather": "choice('dry.csv','wet.csv')"}
    assert about["adapted_task"] == {"weather": "wet.csv"}
    assert about["estimated"] == ["weather=dry.csv", "weather=wet.csv"]

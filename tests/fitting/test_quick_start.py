"""The quick start's own commands: from equations and a log to C that runs the hidden plant."""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from c_controller import CController
from equation_plants import saved
from helpers import REPOSITORY
from scipy.stats import binom

import quickstudy as qs
from quickstudy.studies import measuring

PAGE = (REPOSITORY / "docs" / "quickstart.md").read_text().replace("\\\n", " ")
TUNED = {"kp": 0.188, "ki": 0.00058, "bias": 0.045}  # by the page's own study


def on_the_plant(act, set_points, power=520.0):
    """The unit of heater.csv, with the lag and the bias that the equation lacks. Rows of time,
    reading, set-point, duty and true temperature."""
    rng, temperature, element, rows = np.random.default_rng(0), 30.0, 0.0, []
    for step, wanted in enumerate(np.repeat(set_points, 50)):
        reading = temperature - 1.5 + rng.normal(0, 0.1)
        (duty,) = act(np.array([reading, wanted]), step)
        for _ in range(20):
            element += (duty - element) * (1 - math.exp(-0.5 / 30))
            temperature += 0.5 * (power * element - 6.2 * (temperature - 20)) / 1500
        rows.append((10.0 * step, reading, wanted, duty, temperature))
    return np.array(rows).T


def test_the_controller_keeps_its_limit_on_the_hidden_plant_and_beats_the_pi(cli, monkeypatch):
    for name, fewer in {"TASKS": (5,), "_MOST_FIGURE_TASKS": 5, "_LIMIT_FACTOR": 2}.items():
        monkeypatch.setattr(measuring, name, fewer)
    shutil.copytree(REPOSITORY / "examples", "examples")
    fit, study = (re.search(rf"^quickstudy ({x} .*)", PAGE, re.M)[1] for x in ("fit", "study"))
    assert set(cli(*map(Path, shlex.split(fit)), "--json").json["missing"]) == {
        "action_lag",
        "sensor_bias",
    }
    study = re.sub(r"--minutes \S+", "--steps 12000 --run-for 130", study)
    study = re.sub(r'"(\w+)=\w*uniform\S+"', lambda found: f"{found[1]}={TUNED[found[1]]}", study)
    ours = cli(*map(Path, shlex.split(study)), "--json").json["methods"][0]
    assert "temperature" in ours["tracking"]
    (share,), (bound,) = (ours["curve"][0][x].values() for x in ("limits", "limit_bounds"))
    counted = 100  # twice the 59 tasks that can show 5%, in whole batches
    assert binom.cdf(round(share * counted), counted, bound) == pytest.approx(0.05)
    assert json.loads(Path("heater/belief/config.json").read_text())["options"]["track"]

    scope = {}
    exec(Path("examples/pid.py").read_text(), scope)
    in_c, pi = CController("heater/controller.c"), scope["PI"](**TUNED)
    pi.reset()
    ours, theirs = (
        on_the_plant(act, [59, 40, 52, 36, 58, 45])
        for act in (lambda obs, step: in_c.step(obs, 0, not step)[1], lambda obs, _: pi.act(obs))
    )
    errors = [np.abs(x[4] - x[2]).mean() for x in (ours, theirs)]
    assert ours[4].max() <= 61 and errors[0] < 0.92 * errors[1]

    # The same run adapts from the plant's log, unless that has another pace or another plant.
    def adapted(rows, *flags):
        names = ("Time", "TIC101.PV", "temperature_set_point", "duty")
        log = saved(dict(zip(names, rows, strict=False)))
        shutil.rmtree("adapted", ignore_errors=True)
        return cli("adapt heater/belief --out adapted --from", log, *flags)

    column, roles = "--column temperature=TIC101.PV", "--columns obs=TIC101.PV,temp* action=duty"
    assert adapted(ours, column).status == 0
    watching = qs.load("heater/belief").controller()
    for _, *obs, duty, _ in ours.T[:-1]:  # the step that ends an episode is no evidence
        watching.act(obs), watching.applied([duty]), watching.observe(None, False)
    estimates = [x.estimate()["power"] for x in (qs.load("adapted").controller(), watching)]
    assert estimates[0] == pytest.approx(estimates[1], rel=0.02)
    for flags in (column, f"{roles} step=Time"):
        assert "60 s apart, and the controller steps every 10 s" in adapted(ours[:, ::6], flags).err
    strong = on_the_plant(lambda obs, _: pi.act(obs), [59, 40, 52], power=2500)
    assert "unlike any" in adapted(strong, column).err and not Path("adapted").exists()

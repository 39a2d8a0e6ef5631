import json
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from helpers import is_running, read_metrics, start_command, wait_until

import quickstudy as qs

PLANT = "proof_plants.py:Push --vary sign=choice(-1.0,1.0) --vary gain=uniform(0.2,0.6)"
BASELINE = "--baseline proof_plants.py:proportional --baseline-arg kp=loguniform(0.1,10)"
SMALL = "--hidden-sizes 32 32 --tasks 60 --iteration-steps 200"


@pytest.fixture(autouse=True)
def _plants(_own_folder):
    for name in ("proof_plants.py", "process_plants.py", "sleepers.py", "simulators.py"):
        shutil.copy(Path(__file__).parents[1] / name, name)


def test_it_proves_reports_and_exports_and_goes_on_after_a_kill(cli, monkeypatch):
    command = ("study", PLANT, BASELINE, SMALL, "--steps 2400 --limit obs[0]<=1.5 --out out")
    begun = start_command(*command)
    metrics = Path("out/belief/metrics.jsonl")
    wait_until(
        lambda: (
            begun.poll() is not None or (metrics.exists() and len(read_metrics("out/belief")) > 1)
        )
    )
    children = psutil.Process(begun.pid).children(recursive=True)
    begun.send_signal(signal.SIGKILL)
    begun.communicate()
    wait_until(lambda: not any(map(is_running, children)))
    assert len(children) == 5
    first = read_metrics("out/belief")[0]

    result = cli(*command, "--json --workers 0").json
    ours, blind, oracle, baseline, _ = result["methods"]
    assert read_metrics("out/belief")[0] == first
    assert [x["role"] for x in result["methods"]] == [
        "method",
        "non-adapting",
        "oracle",
        "baseline",
        "random",
    ]
    assert 2400 <= ours["trained_steps"] < 2600 and 600 <= blind["trained_steps"] < 800
    assert oracle["versus"]["blind"]["low"] > 0
    assert baseline["trained_steps"] >= 2400 and ours["adapts"] and blind["adapts"] is None
    lead, means = (
        ours["versus"]["proportional"],
        [x["curve"][-1]["return"]["mean"] for x in (ours, baseline)],
    )
    assert lead["low"] > 0 and lead["mean"] == pytest.approx(means[0] - means[1])
    assert len(ours["long_run"]["reward"]) == len(baseline["long_run"]["action_change"]) == 10
    assert set(ours["estimates"]) == {"sign", "gain"} and "obs[0]<=1.5" in baseline["limits"]
    alone = cli("eval out/belief --tasks 60 --episodes 1 --limit obs[0]<=1.5 --json").json
    assert alone["curve"] == ours["curve"]

    page, findings = (
        Path("out/report.html").read_text(),
        json.loads(Path("out/findings.json").read_text()),
    )
    assert findings["missing"] == {} and "<b>" not in page and "&lt;b&gt;place" in page
    assert result["verdict"]["deploy"] == ("The controller beats proportional" in page)
    assert "Through a jump" in page
    gain = next(each for each in findings["sweeps"] if each["name"] == "gain")
    assert gain["values"][0] < 0.2 < 0.6 < gain["values"][-1]
    assert re.search(r"observation\[0\]  <b>place", Path("out/controller.h").read_text())
    assert Path("out/controller.onnx").exists() and qs.load("out/belief").controller().estimate()

    assert cli("report out --out again.html").status == 0 and Path("again.html").read_text() == page
    assert "repeat the study command" in cli("resume out").err
    assert "has gamma None, not 0.5" in cli(*command, "--gamma 0.5").err
    Path("out/findings.json").write_text('{"sweeps": 3}')
    assert "damaged" in cli("report out").err

    monkeypatch.setitem(sys.modules, "quickstudy.export.model", None)
    again = cli(*command, "--workers 0")
    assert (
        'pip install ".[onnx]"' in again.err and "beside controller.c, controller.h." in again.out
    )
    assert json.loads(Path("out/comparison.json").read_text())["methods"] == result["methods"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "Name a simulator"),
        ("proof_plants.py:Push", 2, "has only one"),
        (f"{PLANT} --observation-names a,b", 2, "needs 1 different names"),
        (f"{PLANT} --limit info.x<1", 2, "'x' is neither"),
        (f"{PLANT} --reveal-task", 2, "takes no --reveal-task"),
        (f"{PLANT} --minutes 0", 2, "above 0"),
        (f"{PLANT} --split ood", 2, "no ood split"),
        (f"{PLANT} --baseline proof_plants.py:Broken", 1, "ZeroDivisionError"),
        (f"{PLANT} --give-reward --hide-reward", 2, "contradict each other"),
        ("process_plants.py:Spilling --vary inflow=uniform(0.4,0.6)", 2, "--on-end failure"),
        ("process_plants.py:Tank --vary price=uniform(0,1)", 2, "--give-reward"),
        (
            "sleepers.py:Sleeper --vary goal=uniform(0,1) --env-arg reset=0.5 --minutes 1",
            2,
            "too short",
        ),
        (f"{PLANT} --config theirs.toml", 2, "pass --trust"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, status, message, cli):
    Path("theirs.toml").write_text('baseline = "theirs.py:PI"')
    Path("theirs.py").write_text("open('out', 'w')")
    result = cli("study", arguments, "--workers 0 --out out")
    assert (result.status, Path("out").exists()) == (status, False) and message in result.err

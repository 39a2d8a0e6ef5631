"""A command always ends, with one message, whatever a user's code does to its process."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import REPOSITORY, SMALL_FLAGS, key, start_command, wait_until

import quickstudy as qs
from quickstudy.sampling.layout import Layout

PLANTS = REPOSITORY / "tests" / "process_plants.py"
INFLOW = "--vary inflow=uniform(0.4,0.6)"


@pytest.fixture
def run(cli):
    training = ("train maml", Path(f"{PLANTS}:Breaking"), INFLOW, SMALL_FLAGS)
    assert cli(*training, "--iterations 1 --workers 0 --out run").status == 0
    Path("trigger").touch()


def impatient(*words):
    """The command, where a minute gives a step half a second."""
    source = (
        "from quickstudy.core import watchdog as w; w._GRACE_SECONDS = 1\n"
        "w._HANGS_IN_THE_MINUTES = 120\n"
        "from quickstudy.cli.main import main; main()"
    )
    command = [sys.executable, "-c", source, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hang", "Breaking hung for 0.5 s"),
        ("native", "Breaking hung for 0.5 s in native code"),
        ("segfault", "Breaking crashed its process, which died of signal 11"),
        ("stop", "Breaking crashed its process, which died with exit code 0"),
    ],
)
def test_a_cheap_simulator_that_hangs_or_crashes_is_named(run, fault, words):
    result = impatient("resume", "run", "--minutes", 1, "--env-arg", f"fault={fault}")
    assert result.returncode == 1 and words in result.stderr
    assert result.stderr.count("error:") == 1 and "too short" not in result.stderr


def test_python_is_given_a_hang_as_an_error_with_its_task():
    tasks = qs.tasks(f"{PLANTS}:Breaking", vary={"inflow": qs.uniform(0.4, 0.6)}, on_failure="end")
    with qs.Sampler(tasks, workers=0) as sampler:
        play = (qs.RandomActor(sampler.spec), [{"inflow": 0.5}], key())
        sampler.episodes(*play, slots=1)
        sampler._layout = Layout(0, 1, 0.3)
        Path("trigger").touch()
        with pytest.raises(qs.RunError, match=r"(?s)step 10 on .*inflow=0.5 hung.*time.sleep"):
            sampler.episodes(*play, slots=1)


def test_a_repeated_line_is_shown_once_and_a_crash_at_exit_spoils_no_result():
    process = start_command("check", Path(f"{PLANTS}:Talking"), INFLOW)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0 and "error" not in err
    # Whole lines, since processes that print at once may splice theirs.
    assert "fit for training" in out and err.splitlines().count("solver 4.2 is ready") == 1
    assert 1 < len(re.findall(r"(?m)^seeded with \d+$", err)) <= 21 and "repeated lines" in err


@pytest.mark.parametrize("seconds", [0, 0.2, 0.7])
def test_an_early_ctrl_c_prints_no_traceback(seconds):
    process = start_command("check", Path(f"{PLANTS}:Breaking"), start_new_session=True)
    Path("trigger").touch()
    wait_until(psutil.Process(process.pid).children)  # Python itself has started by then
    time.sleep(seconds)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130

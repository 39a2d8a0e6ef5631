"""The command as a real process: signals, a full disk, and what reaches stdout."""

import json
import os
import pty
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    GOALS,
    SMALL_FLAGS,
    is_running,
    read_metrics,
    run_script,
    simulator,
    start_command,
    wait_until,
)

import quickstudy as qs

TRAIN = ("train maml", simulator("Line"), f"{GOALS} {SMALL_FLAGS} --out run")


def logged_iterations():
    file = Path("run/metrics.jsonl")
    return file.read_text().count("\n") if file.exists() else 0


def saved_iteration():
    return int(qs.load("run", checkpoint="last").state.iteration)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_and_exits(number):
    with start_command(*TRAIN, "--minutes 4 --workers 2") as process:
        try:
            wait_until(lambda: logged_iterations() > 3)
            (command,) = psutil.Process(process.pid).children()
            workers = command.children()
            for each in (process, command, *(workers if number == signal.SIGTERM else ())):
                each.send_signal(number)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, out) == (130, "") and "quickstudy resume run" in err
    assert "Traceback" not in err
    assert saved_iteration() == logged_iterations()
    assert len(workers) == 2 and not any(map(is_running, workers))


def test_a_run_survives_being_killed_at_any_moment(cli):
    rng = random.Random(0)
    command = (*TRAIN, "--minutes 4 --workers 0 --keep-every 1")
    for _ in range(3):
        goal = logged_iterations() + 3
        with start_command(*command) as process:
            try:
                wait_until(lambda goal=goal: logged_iterations() > goal)
                time.sleep(rng.uniform(0, 0.2))
            finally:
                process.kill()
        assert 1 <= saved_iteration() <= logged_iterations()
        command = ("resume run",)
    total = saved_iteration() + 2
    assert cli(f"resume run --iterations {total}").status == 0
    assert [line["iteration"] for line in read_metrics("run")] == list(range(1, total + 1))


@pytest.mark.parametrize("hidden", [8, 4000], ids=["metrics", "checkpoint"])
def test_a_full_disk_stops_the_run_and_loses_nothing(cli, hidden):
    assert cli(*TRAIN, f"--iterations 2 --workers 0 --hidden-sizes {hidden}").status == 0
    result = run_script(f"""
import resource, sys
from quickstudy.cli.main import run
sys.dont_write_bytecode = True  # the limit would cut it short
resource.setrlimit({resource.RLIMIT_FSIZE}, (8000, 8000))
sys.exit(run("resume run --iterations 999".split(), sys.stdout))
""")
    assert result.returncode == 1 and "Cannot write" in result.stderr
    assert "Traceback" not in result.stderr and not list(Path("run").rglob("*.partial"))
    total = saved_iteration() + 1
    assert total >= 3 and cli(f"resume run --iterations {total}").status == 0
    assert len(read_metrics("run")) == total


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_document_reaches_stdout(workers):
    options = f"{GOALS} {SMALL_FLAGS} --iterations 1 --workers {workers} --json"
    out, err = start_command("train maml", simulator("Noisy"), options).communicate(timeout=200)
    assert json.loads(out)["algorithm"] == "maml"
    assert "chatter from native code" in err and "\x1b" not in err


@pytest.mark.parametrize(("fault", "words"), [("exit", "exit code 17"), ("hang", "hung")])
def test_an_environment_that_always_takes_its_process_down_is_named(cli, fault, words):
    options = f"{GOALS} --env-arg fault={fault} --worker-timeout 0.5"
    result = cli("train maml", simulator("Faulty"), options)
    assert result.status == 1 and words in result.err and "task goal=" in result.err


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "quickstudy", "train", "maml", str(simulator("Line"))]
    command += f"{GOALS} {SMALL_FLAGS} --iterations 3 --workers 0".split()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # how Linux reports the end of a terminal
            pass
    os.close(ours)
    assert all(part in shown.decode() for part in ("━", "iteration 3", " -> ", "steps/s", "left"))


def test_help_does_not_import_jax():
    result = run_script("""
import sys
from quickstudy.cli.main import run
run(["--help"], sys.stderr), run(["list"], sys.stderr)
print("jax" in sys.modules)
""")
    assert result.stdout == "False\n" and "commands:" in result.stderr


def test_starting_a_training_imports_no_slow_library_that_it_does_not_need():
    result = run_script("""
import sys
import quickstudy.cli.train_command
print([name for name in ("scipy", "pyarrow", "mujoco", "ray", "onnx") if name in sys.modules])
""")
    assert result.stdout == "[]\n"

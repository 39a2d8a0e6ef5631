"""Time every command and its Python call, on a small input and on one ten times as large.

    python benchmarks/commands.py FOLDER [--only study ...]

Each time is of a new process with an empty cache of compiled programs, as on a first use. A Python
call's leaves the imports out. It needs the onnx extra and a C compiler. Run nothing else meanwhile.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from common import COMMAND, REPOSITORY, main, print_row, trained
from plants import Rod, rod_rule

import quickstudy as qs

ROD = "benchmarks/plants.py:Rod --vary power=uniform(4,16) --vary loss=uniform(0.02,0.1)"
SCALES, CALLS = (1, 10), 2000
# The parts of a study, and the functions that do them.
PHASES = {
    "training": "study._train",
    "exporting": "measuring._export",
    "scoring": "measuring.score",
    "the long run and the figures": "measuring.measure_each",
    "the page": "study.study_page",
}
TIMED_C = """
#include <stdio.h>
#include <time.h>
#include "rod.h"
int main(void) {
    float observation[ROD_OBSERVATION_SIZE] = {5}, action[1], mean[2], std[2];
    rod_state state;
    rod_reset(&state);
    clock_t start = clock();
    for (int n = 0; n < CALLS; n++) {
        rod_step(&state, observation, 0, 0, action);
        rod_unfamiliar(&state);
        rod_estimate(&state, mean, std);
    }
    printf("%f", 1.0 * (clock() - start) / CLOCKS_PER_SEC / CALLS);
}
"""


def rods():
    return qs.tasks(Rod, vary={"power": qs.uniform(4, 16), "loss": qs.uniform(0.02, 0.1)})


def run_of(folder: Path, scale: int = 1) -> Path:
    words = f"belief {ROD} --env-arg cells={3 * scale} --hide-reward --steps 8000 --seed 11"
    return trained(folder, f"rod-{scale}", words)


def log_of(folder: Path, scale: int) -> Path:
    rod, duties = Rod(10, 0.04), np.random.default_rng(0).uniform(size=100 * scale).repeat(10)
    readings = [rod.reset(seed=0)[0], *(rod.step(x[None])[0] for x in duties[:-1])]
    header, file = "time,obs[0],obs[1],obs[2],action[0]", folder / f"log-{scale}.csv"
    table = np.column_stack([np.arange(len(duties)), readings, duties])
    np.savetxt(file, table, "%.3f", ",", header=header, comments="")
    return file


def timed_study(scale: int, out: Path) -> dict[str, float]:
    from quickstudy import studies

    seconds = {}

    def watch(phase: str, module: object, name: str) -> None:
        own = getattr(module, name)

        def timed(*arguments):
            start, result = time.perf_counter(), own(*arguments)
            seconds[phase] = time.perf_counter() - start
            return result

        setattr(module, name, timed)

    for phase, (module, name) in ((k, x.split(".")) for k, x in PHASES.items()):
        watch(phase, getattr(studies, module), name)
    qs.study(rods(), steps=3000 * scale, num_tasks=10 * scale, baseline=rod_rule, out=out)
    return seconds


def call(name: str, folder: Path, scale: int, out: Path) -> dict[str, float]:
    """In a process of its own. It gives the seconds of the whole call, and of any parts."""
    run, log = folder / "rod-1", folder / f"log-{scale}.csv"
    work = {
        "fit": lambda: qs.fit(rods(), log, out=out),
        "study": lambda: timed_study(scale, out),
        "eval": lambda: qs.evaluate(qs.load(run), rods(), num_tasks=10 * scale),
        "adapt": lambda: qs.load(run).adapt(log).save(out),
        "c": lambda: qs.load(folder / f"rod-{scale}").export(out.with_suffix(".c")),
        "onnx": lambda: qs.load(folder / f"rod-{scale}").export(out.with_suffix(".onnx")),
    }[name]
    for public in ("tasks", "load", {"fit": "fit", "study": "study"}.get(name, "evaluate")):
        getattr(qs, public)
    start, parts = time.perf_counter(), work()
    return {"": time.perf_counter() - start, **(parts if name == "study" else {})}


def cold(*words: object) -> tuple[float, str]:
    """The seconds of a process, and what it printed. OUT stands for a new path."""
    with tempfile.TemporaryDirectory() as scratch:
        words = [str(x).replace("OUT", f"{scratch}/out") for x in words]
        start, env = time.perf_counter(), os.environ | {"QUICKSTUDY_CACHE_DIR": scratch}
        result = subprocess.run(words, capture_output=True, text=True, cwd=REPOSITORY, env=env)
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return time.perf_counter() - start, result.stdout


def rows(what: str, folder: Path, words, name: str | None = None) -> None:
    commands = [f"{cold(*COMMAND, *words(n).split())[0]:.1f} s" for n in SCALES]
    calls = [
        json.loads(cold(sys.executable, __file__, "--call", name, folder, n, "OUT")[1])
        for n in SCALES * bool(name)
    ]
    print_row(what, *commands, *([f"{x['']:.1f} s" for x in calls] or ["", ""]))
    for phase in PHASES if name == "study" else ():
        print_row(f"Of which {phase}", "", "", *(f"{x[phase]:.1f} s" for x in calls))


def check(folder):
    rows("`check`: a horizon of 100", folder, lambda n: f"check {ROD} --horizon {100 * n}")


def fit(folder):
    rows("`fit`: 1,000 rows", folder, lambda n: f"fit {ROD} {log_of(folder, n)} --out OUT", "fit")


def study(folder):
    words = f"study {ROD} --baseline benchmarks/plants.py:rod_rule --out OUT"
    what = "`study`: 3,000 steps and 10 tasks"
    rows(what, folder, lambda n: f"{words} --steps {3000 * n} --tasks {10 * n}", "study")


def evaluate(folder):
    run = run_of(folder)
    rows("`eval`: 10 tasks", folder, lambda n: f"eval {run} --tasks {10 * n}", "eval")


def report(folder):
    run = run_of(folder)
    rows("`report`: 10 tasks", folder, lambda n: f"report {run} --tasks {10 * n} --out OUT.html")


def adapt(folder):
    words = f"adapt {run_of(folder)} --out OUT --from"
    rows("`adapt`: 1,000 rows", folder, lambda n: f"{words} {log_of(folder, n)}", "adapt")


def export(folder):
    runs = {n: run_of(folder, n) for n in SCALES}
    for kind in ("c", "onnx"):
        what = f"`export` as .{kind}: 3 sensors"
        rows(what, folder, lambda n, kind=kind: f"export {runs[n]} OUT.{kind}", kind)


def step_seconds(run: Path, scratch: Path) -> np.ndarray:
    """In Python, in ONNX Runtime on one thread, and in C with -O2. They take turns."""
    import onnxruntime

    agent, options = qs.load(run), onnxruntime.SessionOptions()
    for name in ("rod.c", "rod.onnx"):
        agent.export(scratch / name)
    (scratch / "timed.c").write_text(TIMED_C)
    subprocess.run(f"cc -O2 -DCALLS={CALLS} timed.c rod.c -lm".split(), cwd=scratch, check=True)
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(scratch / "rod.onnx", options)
    bound = session.io_binding()  # so that Python adds next to nothing
    for x in session.get_inputs():
        bound.bind_cpu_input(x.name, np.zeros(x.shape, bool if x.name == "first" else "f4"))
    for x in session.get_outputs():
        bound.bind_output(x.name)
    controller, observation = agent.controller(), np.full(agent.spec.observation.size, 5, "f4")
    steps = (
        lambda: (controller.act(observation), controller.observe(None, False)),
        lambda: session.run_with_iobinding(bound),
    )
    rounds = [
        [
            *(timeit.timeit(step, number=CALLS) / CALLS for step in steps),
            float(subprocess.check_output([scratch / "a.out"])),
        ]
        for _ in range(5)
    ]
    return np.array([median(each) for each in zip(*rounds, strict=True)])


def step(folder):
    found = []
    for n in SCALES:
        with tempfile.TemporaryDirectory() as scratch:
            found.append(step_seconds(run_of(folder, n), Path(scratch)))
    for where, *times in zip(("`Controller`", "ONNX Runtime", "C"), *found, strict=True):
        print_row(f"A step in {where}: 3 sensors", "", "", *(f"{1e6 * x:.0f} µs" for x in times))


def study_memory(command: list, horizon: int) -> float:
    """The peak of all its processes, up to its first iteration. Shared pages count once."""
    peak, quiet = 0, {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as scratch:
        words = f"study {ROD} --horizon {horizon} --out {scratch}/out".split()
        metrics, env = Path(scratch, "out/belief/metrics.jsonl"), {"QUICKSTUDY_CACHE_DIR": scratch}
        with psutil.Popen([*command, *words], cwd=REPOSITORY, env=os.environ | env, **quiet) as own:
            while not (metrics.exists() and metrics.stat().st_size):
                if own.poll() is not None:
                    sys.exit(f"{' '.join(words)} failed.")
                with contextlib.suppress(psutil.Error):
                    family = [own, *own.children(recursive=True)]
                    peak = max(peak, sum(x.memory_full_info().pss for x in family))
                time.sleep(0.5)
            own.terminate()
    return peak


def memory(folder):
    peaks = (f"{study_memory(COMMAND, 200 * n) / 1e9:.2f} GB" for n in SCALES)
    print_row("Memory of `study` up to its first iteration: a horizon of 200", *peaks, "", "")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        name, folder, scale, out = sys.argv[2:]
        print(json.dumps(call(name, Path(folder), int(scale), Path(out))))
    else:
        columns = ["What, and the small input", "Command", "× 10", "Python", "× 10"]
        main(__doc__, [check, fit, study, evaluate, report, adapt, export, step, memory], columns)

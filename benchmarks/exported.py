"""The crane's controller as C, as ONNX and in Python: speed, size, agreement and endurance.

It needs the onnx extra, a C compiler, and Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

import re
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from common import CRANE, REPOSITORY, SEEDS, main, print_row, trained

import quickstudy as qs

sys.path += [str(REPOSITORY / "examples"), str(REPOSITORY / "tests")]
from c_controller import CController, compiled
from crane import Crane
from drive_onnx import OnnxController

CORTEX_M4 = ["-O2", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
CALLS, ROUNDS = 2_000, 7

TIMED = """
#include <stdio.h>
#include <time.h>
#include "crane.h"
int main(void) {
    float observation[CRANE_OBSERVATION_SIZE] = {0.1f}, action[CRANE_ACTION_SIZE], mean, std;
    crane_state state;
    int flags = 0;
    crane_reset(&state);
    clock_t start = clock();
    for (int n = 0; n < CALLS; n++) {
        flags += crane_step(&state, observation, -0.1f, 0, action) + crane_unfamiliar(&state);
        crane_estimate(&state, &mean, &std);
    }
    printf("%f", 1e6 * (clock() - start) / CLOCKS_PER_SEC / CALLS);
}
"""


class InC:
    def __init__(self, source):
        self.program = CController(source)
        self.reset()

    def reset(self):
        self.program.call("reset", self.program.state)
        self.told = 0.0, True

    def act(self, observation):
        return self.program.step(observation, *self.told)[1]

    def observe(self, reward, done):
        self.told = reward, done


def run_of(folder: Path, method: str = "belief", seed: int = SEEDS[0]) -> Path:
    own = {"belief": "belief --steps 30000", "blind": "belief --knows nothing --steps 30000"}
    words = own.get(method, f"{method} --steps 500000")
    return trained(folder, f"{method}-{seed}", f"{words} {CRANE} --seed {seed}")


def file_of(run: Path, suffix: str, kilobytes: int | None = None) -> Path:
    path = run.parent / f"{run.name}-files-{kilobytes}" / f"crane.{suffix}"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        tasks = qs.tasks(Crane, vary={"payload": qs.uniform(1, 5)})
        qs.load(run).export(path, max_kilobytes=kilobytes, tasks=tasks)
    return path


def forms(run: Path) -> dict:
    return {
        "Python": qs.load(run).controller(deterministic=True),
        "ONNX": OnnxController(file_of(run, "onnx")),
        "C": InC(file_of(run, "c")),
    }


def costs(controller, payload: float, seed: int, steps: int, glitch=None) -> np.ndarray:
    """Of each step of one episode. `glitch` is a step, and what the sensors then say."""
    plant, found = Crane(payload), []
    observation = plant.reset(seed=seed)[0]
    controller.reset()
    for step in range(steps):
        seen = np.full(6, glitch[1], "f4") if glitch and step == glitch[0] else observation
        observation, reward, *_ = plant.step(controller.act(seen))
        controller.observe(reward, False)
        found.append(-reward)
    return np.array(found)


def mean_return(controller) -> float:
    payloads = enumerate(np.random.default_rng(1).uniform(1, 5, 100))
    return -np.mean([costs(controller, x, seed, 40).sum() for seed, x in payloads])


def speed(folder):
    source, options = file_of(run_of(folder), "c"), onnxruntime.SessionOptions()
    (timed := source.with_name("timed.c")).write_text(TIMED)
    compiled("cc", "-O2", f"-DCALLS={CALLS}", timed, source, "-lm", "-o", timed.with_suffix(""))
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file_of(run_of(folder), "onnx"), options)
    bound = session.io_binding()  # so that Python adds next to nothing
    for each in session.get_inputs():
        bound.bind_cpu_input(
            each.name, np.zeros(each.shape, bool if each.name == "first" else "f4")
        )
    for each in session.get_outputs():
        bound.bind_output(each.name)
    rounds = [
        (
            float(subprocess.check_output([timed.with_suffix("")])),
            1e6 * timeit.timeit(lambda: session.run_with_iobinding(bound), number=CALLS) / CALLS,
        )
        for _ in range(ROUNDS)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print_row(
        "A step in C, and in ONNX Runtime", f"{ours:.1f}, {theirs:.1f} µs: {theirs / ours:.1f}×"
    )


def footprint(source: Path) -> str:
    """Linked with the maths that it calls. The stack is of the step and its deepest helper."""
    image = source.with_suffix(".elf")
    options = ["-fstack-usage", "-nostartfiles", "--specs=nano.specs", "-Wl,-e,crane_step"]
    compiled("arm-none-eabi-gcc", *CORTEX_M4, *options, source, "-lm", "-o", image)
    sizes = subprocess.check_output(["arm-none-eabi-size", image], text=True).split()[6:9]
    text, data, zeroed = map(int, sizes)
    frames = dict(re.findall(r"([\w.]+)\t(\d+)", next(source.parent.glob("*.su")).read_text()))
    helpers = [int(size) for name, size in frames.items() if not name.startswith("crane_")]
    state = 4 * int(re.search(r"memory\[(\d+)", source.with_suffix(".h").read_text())[1])
    memory = data + zeroed + state + int(frames["crane_step"]) + max(helpers, default=0)
    return f"{(text + data) / 1000:.1f} kB of flash, {memory / 1000:.1f} kB of RAM"


def size(folder):
    print_row("On a Cortex-M4", footprint(file_of(run_of(folder), "c")))


def distilled(folder):
    for kilobytes in (32, 16):
        lost = []
        for seed in SEEDS:
            run, blind = run_of(folder, seed=seed), run_of(folder, "blind", seed)
            files = [file_of(run, "c"), file_of(run, "c", kilobytes), file_of(blind, "c")]
            full, small, without = (mean_return(InC(each)) for each in files)
            lost.append(f"{(full - small) / (full - without):.1%}")
        text = f"{footprint(files[1])}; it loses {', '.join(lost)} of the gap"
        print_row(f"`--max-kilobytes {kilobytes}`", text)


def agreement(folder):
    for method in ("belief", "rl2"):
        found = (f"{k} {mean_return(x):.4f}" for k, x in forms(run_of(folder, method)).items())
        print_row(f"`{method}`: mean return on 100 payloads", ", ".join(found))


def recovery(folder):
    for method in ("belief", "rl2"):
        controller, found = forms(run_of(folder, method))["C"], []
        for glitch in (None, (15, 10.0), (15, 1e30)):
            runs = [
                costs(controller, x, n, 40, glitch) for n, x in enumerate(np.linspace(1, 5, 50))
            ]
            found.append(f"{np.mean(runs, axis=0)[30:].mean():.4f}")
        what = "the miss 15 to 25 steps after no glitch, one of 10, and one of 1e30"
        print_row(f"`{method}`: {what}", ", ".join(found))


def endurance(folder):
    for method in ("belief", "rl2"):
        source = file_of(run_of(folder, method), "c")
        example, program = REPOSITORY / "examples" / "crane_main.c", source.with_suffix("")
        compiled("cc", "-O2", f"-I{source.parent}", example, source, "-lm", "-o", program)
        for payload in (1.2, 4.5):
            short, long = (
                re.findall(
                    r"by (\S+)", subprocess.check_output([program, str(payload), n], text=True)
                )
                for n in ("40", "1000000")
            )
            what = "the miss in steps 37 to 40, and in the first and last tenth of a million"
            print_row(
                f"`{method}` in C, {payload} t: {what}", f"{short[-1]}, {long[0]}, {long[-1]}"
            )


def endurance_elsewhere(folder):
    for name in ("ONNX", "Python"):
        tenths = costs(forms(run_of(folder))[name], 4.5, 0, 10**6).reshape(10, -1).mean(axis=1)
        print_row(f"`belief` in {name}, 4.5 t", f"{tenths[0]:.4f}, {tenths[-1]:.4f}")


if __name__ == "__main__":
    rows = [speed, size, distilled, agreement, recovery, endurance]
    main(__doc__, rows, ["What", "Measured"], [endurance_elsewhere])

"""The crane's controller as C, as ONNX and in Python: size, agreement and endurance.

It needs the onnx extra, a C compiler, and Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import CRANE, REPOSITORY, SEEDS, main, print_row, trained

import quickstudy as qs

sys.path += [str(REPOSITORY / "examples"), str(REPOSITORY / "tests")]
from c_controller import CController, compiled
from crane import Crane
from drive_onnx import OnnxController

CORTEX_M4 = ["-O2", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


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


def run_of(folder: Path, knows: str = "estimate") -> Path:
    words = f"belief --knows {knows} --steps 30000 {CRANE} --seed {SEEDS[0]}"
    return trained(folder, knows, words)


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


def episode_return(controller, payload: float, seed: int) -> float:
    plant, total = Crane(payload), 0.0
    observation = plant.reset(seed=seed)[0]
    controller.reset()
    for _ in range(40):
        observation, reward, *_ = plant.step(controller.act(observation))
        controller.observe(reward, False)
        total += reward
    return total


def mean_return(controller) -> float:
    payloads = enumerate(np.random.default_rng(1).uniform(1, 5, 100))
    return np.mean([episode_return(controller, x, seed) for seed, x in payloads])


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
    run, blind = run_of(folder), run_of(folder, "nothing")
    files = [file_of(run, "c"), file_of(run, "c", 24), file_of(blind, "c")]
    full, small, without = (mean_return(InC(each)) for each in files)
    lost = (full - small) / (full - without)
    print_row("`--max-kilobytes 24`", f"{footprint(files[1])}; it loses {lost:.1%} of the gap")


def agreement(folder):
    found = (f"{k} {mean_return(x):.4f}" for k, x in forms(run_of(folder)).items())
    print_row("Mean return on 100 payloads", ", ".join(found))


def endurance(folder):
    source = file_of(run_of(folder), "c")
    example, program = REPOSITORY / "examples" / "crane_main.c", source.with_suffix("")
    compiled("cc", "-O2", f"-I{source.parent}", example, source, "-lm", "-o", program)
    for payload in ("1.2", "4.5"):
        printed = subprocess.check_output([program, payload, "1000000"], text=True)
        first, *_, last = re.findall(r"by (\S+)", printed)
        what = "the miss in the first and last tenth of a million steps"
        print_row(f"In C with {payload} t: {what}", f"{first}, {last}")


if __name__ == "__main__":
    rows = [size, distilled, agreement, endurance]
    main(__doc__, rows, ["What", "Measured"])

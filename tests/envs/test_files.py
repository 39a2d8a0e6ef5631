"""A file that instances write and read back is refused by its name. Other files are left alone."""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import GOALS, SMALL_FLAGS, assert_same_episodes, played, problems_of, simulator
from plants import Slider
from simulators import Line

import quickstudy as qs
from quickstudy.sampling.layout import Layout

MASS = {"mass": qs.uniform(1, 3)}
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it needs inotify")
HERE = Path(__file__)
NUMBERS = itertools.count()


def family_of(name, **options):
    return qs.tasks(f"{HERE}:{name}", **{"vary": MASS} | options)


class InConstructor(Slider):
    def __init__(self, mass=1.0, folder="."):
        super().__init__()
        self.file = Path(folder, self.name())
        self.file.write_text(str(mass))

    def name(self):
        return "model.inp"

    def step(self, action):
        self.mass = float(self.file.read_text())
        return super().step(action)


class Numbered(InConstructor):
    """Each process counts from 0."""

    def name(self):
        return f"model{next(NUMBERS)}.inp"


class InSetTask(InConstructor):
    def sample_tasks(self, count):
        return self.np_random.uniform(1, 3, count)

    def set_task(self, task):
        self.file.write_text(str(task))


class Solved(Slider):
    """Another program reads the file within the step, and then the file is removed."""

    def step(self, action):
        Path("model.inp").write_text(str(action[0]))
        force = float(subprocess.check_output(["cat", "model.inp"]))
        Path("model.inp").unlink()
        return super().step([force])


class Results(Slider):
    def step(self, action):
        subprocess.run(f"echo {action[0]} >> model.out", shell=True, check=True)
        return super().step([float(Path("model.out").read_text().split()[-1])])


class InC(Slider):
    def __init__(self, mass=1.0, folder="."):
        super().__init__(mass)
        self.file = os.fsencode(f"{folder}/model.bin")

    def step(self, action):
        libc, force = ctypes.CDLL(None), ctypes.c_double(action[0])
        file = libc.creat(self.file, 0o600)
        libc.write(file, ctypes.byref(force), 8)
        libc.close(file)
        file = libc.open(self.file, os.O_RDONLY)
        libc.read(file, ctypes.byref(force), 8)
        libc.close(file)
        return super().step([force.value])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("InConstructor", "model.inp"),
        ("Numbered", "model0.inp"),
        ("Results", "model.out"),
        pytest.param("Solved", "model.inp", marks=ON_LINUX),
    ],
)
def test_a_shared_file_is_refused(name, file):
    with pytest.raises(qs.InputError, match=rf"/{file}.*own folder"):
        problems_of(family_of(name), Layout(workers=0))


@pytest.mark.parametrize("name", ["InSetTask", pytest.param("InC", marks=ON_LINUX)])
def test_so_is_one_in_another_folder_where_each_process_has_one_instance(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    family = family_of(name, vary={}, env_args={"folder": str(folder)})
    with pytest.raises(qs.InputError, match=f"{folder.name}/model"):
        played(family, family.sample(np.random.default_rng(0), 2, "test"), workers=2, num_envs=2)


class Decked(Line):
    def reset(self, **options):
        Path("goal.txt").write_text(str(self.goal))
        return super().reset(**options)

    def step(self, action):
        self.goal = float(Path("goal.txt").read_text())
        return super().step(action)


def test_eval_on_another_simulator_looks_too(cli):
    cli("train maml", simulator("Line"), GOALS, SMALL_FLAGS, "--iterations 1 --out run")
    status, _, err = cli("eval run --tasks 4 --workers 2 --env", Path(f"{HERE}:Decked"))
    assert status == 2 and "goal.txt" in err


class Linked(Slider):
    """No file is opened, as with a server."""

    def reset(self, **options):
        Path("link").unlink(missing_ok=True)
        Path("link").symlink_to(str(self.mass))
        return super().reset(**options)

    def step(self, action):
        self.mass = float(Path("link").readlink().name)
        return super().step(action)


def test_other_state_outside_the_process_is_refused():
    with pytest.raises(qs.InputError, match="even from separate processes"):
        played(family_of("Linked"), [{}], num_envs=None)


class OwnFolder(InConstructor):
    def __init__(self, mass=1.0):
        self.folder = tempfile.TemporaryDirectory()
        super().__init__(mass, self.folder.name)

    def close(self):
        self.folder.cleanup()


class ByProcess(InConstructor):
    def name(self):
        return f"model{os.getpid()}.inp"


class Logging(Slider):
    def reset(self, **options):
        if not (cache := Path(f"cache{self.mass}.npy")).exists():
            np.save(cache, self.mass)
        self.mass, self.drag = float(np.load(cache)), np.loadtxt("drag.csv")
        return super().reset(**options)

    def step(self, action):
        with Path("log.txt").open("a") as log:
            print(action, file=log)
        np.savez("last.npz", state=self.state)
        return super().step(action)


@pytest.mark.parametrize("name", ["OwnFolder", "ByProcess", "Logging"])
def test_private_files_logs_caches_and_data_are_fine(name):
    Path("drag.csv").write_text("0")
    family = family_of(name)
    tasks = family.sample(np.random.default_rng(0), 3, "train")
    assert_same_episodes(family, tasks, lambda task: Slider(task["mass"]), num_envs=None)
    assert family.traits.one_per_process == (name == "ByProcess")

"""The commands in examples/outside, on other people's simulators. See `make test-outside`."""

import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from helpers import REPOSITORY, assert_same_episodes, problems_of
from packaging.version import Version

import quickstudy as qs
from quickstudy.plants.distributions import parse_distribution
from quickstudy.sampling.layout import Layout

EXAMPLES = REPOSITORY / "examples" / "outside"
NAMES = sorted(script.stem for script in EXAMPLES.glob("*.sh"))


def environment_words(name, until="--baseline"):
    """ENV and its options, from the script's `study` command. What comes before that is run."""
    shutil.copytree(EXAMPLES, "examples/outside")
    text = (EXAMPLES / f"{name}.sh").read_text().replace("\\\n", " ")
    *before, train = filter(None, (shlex.split(line, comments=True) for line in text.splitlines()))
    for command in before:
        subprocess.run([sys.executable, "-m", *command], check=True)
    assert train[:2] == ["quickstudy", "study"]
    return train[2 : train.index(until)]


def drive(r_a, l_a, b):
    motor = {"motor_parameter": {"r_a": r_a, "l_a": l_a}}
    load = {"load_parameter": {"a": 0.0, "b": b, "c": 0.0, "j_load": 1e-4}}
    parts = {"motor": motor, "load": load}
    env = gym.make("Cont-SC-PermExDc-v0", **parts, disable_env_checker=True)
    return env.unwrapped


def lane(mass, front, rear):
    from highway_env.envs.lane_keeping_env import LaneKeepingEnv
    from highway_env.vehicle.dynamics import BicycleVehicle

    class Car(BicycleVehicle):
        MASS, FRICTION_FRONT, FRICTION_REAR = mass, front, rear
        INERTIA_Z = 1 / 12 * mass * (BicycleVehicle.LENGTH**2 + BicycleVehicle.WIDTH**2)

    class Lane(LaneKeepingEnv):
        def _make_vehicles(self):
            super()._make_vehicles()
            self.vehicle.__class__ = Car

    return Lane()


def stock(demand):
    config = {"type": "stationary", "base_mu": demand, "use_goodwill": False}
    return gym.make("GymInvMgmt/Serial-v0", demand_config=config).unwrapped


def hopper(mass, friction):
    xml = Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text()
    for old, new in (
        ('name="torso_geom"', f'name="torso_geom" mass="{float(mass[0])!r}"'),
        ('friction="2.0"', f'friction="{friction!r}"'),
    ):
        assert xml.count(old) == 1
        xml = xml.replace(old, new)
    Path("edited.xml").write_text(xml)
    return gym.make("Hopper-v5", xml_file=str(Path("edited.xml").resolve())).unwrapped


def reactor(transfer, feed):
    glue = runpy.run_path(EXAMPLES / "reactor.py")
    return glue["Reactor"](glue["cstr"](UA=transfer, Caf=feed))


def tank(area, leak):
    """An FMU that is built from a source with these values."""
    folder = Path(f"tank-{area}")
    folder.mkdir()
    source = (EXAMPLES / "tank_model.py").read_text()
    for old, new in (("area = 1.0", f"area = {area!r}"), ("leak = 0.05", f"leak = {leak!r}")):
        assert source.count(old) == 1
        source = source.replace(old, new)
    model = folder / f"tank_{str(area)[2:]}.py"  # PythonFMU imports it by this name
    model.write_text(source)
    build = ["pythonfmu", "build", "-f", model, "-d", folder / "tank.fmu"]
    subprocess.run([sys.executable, "-m", *build], check=True)
    usual = runpy.run_path(EXAMPLES / "tank.py")["Tank"]
    return type("Edited", (usual,), {"fmu": (folder / "tank.fmu").resolve()})()


def test_they_are_short_and_run_on_the_newest_gymnasium():
    assert len(NAMES) == 6 and Version(gym.__version__) >= Version("1.4")
    assert not Path(qs.__file__).is_relative_to(REPOSITORY / "src")  # but from the wheel
    glue = [EXAMPLES / f"{name}.py" for name in NAMES]
    assert max(len(file.read_text().splitlines()) for file in glue if file.exists()) <= 25


@pytest.mark.parametrize("name", NAMES)
def test_a_drawn_condition_gives_the_episode_of_the_simulator_built_by_hand(name):
    env, *words = environment_words(name)
    flags = list(zip(words[::2], words[1::2], strict=True))
    vary, fixed = (dict(x.split("=") for k, x in flags if k == y) for y in ("--vary", "--env-arg"))
    family = qs.tasks(env, vary=vary, env_args={k: float(x) for k, x in fixed.items()}, horizon=25)
    tasks = family.sample(np.random.default_rng(0), 4, "test")
    by_hand = lambda task: globals()[name](*(task[key] for key in vary))  # noqa: E731
    assert_same_episodes(family, tasks[:2], by_hand, 1e-5, quota=1)
    assert not problems_of(family, Layout(workers=0))  # which may choose cheaper routes
    assert_same_episodes(family, tasks[2:], by_hand, 1e-5, quota=1)


@pytest.mark.parametrize("name", NAMES)
def test_the_main_job_runs(name, cli):
    """Each process imports the simulator anew, which is slow. So there is one worker, and one
    command of its own, which must find the simulator from the run folder alone."""
    words = environment_words(name, until="--minutes")
    env = [*map(Path, words[: words.index("--baseline")]), "--horizon 10"]
    checked = cli("check", *env, "--workers 0")
    assert "is fit for training" in checked.out and "do not differ" not in checked.out, checked
    sizes = "--iterations 1 --meta-batch-size 4 --workers 1"
    assert len(cli("train rl2", *env, sizes, "--out run --json").json["curve"]) > 1

    program = Path(sys.executable).with_name("quickstudy")
    subprocess.run(
        [program, *shlex.split("report run --tasks 4 --episodes 1 --workers 0")], check=True
    )
    assert "test tasks (held out)" in Path("run/report.html").read_text()
    baseline = Path(words[words.index("--baseline") + 1])
    ranges = [word.split("=") for word in words[words.index("--baseline") + 3 :: 2]]
    drawn = {k: parse_distribution(x).sample(np.random.default_rng(0)) for k, x in ranges}
    gains = [f"--baseline-arg {key}={value}" for key, value in drawn.items()]
    scored = cli("eval run --tasks 2 --episodes 1 --workers 0 --json --baseline", baseline, *gains)
    assert scored.json["baselines"][0]["arguments"] == drawn
    assert cli("export run controller.onnx").status == 0
    outputs = onnxruntime.InferenceSession("controller.onnx").get_outputs()
    assert "action" in [output.name for output in outputs]

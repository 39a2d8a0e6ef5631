"""FMUs that the tests build, against the closed form of a first-order lag."""

import ctypes
import json
import math
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import cloudpickle
import fmpy
import gymnasium
import numpy as np
import onnxruntime
import pytest
from c_controller import CController
from equation_plants import Case, logged, saved
from export_cases import perturbed
from fmpy import fmi2, fmi3
from helpers import REPOSITORY, played, read_metrics

import quickstudy as qs
from quickstudy.plants.adapters.fmu import model

MODELS = Path(__file__).with_name("fmus")
VARIABLE_STEP = 'canHandleVariableCommunicationStepSize="true"'
ALONE = {"sound": "alone", VARIABLE_STEP: 'canBeInstantiatedOnlyOncePerProcess="true"'}
FMI_1 = """<fmiModelDescription fmiVersion="1.0" modelIdentifier="lag" numberOfContinuousStates="0">
<ModelVariables/><Implementation/></fmiModelDescription>"""
WARNING, DISCARD, ERROR, FATAL, ASKS_TO_END, SILENT_WARNING = range(1, 7)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTUDY_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "fmus"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    # FMPy binds every function of the standard, used or not.
    classes = fmi2.FMU2Slave, fmi2.FMU2Model, fmi3.FMU3Slave
    names = {name for each in classes for name in dir(each) if name[:4] in ("fmi2", "fmi3")}
    stubs = (f"__attribute__((weak)) int {name}(void) {{ return 3; }}\n" for name in names)
    (folder / "rest.c").write_text("".join(stubs))
    for name in ("lag", "ball"):
        command = ["cc", "-shared", "-fPIC", "-o", name, MODELS / f"{name}.c", "rest.c", "-lm"]
        subprocess.run(command, cwd=folder, check=True)
    return {name: (folder / name).read_bytes() for name in ("lag", "ball")}


@pytest.fixture
def library(libraries):
    return libraries["lag"]


@pytest.fixture(params=[2, 3], ids=["fmi2", "fmi3"])
def version(request):
    return request.param


@pytest.fixture
def lag(libraries, version):
    """Write the FMU, with `edits` to its description, and give a class for it."""

    def make(edits=None, files=None, model="lag", **attributes):
        description = (MODELS / f"{model}{version}.xml").read_text()
        for old, new in (edits or {}).items():
            description = description.replace(old, new)
        platform = fmpy.platform if version == 2 else fmpy.platform_tuple
        if files is None:
            files = {f"binaries/{platform}/{model}{fmpy.sharedLibraryExtension}": libraries[model]}
        path = Path(f"lag{len(list(Path().glob('*.fmu')))}.fmu").absolute()
        with zipfile.ZipFile(path, "w") as file:
            for name, content in {"modelDescription.xml": description, **files}.items():
                file.writestr(zipfile.ZipInfo(name), content)
        usual = {"fmu": path, "step_size": 1.0, "inputs": {"u": (-2, 2)}, "outputs": ["x"]}
        usual["reward"] = lambda self, values: 0.0
        return type("Lag", (qs.FmuEnv,), {**usual, **attributes})

    return make


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Built by the command in its docstring."""
    root = tmp_path_factory.mktemp("example")
    file = root / "examples" / "outside" / "tank.py"
    file.parent.mkdir(parents=True)
    for name in ("tank.py", "tank_model.py"):
        shutil.copy(REPOSITORY / "examples" / "outside" / name, file.parent)
    script = (REPOSITORY / "examples" / "outside" / "tank.sh").read_text()
    (build,) = [line for line in script.splitlines() if line.startswith("pythonfmu ")]
    subprocess.run([sys.executable, "-m", *build.split()], cwd=root, check=True)
    return file


@pytest.fixture
def tank(example):
    return runpy.run_path(str(example))["Tank"]


def after(env, action, steps=3, **reset):
    env.reset(**reset)
    return [env.step(action) for _ in range(steps)][-1][0]


def lagged(settled, tau=2.0, start=0.0, time=3.0):
    return pytest.approx(settled + (start - settled) * math.exp(-time / tau))


def test_the_example_follows_the_closed_form(tank, example):
    env = tank(area=2.0)
    for leak in (0.1, 0.02):
        env.set_parameters({"leak": leak})
        (start,), _ = env.reset(seed=1)
        rows = [env.step([0.5]) for _ in range(100)]
        levels = 0.1 / leak + (start - 0.1 / leak) * np.exp(-np.arange(1, 101) * leak / 2.0)
        np.testing.assert_allclose([row[0][0] for row in rows], levels)
        np.testing.assert_allclose([row[1] for row in rows], -abs(levels - 1))
        assert [row[3] for row in rows] == [False] * 99 + [True]
    assert env.named_parameters() == {"area": 2.0, "leak": 0.02, "inflow": 0.2, "level": 0.5}
    assert len(example.read_text().splitlines()) <= 25


@pytest.mark.skipif(sys.platform != "linux", reason="It replaces a function of libstdc++.")
def test_a_program_that_used_a_python_model_touches_no_freed_memory_as_it_exits(example):
    # C++'s delete, made to leave a count of 1 and a wild pointer, so that any later use crashes.
    Path("poison.c").write_text(
        "void _ZdlPvm(int *block, unsigned long size) { for (size /= 4; size--;) block[size] = 1; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "poison.so", "poison.c"], check=True)
    program = "import tank; env = tank.Tank(); env.reset(); env.close(); env.reset()"
    poisoned = {**os.environ, "LD_PRELOAD": str(Path("poison.so").absolute())}
    ended = subprocess.run([sys.executable, "-c", program], cwd=example.parent, env=poisoned)
    assert ended.returncode == 0


def test_an_exception_in_a_python_model_is_quoted_and_fatal(tank):
    # A copy, which has a library of its own in this test's cache.
    own = shutil.copy(Path(tank._FmuEnv__folder, tank.fmu), Path("own.fmu").absolute())
    tank = type("Own", (tank,), {"fmu": own})
    tank().reset()
    paths = list(sys.path)
    tank().reset()
    assert sorted(sys.path) == sorted(paths)
    for env in (tank(leak=0.0), tank()):
        with pytest.raises(qs.RunError, match=r"(?s)leak=0.*division by zero.*every exception"):
            env.reset()


def test_a_start_is_random_unless_a_key_sets_it(tank):
    env = tank()
    first, again, other = (env.reset(seed=seed)[0] for seed in (1, 1, 2))
    assert first == again != other
    env.set_parameters({"level": 3.0})
    assert env.reset(options={"level": 4.0})[0] == 4.0
    assert env.reset()[0] == 3.0


def test_parameters_of_each_type_are_set_before_initialisation(lag, version):
    k = "k[1]" if version == 2 else "k[0]"
    env = lag(outputs=["x", "der(x)", "rate", "on"])(gain=0.5, mode="triple")
    env.set_parameters({"lag.tau": np.float32(4), k: 5, "x": 1.0, "load": 2.0, "fault": 0.0})
    x, slope, rate, on = after(env, [1.0])
    assert x == lagged(0.5 * 3 * 5 + 2, tau=4, start=1)
    assert (slope, rate, on) == pytest.approx(((9.5 - x) / 4, 0.25, 1))
    assert after(env, [1.0], options={"on": False})[0] == lagged(2, tau=4, start=1)

    named = env.named_parameters()
    assert [named[key] for key in ("lag.tau", k, "mode", "on")] == [4.0, 5.0, 3, True]
    assert not named.keys() & {"u", "rate", "der(x)", "calls"}
    env.set_parameters(named)
    assert after(env, [1.0])[0] == x


def test_a_parameter_waits_for_the_next_reset(lag):
    env = lag()()
    env.reset()
    env.set_parameters({"gain": 3})
    assert env.step([1])[0] == lagged(1, time=1)
    assert after(env, [1]) == lagged(3)


@pytest.mark.parametrize("version", [3])
def test_arrays_take_their_size_from_a_structural_parameter(lag):
    env = lag()(**{"k[2]": 7, "k": [1, 2, 3], "n": 3, "T": 1.0})
    assert env.action_space.shape == env.observation_space.shape == (3,)
    assert after(env, [1, -1, 0.5]) == lagged(np.array([1, -2, 3.5]), tau=1)
    assert env.named_parameters()["lag.tau"] == 1.0
    for values, message in [
        ({"n": 5}, "at least 1 up to 4"),
        ({"n": 2}, r"k now has the shape \(2,\)"),
        ({"k": [1, 2]}, r"an array of shape \(3,\)"),
        ({"k[3]": 1}, "counted from 0"),
        ({"gain": 1e39}, "Float32"),
    ]:
        with pytest.raises(qs.InputError, match=message):
            env.set_parameters(values)
    with pytest.raises(qs.InputError, match="one episode"):
        env.reset(options={"n": 2, "k": 1})
    env.set_parameters({"n": 2, "k": 2})
    assert after(env, [1, -1]) == lagged(np.array([2, -2]), tau=1)
    assert env.action_space.shape == (2,)


def test_a_wrong_key_or_value_is_refused_and_changes_nothing(lag):
    env = lag()()
    for key, value, message in [
        ("lag.tua", 1, r"Did you mean lag.tau\? Its parameters and start values are: x, lag.tau"),
        ("rate", 1, "calculates it"),
        ("lag.tau", 0, "a number of at least 0.01 up to 100"),
        ("lag.tau", math.nan, "not nan"),
        ("lag.tau", "2", "not '2'"),
        ("lag.tau", [1, 2], "one value"),
        ("lag.tau", True, "not True"),
        ("fault", 0.5, "a whole number"),
        ("fault", 2**40, "a whole number"),
        ("on", 2, "True or False"),
        ("mode", 2, r"single \(1\), triple \(3\)"),
    ]:
        with pytest.raises(qs.InputError, match=message):
            env.set_parameters({"gain": 9, key: value})
    assert after(env, [1]) == lagged(1)


def test_a_class_that_is_wrong_is_told_how(lag):
    for attributes, message in [
        ({"inputs": {"U": (0, 1)}}, "Did you mean u.* are: gain, u, load, gear, boost"),
        ({"inputs": {"u": (1, 0)}}, r"as \(low, high\)"),
        ({"inputs": {"u": 1}}, r"as \(low, high\)"),
        ({"inputs": {"u": (-9, 0)}}, "at least -5"),
        ({"inputs": ["u"]}, "needs `inputs`"),
        ({"outputs": ["y"]}, r"variables are: x, der\(x\), lag.tau"),
        ({"outputs": "x"}, "needs `outputs`"),
        ({"step_size": 0}, "positive `step_size`"),
        ({"reward": qs.FmuEnv.reward}, "needs a method reward"),
        ({"reward": lambda self, values: values["rate"]}, "must be in `outputs`.* are: u, x"),
    ]:
        with pytest.raises(qs.InputError, match=message):
            after(lag(**attributes)(), [0])


def test_actions_fit_the_inputs_types_and_ranges(lag):
    env = lag(inputs={"gear": (-1, 2)})()
    assert env.action_space == gymnasium.spaces.Discrete(4, start=-1)
    assert after(env, -1) == lagged(-1)
    env = lag(inputs={"gear": (0, 2), "boost": (False, True)})()
    assert env.action_space == gymnasium.spaces.MultiDiscrete([3, 2])
    assert after(env, [2, 1]) == lagged(3)
    env = lag(inputs={"u": (0, 1), "gear": (0, 5), "boost": (0, 1), "gain": (0, 4)})()
    assert after(env, [7, 1.6, 0.4, 2]) == lagged(2 * (1 + 2))


def test_an_input_starts_within_its_range_or_at_the_value_given(lag):
    def start(ranges, drawn=None, **given):
        made = lag(inputs=ranges, outputs=["der(x)"], start_values=lambda self, rng: drawn)
        return made(**given).reset()[0][0]  # the sum of u, gear and gain

    assert start({"u": (-2, 2)}) == 1
    assert start({"u": (0.5, 4)}) == 1.5
    assert start({"u": (-3, -1), "gear": (2, 5), "gain": (4, 8)}) == -1 + 2 + 4
    assert start({"u": (0.5, 4)}, u=3) == start({"u": (0.5, 4)}, {"u": 3}) == 4
    assert start({"u": (0.5, 4)}, {"u": 3}, u=2) == 3
    tasks = qs.tasks(lag(inputs={"u": (0.5, 4)}, outputs=["der(x)"]), env_args={"u": 3}, horizon=2)
    assert (played(tasks, [{}], quota=1).obs[..., 0, :] == 4).all()


@pytest.mark.parametrize("version", [2])
def test_every_form_of_a_controller_gives_the_whole_numbers_that_the_plant_got(lag):
    ranges, got = {"u": (0, 1), "boost": (False, True), "gear": (-3, 3)}, []
    plant = lag(inputs=ranges, reward=lambda self, values: got.append(values) or 0.0)
    tasks = qs.tasks(plant, horizon=4)
    ppo = qs.PPO(hidden_sizes=(8,), num_envs=2, rollout_steps=4)
    qs.train(ppo, tasks, iterations=1, workers=0, out="run")

    # The last release did not store which actions are whole numbers. Resuming adds that.
    config = json.loads(Path("run/config.json").read_text())
    assert config["spec"]["action"].pop("whole") == [1, 2]
    Path("run/config.json").write_text(json.dumps(config))
    assert qs.load("run").controller().act([0.0]).shape == (3,)
    qs.resume("run", tasks, iterations=2)

    agent = qs.load("run")
    state = perturbed(agent.state, np.random.default_rng(0))
    agent._checkpoint = agent._checkpoint._replace(state=state)
    for file in ("out.c", "out.onnx"):
        agent.export(file)
    controller, program = agent.controller(deterministic=True), CController("out.c")
    session, env, gears = onnxruntime.InferenceSession("out.onnx"), plant(), set()
    env.reset()
    for obs in np.linspace(-3, 3, 30, dtype="f4")[:, None]:
        env.step(action := controller.act(obs))
        gears.add(got[-1]["gear"])
        for each in (action, program.step(obs)[1], session.run(None, {"observation": obs})[0]):
            assert each[0] == pytest.approx(got[-1]["u"], abs=1e-5)
            assert list(each[1:]) == [got[-1]["boost"], got[-1]["gear"]]
    assert len(gears) > 1 and any(0 < each["u"] < 1 for each in got[-30:])
    assert program.call("self_test") == 0
    header = Path("out.h").read_text()
    for line in ("[0]  0 to 1", "[1]  a whole number, 0 to 1", "[2]  a whole number, -3 to 3"):
        assert f"action{line}" in header


def test_a_subclass_ends_episodes_by_a_number_of_its_own(lag):
    ends = lag(limit=0.9, terminated=lambda self, values: values["x"] > self.limit)
    env = ends(limit=0.5)
    env.reset()
    assert [env.step([1])[2] for _ in range(2)] == [False, True]


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("fault", [DISCARD, ERROR])
def test_a_failed_step_raises_and_the_next_episode_is_sound(lag, fault, reuse):
    env = lag(reuse_instance=reuse)()
    with pytest.raises(RuntimeError, match=r"(?s)failed at time 2: .*residual 7") as failure:
        after(env, [1], options={"fault": fault})
    assert failure.type is RuntimeError
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([1])
    with pytest.raises(RuntimeError, match=r"while initialising with lag\.tau=13"):
        env.reset(options={"lag.tau": 13})
    assert after(env, [1]) == lagged(1)


def forbidden_calls(made):
    (binary,) = model.unpacked(made.fmu).glob("binaries/*/*")
    return ctypes.c_int.in_dll(ctypes.CDLL(binary), "forbidden_calls").value


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("options", [{"fault": FATAL}, {"lag.tau": 14}])
def test_after_a_fatal_status_no_instance_is_called(lag, options, reuse):
    made = lag(reuse_instance=reuse)
    failing, stepped, restarted, closed, dropped = (made() for _ in range(5))
    for env in (stepped, restarted, closed, dropped):
        env.reset()
    calls = [lambda: after(failing, [1], options=options), lambda: stepped.step([1])]
    for call in (*calls, restarted.reset, failing.reset, made().reset):
        with pytest.raises(qs.RunError, match=f"(?s){next(iter(options))}=.*FMI forbids"):
            call()
    closed.close()
    del env, dropped
    assert forbidden_calls(made) == 0


@pytest.mark.parametrize("version", [2])
def test_on_failure_end_charges_a_discarded_step_and_stops_at_a_fatal_one(lag):
    made = lag(reward=lambda self, values: -1.0)
    tasks = qs.tasks(made, vary={"fault": qs.choice(0, DISCARD)}, horizon=9, on_failure="end")
    rollout = played(tasks, [{"fault": DISCARD}], quota=1)
    assert rollout.valid.sum() == 3 and rollout.reward[rollout.valid].sum() == -9
    with pytest.raises(qs.RunError, match="FMI forbids"):
        played(tasks, [{"fault": FATAL}])
    assert forbidden_calls(made) == 0


def test_an_fmu_may_end_the_episode_and_its_log_is_not_printed(lag, capfd, recwarn):
    env = lag()(fault=ASKS_TO_END)
    env.reset()
    assert [env.step([1])[2] for _ in range(3)] == [False, False, True]
    assert capfd.readouterr() == ("", "")
    assert not [each for each in recwarn if each.category is qs.QuickstudyWarning]


@pytest.mark.parametrize(("fault", "text"), [(WARNING, "residual 7"), (SILENT_WARNING, "DoStep")])
def test_a_warning_is_shown_once_and_the_episode_goes_on(lag, fault, text):
    made = lag()
    with pytest.warns(qs.QuickstudyWarning, match=f"lag0.fmu warns: .*{text}") as shown:
        for _ in range(2):
            after(made(fault=fault), [1], steps=6)
    assert len(shown) == 1


@pytest.mark.parametrize(
    ("flaw", "reuse", "uses"),
    [("reset keeps state", False, 1), ("reset fails", True, 1), ("sound", True, 3)],
)
def test_episodes_are_alike_whatever_the_fmus_reset_does(lag, flaw, reuse, uses):
    env = lag({"sound": flaw}, outputs=["x", "uses"], reuse_instance=reuse)(gain=3)
    ends = np.array([after(env, [1]) for _ in range(3)])
    assert ends[:, 0] == lagged(3) and ends[-1, 1] == uses


def test_a_fixed_communication_step_is_kept(lag, version):
    fixed = lag({"sound": "fixed step", VARIABLE_STEP: ""}, outputs=["x", "calls"])
    assert list(after(fixed(), [1])) == [lagged(1), 12]
    with pytest.raises(qs.InputError, match=r"steps by 0\.25"):
        fixed(step_size=0.6)
    inner = lag({VARIABLE_STEP: f'{VARIABLE_STEP} fixedInternalStepSize="0.25"'})
    assert after(inner(step_size=30.1), [1]) == lagged(1, time=90.3)
    if version == 3:  # FMI 2 has no such attribute
        with pytest.raises(qs.InputError, match=r"steps by 0\.25"):
            inner(step_size=0.6)
    assert after(lag(step_size=None)(), [1]) == lagged(1, time=0.75)


def test_one_instance_in_a_process(lag):
    assert not lag()().one_per_process
    alone = lag(ALONE)
    first, second = alone(), alone(gain=2)
    assert first.one_per_process
    after(first, [1], steps=2)
    with pytest.raises(qs.InputError, match="one instance in a process"):
        second.reset()
    second.close()
    assert first.step([1])[0] == lagged(1)
    first.close()
    with pytest.raises(RuntimeError, match="residual"):
        after(second, [1], options={"fault": ERROR})
    assert [after(second, [1]) for _ in range(2)] == [lagged(2)] * 2
    del second  # never closed
    assert after(first, [1]) == lagged(1)


def test_model_exchange_meets_its_state_and_time_events(lag):
    ball = lag(model="ball", outputs=["height", "speed"], step_size=0.2)
    # Under a net gravity of 8 it lands at 0.5 s with a speed of 4, and keeps 0.8 of that.
    assert after(ball(), [2], steps=4) == pytest.approx([3.2 * 0.3 - 4 * 0.09, 0.8], abs=1e-4)
    kicked = [1 - 5 * 0.16 + 3 * 0.15, -4 + 3]
    assert after(ball(kick=3), [0], steps=2) == pytest.approx(kicked, abs=1e-4)
    assert ball().named_states() == ["height", "speed"]
    with pytest.raises(RuntimeError, match=r"failed at time 0.*Deriv"):
        after(ball(gravity=13), [0])


def test_an_fmu_takes_set_points(lag):
    env = lag(set_points={"x": (1, 3)}, reward=qs.FmuEnv.reward)()
    wanted = env.reset(seed=0)[0][1]
    obs, reward, *_ = env.step([1])
    assert env.observation_names[1] == "x_set_point" and reward == -abs(obs[0] - wanted) / 2


def test_an_fmu_is_fitted_from_a_state_that_its_log_does_not_start_in(tank):
    case = Case(tank, {"area": (0.3, 4), "leak": (0.01, 0.2)}, ("level",), 0.005)
    truth = {"area": 1.4, "leak": 0.08}
    log = saved({name: x[50:] for name, x in logged(case, truth, rows=250).items()})
    found = qs.fit(case.tasks(), log, workers=0)
    assert {key: x.value for key, x in found.keys.items()} == pytest.approx(truth, rel=0.02)
    assert found.explains and not found.missing


def test_an_fmu_that_cannot_run_says_why(lag, version):
    here = fmpy.platform if version == 2 else fmpy.platform_tuple
    binary = f"binaries/{here}/lag{fmpy.sharedLibraryExtension}"
    windows = {"binaries/win32/lag.dll": "", "sources/lag.c": ""}
    before = Path.cwd()
    for edits, files, message in [
        ({}, windows, f"no binary for this platform.*only for win32.*for {here}.*fmpy compile"),
        ({}, {binary: "text"}, "does not load here"),
        ({"<CoSimulation": "<Other"}, None, "scheduled execution only|Cannot read"),
        ({}, {"modelDescription.xml": FMI_1}, "an FMI 1 FMU"),
        ({"</ModelVariables>": ""}, None, "Cannot read the modelDescription.xml"),
        ({}, {"../../escaped": ""}, "outside its folder"),
        ({}, {"..\\escaped": ""}, "outside its folder"),
        ({}, {str(before / "escaped"): ""}, "outside its folder"),
    ]:
        with pytest.raises(qs.InputError, match=message):
            lag(edits, files)().reset()
    assert Path.cwd() == before and not list(before.rglob("escaped"))
    with pytest.raises(RuntimeError, match="licence"):
        lag({"sound": "unlicensed"})().reset()


@pytest.mark.parametrize("version", [2])
def test_a_file_that_is_no_fmu_says_so(lag, cache, monkeypatch):
    broken = lag()
    whole = broken.fmu.read_bytes()
    for content in (b"", whole[:-100], whole[:5000] + b"flipped" + whole[5007:]):
        broken.fmu.write_bytes(content)
        with pytest.raises(qs.InputError, match="damaged"):
            broken()
    zipfile.ZipFile(broken.fmu, "w").close()
    with pytest.raises(qs.InputError, match=r"no modelDescription\.xml"):
        broken()
    monkeypatch.setattr(model, "_MOST_BYTES", 1000)
    with pytest.raises(qs.InputError, match="unpacks to more than"):
        lag()()
    assert not [each for each in cache.iterdir() if each.is_dir()]
    broken.fmu.unlink()
    with pytest.raises(qs.InputError, match="There is no file"):
        broken()
    monkeypatch.setitem(sys.modules, "fmpy", None)
    with pytest.raises(qs.InputError, match=r'pip install "\.\[fmu\]"'):
        broken()


@pytest.mark.parametrize("version", [2])
def test_it_is_unpacked_once_and_only_our_own_leftovers_go(lag, cache):
    unused, recent = (model.unpacked(lag({"Lag": name}).fmu) for name in ("Old", "New"))
    theirs = [cache / name for name in ("boiler", "partial", "0" * 32, "quickstudy-notes")]
    for folder in theirs:
        shutil.copytree(unused, folder)
    (cache / "lock").write_text("mine")
    (cache / "quickstudy-partial" / "binaries").mkdir(parents=True)
    for folder in (unused, *theirs):
        os.utime(folder, (0, 0))
    made = lag()
    envs = [made(gain=gain) for gain in range(200)]
    for env in envs:
        env.reset()
    assert [env.step([1])[0][0] for env in envs] == lagged(np.arange(200), time=1)
    (folder,) = {each for each in cache.iterdir() if each.is_dir()} - {recent, *theirs}
    (folder / "mark").touch()
    assert model.unpacked(made.fmu) == folder != unused and (folder / "mark").exists()
    assert all((each / "modelDescription.xml").exists() for each in (recent, *theirs))
    assert (cache / "lock").read_text() == "mine"


@pytest.mark.parametrize("version", [2])
def test_no_binary_is_loaded_from_a_shared_cache(lag, cache):
    made = lag()
    (binary,) = model.unpacked(made.fmu).glob("binaries/*/*")
    binary.write_text("not the FMU's own")
    cache.chmod(0o777)
    with pytest.warns(qs.QuickstudyWarning, match="other users can write"):
        assert after(made(), [1]) == lagged(1)


def test_a_worker_needs_no_jax_nor_the_scripts_file_and_leaves_no_folder(tank):
    Path("class").write_bytes(cloudpickle.dumps(tank))
    Path("temp").mkdir()
    code = (
        "import os, pickle, sys; env = pickle.load(open('class', 'rb'))(level=2); "
        "print(env.reset()[0], 'jax' in sys.modules, flush=True); os.kill(os.getpid(), 9)"
    )
    environment = {**os.environ, "TMPDIR": str(Path("temp").absolute())}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert result.stdout == b"[2.] False\n", result.stderr
    assert not list(Path("temp").iterdir())


def test_only_the_class_names_the_fmu(tank):
    with pytest.raises(qs.InputError, match="no parameter 'fmu'"):
        tank(fmu="other.fmu")
    env = tank.__new__(tank)
    env.fmu = "other.fmu"
    with pytest.raises(qs.InputError, match="in the body of the class"):
        env.__init__()


def test_workers_train_alike_and_a_strangers_run_loads_nothing(example, cli, cache, monkeypatch):
    train = ("train rl2", Path(f"{example}:Tank"), "--vary area=uniform(0.5,2) --horizon 5")
    for workers in (0, 2):
        flags = f"--meta-batch-size 4 --iterations 1 --workers {workers} --out run{workers}"
        assert cli(*train, flags).status == 0
    here, there = (read_metrics(run)[0]["return"] for run in ("run0", "run2"))
    assert here == pytest.approx(there, rel=1e-4)

    shutil.copytree(example.parent, "run0/theirs")
    config = Path("run0/config.json")
    theirs = json.dumps(str(Path("run0/theirs").absolute()))[1:-1]
    config.write_text(config.read_text().replace(str(example.parent), theirs))
    monkeypatch.setenv("QUICKSTUDY_CACHE_DIR", "stranger")
    for command in ("eval run0", "resume run0 --iterations 2", "play run0 --video x.gif"):
        status, _, err = cli(command)
        assert status == 2 and "--trust" in err
    assert not Path("stranger/fmus").exists()
    assert cli("eval run0 --tasks 2 --episodes 1 --workers 0 --trust").status == 0
    assert Path("stranger/fmus").exists()

"""Taking over a plant: the guard's modes, and that Python, C and ONNX agree on them."""

import ctypes
import functools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from c_controller import STRICT, CController, compiled
from export_cases import CASES, Case, agent_of
from gymnasium import spaces
from helpers import REPOSITORY

import quickstudy as qs
from quickstudy.core.types import Names
from quickstudy.export.guard import MODES

pytestmark = pytest.mark.filterwarnings("ignore::quickstudy.QuickstudyWarning")

RATE, CEILING, SAFE = 0.3, 1.5, -0.5
SPECIFIED = {
    "track": "obs[0]=obs[1]",
    "limit": (f"action[0]<={CEILING}", "obs[2]<=4"),
    "max_rate": {"action[0]": RATE},
    "safe_action": f"action[0]={SAFE}",
}
NAN = np.full(3, np.nan)


def agent(**options):
    return agent_of(CASES["belief"]._replace(options={"buffer_size": 9, **options}))


class Python:
    def __init__(self, agent, folder):
        self.controller = agent.controller()

    def __call__(self, obs, fallback, enabled=True, applied=None):
        if applied is not None:
            self.controller.applied([applied])
        action, mode = self.controller.supervise(obs, [fallback], enabled)
        return action[0], mode


class C:
    def __init__(self, agent, folder):
        agent.export(folder / "out.c")
        self.program = CController(folder / "out.c", "-Ofast")

    def __call__(self, obs, fallback, enabled=True, applied=None):
        program, action = self.program, np.zeros(1, "f4")
        if applied is not None:
            program.call("applied", program.state, np.float32([applied]))
        given = np.float32(obs), ctypes.c_float(0), np.float32([fallback]), int(enabled)
        mode = program.call("supervise", program.state, *given, action)
        return action[0], MODES[mode]


class Onnx:
    def __init__(self, agent, folder):
        agent.export(folder / "out.onnx", supervised=True)
        self.session = onnxruntime.InferenceSession(folder / "out.onnx")
        inputs = self.session.get_inputs()
        self.feed = {x.name: np.zeros(x.shape, bool if "bool" in x.type else "f4") for x in inputs}

    def __call__(self, obs, fallback, enabled=True, applied=None):
        self.feed |= {"observation": np.float32(obs), "enabled": np.array(enabled)}
        self.feed |= {"fallback": np.float32([fallback]), "applied": np.float32([applied])}
        found = self.session.run(["action", "mode", "next_memory"], self.feed)
        self.feed["memory"] = found[2]
        return found[0][0], MODES[found[1]]


@pytest.fixture(params=[Python, C, Onnx])
def form(request):
    return functools.partial(request.param, folder=Path(tempfile.mkdtemp(dir=".")))


def troubles(count):
    """Steps with every kind of bad luck, in runs."""
    rng = np.random.default_rng(0)
    for kind in rng.permutation(np.arange(count // 7) % 12).repeat(7):
        obs = {0: NAN, 1: [0, 0, 5], 2: [3e38, -3e38, 0]}.get(kind, rng.normal(size=3))
        fallback = np.nan if rng.random() < 0.2 else rng.uniform(-9, 9)
        yield obs, fallback, kind != 3, rng.uniform(-1, 1) if kind == 4 else None


def test_all_three_agree_and_no_input_breaks_a_limit_on_the_action():
    forms = [each(agent(**SPECIFIED), Path()) for each in (Python, C, Onnx)]
    last, seen = None, set()
    for step in [*troubles(200), *[([0.1, 0.2, 0], 0, True, None)] * 200]:
        actions, modes = zip(*(each(*step) for each in forms), strict=True)
        np.testing.assert_allclose(actions, actions[0], atol=2e-3)
        assert len(set(modes)) == 1 and -2 <= min(actions) <= max(actions) <= CEILING
        last = last if step[3] is None else np.float32(step[3])
        assert last is None or np.abs(np.subtract(actions, last)).max() <= RATE
        last = np.array(actions)
        seen.add(modes[0])
    assert seen == set(MODES) - {"unfamiliar"}


def test_in_shadow_it_gives_the_fallback_and_then_takes_over_without_a_bump(form):
    step, obs = form(agent()), [0.5, -1, 2]
    for fallback in (0.3, -1.7, -2):
        assert step(obs, fallback, enabled=False) == (pytest.approx(fallback, abs=1e-6), "shadow")
    actions, modes = zip(*(step(obs, -2) for _ in range(60)), strict=True)
    assert set(modes) == {"learned"} and actions[-1] > -1
    assert 0 < actions[0] + 2 < 0.4  # its usual move here is about a twentieth of the range
    assert abs(step(obs, -2, enabled=False)[0] - actions[-1]) < 0.4


def test_it_falls_back_at_once_returns_by_itself_and_waits_longer_after_a_relapse(form):
    step, obs, waits = form(agent(limit="obs[2]<=4")), [0.5, -1, 2], []
    assert step(obs, 0)[1] == "learned"
    for bad, mode in ((NAN, "bad_input"), ([0, 0, 4.1], "limit"), (NAN, "bad_input")):
        assert step(bad, 0)[1] == mode
        waits.append(next(n for n in range(1, 99) if step(obs, 0)[1] != mode))
    assert waits == [10, 20, 40]


def test_with_no_usable_fallback_it_holds_and_then_moves_to_the_safe_action(form):
    step = form(agent(**SPECIFIED))
    assert step(NAN, np.nan) == (pytest.approx(SAFE), "bad_input")
    held = [step([0, 0, 0], 1.4, enabled=False) for _ in range(40)][-1][0]
    actions = [step(NAN, np.nan)[0] for _ in range(12)]
    expected = [held] * 4 + [max(held - n * RATE, SAFE) for n in range(1, 9)]
    assert held == pytest.approx(1.4) and actions == pytest.approx(expected, abs=1e-4)


def test_a_plain_step_gives_up_its_last_action_for_the_one_nearest_zero():
    agent_of(Case("ppo", action=spaces.Box(1, 3, (1,)))).export("out.c")
    program = CController("out.c")
    assert program.step(NAN) == (1, 1)
    last = program.step([0.5, -1, 2])[1]
    assert last > 1 and [program.step(NAN)[1] for _ in range(6)] == [last] * 4 + [1, 1]


def test_the_applied_action_is_what_the_estimator_takes_in():
    told, watching, untold = (agent().controller() for _ in range(3))
    for obs, action in zip(np.random.default_rng(0).normal(size=(6, 3)), [-2, 2] * 3, strict=True):
        told.act(obs)
        told.applied([action])
        watching.supervise(obs, [action], enabled=False)
        untold.act(obs)
    masses = [each.estimate()["mass"] for each in (told, watching, untold)]
    assert masses[0] == pytest.approx(masses[1], rel=1e-5) != masses[2]
    with pytest.raises(qs.InputError, match="An action is 1 number"):
        told.applied([1, 2])


def test_discrete_actions_fall_back_too():
    controller = agent_of(Case("ppo", action=spaces.Discrete(3, start=5))).controller()
    assert controller.supervise(NAN, 7) == (7, "bad_input")
    assert controller.supervise(NAN, 9) == (7, "bad_input")  # which is no legal action


def test_the_example_commissions_a_controller_whose_files_say_how_to_call_it():
    oven = agent_of(Case("belief", spaces.Box(250, 600, (2,)), spaces.Box(0, 1, (1,))))
    names = Names(("temperature", "set-point"), ("duty",), (("temperature", "K"),), 10.0)
    vars(oven.spec)["names"] = names
    oven.export("controller.c")
    header = Path("controller.h").read_text()
    assert "temperature  250 to 600 K" in header and "SAMPLE_SECONDS 10.0f" in header
    example = REPOSITORY / "examples/oven_main.c"
    compiled("cc", *STRICT, "-I.", example, "controller.c", "-lm", "-o", "main")
    lines = subprocess.check_output(["./main"], text=True).splitlines()
    changes = [(int(line[5:8]), line[10:20].strip()) for line in lines]
    assert changes[:4] == [(0, "shadow"), (100, "learned"), (260, "bad input"), (299, "learned")]

    oven.export("oven.onnx")
    about = onnxruntime.InferenceSession("oven.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(about["quickstudy"])["sample_seconds"] == 10

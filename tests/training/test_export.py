"""Exported files against `agent.controller`, in three runtimes and in a process without JAX."""

import functools
import io
import json
import operator
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from export_cases import CASES, agent_of, many_operations, own_controller, played
from helpers import REPOSITORY
from onnx.reference import ReferenceEvaluator

import quickstudy as qs
from quickstudy.cli.main import run
from quickstudy.core.errors import InputError
from quickstudy.export.model import build_model
from quickstudy.runs.exporting import wiring_of

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports that to its makers

SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"

DRIVER = """
import pickle, sys
from drive_onnx import OnnxController, main

results = {}
for name, steps in pickle.load(open("steps.pickle", "rb")).items():
    controller, results[name] = OnnxController(name + ".onnx"), []
    for observation, others, reward, done in steps:
        results[name].append(controller.act(observation, **others))
        controller.observe(reward, done)
pickle.dump(results, open("actions.pickle", "wb"))
sys.argv[1:] = ["rl2.onnx", "Pendulum-v1", "--env-args", '{"g": 3}', "--episodes", "4"]
main()
assert not {"jax", "quickstudy"} & sys.modules.keys()
"""


class Exported(NamedTuple):
    folder: Path
    steps: dict
    expected: dict
    found: dict
    printed: str


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, steps, expected = tmp_path_factory.mktemp("exported"), {}, {}
    for name, case in CASES.items():
        agent = agent_of(case)
        agent.save(folder / name)
        words = ["export", str(folder / name), f"{folder / name}.onnx", *case.flags.split()]
        assert run(words, io.StringIO()) == 0, name
        steps[name], expected[name] = played(case, agent)
    (folder / "steps.pickle").write_bytes(pickle.dumps(steps))
    source = f"import sys; sys.path.append({str(REPOSITORY / 'examples')!r})\n{DRIVER}"
    driven = subprocess.run(
        [sys.executable, "-Bc", source], cwd=folder, capture_output=True, text=True
    )
    assert driven.returncode == 0, driven.stderr
    found = pickle.loads((folder / "actions.pickle").read_bytes())
    return Exported(folder, steps, expected, found, driven.stdout)


@pytest.mark.parametrize("name", CASES)
def test_the_file_acts_as_the_controller_does(exported, name):
    case, expected, found = CASES[name], exported.expected[name], exported.found[name]
    onnx.checker.check_model(exported.folder / f"{name}.onnx", full_check=True)
    assert len(set(map(str, expected))) > 1, "a constant action would prove little"
    legal = (
        dict(zip(("ann", "bob"), case.action, strict=True)) if case.team else {"bob": case.action}
    )
    for wanted, got in zip(expected, found, strict=True):
        if case.team != "centralized":
            wanted, got = {"bob": wanted}, {"bob": got}
        for agent, action in wanted.items():
            assert got[agent] in legal[agent] and got[agent].dtype == legal[agent].dtype
            np.testing.assert_allclose(got[agent], action, rtol=0, atol=1e-4)


COMMON = {
    *("Abs", "Add", "And", "ArgMax", "Cast", "Concat", "Conv", "Div", "Equal", "Exp", "Expand"),
    *("Gather", "Greater", "GreaterOrEqual", "Less", "Log", "MatMul", "Max", "Min", "Mul", "Neg"),
    *("Not", "Or", "ReduceMax", "ReduceMin", "ReduceSum", "Reshape", "Round", "Sigmoid", "Slice"),
    *("Sign", "Sqrt", "Sub", "Tanh", "Transpose", "Unsqueeze", "Where"),
}


def runtimes(path):
    """Each takes inputs by name, and gives the outputs in order."""
    import openvino

    session, reference = onnxruntime.InferenceSession(path), ReferenceEvaluator(str(path))
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def by_reference(feed):
        with np.errstate(all="ignore"):
            return reference.run(None, feed)

    return {
        "ONNX Runtime": lambda feed: session.run(None, feed),
        "the reference": by_reference,
        "OpenVINO": lambda feed: list(compiled(feed).to_tuple()),
    }


def feeds(path, steps):
    """Each step's inputs, with the memory that ONNX Runtime had then."""
    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["quickstudy"])
    memory = np.zeros(about["inputs"].get("memory", {"shape": 0})["shape"])
    values = {"memory": memory, "reward": 0, "first": True}
    for obs, others, reward, done in steps:
        values |= {"observation": obs, **others}
        feed = {
            name: np.array(functools.reduce(operator.getitem, port["path"], values), port["dtype"])
            for name, port in about["inputs"].items()
        }
        yield feed
        found = dict(zip(about["outputs"], session.run(None, feed), strict=True))
        values |= {"memory": found.get("next_memory"), "reward": reward, "first": done}


def assert_close(found, expected, where):
    for got, wanted in zip(found, expected, strict=True):
        assert np.shape(got) == np.shape(wanted), where
        np.testing.assert_allclose(np.float64(got), wanted, rtol=1e-4, atol=1e-4, err_msg=where)


@pytest.mark.parametrize("name", CASES)
def test_every_runtime_gives_the_same_alone_and_in_a_fleet(exported, cli, name):
    path = exported.folder / f"{name}.onnx"
    assert {node.op_type for node in onnx.load(path).graph.node} <= COMMON
    given, each = list(feeds(path, exported.steps[name])), runtimes(path)
    for key in given[0]:
        if given[0][key].dtype == np.float32:
            spoilt = given[3][key].copy()
            spoilt.flat[0] = np.nan
            given.append(given[3] | {key: spoilt})
    expected = [each["ONNX Runtime"](feed) for feed in given]
    for runtime, run_on in each.items():
        for feed, wanted in zip(given, expected, strict=True):
            # A memory that is no number gives an estimate that is none.
            count = None if np.isfinite(feed.get("memory", 0)).all() else 1
            assert_close(run_on(feed)[:count], wanted[:count], runtime)

    flags = CASES[name].flags
    assert cli("export", exported.folder / name, "fleet.onnx --batch", flags).status == 0
    onnx.checker.check_model("fleet.onnx", full_check=True)
    for runtime, run_on in runtimes("fleet.onnx").items():
        for size in (1, 9):
            stacked = {key: np.stack([feed[key] for feed in given[:size]]) for key in given[0]}
            assert_close(
                run_on(stacked), map(np.stack, zip(*expected[:size], strict=True)), runtime
            )


@pytest.mark.parametrize("name", ["maml sampled", "ppo, recurrent", "rl2 adapted", "belief"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_input_reaches_neither_memory_nor_action(exported, name, bad):
    path = exported.folder / f"{name}.onnx"
    session, last = onnxruntime.InferenceSession(path), 0  # the safe action
    names = [each.name for each in session.get_outputs()]
    for feed in list(feeds(path, exported.steps[name]))[:4]:
        for key in feed.keys() & {"observation", "reward", "noise"}:
            spoilt = feed[key].copy()
            spoilt.flat[-1] = bad
            found = dict(zip(names, session.run(None, feed | {key: spoilt}), strict=True))
            assert not found["ok"] and found["action"] == last
            if "memory" in feed:  # the next good step is as if this one had not been
                after = session.run(["action"], feed | {"memory": found["next_memory"]})
                assert after == session.run(["action"], feed)
        action, ok = session.run(["action", "ok"], feed)
        last = action if "memory" in feed else 0
        assert ok and action != 0


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("promp, Discrete both ways", {"observation": np.array(2)}),
        ("ppo, MultiDiscrete, masks", {"action_mask": np.arange(6) < 2}),
        ("a2c, a mask in the observation", {"observation.action_mask": np.zeros(3, "f4")}),
    ],
)
def test_a_discrete_input_with_no_legal_value_is_not_ok(exported, name, bad):
    path = exported.folder / f"{name}.onnx"
    session, feed = onnxruntime.InferenceSession(path), next(feeds(path, exported.steps[name]))
    assert [session.run(["ok"], x)[0] for x in (feed, feed | bad)] == [True, False]


def test_the_file_estimates_as_the_controller_does(exported):
    controller, path = qs.load(exported.folder / "belief").controller(), "python.onnx"
    assert "mass, place[0], place[1], wiring=right" in qs.load(exported.folder / "belief").export(
        path
    )
    session, steps = onnxruntime.InferenceSession(path), exported.steps["belief"]
    for feed, (obs, _, reward, done) in zip(feeds(path, steps), steps, strict=True):
        controller.act(obs)
        controller.observe(reward, done)
        mass, place, wiring = controller.estimate().values()
        shares = np.array(list(wiring.values()))
        mean = [mass[0], *place[0], *shares]
        std = [mass[1], *place[1], *np.sqrt(shares * (1 - shares))]
        found = session.run(["estimate", "estimate_std", "unfamiliar"], feed)
        assert_close(found, (mean, std, controller.unfamiliar), "estimate")


def test_the_example_drives_an_environment_from_the_file_alone(exported):
    controller = qs.load(exported.folder / "rl2").controller(deterministic=True)
    env, returns = gym.make("Pendulum-v1", g=3), np.zeros(4)
    for episode in range(4):
        obs, _ = env.reset(seed=episode)
        for step in range(5):
            obs, reward, *_ = env.step(controller.act(obs))
            controller.observe(reward, step == 4)
            returns[episode] += reward
    printed = [float(line.split()[-1]) for line in exported.printed.splitlines()]
    np.testing.assert_allclose(printed, returns, atol=0.01)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("maml", "observation"),
        ("maml sampled", "observation noise"),
        ("ppo, recurrent", "observation first memory"),
        ("rl2", "observation reward first memory"),
        ("skills", "observation first memory"),
        ("decentralized", "observation action_mask"),
        ("centralized, continuous", "observation.ann present.ann observation.bob present.bob"),
    ],
)
def test_a_file_has_only_the_inputs_that_it_needs(exported, name, inputs):
    model = onnx.load(exported.folder / f"{name}.onnx")
    assert [each.name for each in model.graph.input] == inputs.split()
    assert list(json.loads(model.metadata_props[0].value)["inputs"]) == inputs.split()


def test_the_memory_holds_the_actors_and_the_last_action(exported):
    """A flag; twice the GRU's 4, the observation's 3, an action, a reward and two integers; and
    the guard's action, two flags and a count."""
    inputs = onnxruntime.InferenceSession(exported.folder / "rl2.onnx").get_inputs()
    assert inputs[-1].shape == [1 + 2 * (4 + 3 + 1 + 1 + 2 * 2) + 4]


def test_a_file_of_all_skills_draws_each_as_often(exported, cli):
    assert "--skill, from 0 to 3" in cli("export", exported.folder / "skills", "all.onnx").err
    session, rng = onnxruntime.InferenceSession("all.onnx"), np.random.default_rng(0)
    feed = {each.name: np.zeros(each.shape, "f4") for each in session.get_inputs()}
    feed["first"] = np.array(True)
    assert feed["noise"].shape == (1,)
    actions = [
        session.run(["action"], feed | {"noise": rng.random(feed["noise"].shape, "f4")})[0]
        for _ in range(800)
    ]
    counts = np.unique(actions, return_counts=True)[1]
    assert len(counts) == 4 and counts.min() > 160


@pytest.mark.parametrize(("sample", "warns"), [("trained", 1), ("adapted", 0), ("rl2", 0)])
def test_a_run_that_must_adapt_first_is_warned_of(cli, sample, warns):
    result = cli("export", SAMPLES / sample, "out.onnx")
    assert result.status == 0 and result.err.count("quickstudy adapt") == warns


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("maml", "", "Name a run and a file"),
        ("maml", "out.txt", "must end in .onnx or .c"),
        ("maml", "out.onnx --max-kilobytes 9", "ends in .c"),
        ("maml", "out.c --batch", "is for ONNX"),
        ("maml", "out.c --max-kilobytes 0", "above 0"),
        ("maml", "out.c --max-kilobytes 9 --sample", "draws no actions"),
        ("maml", 'a"b.c', "plainer name"),
        ("maml", "old.c", "old.h exists"),
        ("td3, an image", "out.c", "td3 run sees images"),
        ("decentralized", "out.c", "ppo run controls a team"),
        ("maml", "old.onnx", "never overwritten"),
        ("maml", "nowhere/out.onnx", "There is no folder"),
        ("maml", "out.onnx --action-mask", "continuous"),
        ("maml", "out.onnx --skill 0", "no skills"),
        ("maml", "out.onnx --agent ann", "takes no --agent"),
        ("ddpg", "out.onnx --sample", "draws no actions"),
        ("skills", "out.onnx --skill 4", "at most 3"),
        ("concurrent", "out.onnx", "--agent NAME. They are: ann, bob"),
        ("concurrent", "out.onnx --agent bobb", "Did you mean bob"),
        ("centralized", "out.onnx --agent bob", "takes no --agent"),
    ],
)
def test_refusals(exported, cli, name, words, message):
    for old in ("old.onnx", "old.h"):
        Path(old).write_text("mine")
    result = cli("export", exported.folder / name, words)
    assert result.status == 2 and message in result.err
    assert [x.read_text() for x in Path().iterdir()] == ["mine", "mine"]


def test_a_missing_extra_gives_the_install_line(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "quickstudy.export.model")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("export", SAMPLES / "rl2", "out.onnx")
    assert result.status == 2 and 'pip install ".[onnx]"' in result.err


def test_an_agent_exports_in_the_process_that_trained_it_on_a_compiled_family():
    algorithm = qs.PPO(hidden_sizes=(4,), num_envs=2, rollout_steps=4)
    agent = qs.train(algorithm, qs.tasks("bandit"), iterations=1)
    agent.export("out.onnx")
    obs = np.zeros(agent.spec.observation.shape, "f4")
    found = onnxruntime.InferenceSession("out.onnx").run(["action"], {"observation": obs})
    assert found == [agent.controller(True).act(obs)]


def test_a_users_own_actor_is_translated():
    memory = (np.int32(-(2**30) - 1), np.zeros(6, bool))  # float32 would round it
    shapes = jax.eval_shape(many_operations, memory, np.zeros(6, "f4"), None)[0]
    controller = own_controller(many_operations, memory, sum(x.size for x in shapes))
    model = build_model(wiring_of(controller, None, False), {})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    packed = np.zeros(session.get_inputs()[-1].shape, "f4")
    for obs in np.random.default_rng(0).normal(size=(30, 6)).astype("f4"):
        action, packed, _ = session.run(None, {"observation": obs, "memory": packed})
        np.testing.assert_allclose(action, controller.act(obs), atol=1e-4)

    fleet = build_model(wiring_of(controller, None, False), {}, batch=True).SerializeToString()
    rows = np.random.default_rng(1).normal(size=(5, 6)).astype("f4")
    feed = {"observation": rows, "memory": np.tile(packed, (5, 1))}
    alone = [session.run(None, {"observation": obs, "memory": packed})[0] for obs in rows]
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(fleet).run(None, feed)[0], alone, atol=1e-5
    )


@pytest.mark.parametrize(
    ("compute", "memory", "message"),
    [
        (lambda x, key: jnp.sort(x)[0], None, "ONNX here: sort"),
        (lambda x, key: x[0] + jax.random.gamma(key, 2.0), None, "ONNX here: .*(gamma|while|scan)"),
        (lambda x, key: x[0], np.zeros(2, np.uint32), "its memory holds uint32"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(compute, memory, message):
    controller = own_controller(lambda memory, *given: ([compute(*given)], memory), memory)
    with pytest.raises(InputError, match=message):
        build_model(wiring_of(controller, None, False), {})

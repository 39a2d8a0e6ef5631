"""Bad input gets one message, exit status 2, and leaves nothing behind."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY, assert_same
from hypothesis import given
from hypothesis import strategies as st

import quickstudy as qs

SAMPLE = REPOSITORY / "tests" / "samples" / "format-1" / "trained"
PENDULUM = "train maml Pendulum-v1 --workers 0"


def assert_refused(result, words):
    assert (result.status, result.out) == (2, ""), result.err
    assert words in result.err and "Traceback" not in result.err
    assert result.err.count("error: ") == 1


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("trian", "Did you mean train"),
        ("train", "Name an algorithm"),
        ("train maml", "Name an algorithm and an environment"),
        ("train mamml navigation", "Did you mean maml"),
        ("train maml navigaton", "Did you mean navigation"),
        ("train maml pendulum-v1", "Did you mean Pendulum-v1"),
        ("train maml navigation extra", "Unexpected 'extra'"),
        ("train maml navigation --iner-lr 1", "Did you mean --inner-lr"),
        ("train reptile navigation --max-kl 0.1", "reptile has no option --max-kl"),
        ("train reptile navigation --inner-steps 1", "at least 2"),
        ("train maml navigation --inner-lr fast", "--inner-lr must be a number"),
        ("train maml navigation --inner-lr nan", "finite"),
        ("train maml navigation --hidden-sizes 64,64", "--hidden-sizes"),
        ("train maml navigation --activation gelu", "tanh, relu"),
        ("train maml navigation --iterations 0", "at least 1"),
        ("train maml navigation --iterations 1 --minutes 1", "only one"),
        ("train maml navigation --seed -1", "--seed"),
        ("train maml navigation --workers -1", "--workers"),
        ("train maml navigation --horizon 0", "--horizon"),
        ("train maml navigation --meta-batch-size 100000 --fast-batch-size 100000", "memory"),
        ("train maml navigation --hidden-sizes 1000000 1000000", "memory"),
        ("train maml navigation --env-arg action=clip", "Did you mean actions"),
        ("train maml navigation --env-arg actions=squash", "one of scale, clip"),
        ("train maml bandit --env-arg arms=0", "arms"),
        ("train maml navigation --config absent.toml", "no file"),
        ("train maml navigation --config typo.toml", "Did you mean --inner-lr"),
        ("train maml navigation --config broken.toml", "not TOML"),
        ("train maml navigation --config empty.toml", "is empty"),
        ("train maml navigation --config quoted.toml", "--inner-lr must be a number"),
        ("train maml navigation --out sim.py", "is a file"),
        ("train maml navigation --out sim.py/run", "Cannot write"),
        ("train maml CartPole-v1", "--vary"),
        ("train ppo CartPole-v1 --inner-lr 1", "ppo has no option --inner-lr"),
        ("train ppo CartPole-v1 --min-std 0.5", "discrete actions, so it takes no --min-std"),
        ("compare maml bandit --steps 1 --set maml.initial-std=2", "takes no --initial-std"),
        ("train skills rover --validate-every 2", "takes no --validate-every"),
        ("train ppo CartPole-v1 --memory-size 8", "needs --recurrent"),
        ("train trpo CartPole-v1 --critic-optimizer lbfgs --learning-rate 1", "L-BFGS has none"),
        ("train a2c CartPole-v1 --asynchronous --updates 1", "--updates of at least 2"),
        ("train rl2 navigation --trial-episodes 1", "at least 2"),
        ("train rl2 navigation --memory-size 1e7", "GiB"),
        ("train ppo navigation --rollout-steps 1e12", "GiB"),
        ("train tesp navigation --buffer-size 1e9", "GiB"),
        (f"{PENDULUM} --vary g", "KEY=VALUE"),
        (f"{PENDULUM} --vary g=5", "not a distribution"),
        (f"{PENDULUM} --vary gravity=uniform(1,2)", "neither"),
        (f"{PENDULUM} --vary g=uniform(1,2) --vary g=uniform(2,3)", "twice"),
        (f"{PENDULUM} --vary g=uniform(1,2) --env-arg g=3", "both fixed"),
        (f"{PENDULUM} --env-arg mass=3", "neither a constructor argument nor"),
        ("check", "Name an environment"),
        ("check absent.py:Crane", "no file"),
        ("check sim.py", "sim.py:MyEnv"),
        ("check sim.py:Crain", "Did you mean Crane"),
        ("check sim.py:Crane", "--env-arg payload="),
        ("check sim.py:Crane --env-arg payload=1", "not an environment"),
        ("check absent_module:Crane", "no module 'absent_module'"),
        ("check syntax.py:Crane", "line 1"),
        ("train sim.py:Crane navigation", "not an algorithm"),
        ("eval", "Name a run folder"),
        ("eval absent", "not a folder"),
        ("eval .", "no config.json"),
        ("eval run --split ood", "--vary-ood"),
        ("eval run --checkpoint 7", "best, last"),
        ("eval run --tasks 0", "--tasks"),
        ("eval run --episodes 10000000000", "memory"),
        ("resume run --inner-lr 1", "no option --inner-lr"),
        ("adapt run", "--out"),
        ("adapt run --out run", "never overwritten"),
        ("adapt run --out runs/a --stages 0", "--stages"),
        ("adapt run --out runs/a --task goal=1", "shape (2,)"),
    ],
)
def test_bad_command(cli, command, words):
    Path("sim.py").write_text("class Crane:\n    def __init__(self, payload): pass")
    Path("syntax.py").write_text("class Crane(:")
    Path("typo.toml").write_text("inner-rl = 1")
    Path("broken.toml").write_text("inner-lr: 1")
    Path("empty.toml").touch()
    Path("quoted.toml").write_text('inner-lr = "0.5"')
    shutil.copytree(SAMPLE, "run")
    assert_refused(cli(command), words)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda c: c.update(format_version=99), "Upgrade"),
        (lambda c: c.update(format_version="one"), "damaged"),
        (lambda c: c.pop("spec"), "lacks 'spec'"),
        (lambda c: c.update(environment=3), "damaged"),
        (lambda c: c["environment"].update(env=3), "damaged"),
        (lambda c: c["options"].update(hidden_sizes=[9]), "does not fit"),
        (lambda c: c["options"].update(hidden_sizes=[10**7, 10**7]), "memory"),
        (lambda c: c["options"].update(gamma="high"), "--gamma"),
    ],
)
@pytest.mark.parametrize("command", ["eval run", "resume run --iterations 9"])
def test_damaged_or_newer_config(cli, command, edit, words):
    shutil.copytree(SAMPLE, "run")
    config = json.loads(Path("run/config.json").read_text())
    edit(config)
    Path("run/config.json").write_text(json.dumps(config))
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"}
    assert_refused(cli(command), words)
    assert before == {path: path.read_bytes() for path in before}


@given(
    st.sampled_from(["config.json", "checkpoints/best.safetensors"]),
    st.floats(0, 0.99),
    st.booleans(),
)
def test_a_cut_or_altered_file_is_refused_or_harmless(file, where, cut):
    shutil.copytree(SAMPLE, "run", dirs_exist_ok=True)
    content = bytearray(Path("run", file).read_bytes())
    position = int(where * len(content))
    content[position] ^= 0x10
    Path("run", file).write_bytes(content[:position] if cut else content)
    try:
        agent = qs.load("run")
    except qs.InputError:
        return
    assert not cut
    assert_same(agent.state.policy.network.weights, qs.load(SAMPLE).state.policy.network.weights)

import json
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import GOALS, SMALL, SMALL_FLAGS, assert_same, read_metrics, simulator
from simulators import Line

import quickstudy as qs
from quickstudy.learning.registry import algorithm_class, make_algorithm
from quickstudy.methods.presets import PRESETS
from quickstudy.plants.names import FAMILIES

QUICK = f"{SMALL_FLAGS} --iterations 1"
LINE = (simulator("Line"), f"{GOALS} --workers 0")


def config(run):
    return json.loads(Path(run, "config.json").read_text())


def test_train_eval_adapt_resume(cli):
    trained = cli("train maml", *LINE, QUICK, "--vary-ood goal=uniform(2,3) --out run --json").json
    assert (trained["algorithm"], trained["split"], trained["held_out"]) == ("maml", "test", True)
    assert [stage["stage"] for stage in trained["curve"]] == [0, 1]
    fields = {"stage", "env_steps", "return", "success", "discounted_return", "agents", "worst"}
    assert set(trained["curve"][0]) == fields | {
        "tripped",
        "truncated_early",
        "limits",
        "limit_bounds",
    }
    assert set(trained["curve"][0]["return"]) == {"mean", "low", "high", "std", "min", "max"}
    assert cli(f"eval run --json --tasks {trained['tasks']}").json["curve"] == trained["curve"]

    far = cli("eval run --split ood --stages 3 --tasks 8 --json").json
    assert len(far["curve"]) == 4
    assert far["curve"][0]["return"]["high"] < trained["curve"][0]["return"]["low"]

    assert cli("adapt run --task goal=50 gain=0 --stages 2 --out far").status == 0
    (stage,) = cli("eval far --json").json["curve"]
    assert stage["return"]["mean"] == pytest.approx(-400, abs=1) and stage["env_steps"] == 80

    (near,) = cli("eval far --env-arg goal=1 --json").json["curve"]
    assert near["return"]["mean"] == pytest.approx(-8, abs=1)
    assert cli("eval far --vary goal=uniform(0,1) --tasks 4 --json").json["split"] == "test"

    assert "Budgets are totals" in cli("resume run").err
    assert cli("resume run --iterations 3").status == 0
    assert [line["iteration"] for line in read_metrics("run")] == [1, 2, 3]
    assert "adapted run" in cli("resume far").err


def test_a_compiled_run_adapts_to_a_named_or_a_drawn_task(cli):
    assert cli("train maml navigation --out run", QUICK).status == 0
    assert cli("adapt run --task goal=[30,40] --out far").status == 0
    assert cli("eval far --json").json["curve"][0]["return"]["mean"] < -4000
    assert "goal=[" in cli("adapt run --out drawn").out
    assert cli("eval drawn --json").json["held_out"] is False
    assert "Did you mean goal" in cli("adapt run --task gaol=[1,1] --out other").err


@pytest.mark.parametrize("name", ["OwnTasks", "OldGym"])
def test_an_environment_with_its_own_tasks_needs_no_flag(cli, name):
    result = cli("train reptile", simulator(name), QUICK, "--workers 2 --json")
    assert result.json["held_out"] and "warning" not in result.err


def test_flag_beats_config_beats_preset_beats_default(cli):
    preset = next(
        p
        for p in PRESETS
        if (p.algorithm, p.env, p.env_args) == ("maml", "navigation", {"actions": "scale"})
    )
    Path("c.toml").write_text("inner-lr = 0.123\nmax_kl = 0.2\nminutes = 5\nseed = 3")
    assert cli("train maml navigation --config c.toml --max-kl 0.3 --out run", QUICK).status == 0
    options = config("run")["options"]
    assert (options["max_kl"], options["inner_lr"], config("run")["run"]["seed"]) == (0.3, 0.123, 3)
    assert options["gae_lambda"] == preset.settings["gae_lambda"] != qs.MAML().gae_lambda
    assert options["cg_steps"] == qs.MAML().cg_steps
    assert config("run")["budget"] == {"iterations": 1, "steps": None, "minutes": None}


def test_a_runs_config_repeats_it(cli):
    cli("train meta-sgd", *LINE, QUICK, "--seed 4 --env-arg offset=2 --out run")
    assert cli("train --config run/config.json --out again").status == 0
    assert_same(qs.load("again").state, qs.load("run").state)


TOML = """\
algorithm = "maml"
env = "Pendulum-v1"
horizon = 4
workers = 0
iterations = 1
hidden-sizes = [8]
[vary]
g = "uniform(2,14)"
"""


@pytest.mark.parametrize(
    "content",
    [TOML.encode("utf-8-sig"), TOML.encode("utf-16"), TOML.replace("\n", "\r\n").encode()],
    ids=["byte-order mark", "utf-16", "crlf"],
)
def test_config_files_as_editors_save_them(cli, content):
    Path("c.toml").write_bytes(content)
    assert cli("train --config c.toml --out run").status == 0
    assert config("run")["environment"]["vary"] == {"g": "uniform(2,14)"}
    assert config("run")["options"]["hidden_sizes"] == [8]


def test_the_default_folder_names_the_slurm_job(cli, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "987654321")
    run = Path(cli("train maml", *LINE, QUICK, "--json").json["run"])
    assert run.parent == Path("runs") and "987654321" in run.name and (run / "config.json").exists()


WITHOUT_A_GOAL = """
from simulators import Line

class Still:
    observation_space, action_space = Line.observation_space, Line.action_space

    def reset(self, seed=None):
        return [0.0], {}

    def step(self, action):
        return [0.0], 0.0, False, False, {}
"""


def test_a_run_from_python_or_a_moved_file_takes_env(cli):
    tasks = qs.tasks(lambda goal=0: Line(goal), vary={"goal": qs.uniform(-1, 1)})
    qs.train(qs.MAML(**SMALL), tasks, iterations=1, out="run", workers=0)
    assert "--env" in cli("eval run").err
    assert cli("eval run --tasks 4 --json --env", simulator("Line")).json["tasks"] == 4
    assert cli("resume run --iterations 2 --env", simulator("Line")).status == 0
    assert cli("eval run --tasks 4").status == 0
    Path("still.py").write_text(WITHOUT_A_GOAL)
    other = cli("eval run --episodes 4 --env still.py:Still")
    assert other.status == 0 and "left out" in other.err
    assert "same spaces" in cli("eval run --env Pendulum-v1").err


def test_train_warns_about_a_key_without_effect(cli):
    result = cli("train maml", *LINE, "--vary unused=uniform(0,1)", QUICK)
    assert result.status == 0 and "warning: Tasks do not differ in unused" in result.err


def test_check(cli):
    fit = cli("check", *LINE, "--json").json
    topics = ["spaces", "seeding", "episodes", "tasks", "speed", "algorithms"]
    assert [finding["topic"] for finding in fit["findings"]] == topics
    assert fit["fit"] and fit["steps_per_second"] > 0 and "maml" in fit["algorithms"]
    assert cli("check bandit --json").json["fit"]

    single = cli("check CartPole-v1 --json").json
    assert single["fit"] and single["algorithms"][:6] == ["ppo", "trpo", "a2c", "dqn", "bc", "mcpo"]
    assert "masscart" in cli("check CartPole-v1 --vary masscart=uniform(1,2)").out
    broken = cli("check", simulator("Faulty"))
    assert broken.status == 1 and "the gearbox broke" in broken.err


def test_list_shows_presets_that_are_valid(cli):
    listed = cli("list --json").json
    assert {"maml", "rl2", "ppo"} < {each["name"] for each in listed["algorithms"]}
    assert "--no-normalize-observations" in cli("list").out
    for preset in listed["presets"]:
        options = {
            k: v
            for k, v in preset["settings"].items()
            if not k.startswith(("iter", "steps", "valid"))
        }
        algorithm = make_algorithm(algorithm_class(preset["algorithm"]), options)
        assert preset["env"] in (*FAMILIES, *gym.registry) or preset["env"].endswith("*")
        family = "bit-flip" if preset["algorithm"] == "dqn" else "navigation"
        if preset["algorithm"] != "manager":  # its plan needs trained skills
            assert algorithm.plan(qs.tasks(family).spec).tasks


@pytest.mark.parametrize(
    "command", ["train", "train reptile", "resume", "eval", "adapt", "check", "list"]
)
def test_help(cli, command):
    result = cli(command, "--help")
    assert result.status == 0 and result.out.startswith(f"usage: quickstudy {command.split()[0]}")
    assert ("--anneal-iterations" in result.out) == ("reptile" in command)


def test_the_help_of_study_leaves_out_the_flags_that_it_refuses(cli):
    text = cli("study --help").out
    refused = ("--reveal-task", "--ray", "--device", "--multi-agent", "--discount-rate")
    assert "--vary" in text and not [flag for flag in refused if flag in text]
    assert "--reveal-task" not in cli("study --reveal-tsk").err


def test_tesp_takes_the_flags_of_its_pytorch_port(cli):
    ported = {
        "eta": ("embedding_penalty", 0.5),
        "tau": ("gae_lambda", 0.6),
        "meta-lr": ("inner_lr", 0.07),
        "lr-ppo": ("learning_rate", 0.008),
        "te-hidden-size": ("encoder_size", 8),
        "te-output-size": ("embedding_size", 2),
        "buffer-size": ("buffer_size", 4),
        "fast-update-time": ("inner_steps", 1),
        "ppo-update-time": ("outer_steps", 3),
    }
    flags = " ".join(f"--{alias} {value}" for alias, (_, value) in ported.items())
    Path("port.toml").write_text("clip-param = 0.9")
    rest = "--meta-update-time 2 --num-workers 0 --output-folder run --config port.toml"
    assert cli("train tesp", simulator("Line"), GOALS, SMALL_FLAGS, flags, rest).status == 0
    config = json.loads(Path("run/config.json").read_text())
    assert config["options"].items() >= {*ported.values(), ("clip_range", 0.9)}
    assert (config["budget"]["iterations"], config["layout"]["workers"]) == (2, 0)

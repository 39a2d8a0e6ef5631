import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import GOALS, read_metrics, simulator
from scipy import stats

import quickstudy as qs
from quickstudy.cli import compare_command
from quickstudy.runs import loop
from quickstudy.runs.storage.folder import RunFolder

LINE = (simulator("Line"), f"{GOALS} --workers 0 --tasks 32 --episodes 2")
SETTINGS = (
    "--set rl2.trial-episodes=3 --set rl2.meta-batch-size=32 --set rl2.memory-size=16 "
    "--set rl2.hidden-sizes=16 --set ppo.hidden-sizes=[8] --set ppo.num-envs=32 "
    "--set ppo.rollout-steps=8 --set ppo.learning-rate=0.01"
)


def test_a_meta_learner_is_set_beside_the_three_controls(cli):
    command = ("compare rl2", *LINE, SETTINGS, "--steps 40000 --out out")
    result = cli(*command, "--json").json
    rl2, control, oracle, random = result["methods"]
    roles = [each["role"] for each in result["methods"]]
    assert roles == ["method", "non-adapting", "oracle", "random"] and result["held_out"]
    assert [stage["env_steps"] for stage in rl2["curve"]] == [0, 8, 16]
    assert all(40000 <= each["trained_steps"] < 41000 for each in (rl2, control, oracle))
    last = [each["curve"][-1]["return"] for each in (oracle, rl2, control, random)]
    assert (np.diff([each["mean"] for each in last]) < 0).all() and last[3]["std"] > 0

    by_seed = [curve[-1] for curve in rl2["returns_by_seed"]]
    interval = stats.t.interval(0.95, 2, np.mean(by_seed), stats.sem(by_seed))
    assert (last[1]["low"], last[1]["high"]) == pytest.approx(interval)
    theirs = [curve[-1] for curve in control["returns_by_seed"]]
    welch = stats.ttest_ind(by_seed, theirs, equal_var=False).confidence_interval()
    assert (rl2["versus"]["ppo"]["low"], rl2["versus"]["ppo"]["high"]) == pytest.approx(welch)
    assert rl2["adapts"] and control["adapts"] is None and "rl2" in control["versus"]
    assert qs.load("out/ppo/seed-0").algorithm.anneal_iterations == 157  # of 256 steps

    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [row["method"] for row in rows] == ["rl2"] * 3 + ["ppo", "oracle", "random"]
    assert float(rows[2]["return_low"]) == last[1]["low"]
    assert json.loads(Path("out/comparison.json").read_text())["methods"] == result["methods"]
    again = cli(*command)
    assert (
        "fixed controller" not in again.out
        and "rl2 is clearly above ppo" in again.out
        and "Training" not in again.err
    )


def test_it_goes_on_after_an_interruption(cli, monkeypatch):
    command = ("compare rl2", *LINE, SETTINGS, "--steps 3000 --seeds 2 --no-oracle --json")
    whole = cli(*command, "--out whole").json
    iterate = loop.TrainingLoop._iterate

    def interrupted(self):
        if self._config.run.seed == 1 and self.last.progress.iteration == 2:
            raise KeyboardInterrupt
        return iterate(self)

    with monkeypatch.context() as patch:
        patch.setattr(loop.TrainingLoop, "_iterate", interrupted)
        stopped = cli(*command, "--out parts")
    assert stopped.status == 130 and "repeat the command" in stopped.err
    assert "repeat the compare command" in cli("resume parts").err
    done = read_metrics("parts/ppo/seed-0") + read_metrics("parts/rl2/seed-1")

    for change, message in [
        ("--set rl2.gamma=0.5", "has gamma 0.95, not 0.5"),
        ("--env-arg offset=1", "env_args"),
        ("--steps 100", "would not be fair"),
    ]:
        refused = cli(*command, "--out parts", change)
        assert refused.status == 2 and message in refused.err
    assert cli(*command, "--out parts").json["methods"] == whole["methods"]
    assert read_metrics("parts/ppo/seed-0") + read_metrics("parts/rl2/seed-1")[:2] == done


def test_controls_that_have_learned_nothing_are_no_evidence(cli):
    family = "--vary goal=uniform(0.5,0.50001) --workers 0 --tasks 16 --episodes 1"
    still = "--set ppo.learning-rate=1e-12 --baseline mine.py:idle --limit action[0]<9"
    Path("mine.py").write_text("def idle(observation):\n    return 0")
    settings = SETTINGS.replace("--set ppo.learning-rate=0.01", still)
    result = cli(
        "compare ppo",
        LINE[0],
        family,
        settings[settings.index("--set ppo") :],
        "--steps 1 --seeds 1",
    )
    assert "a fixed controller will do" not in result.out and "does not show" in result.out
    assert "not about the methods" in result.out
    assert (
        "idle was scored as it is" in result.out and "idle breaks action[0]<9 in 0.0%" in result.out
    )


def test_one_task_has_only_the_random_control_and_names_stay_text(cli):
    shutil.copy(simulator("Line").with_name("simulators.py"), "=1+1.py")
    command = "compare ppo =1+1.py:Line --set ppo.hidden-sizes=8 --steps 1 --seeds 1 --workers 0"
    result = cli(command, "--out out")
    assert "over episodes, as there is one seed" in result.out and "oracle" not in result.out
    assert "took ppo well past 1 steps" in result.out
    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [(row["env"], row["method"]) for row in rows] == [
        ("'=1+1.py:Line", name) for name in ("ppo", "random")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("maml navigation", "a budget"),
        ("maml,maml navigation --steps 9", "each algorithm once"),
        ("maml,rl3 navigation --steps 9", "Did you mean rl2"),
        ("ppo,maml CartPole-v1 --steps 9 --workers 0", "has only one"),
        ("maml navigation --steps 9 --set inner-lr=1", "must begin with one of maml, ppo, oracle"),
        ("maml navigation --steps 9 --set maml.iner-lr=1", "Did you mean --inner-lr"),
        ("maml navigation --steps 9 --set maml.gamma=2", "at most 1"),
        ("maml navigation --steps 9 --split ood", "no ood split"),
        ("maml navigation --steps 9 --episodes 1e9", "GiB"),
        ("maml navigation --steps 9 --set maml.iterations=3", "All share --steps"),
        ("ppo navigation --steps 9 --stages 1", "no --stages"),
        ("mine.py:PPO navigation --steps 9", "no class may be called"),
        ("maml navigation --steps 9 --seeds 0", "at least 1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, message, cli):
    result = cli("compare", arguments, "--out out")
    assert result.status == 2 and message in result.err and not Path("out").exists()


def test_a_folder_that_holds_something_else_is_left_alone(cli):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    assert cli("compare maml navigation --steps 9 --out out").status == 2
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


@pytest.mark.parametrize(("cap", "width"), [(256, 64), (8, 8)])
def test_a_cap_on_environments_keeps_a_presets_batch_if_it_fits(cap, width):
    family, given = qs.tasks("cheetah-vel"), {"algorithms": "ppo", "num_envs": cap}
    entrants = compare_command._entrants(given, family, RunFolder("new"))
    assert [each.settings.algorithm.num_envs for each in entrants] == [width, width]

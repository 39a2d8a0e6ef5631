import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import GOALS, REPOSITORY, SMALL, SMALL_FLAGS, read_metrics, simulator, without_times
from simulators import Line

import quickstudy as qs
from quickstudy.cli.options import open_run
from quickstudy.proof.held_out import EvalOptions
from quickstudy.report.commands import train_command
from quickstudy.report.measuring import measure
from quickstudy.runs.storage.folder import RunFolder

SAMPLES = REPOSITORY / "tests" / "samples" / "format-1"
FEW = "--tasks 4 --episodes 5"
MARKUP = "<img src=x onerror=alert(1)>'\"&amp; $(id)"


class Page:
    def __init__(self, file="out.html"):
        self.source = Path(file).read_text(encoding="utf-8")
        self.body = ElementTree.fromstring(re.search("<body>.*</body>", self.source, re.S)[0])
        self.text = text_of(self.body)

    def figure(self, title):
        return next(x for x in self.body.iter("figure") if x.findtext("h4") == title)

    @property
    def titles(self):
        return [each.findtext("h4") for each in self.body.iter("figure")]

    @property
    def commands(self):
        return command_words(self.body.findtext(".//pre/code"))


def text_of(element):
    return " ".join(element.itertext())


def command_words(text):
    return [shlex.split(line)[1:] for line in text.replace("\\\n", " ").splitlines()]


class Word(os.PathLike):
    """The `cli` fixture neither splits this nor tidies it as a path."""

    def __init__(self, text):
        self.text = text

    def __fspath__(self):
        return self.text

    __str__ = __fspath__


@pytest.fixture
def report(cli):
    def made(*parts):
        result = cli("report", *parts, "--out out.html")
        assert result.status == 0, result.err
        return Page()

    return made


def copied(name, to="run", **changes):
    shutil.copytree(SAMPLES / name, to)
    config = json.loads(Path(to, "config.json").read_text())
    for part, change in changes.items():
        config[part] = config[part] | change if isinstance(change, dict) else change
    Path(to, "config.json").write_text(json.dumps(config))
    return Path(to)


def test_a_report_has_every_section_and_the_figures_of_eval(cli):
    run = copied("trained")
    assert cli("report", run, FEW).out == f"Wrote {run / 'report.html'}\n"
    page, curve = Page(run / "report.html"), cli("eval", run, FEW, "--json").json["curve"]
    for stage in curve:
        assert "{mean:.2f} ({low:.2f} to {high:.2f})".format(**stage["return"]) in page.text
    assert {"Return in evaluation", "goal[0]", "goal[1]", "Return"} <= set(page.titles)
    assert sum(title.startswith("Goal ") for title in page.titles) == 4
    assert "before adapting after adapting" in text_of(page.figure("Return"))
    for words in ("random play", "without adapting", "update: ", "inner-lr 0.1", "--vary-ood"):
        assert words in page.text
    assert not re.search(r"<script|src=|url\(|//", page.source)


@pytest.mark.parametrize("name", ["trained", "rl2"])
def test_the_paths_are_those_of_the_scored_episodes(name):
    agent, family, layout = open_run({"run": SAMPLES / name})
    measured = measure(agent, family, family, EvalOptions(tasks=4, episodes=5), layout)
    assert len(measured.trails.stages) == len(measured.main.returns) > 1
    for stage, tasks in measured.trails.stages.items():
        for number, trails in enumerate(tasks):
            goal = measured.main.tasks[number]["goal"]
            returns = [-np.linalg.norm(x.places[1:] - goal, axis=1).sum() for x in trails]
            np.testing.assert_allclose(returns, measured.main.returns[stage, number, :3], 1e-4)
            assert not np.any([trail.places[0] for trail in trails])


def test_no_gain_is_said_plainly_with_what_to_try(report):
    page = report(copied("trained", "my run", options={"inner_lr": 1e-12}), FEW)
    assert "no evidence that it adapts" in page.text and "It adapts" not in page.text
    assert 'quickstudy resume "my run" --iterations 6' in page.text
    assert "--inner-lr" in text_of(page.body.find(".//div[@class='verdict bad']"))


def test_the_training_range_is_the_runs_own_and_ood_tasks_lie_outside(cli, report):
    cli("train maml", simulator("Line"), GOALS, SMALL_FLAGS, "--iterations 1 --out run")
    page = report("run --tasks 12 --episodes 5 --vary goal=uniform(0,1) --vary-ood goal=choice(3)")
    chart = page.figure("goal")
    assert "Trained from -1 to 1. Lowest at 3 " in chart.findtext("figcaption")
    shade = chart.find("svg/rect")
    right = float(shade.get("x")) + float(shade.get("width"))
    outside = [float(dot.get("cx")) > right for dot in chart.iter("circle")]
    assert outside == ([False] * 12 + [True] * 12) * 2
    # These goals all lie on one side, so what is learned on any of them serves the others.
    assert "The return rose" in page.text and "no evidence that it adapts" in page.text
    assert "12 ood tasks (held out)" in page.text


def test_nothing_between_a_few_training_values_is_marked_as_trained(cli, report):
    choices = "--vary goal=choice(1,-1,0.5)"
    cli("train maml", simulator("Line"), choices, SMALL_FLAGS, "--iterations 1 --out run")
    chart = report("run", FEW, GOALS).figure("goal")
    assert "Trained only at -1, 0.5 and 1." in chart.findtext("figcaption")
    assert [float(shade.get("width")) for shade in chart.findall("svg/rect")] == [1, 1, 1]


def test_users_text_stays_text_and_the_command_repeats_the_run(cli, report):
    vary = Word(f"unused=choice({MARKUP!r},'plain')")
    options = "--iterations 2 --seed 3 --env-arg offset=-1e-05 --no-normalize-observations"
    cli("train maml", simulator("Line"), GOALS, "--vary", vary, SMALL_FLAGS, options, "--out run")
    folder = Path("run").rename(MARKUP if os.name == "posix" else "a & b")
    page = report(folder, "--tasks 8 --episodes 5")
    assert "<img" not in page.source and str(folder) in page.text
    assert MARKUP in [cell.text for cell in page.body.iter("td")]

    (command,) = page.commands
    assert cli(*map(Word, command), "--out again").status == 0
    assert without_times(read_metrics("again")) == without_times(read_metrics(folder))


@pytest.mark.parametrize("name", ["trained", "rl2", "tesp", "pearl", "ppo", "sac"])
def test_the_command_gives_back_every_option(name, cli, monkeypatch):
    made, config = [], RunFolder(SAMPLES / name).read_config()
    monkeypatch.setattr(
        "quickstudy.cli.train_command.train_and_report", lambda run, _: made.append(run.config)
    )
    (command,) = command_words(train_command("run", config, 2))
    assert cli(*map(Word, command)).status == 0
    recorded = dataclasses.asdict(qs.load(SAMPLES / name).algorithm)
    assert {key: made[0].options[key] for key in config.options} == {
        key: recorded[key] for key in config.options
    }
    assert (made[0].run, made[0].budget) == (config.run, config.budget)


def test_a_limit_of_minutes_is_repeated_as_iterations(report):
    (command,) = report(
        copied("trained", budget={"iterations": 9, "minutes": 5}), "--no-eval"
    ).commands
    assert "--iterations 2" in " ".join(command) and "--minutes" not in command


def test_an_adapted_run_says_what_is_left_out(report):
    page = report(SAMPLES / "adapted", "--episodes 5")
    for words in ("already adapted", "keeps no record of training", "add --split test"):
        assert words in page.text
    assert [command[0] for command in page.commands] == ["train", "adapt"]


def test_several_runs_share_axes_and_stages_are_for_those_that_adapt(report):
    page = report(SAMPLES / "trained", SAMPLES / "ppo", FEW, "--stages 2")
    assert [each.findtext("h2") for each in page.body.iter("article")] == [
        "2 runs on navigation",
        "maml on navigation",
        "ppo on navigation",
    ]
    assert "ppo does not adapt" in page.text
    assert len(page.figure("Return in evaluation").findall(".//circle")) == 3


def test_a_run_from_python_is_reported_and_env_completes_it(cli, report):
    tasks = qs.tasks(lambda goal=0: Line(goal), vary={"goal": qs.uniform(-1, 1)})
    qs.train(qs.MAML(**SMALL), tasks, iterations=1, out="run")
    result = cli("report run --out out.html")
    assert result.status == 0 and "without an evaluation" in result.err
    assert "with --env" in Page().text and "No command can" in Page().text
    assert Page().titles == ["Return"]
    assert "Trained from -1 to 1" in report("run", FEW, "--env", simulator("Line")).text


def test_a_strangers_code_runs_only_with_trust(cli, report):
    Path("theirs.py").write_text("open('ran', 'w').close()\nraise OSError('no licence')")
    run = copied("trained", environment={"env": f"{Path('theirs.py').absolute()}:Crane"})
    assert "pass --trust" in report(run).text and not Path("ran").exists()
    assert "no licence" in report(run, "--trust").text and Path("ran").exists()


def test_long_and_damaged_metrics_give_a_small_page_that_keeps_the_extremes(report):
    run = copied("trained")
    lines = [
        json.dumps({"iteration": n, "env_steps": n, "seconds": n, "return": -900 * (n == 5000)})
        for n in range(1, 10_001)
    ]
    lines[7] = '{"iteration": 8, "env_steps": 8, "return": null, "return_before": Infinity}'
    (run / "metrics.jsonl").write_text("\n".join([*lines, "[]", '{"iteration": 10001, "env_st']))
    page = report(run, "--no-eval")
    assert "10,000 iterations" in page.text and "2 lines of metrics.jsonl" in page.text
    assert "−800" in text_of(page.figure("Return")) and len(page.source) < 50_000
    (run / "metrics.jsonl").unlink()
    assert "holds no iterations" in report(run, "--no-eval").text


def test_a_comparison_shows_its_controls_and_repeats(cli, report):
    sizes = "meta-batch-size=4 fast-batch-size=5 hidden-sizes=8 inner-lr=1e-12"
    options = [f"--set maml.{size}" for size in sizes.split()]
    options.append("--set ppo.rollout-steps=8 --set ppo.hidden-sizes=8 --set oracle.gamma=0.5")
    arguments = ("compare maml", simulator("Line"), GOALS, "--steps 1 --seeds 2", FEW, *options)
    # A busy machine may otherwise choose other workers the second time, and round differently.
    same = "--workers 0 --out both --json"
    first = cli(*arguments, same).json
    page = report("both")
    controls = "maml ppo (does not adapt) oracle (told the task) random"
    assert controls in text_of(page.figure("Return in evaluation"))
    assert "no evidence of adapting for maml" in page.text and "both/maml/seed-0" in page.text
    # compare refuses a folder whose runs have other settings.
    assert cli(*map(Word, page.commands[0]), same).json == first

    Path("both/comparison.json").write_text('{"methods": []}')
    assert "has not finished" in report("both --no-eval").text
    Path("both/comparison.json").write_text('{"methods": [1]}')
    assert "Repeat the compare command" in cli("report both").err


def test_skills_are_drawn_each_in_a_colour(cli, report):
    cli("train skills rover --iterations 1 --batch-episodes 6 --num-skills 3 --horizon 5 --out run")
    page = report("run --episodes 6")
    assert len({x.get("stroke") for x in page.figure("Each skill's paths").iter("polyline")}) == 3
    assert "How far the skills go" in page.titles and "random play" not in page.text


def test_a_team_shows_each_agent(cli, report):
    echo = Path(f"{REPOSITORY / 'tests' / 'team_simulators.py'}:Echo")
    cli(
        "train ppo",
        echo,
        "--iterations 1 --num-envs 4 --rollout-steps 8 --hidden-sizes 8 --out run",
    )
    page = report("run --episodes 4")
    assert "ann bob" in text_of(page.figure("Each agent's return"))
    assert {"ann", "bob"} <= {cell.text for cell in page.body.iter("td")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name a run"),
        ("nowhere", "is not a folder"),
        ("run --out mine.html", "never overwritten"),
        ("run --out report.pdf", "HTML file"),
        ("run --out mine.html/report.html", "Cannot write"),
        ("run --no-eval --tasks 3", "takes no --tasks"),
        ("run --tasks 0", "at least 1"),
        ("run --checkpoint 7", "no checkpoint"),
        ("run --split ood", "no ood split"),
        ("run --env navigaton", "navigation"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(arguments, message, cli):
    copied("trained")
    Path("mine.html").write_text("mine")
    result = cli("report", arguments)
    assert result.status == 2 and message in result.err
    assert Path("mine.html").read_text() == "mine" and not Path("run/report.html").exists()


# The report allows no script, so one in a page around it does the measuring.
PROBE = """<body><iframe src="out.html" width=360></iframe>
<iframe src="out.html" width=1200></iframe>
<script>onload = () => { document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    drawings: [...page.querySelectorAll("svg")].map(x => x.getBoundingClientRect().height),
    foreign: page.querySelectorAll("img, script").length,
    title: page.querySelector("h2").textContent,
    styled: getComputedStyle(page.querySelector(".grid")).display,
  }))) }</script>"""


def test_chromium_shows_it_at_phone_and_desktop_width(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not on PATH")
    name = MARKUP + "x" * 100
    page = report(copied("trained", env_name=name), FEW)
    Path("probe.html").write_text(PROBE)
    flags = shlex.split(
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    shown = subprocess.run([browser, *flags], capture_output=True, text=True, timeout=120).stdout
    body = ElementTree.fromstring(re.search("<body>.*</body>", shown, re.S)[0])
    phone, desktop = json.loads(body.text)
    for seen in (phone, desktop):
        heights = seen.pop("drawings")
        assert len(heights) == len(page.titles) and min(heights) > 100
        assert seen == {"overflow": 0, "foreign": 0, "title": f"maml on {name}", "styled": "grid"}

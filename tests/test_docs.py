"""Every example in the README and the docs runs, at a small budget."""

import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
from helpers import REPOSITORY, SMALL_FLAGS

import quickstudy as qs
from quickstudy.learning.registry import ALGORITHMS, algorithm_class
from quickstudy.proof.held_out import EvalOptions
from quickstudy.runs.storage.config import RunOptions
from quickstudy.sampling.layout import Layout

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(bash|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A block whose first line is a comment with a file's name is that file.
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")

SMALL_TRAINING = {
    "rl2": "--meta-batch-size 4",
    **dict.fromkeys(("ppo", "bc", "mcpo", "skills", "manager"), ""),
    "pearl": "--horizon 5",
    **dict.fromkeys(("belief", "sac", "dqn"), "--iteration-steps 40"),
}
SMALL_COMPARISON = (
    "--set rl2.meta-batch-size=4 --set maml.meta-batch-size=4 --set maml.fast-batch-size=5 "
    "--set maml.hidden-sizes=8"
)


def small_command(line):
    line = re.sub(r"--(iterations|steps|minutes|tasks|seeds) \S+", "", line.partition(" #")[0])
    _, command, *rest = map(Path, shlex.split(line))
    small = SMALL_TRAINING.get(str(rest[0]) if rest else "", SMALL_FLAGS)
    extra = {
        "train": f"--iterations 1 {'' if ':' in str(rest[:1]) else small}",
        "compare": f"--steps 1 --seeds 1 --tasks 4 --episodes 2 {SMALL_COMPARISON}",
        "resume": "--iterations 2",
        "eval": "--tasks 4 --episodes 2",
    }
    return command, *rest, extra.get(str(command), "")


@pytest.fixture
def small_python(monkeypatch):
    train, evaluate = qs.train, qs.evaluate

    def small_train(algorithm, tasks, *, steps=None, minutes=None, iterations=None, **options):
        is_belief = isinstance(algorithm, qs.Belief)
        small = {"iteration_steps": 40} if is_belief else {"meta_batch_size": 4}
        algorithm = dataclasses.replace(algorithm, **small)
        return train(algorithm, tasks, iterations=1, **options)

    monkeypatch.setattr(qs, "train", small_train)
    monkeypatch.setattr(qs, "evaluate", lambda *a, **k: evaluate(*a, **{**k, "num_tasks": 4}))
    module = types.ModuleType("__docs__")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return lambda source: exec(source, vars(module))


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if any(
            language == "python" or "\nquickstudy " in f"\n{source}"
            for language, source in BLOCK.findall(page.read_text())
        )
    ],
    ids=lambda page: page.name,
)
def test_examples_run(page, cli, small_python):
    shutil.copytree(REPOSITORY / "examples", "examples")
    ran = 0
    for language, source in BLOCK.findall(page.read_text()):
        if name := FILE_NAME.match(source):
            Path(name[1]).write_text(source)
        elif language == "python":
            small_python(source)
            ran += 1
        else:
            for line in source.replace("\\\n", " ").splitlines():
                if line.startswith("pythonfmu "):
                    subprocess.run([sys.executable, "-m", *shlex.split(line)], check=True)
                elif line.startswith("quickstudy "):
                    result = cli(*small_command(line))
                    assert result.status == 0 and "Tasks do not" not in result.err, (line, result)
                    ran += 1
    assert ran


def test_every_option_and_public_name_is_documented():
    commands = "".join(page.read_text() for page in PAGES if page.name != "benchmarks.md")
    written = set(re.findall(r"(?<![\w-])--(?:no-)?([\w-]+)", commands))
    written |= set(re.findall(r"`([\w-]+)`", commands))  # as in a table of options
    options = (*map(algorithm_class, ALGORITHMS), RunOptions, EvalOptions, Layout)
    fields = [
        x for each in options for x in dataclasses.fields(each) if "derived" not in x.metadata
    ]
    assert not {field.name.replace("_", "-") for field in fields} - written

    api = BLOCK.sub("", (REPOSITORY / "docs" / "python-api.md").read_text())
    assert not set(qs.__all__) - set(re.findall(r"`(?:qs\.)?(\w+)[`(]", api))


def test_links_lead_somewhere():
    links = [
        (p, link) for p in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", p.read_text())
    ]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]

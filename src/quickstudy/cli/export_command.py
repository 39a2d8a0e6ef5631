"""`quickstudy export`."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quickstudy.actors.skills import SkillActor
from quickstudy.actors.trial import TrialActor
from quickstudy.agents.agent import Agent
from quickstudy.cli.parser import Parser, number
from quickstudy.cli.run_options import open_agent
from quickstudy.core.errors import InputError, install_line, warn
from quickstudy.core.shell import shell_word
from quickstudy.export.wiring import Wiring, wiring_of
from quickstudy.storage.config import recordable_task
from quickstudy.storage.files import write_atomically


def run(arguments: Sequence[str]) -> str:
    parser = Parser("export", "RUN FILE.onnx [options]", prints_json=False)
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run folder")
    parser.add_argument("file", nargs="?", metavar="FILE.onnx", help="a new file")
    text = "draw actions as in training, from an input of noise (default: take the likeliest)"
    parser.add_argument("--sample", action="store_true", help=text)
    text = "add an input that says which discrete actions are allowed"
    parser.add_argument("--action-mask", action="store_true", help=text)
    parser.add_argument("--skill", type=number, metavar="N", help="of a run of skills, from 0")
    parser.add_argument("--agent", metavar="NAME", help="of a team whose controllers differ")
    text = "best (the default), last, or an iteration that --keep-every kept"
    parser.add_argument("--checkpoint", metavar="NAME", help=text)
    parser.add_argument("--trust", action="store_true", help="run the code that the run names")
    given = parser.parse(arguments)
    if "file" not in given:
        parser.error("Name a run and a file, as in: quickstudy export runs/crane crane.onnx.")
    path = _new_file(given["file"])
    try:
        from quickstudy.export.model import build_model
    except ImportError as error:
        raise InputError(f"export needs ONNX ({error}). {install_line('onnx')}") from error

    agent = open_agent(given)
    controller = agent.controller("sample" not in given, skill=given.get("skill"))
    wiring = wiring_of(controller, given.get("agent"), "action_mask" in given)
    model = build_model(wiring, _about(agent, given))
    description = json.loads(model.metadata_props[0].value)
    _check_expectations(agent, wiring, given, "noise" in description["inputs"])
    write_atomically(path, model.SerializeToString())
    return "\n".join(
        [f"Wrote {given['file']}", *_ports(description), *_advice(agent, wiring, given)]
    )


def _new_file(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The file's name must end in .onnx, and {name!r} does not.")
    try:
        if path.exists() or path.is_symlink():
            raise InputError(f"{name} exists, and is never overwritten. Give a new name.")
        if not path.parent.is_dir():
            raise InputError(f"There is no folder {path.parent}. Make it first.")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write in {path.parent}. Choose another folder.")
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}.") from error
    return path


def _about(agent: Agent, given: Mapping[str, Any]) -> dict[str, Any]:
    config, adaptation = agent._config, agent._config.adaptation
    return {
        "algorithm": config.algorithm,
        "env": config.env_name,
        "horizon": config.spec.horizon,
        "iteration": agent._checkpoint.progress.iteration,
        "adapted_stages": adaptation.stages if adaptation else 0,
        "adapted_task": recordable_task(adaptation.task) if adaptation else None,
        **{name: given[name] for name in ("skill", "agent") if name in given},
    }


def _check_expectations(
    agent: Agent, wiring: Wiring, given: Mapping[str, Any], draws: bool
) -> None:
    config, plan = agent._config, agent.algorithm.plan(agent.spec)
    if "sample" in given and not draws:
        raise InputError(f"{config.algorithm} draws no actions, so it takes no --sample.")
    if plan.stages and not plan.trial and config.adaptation is None:
        warn(
            f"{given['run']} has not adapted to any task, and {config.algorithm} cannot adapt "
            f"inside the file. First run: quickstudy adapt {shell_word(given['run'])} --task "
            "KEY=VALUE --out DIR, and then export DIR."
        )
    if isinstance(wiring.actor, SkillActor) and "skill" not in given:
        warn(
            "The file draws a skill for each episode, from its input noise. To keep to one, give "
            f"--skill, from 0 to {wiring.actor.repertoire.count - 1}."
        )


def _ports(description: Mapping[str, Any]) -> list[str]:
    ports = [
        (side, name, f"{port['dtype']}{port['shape']}", port["meaning"])
        for side in ("in", "out")
        for name, port in description[f"{side}puts"].items()
    ]
    names, types = (max(len(port[column]) for port in ports) for column in (1, 2))
    return [
        f"  {side:3}  {name:{names}}  {kind:{types}}  {text}" for side, name, kind, text in ports
    ]


def _advice(agent: Agent, wiring: Wiring, given: Mapping[str, Any]) -> list[str]:
    lines, team = [], agent.spec.team
    if team is not None and len(team.seats) > 1 and "agent" not in given:
        lines.append("Every agent runs this same file. Each keeps its own memory, if there is one.")
    if isinstance(wiring.actor, TrialActor) and "sample" not in given:
        lines.append(
            "It adapts as it runs, and takes its likeliest actions. To let it explore as in "
            "training and in eval, export with --sample."
        )
    return lines

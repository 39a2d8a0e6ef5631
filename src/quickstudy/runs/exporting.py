"""Writing an agent's controller as a file. The command and `Agent.export` both come here."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from quickstudy.core.errors import InputError, import_extra, shell_word, suggestion, warn
from quickstudy.core.family import Family
from quickstudy.core.files import write_atomically
from quickstudy.core.intervals import Estimate
from quickstudy.core.options import check_options, flag, option
from quickstudy.core.protocols import Actor, Algorithm
from quickstudy.core.spaces import Box, Choices, flat_parts, has_images
from quickstudy.core.specifications import Specified
from quickstudy.core.teams import Member, Team
from quickstudy.core.types import Names, Spec
from quickstudy.export.c.header import c_file, footprint, header_file, identifier
from quickstudy.export.c.source import build_source
from quickstudy.export.distilling import distilled
from quickstudy.export.guard import Guard
from quickstudy.export.provenance import ranges, without_folders
from quickstudy.export.wiring import Wiring
from quickstudy.learning.registry import capabilities_of
from quickstudy.plants.checks.refusals import require_same_spaces
from quickstudy.runs.constant_columns import constant_columns
from quickstudy.runs.controller import Controller
from quickstudy.runs.storage.checkpoint import Checkpoint
from quickstudy.runs.storage.config import Config, recordable_task
from quickstudy.sampling.sampler import Sampler


class Trained(Protocol):
    """The part of `Agent` that exporting needs. `Agent` imports this module."""

    algorithm: Algorithm[Any]
    _config: Config
    _checkpoint: Checkpoint

    @property
    def spec(self) -> Spec: ...

    def controller(self, deterministic: bool, *, skill: int | None) -> Controller: ...


@dataclass(frozen=True)
class ExportOptions:
    sample: bool = option(False, "draw actions as in training, and do not take the likeliest")
    action_mask: bool = option(False, "add an input that says which discrete actions are allowed")
    skill: int | None = option(None, "of a run of skills, from 0")
    agent: str | None = option(None, "the name of one of a team whose controllers differ")
    batch: bool = option(False, "for ONNX: give every input and output a leading axis, for a fleet")
    max_kilobytes: float | None = option(
        None, "for C: if it needs more flash, distil a smaller one on the simulator", above=0
    )
    supervised: bool = option(False, "for ONNX: take a fallback, as the C's supervise does")

    def __post_init__(self) -> None:
        check_options(self)


def export(
    agent: Trained,
    file: str | os.PathLike[str],
    options: ExportOptions,
    family: Callable[[], Family] | None = None,
    run: str = "RUN",
    names: Names | None = None,
) -> str:
    """Write the file, and return a description of it. `family` is for distilling, and `names`
    replace the run's own."""
    paths = new_files(os.fspath(file), options)
    controller = agent.controller(not options.sample, skill=options.skill)
    wiring = wiring_of(controller, options.agent, options.action_mask)
    if options.supervised and agent.spec.team is not None and not agent.spec.team.solo:
        raise InputError("--supervised is for one agent, and this run controls a team.")
    wiring = wiring._replace(horizon=agent.spec.horizon, supervised=options.supervised)
    about, seat = _about(agent, options), wiring.seat
    safe = Guard(wiring.actor, seat, wiring.horizon).empty(False).action
    about["safe_action"] = seat.action.legal(safe).ravel().tolist()
    is_flat = not any(isinstance(x, Choices) for x in flat_parts(agent.spec.observation))
    if is_flat and agent.spec.team is None:
        about["constant_observations"] = constant_columns(wiring.actor, agent.spec.observation)
    if names := names or agent.spec.names:
        about |= {"observation_names": names[0] if is_flat else None, "action_names": names[1]}
        about |= {"units": dict(names.units), "sample_seconds": names.sample_seconds}
    if len(paths) == 1:
        contents, lines, draws = _as_onnx(about, wiring, options)
    else:
        contents, lines, draws = _as_c(agent, about, wiring, options, family, paths[1])
    _check_expectations(agent, options, run, draws)
    for path, content in reversed(list(zip(paths, contents, strict=True))):
        write_atomically(path, content)
    files = " and ".join(str(Path(file).with_name(path.name)) for path in paths)
    return "\n".join([f"Wrote {files}", *lines, *_advice(agent, wiring, options)])


def new_files(name: str, options: ExportOptions) -> list[Path]:
    """An ONNX file, or a C file and its header."""
    path = Path(name).expanduser().absolute()
    if path.suffix.lower() == ".onnx":
        if options.max_kilobytes is not None:
            raise InputError("--max-kilobytes limits the flash of C. Name a file that ends in .c.")
        import_extra("quickstudy.export.model", "onnx", "export needs ONNX")
        return [_new_file(path, name)]
    if path.suffix != ".c":
        raise InputError(f"The file's name must end in .onnx or .c, and {name!r} does not.")
    if options.batch:
        raise InputError("--batch is for ONNX. In C, give each plant a state of its own.")
    if options.sample and options.max_kilobytes is not None:
        raise InputError(
            "A distilled controller draws no actions. Drop --sample or --max-kilobytes."
        )
    if re.search(r'["\\]|\?\?', path.name) or not path.name.isprintable():
        raise InputError(f"C cannot #include a file named like {path.name!r}. Give a plainer name.")
    return [_new_file(path, name), _new_file(path.with_suffix(".h"), f"{name[:-1]}h")]


def _new_file(path: Path, name: str) -> Path:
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


def _as_onnx(
    about: dict[str, Any], wiring: Wiring, options: ExportOptions
) -> tuple[list[bytes], list[str], bool]:
    from quickstudy.export.model import build_model  # it needs the extra

    model = build_model(wiring, about, options.batch)
    description = json.loads(model.metadata_props[0].value)
    ports = []
    for side in ("in", "out"):
        for name, port in description[f"{side}puts"].items():
            shape = ", ".join(map(str, ["N"] * options.batch + port["shape"]))
            ports.append((side, name, f"{port['dtype']}[{shape}]", port["meaning"]))
    names, types = (max(len(port[column]) for port in ports) for column in (1, 2))
    lines = [
        f"  {side:3}  {name:{names}}  {kind:{types}}  {text}" for side, name, kind, text in ports
    ]
    if description["estimated"]:
        lines.append(f"The estimate's entries are {', '.join(description['estimated'])}.")
    return [model.SerializeToString()], lines, "noise" in description["inputs"]


def c_refusal(agent: Trained) -> str | None:
    if agent.spec.team is not None and not agent.spec.team.solo:
        return "controls a team"
    return "sees images" if has_images(agent.spec.observation) else None


def _as_c(
    agent: Trained,
    about: dict[str, Any],
    wiring: Wiring,
    options: ExportOptions,
    family: Callable[[], Family] | None,
    header: Path,
) -> tuple[list[bytes], list[str], bool]:
    if reason := c_refusal(agent):
        raise InputError(
            f"This {agent._config.algorithm} run {reason}, and C is for one agent with vector "
            "observations. Export it as .onnx."
        )
    name = identifier(header.stem)
    source, lines = build_source(wiring, name), []
    if options.max_kilobytes is not None and source.flash_bytes > 1000 * options.max_kilobytes:
        assert family is not None
        student, about["distilled"] = _distil(agent, wiring, family(), options.max_kilobytes)
        source, lines = build_source(wiring._replace(actor=student), name), [about["distilled"]]
    texts = c_file(source, header.name), header_file(source, name, about)
    lines += [f"The header is the manual of {name}_step.", footprint(source)]
    return [text.encode() for text in texts], lines, "noise" in source.step.inputs


def _distil(agent: Trained, wiring: Wiring, family: Family, kilobytes: float) -> tuple[Actor, str]:
    """The distilled actor, and a sentence on the return that it loses."""
    require_same_spaces(agent.spec, family)
    adapted = agent._config.adaptation
    if agent.spec.team is not None:
        raise InputError("A run with --discount-rate cannot be distilled. Drop --max-kilobytes.")
    own = family.task_from(adapted.task) if adapted and adapted.task is not None else None
    with Sampler(family) as sampler:
        sampler.spec = replace(sampler.spec, hides_reward=agent.spec.hides_reward)
        student, (full, small), steps = distilled(
            wiring.actor,
            sampler,
            sampler.draw if own is None else lambda count, key, split: [own] * count,
            lambda actor: build_source(wiring._replace(actor=actor), "trial").flash_bytes,
            1000 * kilobytes,
        )
    where = "test tasks" if own is None and family.varies else "trials"
    return student, (
        f"It was distilled on {steps:,} steps of the simulator. On {len(full)} {where}, an "
        f"episode's return is {small.mean():.4g}, and the full controller's is {full.mean():.4g}: "
        f"a loss of {Estimate.of((full - small)[:, None])}."
    )


def wiring_of(controller: Controller, agent: str | None, masked: bool) -> Wiring:
    """`agent` names the one of a team that the file is for."""
    team: Team | None = getattr(controller, "_team", None)
    if agent is not None and (team is None or team.solo or team.mode == "centralized"):
        raise InputError("One file holds this run's whole controller, so it takes no --agent.")
    if team is not None:
        actors = {name: seat._actor for name, seat in vars(controller)["_seats"].items()}
        seat = _chosen_seat(team, actors, agent)
        is_central = team.mode == "centralized" and not team.solo
        wiring = Wiring(
            actors[seat.name], seat, team.agents if is_central else (seat,), is_central, masked
        )
    else:
        spec = controller._spec
        seat = Member(None, spec.observation, spec.action)
        wiring = Wiring(controller._actor, seat, (seat,), False, masked, spec.hides_reward)
    if masked and isinstance(seat.action, Box):
        raise InputError("This run's actions are continuous, so it takes no --action-mask.")
    return wiring


def _chosen_seat(team: Team, actors: Mapping[Any, Actor], agent: str | None) -> Member:
    seats = {str(seat.name): seat for seat in team.seats}
    names = ", ".join(seats)
    if agent is not None:
        if agent not in seats:
            offer = suggestion(agent, seats)
            raise InputError(f"There is no agent {agent!r}.{offer} There are: {names}.")
        return seats[agent]
    first, *others = (jax.tree.leaves(actor) for actor in actors.values())
    if others and (
        team.mode == "concurrent" or not all(all(map(np.array_equal, first, x)) for x in others)
    ):
        raise InputError(
            "This team's agents each have a controller of their own. Export a file for each, with "
            f"--agent NAME. They are: {names}."
        )
    return team.seats[0]


def provenance(config: Config) -> dict[str, Any]:
    adaptation = config.adaptation
    task = recordable_task(adaptation.task) if adaptation else None
    return {
        "algorithm": without_folders(config.algorithm),
        "env": without_folders(config.env_name),
        "horizon": config.spec.horizon,
        "trained_on": _trained_on(config),
        "adapted_stages": adaptation.stages if adaptation else 0,
        "adapted_task": without_folders(task),
    }


def _trained_on(config: Config) -> dict[str, str]:
    space, found = config.spec.task, {}
    for each in space.quantities if space else ():
        mean = each.flat_moments(np.zeros(each.size), np.ones(each.size), np)[0]
        means = ", ".join(f"{x:.4g}" for x in mean)
        found[each.name] = f"about {means}, with a standard deviation of {each.spread:.3g}"
    # A run of an earlier format has no `trained_on`.
    found |= config.trained_on or ranges(config.recipe.vary, ())
    return {key: text for key, text in found.items() if key not in config.without_effect}


def _about(agent: Trained, options: ExportOptions) -> dict[str, Any]:
    chosen: dict[str, Any] = {"skill": options.skill, "agent": options.agent}
    if isinstance(asked := agent.algorithm, Specified):
        texts = [
            f"{flag(k)} {x}" for k in ("track", "limit", "max_rate") for x in getattr(asked, k)
        ]
        chosen["specifications"] = texts or None
    return {
        **provenance(agent._config),
        "iteration": agent._checkpoint.progress.iteration,
        **{name: value for name, value in chosen.items() if value is not None},
    }


def _check_expectations(agent: Trained, options: ExportOptions, run: str, draws: bool) -> None:
    config, plan = agent._config, agent.algorithm.plan(agent.spec)
    if options.sample and not draws:
        raise InputError(f"{config.algorithm} draws no actions, so it takes no --sample.")
    if plan.stages and not plan.trial and config.adaptation is None:
        warn(
            f"{run} has not adapted to any task, and {config.algorithm} cannot adapt inside the "
            f"file. First run: quickstudy adapt {shell_word(run)} --task KEY=VALUE --out DIR, and "
            "then export DIR."
        )
    if capabilities_of(type(agent.algorithm)).learns_skills and options.skill is None:
        warn(
            "The file draws a skill for each episode. To keep to one, give --skill, from 0 to "
            f"{config.options['num_skills'] - 1}."
        )


def _advice(agent: Trained, wiring: Wiring, options: ExportOptions) -> list[str]:
    lines, team = [], agent.spec.team
    if team is not None and len(team.seats) > 1 and options.agent is None:
        lines.append("Every agent runs this same file. Each keeps its own memory, if there is one.")
    if getattr(wiring.actor, "explores_to_adapt", False) and not options.sample:
        lines.append(
            "It adapts as it runs, and takes its likeliest actions. To let it explore as in "
            "training, export with --sample."
        )
    return lines

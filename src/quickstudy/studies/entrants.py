"""Who takes part in a comparison, and with which settings: the named methods, and the controls."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.types import Spec
from quickstudy.core.user_code import pin_reference
from quickstudy.learning.registry import ALGORITHMS, algorithm_class, capabilities_of
from quickstudy.plants.transforms.revealed import revealed
from quickstudy.proof.scores import Role
from quickstudy.runs.configure import configure, usual_option
from quickstudy.runs.settings import Settings, require_spread_used
from quickstudy.runs.storage.config import Inputs
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.sampling.layout import Layout

Reference = tuple[str, str | None]  # an algorithm's name, and the path to import it from

_CONTROL, _BLIND, _ORACLE = "ppo", "blind", "oracle"


class Entry(NamedTuple):
    reference: Reference
    role: Role
    based_on: str | None = None  # the entry whose settings a control copies


class Entrant(NamedTuple):
    """One method, to be trained once for each seed."""

    name: str  # also its folder's
    role: Role
    settings: Settings
    family: Family
    anneals: bool  # its learning rate must fall over the comparison's steps


def line_up(algorithms: str, family: Family, *, oracle: bool) -> dict[str, Entry]:
    """The named algorithms and their controls, by their folders' names."""
    named = [word.strip() for word in algorithms.split(",") if word.strip()]
    entries = {folder_name(word): Entry(pin_reference(word), "method") for word in named}
    # Each entry needs a folder of its own, also on a file system that ignores case.
    folders = {name.lower() for name in entries if name.lower() != _CONTROL or name in named}
    if not named or len(folders - {_ORACLE, "random"}) < len(named):
        raise InputError(
            f"Name each algorithm once, as in maml,rl2, not {algorithms!r}. The controls "
            f"are added for you, so no class may be called random, {_CONTROL} or {_ORACLE}."
        )
    if not family.varies:
        return entries
    # The fairest controls are variants of the method itself. PPO stands in if no method has any.
    own = next((name for name, entry in entries.items() if _controls(entry.reference)), None)
    if own is not None and _BLIND not in folders:
        entries[_BLIND] = Entry(entries[own].reference, "non-adapting", own)
        told = Entry(entries[own].reference, "oracle", own)
    else:
        entries[_CONTROL] = Entry((_CONTROL, None), "non-adapting")
        told = Entry((_CONTROL, None), "oracle", _CONTROL)
    return entries | ({_ORACLE: told} if oracle and family.team is None else {})


def _controls(reference: Reference) -> Mapping[str, Mapping[str, Any]]:
    return capabilities_of(algorithm_class(*reference)).controls


def folder_name(algorithm: str) -> str:
    return re.sub(r"[^\w-]+", "-", algorithm.rpartition(":")[2])


def entrants_of(
    entries: Mapping[str, Entry],
    changes: Mapping[str, Mapping[str, Any]],
    family: Family,
    layout: Layout,
    inputs: Inputs,
    folder: RunFolder,
) -> list[Entrant]:
    """`changes` has each entry's own settings. The layout and the inputs are for all."""
    entrants = []
    for name, (reference, role, based_on) in entries.items():
        own = changes.get(name, {})
        if based_on is not None:  # a control differs only in what it knows of the task
            own = {**changes[based_on], **own, **_controls(reference).get(role, {})}
        recorded = _recorded_options(folder.path / name) if reference[0] in ALGORITHMS else {}
        settings = _settings(reference, own, recorded, family, layout, inputs)
        anneals = role != "method" and reference[0] == _CONTROL and "anneal_iterations" not in own
        own_family = revealed(family) if role == "oracle" else family
        entrants.append(Entrant(name, role, settings, own_family, anneals))
    if inputs.demos is not None and not any(x.settings.inputs.demos for x in entrants):
        raise InputError("None of these algorithms learns from --demos. Add bc or mcpo.")
    if inputs.skills is not None and all(x.settings.inputs.skills is None for x in entrants):
        raise InputError("None of these algorithms takes --skills. Add manager.")
    return sorted(entrants, key=lambda entrant: entrant.role != "method")


def _recorded_options(folder: Path) -> dict[str, Any]:
    """A comparison resumes with its stored options, even if defaults or presets have changed."""
    runs = (RunFolder(path) for path in sorted(folder.glob("seed-*")))
    config = next((run.read_config() for run in runs if run.holds_run()), None)
    if config is None:
        return {}
    return {**config.options, **{name: x for name, x in vars(config.run).items() if name != "seed"}}


def _settings(
    reference: Reference,
    own: Mapping[str, Any],
    recorded: Mapping[str, Any],
    family: Family,
    layout: Layout,
    shared: Inputs,
) -> Settings:
    recipe, start = family.recipe, capabilities_of(algorithm_class(*reference)).starts_from
    skills = shared.skills if start == "skills" else None
    inputs = Inputs(None, None, own.get("init"), own.get("reset_std", False), skills)
    require_spread_used(own, inputs)
    chosen = {name: x for name, x in layout.settings().items() if x is not None}
    if layout.max_envs is not None:  # --num-envs may shrink a method's batch, but not enlarge it
        batch = recorded.get("num_envs") or usual_option(reference, recipe, own, "num_envs")
        chosen["num_envs"] = min(layout.max_envs, batch or layout.max_envs)
    settings = configure(reference, recipe, {**recorded, **chosen, **own}, inputs)
    if settings.algorithm.plan(Spec(*family.spaces, horizon=1)).demonstrations:
        inputs = dataclasses.replace(inputs, demos=shared.demos, columns=shared.columns)
    return settings._replace(inputs=inputs)

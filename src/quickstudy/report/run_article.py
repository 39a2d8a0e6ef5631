"""One run's part of the page."""

from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

from quickstudy.core.extensions import extension
from quickstudy.plants.checks.survey import scenario_warning
from quickstudy.report.adaptation import adaptation_curve
from quickstudy.report.commands import python_objects, train_command
from quickstudy.report.learning import duration, learning_curves, time_split
from quickstudy.report.markup import Parts, counted, grid, note, section, tag
from quickstudy.report.measuring import Measured
from quickstudy.report.parameters import return_by_parameter, return_by_unit
from quickstudy.report.subjects import Run
from quickstudy.report.summary import Summary, run_summary
from quickstudy.runs.storage.config import literals_to_json, recipe_to_json


def run_article(run: Run) -> Element:
    config, history = run.config, run.history
    title = f"{config.algorithm.rpartition(':')[2]} on {config.env_name}"
    facts = [run.name, f"seed {config.run.seed}"]
    facts += [f"preset {config.preset}"] if config.preset else []
    if history.lines:
        facts.append(counted(history.last("iteration"), "iteration"))
        facts += [counted(history.last("env_steps"), "step"), duration(history.last("seconds"))]
    if isinstance(run.measured, Measured):
        evaluated = [run_summary(run, run.measured).box(), *_scored(run, run.measured)]
    else:
        headline = "Not evaluated, so this page has no scores on new tasks."
        evaluated = [Summary("plain", headline).box(tag("p", run.measured, class_="reason"))]
        evaluated += [note(text)] if (text := scenario_warning(config.traits)) else []
    return tag(
        "article",
        tag("h2", title + ", adapted" * bool(config.adaptation)),
        tag("p", " · ".join(facts), class_="facts"),
        *evaluated,
        section("Learning", *learning_curves(config, history)),
        section("Where the time went", *time_split(config, history)),
        section("To repeat it", *_repetition(run)),
        section("Settings", settings_listing(run)),
    )


def _scored(run: Run, measured: Measured) -> Parts:
    main = measured.main
    if main.skill_paths:
        return [section("Trajectories", *extension("skill_trajectories")(main.skill_paths))]
    if measured.trails and measured.trails.stages:
        paths = extension("trajectories")(measured.trails, main.tasks)
    else:
        text = "Paths are drawn for skills and the built-in 2D families. To watch this one, try"
        paths = [note(text, "quickstudy play")]
    return [
        section("Adaptation" if main.summary.gain else "Score", *adaptation_curve(measured)),
        section("Where it does well and badly", *return_by_parameter(run.config, measured)),
        *([section("Units", *units)] if (units := return_by_unit(measured)) else []),
        section("Trajectories", *paths),
    ]


def _repetition(run: Run) -> Parts:
    config = run.config
    if objects := python_objects(config):
        parts = " and ".join(objects)
        return [note(f"No command can, as its {parts} came from Python. Run that code again.")]
    command = train_command(run.name, config, int(run.history.last("iteration")))
    notes = []
    if folder := config.recipe.import_path or config.algorithm_import_path:
        notes.append(note("Run it in the folder", folder))
    if config.adaptation is not None:
        text = "A run does not record the --seed or the --from file of adapt. Add yours."
        notes.append(note(text))
    return [tag("pre", tag("code", command)), *notes]


def settings_listing(run: Run) -> Element:
    config, environment = run.config, recipe_to_json(run.config.recipe)
    environment["env"] = config.recipe.env or config.env_name
    environment["horizon"] = config.spec.horizon
    environment["conditions"] = config.recipe.conditions and config.recipe.conditions.file
    spaces = {"observation": config.spec.observation, "action": config.spec.action}
    training = {**vars(config.budget), **vars(config.run), **config.layout.settings()}
    groups = {
        "Algorithm": {"algorithm": config.algorithm, "preset": config.preset, **config.options},
        "Environment": environment | (spaces if config.spec.team is None else {}),
        "Training": training | vars(config.inputs),
        "Versions": run.versions,
    }
    if (adapted := config.adaptation) is not None:
        groups["Adaptation"] = {**vars(adapted), "task": literals_to_json(adapted.task or {})}
    return grid((tag("div", tag("h4", k), _listing(x)) for k, x in groups.items()), "settings")


def _listing(settings: Mapping[str, Any]) -> Element:
    rows = (
        tag("div", tag("dt", name.replace("_", "-")), tag("dd", _shown(value)))
        for name, value in settings.items()
        if value not in (None, {}, [])
    )
    return tag("dl", *rows)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)

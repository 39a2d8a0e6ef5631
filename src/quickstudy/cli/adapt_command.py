"""`quickstudy adapt`."""

from collections.abc import Mapping, Sequence
from typing import Any

from quickstudy.cli.options import (
    add_columns,
    add_log_options,
    add_run_options,
    add_task_option,
    open_agent,
    open_run,
    typed_column,
    typed_columns,
    typed_task,
)
from quickstudy.cli.parser import Parser, number
from quickstudy.core.errors import InputError, shell_word
from quickstudy.core.options import flag
from quickstudy.core.tasks import describe_task
from quickstudy.proof.estimates import estimate_lines, has_estimates
from quickstudy.runs.agent import Agent, adapt_agent, adapt_from_recorded
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import sampler_for

_READING = ("columns", "column", "time")


def run(arguments: Sequence[str]) -> str:
    parser = Parser("adapt", "RUN [--task KEY=VALUE ...] --out DIR [options]", prints_json=False)
    add_task_option(parser, "the task's values")
    parser.add_argument("--out", metavar="DIR", help="a new run folder")
    parser.add_argument("--stages", type=number, metavar="N", help="(default: as trained)")
    parser.add_argument("--seed", type=number, metavar="N", help="of the episodes (default: 0)")
    text = "adapt belief, rl2 or pearl from these recorded episodes, and play none"
    parser.add_argument("--from", metavar="FILE", help=text)
    add_columns(parser)
    add_log_options(parser)
    add_run_options(parser)
    given = parser.parse(arguments)
    if not given.get("out"):
        parser.error("Say where the adapted run goes, with --out DIR.")

    RunFolder(given["out"]).require_unused()
    task: Any = typed_task(given)
    if "from" in given:
        return _from_recorded(given, task)
    if reading := given.keys() & _READING:
        parser.error(f"{flag(min(reading))} needs --from.")
    agent, family, layout = open_run(given)
    seed, earlier = given.get("seed", 0), agent._config.adaptation
    with sampler_for(family, layout) as sampler:
        if not task and earlier is not None:
            task = earlier.task or {}
        if not task and not family.has_instances:  # only host simulators have a default task
            (task,) = sampler.draw(1, run_key(seed, "evaluate", 0), "test")
        adapted = adapt_agent(agent, sampler, task, given.get("stages"), seed)
    adapted.save(given["out"])
    return (
        f"Adapted to {describe_task(task)} of {family.name} in {sampler.usage.env_steps:,} steps.\n"
        f"{_estimates(adapted)}To score it: quickstudy eval {shell_word(given['out'])}"
    )


def _from_recorded(given: Mapping[str, Any], task: Mapping[str, Any]) -> str:
    used = {"run", "checkpoint", "trust", "from", *_READING, "task", "stages", "out"}
    if ignored := given.keys() - used:
        raise InputError(f"--from plays no episodes, so it takes no {flag(min(ignored))}.")
    if task:
        agent, family, _ = open_run(given)
        family.task_from(task)
        trust.remember(trust.environment_code(agent._config.recipe, task))
    else:
        agent = open_agent(given)
    reading = typed_columns(given), typed_column(given), given.get("time")
    adapted = adapt_from_recorded(agent, given["from"], reading, given.get("stages"), task or None)
    adapted.save(given["out"])
    total = adapted._config.adaptation
    assert total is not None
    advice = f"quickstudy eval {shell_word(given['out'])}"
    return (
        f"Adapted from {given['from']}. In all it has seen {total.stages} "
        f"episode{'s' * (total.stages > 1)} and {total.env_steps:,} steps.\n{_estimates(adapted)}"
        + (f"To score it: {advice}" if task else "For eval to score it on their task, add --task.")
    )


def _estimates(agent: Agent) -> str:
    if not has_estimates(agent):
        return ""
    controller = agent.controller()
    lines = estimate_lines(controller.estimate())
    if controller.unfamiliar:
        lines.append(
            "What it saw fits no condition that it was trained on, so do not rely on that."
        )
    return "".join(f"{line}\n" for line in lines)

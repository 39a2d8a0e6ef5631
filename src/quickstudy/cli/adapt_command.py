"""`quickstudy adapt`."""

import shlex
from collections.abc import Sequence
from typing import Any

from quickstudy.cli.parser import Parser, key_values, number
from quickstudy.cli.run_options import add_run_options, open_run
from quickstudy.core.protocols import HostTasks
from quickstudy.core.tasks import describe_task
from quickstudy.envs.distributions import parse_literal
from quickstudy.runs.agent import adapt_agent
from quickstudy.runs.folder import RunFolder
from quickstudy.runs.keys import run_key
from quickstudy.sampling.sampler import sampler_for


def run(arguments: Sequence[str]) -> str:
    parser = Parser("adapt", "RUN [--task KEY=VALUE ...] --out DIR [options]", prints_json=False)
    parser.add_argument(
        "--task", nargs="+", action="extend", metavar="KEY=VALUE", help="the task's values"
    )
    parser.add_argument("--out", metavar="DIR", help="a new run folder")
    parser.add_argument("--stages", type=number, metavar="N", help="(default: as trained)")
    parser.add_argument("--seed", type=number, metavar="N", help="of the episodes (default: 0)")
    add_run_options(parser)
    given = parser.parse(arguments)
    if not given.get("out"):
        parser.error("Say where the adapted run goes, with --out DIR.")

    RunFolder(given["out"]).require_unused()
    texts = key_values("--task", given.get("task", ()))
    task: Any = {key: parse_literal(text) for key, text in texts.items()}
    agent, family, layout = open_run(given)
    seed, earlier = given.get("seed", 0), agent._config.adaptation
    with sampler_for(family, layout) as sampler:
        if not task and earlier is not None:
            task = earlier.task or {}
        if not task and not isinstance(family, HostTasks):  # no other kind has a default task
            (task,) = sampler.draw(1, run_key(seed, "evaluate", 0), "test")
        adapted = adapt_agent(agent, sampler, task, given.get("stages"), seed)
    adapted.save(given["out"])
    return (
        f"Adapted to {describe_task(task)} of {family.name} in {sampler.usage.env_steps:,} steps.\n"
        f"To score it: quickstudy eval {shlex.quote(given['out'])}"
    )

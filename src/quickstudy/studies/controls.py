"""Train a study's oracle or blind control, from what belief has learned."""

import shutil
from dataclasses import replace

import numpy as np

from quickstudy.belief.controls import Source, told_of
from quickstudy.plants.transforms.revealed import revealed_columns
from quickstudy.runs.agent import initial_state, restore_algorithm
from quickstudy.runs.loop import Callback
from quickstudy.runs.settings import StartingPoint
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.studies.comparison import Learner

_EXAMPLES = 512  # tasks, by which an oracle's columns are matched to θ


def train_control(control: Learner, callback: Callback) -> None:
    """An earlier run of it is replaced, as that began from a belief which has since learned on."""
    folder, run = RunFolder(control.folder.path.with_name("belief")), control.run
    config = folder.read_config()
    template = initial_state(restore_algorithm(config), config.spec, config.run.seed)
    best, last = (folder.load(name, template) for name in ("best", "last"))
    state, told = best.state._replace(replay=folder.replay.load(last.state).replay), None
    if control.role == "oracle" and (space := config.spec.task):
        tasks = run.family.sample(np.random.default_rng(0), _EXAMPLES, "train")
        told = told_of(space, space.vectors(tasks), revealed_columns(run.family, tasks))
    # Without belief's replay, or a θ to make the oracle's columns from, it begins from nothing.
    can_inherit = state.replay.written.any() and (told or control.role != "oracle")
    source = Source(state, config.spec, told) if can_inherit else None
    shutil.rmtree(control.folder.path, ignore_errors=True)
    start = StartingPoint(None, source, last.seen_tasks)
    replace(run, folder=control.folder, start=start).train(callback, Timetable())

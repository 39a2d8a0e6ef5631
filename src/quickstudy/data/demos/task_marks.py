"""Which task an episode was recorded on, so that a run that learns from it counts that as seen."""

import re

from quickstudy.data.demos.episodes import Episode

KEY = "quickstudy_task"
UNKNOWN_TASK = 0  # of an episode that names none, and so perhaps a test task


class _Marked(Episode):
    """The id is no field, so that an episode still unpacks into four."""

    task: int = UNKNOWN_TASK


def on_task(episode: Episode, task: int | None) -> Episode:
    if task is None:
        return episode
    marked = _Marked(*episode)
    marked.task = task
    return marked


def task_of(episode: Episode) -> int | None:
    return episode.task if isinstance(episode, _Marked) else None


def mark_of(episode: Episode) -> str:
    """Text, since a spreadsheet would round a number of 64 bits."""
    return f"task-{task_of(episode) or UNKNOWN_TASK:016x}"


def marked_task(mark: object) -> int:
    text = mark.decode(errors="replace") if isinstance(mark, bytes) else str(mark)
    match = re.fullmatch(r"task-([0-9a-f]{16})", text, re.IGNORECASE)
    return int(match[1], 16) if match else UNKNOWN_TASK

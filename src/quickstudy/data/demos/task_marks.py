"""Which task an episode was recorded on, so that a run that learns from it counts that as seen."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from quickstudy.data.demos.episodes import Episode

KEY = "quickstudy_task"
UNKNOWN_TASK = 0  # of an episode that names none, and so perhaps a test task

_EARLY_HEADER = re.compile(r"episode,step,(obs_\d+,)+(action_\d+,)+reward,terminated,truncated")
_EARLY_METADATA = {
    *("total_episodes", "total_steps", "data_format", "jpeg_encoding", "observation_space"),
    *("action_space", "dataset_id", "minari_version", "dataset_size"),
}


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


def of_unknown_tasks(episodes: Iterable[Episode]) -> list[Episode]:
    """For a recording of quickstudy's that lacks the marks."""
    return [on_task(each, task_of(each) or UNKNOWN_TASK) for each in episodes]


def is_unmarked_table(names: list[str], first: Episode) -> bool:
    """It has the very columns that `demos record` writes, and its row for the last observation."""
    has_last = len(first.observations) > len(first.actions)
    return has_last and bool(_EARLY_HEADER.fullmatch(",".join(filter(None, names))))


def is_own_dataset(metadata: Path) -> bool:
    """Minari's own collectors add more than this, or keep JPEG on."""
    if not metadata.is_file():
        return False
    written = json.loads(metadata.read_bytes())
    return written.keys() <= _EARLY_METADATA and written.get("jpeg_encoding") is False

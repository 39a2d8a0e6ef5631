"""JSON Lines: an object for each step, for each episode, or for each of RLlib's batches."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.extras.demos.episodes import Demonstrations, Episode, damage_reported, guess
from quickstudy.extras.demos.rllib import Unpacker, is_packed
from quickstudy.extras.demos.roles import ENDINGS, Columns, Roles, find_roles
from quickstudy.extras.demos.steps import split_episodes

Record = tuple[str, dict[str, Any]]  # a place such as "line 3", and the values by path

_COMMENT = r"[ \t]*(?:#|//|```).*"  # a comment, or the fence around pasted code
_OPENING = re.compile(rf"(?:\s*+{_COMMENT}+)*+\s*+(?:\[\s*)?\{{")


def is_json(text: str) -> bool:
    return bool(_OPENING.match(text))


def read_json_lines(name: str, text: str, columns: Columns) -> Demonstrations:
    text = re.sub(rf"(?m)^{_COMMENT}", "", text)
    try:
        records = [(place, _by_path(name, place, each)) for place, each in _objects(name, text)]
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to hold episodes.") from None
    keys = list(dict.fromkeys(key for _, values in records for key in values))
    roles, first = find_roles(name, keys, columns), records[0][1]
    if first.get("type") == "SampleBatch":
        unpacker = Unpacker(name)
        with damage_reported(name, "file of RLlib's batches"):
            for _, values in records:
                packed = [key for key in roles.names if is_packed(values.get(key))]
                values |= {key: list(unpacker.array(values[key])) for key in packed}
        steps = [step for record in records for step in _steps(name, record, roles)]
        episodes = split_episodes(_Table(name, steps), roles)
        return Demonstrations(name, "rllib", episodes, roles=roles)
    if _are_episodes(name, records, roles):
        episodes = [each for record in records for each in _episodes(name, record, roles)]
        _warn_of_vector_steps(name, records, roles, episodes)
    else:
        episodes = split_episodes(_Table(name, records), roles)
    return Demonstrations(name, "jsonl", episodes, roles=roles)


def _objects(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """The objects with their places, from JSON Lines or from one JSON document."""
    try:
        document = json.loads(text)
    except ValueError:
        pass
    else:
        items = document if isinstance(document, list) else [document]
        yield from ((f"item {number}", each) for number, each in enumerate(items, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except ValueError as error:
            fix = (
                "Mend that line"
                if line.rstrip().endswith("}")
                else "If the file is truncated, delete that line"
            )
            raise InputError(
                f"{name}, line {number}, column {getattr(error, 'pos', 0) + 1} is not JSON "
                f"({getattr(error, 'msg', 'too long a number')}). {fix}; each must hold one "
                "whole object."
            ) from None


def _by_path(name: str, place: str, value: Any, path: str = "") -> dict[str, Any]:
    if isinstance(value, dict):
        parts = (_by_path(name, place, x, f"{path}{key}/") for key, x in value.items())
        return {key: x for part in parts for key, x in part.items()}
    if not path:
        raise InputError(
            f'{name}, {place} is not an object, such as {{"obs": [0.1], "action": 1}}.'
        )
    return {path[:-1]: value}


def _are_episodes(name: str, records: list[Record], roles: Roles) -> bool:
    places = {_holds_episode(values, roles): place for place, values in reversed(records)}
    if True in places and False in places:
        raise InputError(
            f"{name}, {places[True]} looks like a whole episode, and {places[False]} like one "
            "step. Mend one of them: in an episode, the actions and the rewards are lists."
        )
    return True in places


def _holds_episode(record: dict[str, Any], roles: Roles) -> bool | None:
    """True for an episode and False for a step. None if it could be either, since a vector
    environment of size one wraps a step's values in lists."""
    obs, actions = (record.get(roles.columns_of(role)[0]) for role in ("obs", "action"))
    rewards = record.get(roles.scalars.get("reward", ""))
    if actions is None or actions == []:
        return None
    if not isinstance(actions, list) or not isinstance(rewards, list | None):
        return False
    if rewards and len(rewards) > 1:
        return True
    if not isinstance(obs, list) or len(obs) - len(actions) not in (0, 1):
        return False
    if len(actions) == 1:
        return True if len(obs) == 2 and isinstance(obs[0], list) else None
    return rewards is None and isinstance(obs[0], list)


def _episodes(name: str, record: Record, roles: Roles) -> list[Episode]:
    given = {role: x for role, x in roles.scalars.items() if record[1].get(x) is not None}
    listed = {role: x for role, x in given.items() if isinstance(record[1][x], list)}
    steps = _steps(name, record, roles._replace(scalars=listed))
    # A single ending flag for the episode goes on its last step.
    endings = {role: x for role, x in given.items() if role in ENDINGS and role not in listed}
    for _, step in steps:
        step |= {key: step is steps[-1][1] and record[1][key] for key in endings.values()}
    return split_episodes(
        _Table(name, steps), roles._replace(scalars=listed | endings), as_one=True
    )


def _warn_of_vector_steps(
    name: str, records: list[Record], roles: Roles, episodes: list[Episode]
) -> None:
    """Warn if the lists may hold one step of several environments, and not an episode."""
    lengths = {len(values[roles.columns_of("action")[0]]) for _, values in records}
    flags = [values.get(roles.scalars.get("done", "")) for _, values in records]
    unended = any(isinstance(each, list) and not any(each) for each in flags)
    is_doubtful = (unended or len(episodes) > len(records)) and "episode" not in roles.chosen
    if len(records) > 1 and len(lengths) == 1 and is_doubtful:
        guess(
            f"The lists in {name} are read as steps that follow one another, though its flags do "
            "not end them. If they are across environments, give each its own line and an env_id. "
            "If not, give --columns episode=none."
        )


def _steps(name: str, record: Record, roles: Roles) -> list[Record]:
    place, values = record
    lists = {key: values.get(key) for key in roles.names}
    lengths = {key: len(x) if isinstance(x, list) else 0 for key, x in lists.items()}
    if not min(lengths.values()) or max(lengths.values()) - min(lengths.values()) > 1:
        found = ", ".join(f"{count} of {key}" for key, count in lengths.items())
        raise InputError(f"{name}, {place} has {found}. Each needs a list with one for each step.")
    return [
        (f"{place}, step {step}", {k: x[step] for k, x in lists.items() if x[step:]})  # type: ignore[index]
        for step in range(max(lengths.values()))
    ]


class _Table:
    """A `steps.Table` whose rows are JSON objects."""

    has_blanks = True

    def __init__(self, name: str, records: list[Record]) -> None:
        self.name, self.records = name, records
        self._numbers: dict[str, np.ndarray] = {}

    def numbers(self, column: str) -> np.ndarray:
        if column not in self._numbers:
            values = [record.get(column) for _, record in self.records]
            rows = [row for row, value in enumerate(values) if value is not None]
            filled = _array([values[row] for row in rows])
            if filled is None:
                raise self._bad_cell(column, rows)
            self._numbers[column] = np.full((len(values), *filled.shape[1:]), np.nan)
            self._numbers[column][rows] = filled
        return self._numbers[column]

    def labels(self, column: str) -> np.ndarray:
        values = [record.get(column) for _, record in self.records]
        if None in values:
            raise InputError(f"{self.place(values.index(None), column)} is missing. Fill it in.")
        return np.array(list(map(str, values)), object)

    def cell(self, row: int, column: str) -> object:
        return self.records[row][1].get(column)

    def place(self, row: int, column: str) -> str:
        return f"{self.name}, {self.records[row][0]}, key {column!r}"

    def _bad_cell(self, column: str, rows: list[int]) -> InputError:
        first = self.records[rows[0]][1][column]
        row = next((x for x in rows if _array([first, self.records[x][1][column]]) is None), 0)
        text = json.dumps(self.cell(row, column), default=str)
        return InputError(
            f"{self.place(row, column)} is {text[:60]}. It must be numbers, without quotes, and of "
            "the same width in every step."
        )


def _array(values: list[Any]) -> np.ndarray | None:
    try:
        array = np.array(values)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None

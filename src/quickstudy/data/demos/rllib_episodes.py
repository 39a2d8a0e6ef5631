"""RLlib's episode format: each row is the state of an episode, or of a piece of one, in msgpack."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.data.demos.episodes import Episode, each_member
from quickstudy.data.demos.guards import from_extra
from quickstudy.data.demos.roles import Columns, picked, require_only


def rllib_episodes(name: str, rows: Iterable[bytes], columns: Columns) -> list[Episode]:
    require_only(name, columns, "obs")
    msgpack = from_extra("msgpack", f"{name} has RLlib's episodes, which")
    pieces: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        state = msgpack.unpackb(row, object_hook=_array, strict_map_key=False)
        if "agent_episodes" in state:
            raise InputError(f"{name} has episodes of several agents. Record one agent's alone.")
        if state["t"] > state["t_started"]:
            pieces.setdefault(state["id_"], []).append(state)

    episodes: list[Episode] = []
    for states in pieces.values():
        reached = None
        for state in sorted(states, key=lambda each: each["t_started"]):
            piece = _piece(name, state, columns)
            episodes.append(
                _joined(episodes.pop(), piece) if state["t_started"] == reached else piece
            )
            reached = state["t"]
    return episodes


def _array(value: dict[Any, Any]) -> Any:
    """As msgpack-numpy writes one. Its own reader would unpickle an array of objects."""
    if b"nd" not in value:
        return value
    if value.get(b"kind"):
        return None
    return np.frombuffer(value[b"data"], value[b"type"]).reshape(value.get(b"shape", ()))


def _piece(name: str, state: dict[str, Any], columns: Columns) -> Episode:
    obs, actions, rewards = (_buffer(state[x]) for x in ("observations", "actions", "rewards"))
    if "" not in actions:
        raise InputError(
            f"{name} has no plain actions. A Dict or a Tuple of them is not supported."
        )
    if "obs" in columns:
        obs = {key: obs[key] for key in picked(name, list(obs), columns["obs"])}
    return Episode(obs.get("", obs), actions[""], rewards[""], bool(state["is_terminated"]))


def _buffer(buffer: dict[str, Any]) -> dict[str, np.ndarray]:
    """It begins with some steps of the piece before."""
    if buffer.get("finalized"):
        whole = dict(_leaves(buffer["data"]))
    else:
        steps = [dict(_leaves(step)) for step in buffer["data"]]
        whole = {path: [step[path] for step in steps] for path in steps[0]}
    return {path: np.array(x[buffer["lookback"] :]) for path, x in whole.items()}


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(np.ndim(x) or isinstance(x, dict) for x in value):
        value = dict(enumerate(value))  # a Tuple's members
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, f"{path}{key}/")
    else:
        yield path[:-1], value


def _joined(first: Episode, second: Episode) -> Episode:
    obs = each_member(lambda x, y: np.concatenate([x[:-1], y]), first[0], second[0])
    actions = np.concatenate([first.actions, second.actions])
    rewards = np.concatenate([np.asarray(each.rewards) for each in (first, second)])
    return Episode(obs, actions, rewards, second.terminated)

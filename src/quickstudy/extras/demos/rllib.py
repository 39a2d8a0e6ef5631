"""RLlib's own encodings: episodes in msgpack, and arrays packed as base64 of LZ4 of a pickle.

Nothing is unpickled. The numbers of a packed array are copied out of its bytes.
"""

import base64
import pickletools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from quickstudy.core.errors import InputError
from quickstudy.extras.demos.episodes import (
    Episode,
    chosen_members,
    each_member,
    from_extra,
    no_plain_actions,
    require_within_limit,
)
from quickstudy.extras.demos.roles import Columns, require_only

REFUSAL = (
    "holds pickles of more than plain arrays. Loading one can run any code, so quickstudy never "
    "does. Have RLlib record flat observations, with output_compress_columns=[]."
)

_START = "BCJNG"  # LZ4's mark, in base64
_PIECE_BYTES = 1 << 16
_MOST_OPCODES = 200
# The texts in the pickle of an array of numbers, before protocol 5 and from then on.
_WORDS = re.compile(
    r"numpy\._?core\.(multiarray _reconstruct numpy ndarray|numeric _frombuffer numpy) "
    r"(numpy )?dtype (?P<kind>[biuf]\d) (?P<bytes>[<>|])( (?P<order>[CF]))?"
)


def rllib_episodes(name: str, rows: Iterable[bytes], columns: Columns) -> list[Episode]:
    """Each row is the state of an episode, or of a piece of one."""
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
    """An array as msgpack-numpy writes it. Its own reader would unpickle objects."""
    if b"nd" not in value:
        return value
    if value.get(b"kind"):
        return None
    return np.frombuffer(value[b"data"], value[b"type"]).reshape(value.get(b"shape", ()))


def _piece(name: str, state: dict[str, Any], columns: Columns) -> Episode:
    obs, actions, rewards = (_buffer(state[x]) for x in ("observations", "actions", "rewards"))
    if "" not in actions:
        raise no_plain_actions(name)
    obs = chosen_members(name, obs, columns)
    return Episode(obs.get("", obs), actions[""], rewards[""], bool(state["is_terminated"]))


def _buffer(buffer: dict[str, Any]) -> dict[str, np.ndarray]:
    """A buffer's arrays by path, without the `lookback` steps of the piece before."""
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


def is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_START)


class Unpacker:
    """For the arrays of one dataset, which share its limit on size."""

    def __init__(self, name: str) -> None:
        self._name, self._size = name, 0
        self._layout: tuple[bytes, bytes, np.ndarray] | None = None

    def array(self, text: str) -> np.ndarray:
        pickled = self._decompressed(text)
        if self._layout is not None:  # most rows differ only in their numbers
            before, after, like = self._layout
            fits = len(pickled) == len(before) + like.nbytes + len(after)
            if fits and pickled.startswith(before) and pickled.endswith(after):
                return np.ndarray(like.shape, like.dtype, pickled, len(before), like.strides)
        return self._parsed(pickled)

    def _decompressed(self, text: str) -> bytes:
        pieces = []
        with pa.CompressedInputStream(pa.BufferReader(base64.b64decode(text)), "lz4") as stream:
            while piece := stream.read(_PIECE_BYTES):
                self._size += len(piece)
                require_within_limit(self._name, self._size)
                pieces.append(piece)
        return b"".join(pieces)

    def _parsed(self, pickled: bytes) -> np.ndarray:
        listing = zip(range(_MOST_OPCODES), pickletools.genops(pickled), strict=False)
        codes: list[tuple[str, Any, Any]] = [(op.name, x, at) for _, (op, x, at) in listing]
        names = [name for name, *_ in codes]
        words = _WORDS.fullmatch(" ".join(x for _, x, _ in codes if isinstance(x, str)))
        if not words or names[-1] != "STOP":
            raise InputError(f"{self._name} {REFUSAL}")
        place = max(i for i, (_, x, _) in enumerate(codes) if isinstance(x, bytes | bytearray))
        if words["order"]:
            around, order = codes[names.index("BUILD") :], words["order"]
        else:  # a version number comes before the shape, and a flag before the numbers
            start = names.index("MARK") + 2
            around = codes[start : names.index("STACK_GLOBAL", start)]
            order = "F" if names[place - 1] == "NEWTRUE" else "C"
        shape = [x for name, x, _ in around if name.startswith("BININT")]
        content, end = codes[place][1], codes[place + 1][2]
        values = np.frombuffer(content, words["bytes"] + words["kind"])
        array = values.reshape(shape, order="F" if order == "F" else "C")
        self._layout = pickled[: end - len(content)], pickled[end:], array
        return array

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
    SizeBudget,
    each_member,
    episode_from_paths,
    from_extra,
)
from quickstudy.extras.demos.roles import Columns, require_only

PICKLE_REFUSAL = (
    "holds pickles of more than plain arrays. Loading one can run any code, so quickstudy never "
    "does. Have RLlib record flat observations, with output_compress_columns=[]."
)

_BUFFERS = ("observations", "actions", "rewards")
_LZ4_MAGIC = "BCJNG"  # in base64
_BLOCK_BYTES = 1 << 16
_MOST_OPCODES = 200
# The strings in a numeric array's pickle: _reconstruct up to protocol 4, and _frombuffer in 5.
_ARRAY_STRINGS = re.compile(
    r"numpy\._?core\.(multiarray _reconstruct numpy ndarray|numeric _frombuffer numpy) "
    r"(numpy )?dtype (?P<kind>[biuf]\d) (?P<bytes>[<>|])( (?P<order>[CF]))?"
)


def rllib_episodes(name: str, rows: Iterable[bytes], columns: Columns) -> list[Episode]:
    """Each row is a serialized episode or a chunk of one. Consecutive chunks are joined."""
    require_only(name, columns, "obs")
    msgpack = from_extra("msgpack", f"{name} has RLlib's episodes, which")
    chunks: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        state = msgpack.unpackb(row, object_hook=_array, strict_map_key=False)
        if "agent_episodes" in state:
            raise InputError(f"{name} has episodes of several agents. Record one agent's alone.")
        if state["t"] > state["t_started"]:
            chunks.setdefault(state["id_"], []).append(state)

    episodes: list[Episode] = []
    for states in chunks.values():
        reached = None
        for state in sorted(states, key=lambda each: each["t_started"]):
            arrays = {path: x for key in _BUFFERS for path, x in _buffer(state[key], key).items()}
            chunk = episode_from_paths(name, arrays, columns, state["is_terminated"])
            follows = state["t_started"] == reached
            episodes.append(_joined(episodes.pop(), chunk) if follows else chunk)
            reached = state["t"]
    return episodes


def _array(value: dict[Any, Any]) -> Any:
    """An array as msgpack-numpy writes it. Its own reader would unpickle objects."""
    if b"nd" not in value:
        return value
    if value.get(b"kind"):
        return None
    return np.frombuffer(value[b"data"], value[b"type"]).reshape(value.get(b"shape", ()))


def _buffer(buffer: dict[str, Any], key: str) -> dict[str, np.ndarray]:
    """A buffer's arrays by path, without the `lookback` steps of the previous chunk."""
    if buffer.get("finalized"):
        whole = dict(_leaves(buffer["data"], key))
    else:
        steps = [dict(_leaves(step, key)) for step in buffer["data"]]
        whole = {path: [step[path] for step in steps] for path in steps[0]}
    return {path: np.array(x[buffer["lookback"] :]) for path, x in whole.items()}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(np.ndim(x) or isinstance(x, dict) for x in value):
        value = dict(enumerate(value))  # a Tuple's members
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, f"{path}/{key}")
    else:
        yield path, value


def _joined(first: Episode, second: Episode) -> Episode:
    obs = each_member(lambda x, y: np.concatenate([x[:-1], y]), first[0], second[0])
    actions = np.concatenate([first.actions, second.actions])
    rewards = np.concatenate([np.asarray(each.rewards) for each in (first, second)])
    return Episode(obs, actions, rewards, second.terminated)


def is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_LZ4_MAGIC)


class Unpacker:
    """Decodes the packed arrays of one dataset, which share its size limit."""

    def __init__(self, name: str) -> None:
        self._name, self._budget = name, SizeBudget(name)
        self._layout: tuple[bytes, bytes, np.ndarray] | None = None

    def array(self, text: str) -> np.ndarray:
        pickled = self._decompressed(text)
        if self._layout is not None:  # skip parsing if only the numbers differ from the last row
            before, after, like = self._layout
            fits = len(pickled) == len(before) + like.nbytes + len(after)
            if fits and pickled.startswith(before) and pickled.endswith(after):
                return np.ndarray(like.shape, like.dtype, pickled, len(before), like.strides)
        return self._parsed(pickled)

    def _decompressed(self, text: str) -> bytes:
        blocks = []
        with pa.CompressedInputStream(pa.BufferReader(base64.b64decode(text)), "lz4") as stream:
            while block := stream.read(_BLOCK_BYTES):
                self._budget.add(len(block))
                blocks.append(block)
        return b"".join(blocks)

    def _parsed(self, pickled: bytes) -> np.ndarray:
        listing = zip(range(_MOST_OPCODES), pickletools.genops(pickled), strict=False)
        codes: list[tuple[str, Any, Any]] = [(op.name, x, at) for _, (op, x, at) in listing]
        names = [name for name, *_ in codes]
        strings = _ARRAY_STRINGS.fullmatch(" ".join(x for _, x, _ in codes if isinstance(x, str)))
        if not strings or names[-1] != "STOP":
            raise InputError(f"{self._name} {PICKLE_REFUSAL}")
        place = max(i for i, (_, x, _) in enumerate(codes) if isinstance(x, bytes | bytearray))
        if strings["order"]:
            around, order = codes[names.index("BUILD") :], strings["order"]
        else:  # the state is (version, shape, dtype, is_fortran, bytes)
            start = names.index("MARK") + 2
            around = codes[start : names.index("STACK_GLOBAL", start)]
            order = "F" if names[place - 1] == "NEWTRUE" else "C"
        shape = [x for name, x, _ in around if name.startswith("BININT")]
        content, end = codes[place][1], codes[place + 1][2]
        values = np.frombuffer(content, strings["bytes"] + strings["kind"])
        array = values.reshape(shape, order="F" if order == "F" else "C")
        self._layout = pickled[: end - len(content)], pickled[end:], array
        return array

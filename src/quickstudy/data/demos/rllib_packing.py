"""RLlib packs an array as base64 of LZ4 of a pickle. Only its numbers are copied out."""

import base64
import pickletools
import re
from typing import Any

import numpy as np
import pyarrow as pa

from quickstudy.core.errors import InputError
from quickstudy.data.demos.guards import require_within_limit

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

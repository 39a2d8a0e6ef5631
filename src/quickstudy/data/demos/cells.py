"""The text of one cell, as people and their programs write numbers, flags and vectors."""

import math
import re

_FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
# What NumPy and PyTorch print around their values.
_WRAPPING = re.compile(r"(np\.\w+|array|tensor)\(|,\s*(dtype|device|shape)=(\(.*?\)|[^,)]*)|[][()]")
_BARE_COMMA, _OTHER_GAP = re.compile(r"\d,\d"), re.compile(r"[\d.](\s*;|,?\s)\s*[-+\d.]")

DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
DECIMAL_POINT = r"^[+-]?\d*\.\d+([eE][+-]?\d+)?$"
THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


def cell_values(text: str) -> list[float]:
    """One value, or a vector's. A ValueError's message goes on from "the cell is ...,"."""
    text = text.strip().lower().replace("−", "-")
    if "..." in text or "…" in text:
        raise ValueError("a vector with its middle left out. Save every value, as with .tolist()")
    bare = _WRAPPING.sub("", text).strip()
    if _BARE_COMMA.search(bare) and _OTHER_GAP.search(re.sub(r"\]\s*,\s*\[", ",", text)):
        raise ValueError("where a comma could be a decimal mark or a gap. Use decimal points")
    if re.fullmatch(r"\([\d.,]+\)", text) and "," not in text:
        raise ValueError("which could be a negative amount. Use a minus sign, or no brackets")
    return [_value(word) for word in re.split(r"\s*[,;]\s*|\s+", bare.rstrip(","))]


def _value(word: str) -> float:
    if _NUMBER.fullmatch(word):
        return float(word)
    if word in _FLAGS or word in _MISSING:
        return _FLAGS.get(word, math.nan)
    raise ValueError("which is not a number. Write plain numbers, without units or notes")

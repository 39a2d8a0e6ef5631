"""The text of one cell, as people and their programs write numbers, flags and vectors."""

import math
import re

_FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
# What NumPy and PyTorch print around their values.
_WRAPPING = re.compile(r"(np\.\w+|array|tensor)\(|,\s*(dtype|device|shape)=(\(.*?\)|[^,)]*)|[][()]")
_BARE_COMMA, _OTHER_GAP = re.compile(r"\d,\d"), re.compile(r"[\d.](\s*;|,?\s)\s*[-+\d.]")
_NOT_BRACKETS = re.compile(r"[^][()]+")
_PADDED_PAIR = re.compile(r"[+-]?\d+,0\d+|-0,\d+")  # nobody writes whole numbers so

DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
DECIMAL_POINT = r"^[+-]?\d*\.\d+([eE][+-]?\d+)?$"
THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


def cell_values(text: str, decimal_commas: bool = False) -> list[float]:
    """One value, or a vector's. A ValueError's message goes on from "the cell is ...,"."""
    text = text.strip().lower().replace("−", "-")
    if "..." in text or "…" in text:
        raise ValueError("a vector with its middle left out. Save every value, as with .tolist()")
    if not _is_balanced(text):
        raise ValueError("whose brackets do not match. It may be cut short: mend that row")
    bare = _WRAPPING.sub("", text).strip()
    if (
        (decimal_commas and re.match(DECIMAL_COMMA, bare))
        or _PADDED_PAIR.fullmatch(bare)
        or (_BARE_COMMA.search(bare) and _OTHER_GAP.search(re.sub(r"\]\s*,\s*\[", ",", text)))
    ):
        raise ValueError("where a comma could be a decimal mark or a gap. Use decimal points")
    if re.fullmatch(r"\([\d.,]+\)", text) and "," not in text:
        raise ValueError("which could be a negative amount. Use a minus sign, or no brackets")
    return [_value(word) for word in re.split(r"\s*[,;]\s*|\s+", bare.rstrip(","))]


def is_data(text: str) -> bool:
    """Does it begin as a number, a flag or a vector does? A blank one counts."""
    bare = _WRAPPING.sub("", text[:200].lower().replace("−", "-")).strip()
    words = re.split(r"[\s,;]+", bare)[: 3 if len(text) > 200 else None]
    return all(_NUMBER.fullmatch(x) or x in _FLAGS or x in _MISSING for x in words)


def _is_balanced(text: str) -> bool:
    brackets = _NOT_BRACKETS.sub("", text)
    while (fewer := brackets.replace("[]", "").replace("()", "")) != brackets:
        brackets = fewer
    return not brackets


def _value(word: str) -> float:
    if _NUMBER.fullmatch(word):
        return float(word)
    if word in _FLAGS or word in _MISSING:
        return _FLAGS.get(word, math.nan)
    raise ValueError("which is not a number. Write plain numbers, without units or notes")

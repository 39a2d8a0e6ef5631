"""The distributions that `--vary` draws from, and the reading of literals. Nothing is evaluated."""

import ast
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, suggestion

_FORMS = {
    "uniform": "uniform(low, high)",
    "loguniform": "loguniform(low, high)",
    "normal": "normal(mean, std)",
    "choice": "choice(a, b, ...)",
    "scale": "scale(low, high)",
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Distribution:
    """A distribution of a key's values. `str` gives the text that `--vary` takes."""

    kind: str
    arguments: tuple[Any, ...]
    nominal: Any = field(default=1.0, compare=False, repr=False)  # what `scale` multiplies

    def __post_init__(self) -> None:
        object.__setattr__(self, "arguments", plain(self.arguments))
        if self.kind == "choice":
            if not self.arguments:
                raise InputError("choice needs values, as in choice(1, 2, 3).")
            return
        try:
            first, second = np.broadcast_arrays(*(np.asarray(x, float) for x in self.arguments))
        except (TypeError, ValueError):
            raise InputError(
                f"{self} is not {_FORMS[self.kind]} with two numbers, or two lists of one length."
            ) from None
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(second - first).all():
                raise InputError(f"{self} needs finite numbers.")
        if self.kind == "normal" and (second < 0).any():
            raise InputError(f"{self} has a negative standard deviation.")
        if self.kind != "normal" and (first > second).any():
            raise InputError(f"{self} has its bounds reversed: write {_FORMS[self.kind]}.")
        if self.kind in ("loguniform", "scale") and (first <= 0).any():
            example = " They are factors: for ±30%, write scale(0.7,1.3)." * (self.kind == "scale")
            raise InputError(f"{self} needs bounds above zero.{example}")

    def sample(self, rng: np.random.Generator) -> Any:
        if self.kind == "choice":
            return task_value(self.arguments[rng.integers(len(self.arguments))])
        first, second = (np.asarray(x, float) for x in self.arguments)
        if self.kind in ("loguniform", "scale"):
            value = self.nominal * np.exp(rng.uniform(np.log(first), np.log(second)))
        else:
            value = (rng.uniform if self.kind == "uniform" else rng.normal)(first, second)
        return value if np.ndim(value) else float(value)

    @property
    def is_constant(self) -> bool:
        if self.kind == "normal":
            return not np.any(self.arguments[1])
        return all(value == self.arguments[0] for value in self.arguments)

    def around(self, key: str, nominal: Any) -> "Distribution":
        """This `scale` distribution, applied to the simulator's own value of `key`."""
        nominal = np.array(nominal, float)
        if not (nominal.any() and np.isfinite(nominal).all()):
            raise InputError(
                f"{key} is {nominal.tolist()} in the simulator, which {self} would not change. "
                "Give its range, as in uniform(0,1)."
            )
        if any(np.shape(bound) not in ((), nominal.shape) for bound in self.arguments):
            raise InputError(f"{key} has shape {nominal.shape}, which {self} does not fit.")
        return replace(self, nominal=nominal)

    def __str__(self) -> str:
        return f"{self.kind}({','.join(map(repr, self.arguments))})"


def uniform(low: Any, high: Any) -> Distribution:
    """Uniform between two numbers, or between two vectors component by component."""
    return Distribution("uniform", (low, high))


def loguniform(low: Any, high: Any) -> Distribution:
    """Uniform in the logarithm, for a quantity whose range spans orders of magnitude."""
    return Distribution("loguniform", (low, high))


def normal(mean: Any, std: Any) -> Distribution:
    """Normal, for a number or for a vector with independent components."""
    return Distribution("normal", (mean, std))


def choice(*values: Any) -> Distribution:
    """One of the values, each equally likely."""
    return Distribution("choice", values)


def scale(low: Any, high: Any) -> Distribution:
    """The simulator's own value, times a factor that is uniform in the logarithm."""
    return Distribution("scale", (low, high))


def parse_distribution(text: str) -> Distribution:
    forms = ", ".join(_FORMS.values())
    match = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text, re.DOTALL)
    if match is None:
        raise InputError(f"{text!r} is not a distribution. Write one of {forms}.")
    kind = match[1].lower()
    if kind not in _FORMS:
        raise InputError(
            f"There is no distribution {match[1]}.{suggestion(kind, _FORMS)} There are {forms}."
        )
    try:
        arguments = _literal(f"[{match[2]}]")
    except _UNREADABLE:
        raise InputError(f"Cannot read {text!r}: write {_FORMS[kind]} with plain values.") from None
    return Distribution(kind, tuple(arguments))


def parse_literal(text: str) -> Any:
    """A number, true, false, none, or a quoted text, list or dict. Anything else is text."""
    try:
        return _literal(text.strip())
    except _UNREADABLE:
        if text.lstrip().startswith(("[", "{")):
            raise InputError(f"Cannot read {text!r}: write a list as [1,2].") from None
        return text


class _BareWords(ast.NodeTransformer):
    """A shell strips the quotes from choice('wet','dry'), so a bare word is text."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        if node.id in ("inf", "nan"):
            return ast.Constant(float(node.id))
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))


def _literal(text: str) -> Any:
    value = ast.literal_eval(_BareWords().visit(ast.parse(text, mode="eval")))
    if not is_literal(value):
        raise ValueError(text)
    return value


def is_literal(value: Any) -> bool:
    """Whether `repr` writes it in a form that `parse_literal` reads back."""
    if isinstance(value, list | tuple):
        return all(map(is_literal, value))
    if isinstance(value, dict):
        return all(map(is_literal, [*value, *value.values()]))
    return value is None or type(value) in (bool, int, float, str)


def plain(value: Any) -> Any:
    """The same value with Python's numbers and lists in place of NumPy's."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def task_value(value: Any) -> Any:
    """A list of numbers reaches the environment as an array, as a drawn vector does."""
    if isinstance(value, float) and math.isnan(value):
        raise InputError("A task cannot hold NaN. Give a number.")
    if isinstance(value, list):
        try:
            array = np.asarray(value)
        except ValueError:  # ragged
            return value
        return array if array.dtype.kind in "iuf" else value
    return value

"""Turn a derivative on small arrays into the same arithmetic on Python's floats.

NumPy takes about a microsecond for an operation, however few numbers it has, and a float takes a
thirtieth of that. The derivative is called once on symbols, which write down what is done to them.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partialmethod
from numbers import Real
from typing import Any

import numpy as np

Traced = Callable[[float, list[float], list[float]], list[float]]

_MOST_OPERATIONS = 2000
_OPERATORS = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "truediv": "{} / {}"}
_OPERATORS["pow"] = "math.pow({}, {})"  # `**` would give a complex number
# On an array of objects, NumPy's function calls the method of its name.
_FUNCTIONS = {
    x: x for x in ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
}
_FUNCTIONS |= {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "__abs__": "fabs"}


class _Symbol:
    """It has no value, so a branch on it raises TypeError, as does a function of `math`."""

    def __init__(self, name: str, lines: list[str], constants: list[float]) -> None:
        self.name, self._lines, self._constants = name, lines, constants

    def _applied(self, form: str, *others: Any) -> Any:
        if not all(isinstance(x, _Symbol | Real) for x in others):
            return NotImplemented  # an array then applies it to each entry
        if len(self._lines) > _MOST_OPERATIONS:
            raise TypeError("NumPy is the faster on so many numbers")
        operands = [self.name, *map(self.named, others)]
        self._lines.append(f"v{len(self._lines)} = {form.format(*operands)}")
        return _Symbol(f"v{len(self._lines) - 1}", self._lines, self._constants)

    def named(self, value: Any) -> str:
        """A constant is no part of the text, so that one compiled text serves all parameters."""
        if isinstance(value, _Symbol):
            return value.name
        self._constants.append(float(value))
        return f"c{len(self._constants) - 1}"

    def _refuse(self, *others: Any) -> bool:
        raise TypeError("a symbol has no value")

    __bool__ = __eq__ = __ne__ = _refuse


for _name, _form in _OPERATORS.items():
    setattr(_Symbol, f"__{_name}__", partialmethod(_Symbol._applied, _form))
    setattr(_Symbol, f"__r{_name}__", partialmethod(_Symbol._applied, _form.format("{1}", "{0}")))
for _name, _form in {
    "__neg__": "-{}",
    **{k: f"math.{x}({{}})" for k, x in _FUNCTIONS.items()},
}.items():
    setattr(_Symbol, _name, partialmethod(_Symbol._applied, _form))


def traced(
    derivative: Callable[..., Any], states: int, inputs: int, p: Mapping[str, Any]
) -> Traced | None:
    """None if it does more than arithmetic. Whatever else it reads is taken as a constant."""
    lines, constants = list[str](), list[float]()
    t = _Symbol("t", lines, constants)
    x, u = (
        [f"{letter}{n}" for n in range(count)] for letter, count in (("x", states), ("u", inputs))
    )
    try:
        symbols = (np.array([_Symbol(name, lines, constants) for name in each]) for each in (x, u))
        found = derivative(t, *symbols, p)
        parts = found if isinstance(found, list | tuple) else [found]
        results = [t.named(each) for part in parts for each in np.ravel(part)]
    except Exception:
        return None
    body = [f"[{', '.join(x)}], [{', '.join(u)}] = x, u", *lines, f"return [{', '.join(results)}]"]
    return _compiled(len(constants), "; ".join(body))(*constants)


@lru_cache(maxsize=16)
def _compiled(constants: int, body: str) -> Callable[..., Traced]:
    scope: dict[str, Any] = {"math": math}
    names = ", ".join(f"c{n}" for n in range(constants))
    exec(f"def bound({names}):\n def rates(t, x, u): {body}\n return rates", scope)
    return scope["bound"]

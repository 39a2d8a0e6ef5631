"""Constants that a class's body works out from others, as in `INERTIA = MASS * LENGTH**2`."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class _Formula(NamedTuple):
    owner: type
    name: str
    uses: frozenset[str]
    code: CodeType


def derived_constants(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The other constants that would differ if the class's source had these values."""
    changed = dict(values)
    for formula in _formulas(cls):
        # A subclass that replaces a constant leaves its parent's formulas as they were.
        own = {name: x for name, x in changed.items() if _definer(cls, name) is formula.owner}
        is_used = _definer(cls, formula.name) is formula.owner and formula.name not in values
        if is_used and formula.uses & own.keys():
            scope = {**vars(sys.modules[formula.owner.__module__]), **vars(formula.owner), **own}
            changed[formula.name] = eval(formula.code, scope)  # the simulator's code, as imported
    return {name: value for name, value in changed.items() if name not in values}


def _definer(cls: type, name: str) -> type | None:
    return next((each for each in cls.__mro__ if name in vars(each)), None)


@lru_cache(maxsize=64)
def _formulas(cls: type) -> list[_Formula]:
    return [formula for each in reversed(cls.__mro__) for formula in _own_formulas(each)]


def _own_formulas(cls: type) -> list[_Formula]:
    if cls.__module__.partition(".")[0] in ("builtins", "typing", "abc") or (
        cls.__module__ == "gymnasium.core"
    ):
        return []
    try:
        body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError, SyntaxError):  # written in C, or typed at a prompt
        return []
    formulas = []
    for statement in getattr(body, "body", ()):
        for target, value in _assignments(statement):
            uses = frozenset(node.id for node in ast.walk(value) if isinstance(node, ast.Name))
            code = compile(ast.Expression(value), f"<{cls.__name__}>", "eval")
            formulas.append(_Formula(cls, target, uses, code))
    return formulas


def _assignments(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    pairs = [(target, statement.value) for target in targets]
    if isinstance(targets[0], ast.Tuple) and isinstance(statement.value, ast.Tuple):
        pairs = list(zip(targets[0].elts, statement.value.elts, strict=False))
    return [(target.id, value) for target, value in pairs if isinstance(target, ast.Name)]

"""Recompute the constants that a class or a module derives from a key.

A line such as `INERTIA = MASS * LENGTH**2` is read from the source, and evaluated again.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from quickstudy.core.tasks import task_id

Body = type | ModuleType
Changes = dict[tuple[Any, str], Any]  # new values, by their owner and attribute name

_FRAMEWORKS = re.compile(r"(builtins|typing|abc|pydantic|gymnasium\.core)\b")


class _Formula(NamedTuple):
    body: Body
    target: Any  # the body, or else the function whose default arguments the formula gives
    name: str
    uses: frozenset[str]
    code: CodeType


def recomputed(body: Body, values: Mapping[str, Any]) -> Changes:
    """These values, and every constant and default argument that changes with them."""
    given = {(definer(body, name), name): value for name, value in values.items()}
    changes = dict(given)
    for formula in _formulas(body):
        place = formula.target, formula.name
        if place not in given and any(name in formula.uses for _, name in changes):
            value = eval(formula.code, _scope(formula, changes))  # the simulator's own source
            value = value.default if type(value).__name__ in ("Field", "FieldInfo") else value
            if formula.target is not formula.body or place in changes or _differs(formula, value):
                changes[place] = value
    return changes


def derived_constants(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The new values of the other class constants, as an object of `cls` would read them."""
    return {
        name: value
        for (target, name), value in recomputed(cls, values).items()
        if name not in values and target is definer(cls, name)
    }


def dependents(cls: type, name: str) -> list[str]:
    """The constants that are derived from `name`, directly or not."""
    names = [name]
    for formula in _formulas(cls):
        names += [formula.name] * bool(formula.uses.intersection(names))
    return names[1:]


def is_read_through_class(cls: type, name: str, simulator: type) -> bool:
    """Whether a constant is read as `Cart.MASS` or `cls.MASS`, or by a default argument.

    The modules of `cls` and of the `simulator` that holds it are searched.
    """
    constants = _constants(definer(cls, name))
    if name not in constants or hasattr(type(constants[name]), "__get__"):
        return False
    names = [name, *dependents(cls, name)]
    classes = "|".join(re.escape(each.__name__) for each in cls.__mro__)
    reading = re.compile(rf"\b({classes}|cls|__class__|type\([\w.]+\))\.({'|'.join(names)})\b")
    modules = {sys.modules.get(each.__module__) for each in (*bodies(cls), *bodies(simulator))}
    is_default = any(each.endswith("defaults__") for each in names)
    return is_default or any(reading.search(_source(module)) for module in modules)


def statements(source: Any) -> list[ast.stmt]:
    """The body of a module or a class, or a function's `def`. Empty if there is no source."""
    try:
        found = ast.parse(_source(source)).body
    except SyntaxError:  # dedent fails if a multi-line string is indented less than the code
        return []
    return getattr(found[0], "body", []) if found and isinstance(source, type) else found


def assignments(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """The (target, value) pairs of an assignment. Empty for any other node."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    if isinstance(targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
        return list(zip(targets[0].elts, node.value.elts, strict=False))
    return [(target, node.value) for target in targets]


def _differs(formula: _Formula, value: Any) -> bool:
    return task_id(value) != task_id(_constants(formula.body)[formula.name])


def _scope(formula: _Formula, changes: Changes) -> dict[str, Any]:
    body = formula.body
    scope = {**vars(inspect.getmodule(body) or body), **_constants(body)}
    for parent in bodies(body)[1:]:
        own = {n: getattr(parent, n) for n in formula.uses if hasattr(parent, n)}
        own = {n: changes.get((definer(parent, n), n), value) for n, value in own.items()}
        scope[parent.__name__] = SimpleNamespace(**own)
    return scope | {name: value for (target, name), value in changes.items() if target is body}


def _constants(body: Body) -> dict[str, Any]:
    """The body's own names, with the field defaults that a record stores apart from them."""
    own = dict(vars(body))
    fields = own.get("__dataclass_fields__") or own.get("__pydantic_fields__") or {}
    defaults = {k: x.default for k, x in fields.items() if k in inspect.get_annotations(body)}
    return own | defaults | own.get("_field_defaults", {})


def bodies(body: Body) -> list[Any]:
    """A module, or a class and those of its parents that may hold the simulator's constants."""
    if isinstance(body, ModuleType):
        return [body]
    return [each for each in body.__mro__ if not _FRAMEWORKS.match(each.__module__)]


def definer(body: Body, name: str) -> Body:
    """The body, or the parent class from which it inherits the name."""
    return next((each for each in bodies(body) if name in _constants(each)), body)


@lru_cache(maxsize=256)
def _source(body: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(body))
    except (OSError, TypeError):  # written in C, or typed at a prompt
        return ""


@lru_cache(maxsize=64)
def _formulas(body: Body) -> list[_Formula]:
    return [formula for each in reversed(bodies(body)) for formula in _own_formulas(each)]


def _own_formulas(body: Body) -> Iterator[_Formula]:
    for statement in statements(body):
        for target, name, value in _definitions(body, statement):
            names = (getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(value))
            code = compile(ast.fix_missing_locations(ast.Expression(value)), "<formula>", "eval")
            yield _Formula(body, target, name, frozenset(names), code)


def _definitions(body: Body, statement: ast.stmt) -> Iterator[tuple[Any, str, ast.expr]]:
    own = _constants(body)
    if isinstance(statement, ast.FunctionDef):
        function, takes = inspect.unwrap(own.get(statement.name, len)), statement.args
        if inspect.isfunction(function):
            yield function, "__defaults__", ast.Tuple(takes.defaults, ast.Load())
            pairs = zip(takes.kwonlyargs, takes.kw_defaults, strict=True)
            named = {ast.Constant(each.arg): value for each, value in pairs if value}
            yield function, "__kwdefaults__", ast.Dict([*named], [*named.values()])
    for target, value in assignments(statement):
        name = getattr(target, "id", "")
        if name in own and not hasattr(type(own[name]), "__get__"):
            yield body, name, value

"""Find a constant or variable that a key's value is copied from, and that is used elsewhere too.

After `self.mass = MASS`, the key `mass` changes the attribute. `WEIGHT = 9.81 * MASS` was computed
at import, and would keep its old value. This is found by reading the simulator's source.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.user_code import is_users_file
from quickstudy.plants.keys.constants import assignments, bodies, definer, statements
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.keys.paths import MISSING, Path, parse_path, read


class _Use(NamedTuple):
    """One place in the source that reads a constant."""

    body: Any  # the module or the class that defines the constant
    path: Path
    copied_to: frozenset[str]  # the names that get it unchanged; "" for a positional argument
    derived: tuple[Any, str] | None  # the body and name of what is computed from it at import


class Variable(NamedTuple):
    cls: type  # whose constructor has the variable
    name: str
    is_argument: bool
    is_reused: bool  # the constructor also computes with the variable, and not only stores it


def stale_use(roots: tuple[Any, ...], name: str, own: Any, is_argument: bool) -> str | None:
    """Describe what would not follow the key `name`, whose value in the source is `own`.

    `roots` are the simulator's factory or class, and the classes on the key's path.
    """

    def has_own_value(use: _Use) -> bool:
        value = read(use.body, use.path)
        is_entry = np.isscalar(value) and np.ndim(own) == 1 and value in list(own)
        return is_numeric(value) and (is_entry or np.array_equal(value, own))

    uses = _uses(roots) if is_numeric(own) else []
    copies = [use for use in uses if name in use.copied_to and has_own_value(use)]
    namesakes = [use for use in uses if use.path[-1].lower() == name.lower() and has_own_value(use)]
    copies = copies or [use for use in namesakes if "" in use.copied_to][:1]
    for source in (*copies, *namesakes):
        is_key = source.path == (name,) and source not in copies  # constants.py recomputes it
        for use in uses:
            if use[:2] != source[:2] or use.copied_to - {""} or any(use is x for x in copies):
                continue
            if use.derived and not (is_key and use.body in bodies(use.derived[0])):
                return f"{use.derived[1]} is worked out from {'.'.join(use.path)} at import"
            # A constant that is also an argument's default may be meant as the nominal value.
            if not (use.derived or is_argument) and source in copies:
                return f"its code also reads {'.'.join(use.path)} itself"
    return None if is_argument else _reused_variable(roots[0], name)


@lru_cache(maxsize=256)
def constructor_variables(cls: Any, attribute: str, inside: Path) -> list[Variable]:
    """The variables that the constructors store in an attribute, or take under its name."""
    found = []
    for each in cls.__mro__:
        if inspect.isfunction(construct := inspect.unwrap(vars(each).get("__init__", len))):
            nodes = [node for top in statements(construct) for node in ast.walk(top)]
            taken = list(inspect.signature(construct).parameters)
            stored = {
                value.id: value.lineno
                for node in nodes
                for target, value in assignments(node)
                if isinstance(value, ast.Name) and ast.unparse(target) == f"{taken[0]}.{attribute}"
            }
            for name in stored.keys() | ({attribute.lstrip("_")} & set(taken[1:])):
                if name in construct.__code__.co_varnames + construct.__code__.co_cellvars:
                    lines = _lines_that_read(nodes, (name, *inside))
                    # A stored dict is edited in place, so only reads before the store are stale.
                    reused = any(x < stored.get(name, 0) for x in lines) if inside else lines[1:]
                    found.append(Variable(each, name, name in taken, bool(reused)))
    return found


def _lines_that_read(nodes: list[ast.AST], path: Path) -> list[int]:
    kinds = (ast.Name, ast.Attribute, ast.Subscript)
    loads = (x for x in nodes if isinstance(x, kinds) and isinstance(x.ctx, ast.Load))
    return [node.lineno for node in loads if parse_path(ast.unparse(node)) == path]


def _reused_variable(factory: Any, name: str) -> str | None:
    """Describe a factory's variable that is used twice, as in `Sim(mass=m, weight=9.81 * m)`."""
    nodes = statements(factory) if inspect.isfunction(factory) else []
    reads = [x for node in nodes for part in getattr(node, "body", []) for x in _references(part)]
    copied = {
        path for path, to, _ in reads if name in to and path[0] in factory.__code__.co_varnames
    }
    reused = (path for path, to, _ in reads if path in copied and not to)
    return next((f"{factory.__name__} also uses its variable {'.'.join(x)}" for x in reused), None)


@lru_cache(maxsize=32)
def _uses(roots: tuple[Any, ...]) -> list[_Use]:
    """Every read of a constant by the roots, and by the user's code that they refer to."""
    homes = {inspect.getmodule(each) for root in roots for each in _code_of(root)}
    queue: list[tuple[Any, Any]] = [(root, None) for root in roots]
    seen, uses = set[Any](), list[_Use]()

    def visit(node: ast.AST, body: Any, cls: Any, derived: Any) -> None:
        for path, copied_to, is_default in _references(node):
            owner, path = _resolved(path, body, cls, in_class=is_default or derived is not None)
            module = inspect.getmodule(owner)
            if path and (module in homes or is_users_file(getattr(module, "__file__", ""))):
                now = (body, "a default argument") if is_default else derived
                uses.append(_Use(owner, path, copied_to, now))
                if inspect.isroutine(value := read(owner, path[:1])) or inspect.isclass(value):
                    queue.append((value, now if inspect.isroutine(value) else None))
                elif (owner, path[0]) not in seen:
                    seen.add((owner, path[0]))
                    for each in _definitions(owner, path[0]):
                        visit(
                            each,
                            owner,
                            cls,
                            None if isinstance(value, property) else (owner, path[0]),
                        )

    for code, derived in queue:
        for each in _code_of(code):
            if (each, derived) not in seen:
                seen.add((each, derived))
                for node in statements(each) if inspect.isfunction(each) else _body_of(each):
                    if isinstance(node, ast.FunctionDef) and "render" not in node.name:
                        scope = each if inspect.isclass(each) else inspect.getmodule(each)
                        visit(node, scope, code, derived)
    return uses


def _references(
    node: ast.AST,
    local: frozenset[str] = frozenset(),
    to: frozenset[str] = frozenset(),
    is_default: bool = False,
) -> Iterator[tuple[Path, frozenset[str], bool]]:
    """Each non-local name that is read, what it is copied to, and whether that is a default."""
    parts: list[tuple[Any, Any]] = [(child, ()) for child in ast.iter_child_nodes(node)]
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        path = parse_path(ast.unparse(node))
        if isinstance(node.ctx, ast.Load) and all(x.isidentifier() or x.isdigit() for x in path):
            if path[0] not in local:
                yield path, to, is_default
            return
    elif isinstance(node, ast.FunctionDef):
        takes, inside = node.args, list(ast.walk(node))
        pairs = zip([*takes.posonlyargs, *takes.args][::-1], takes.defaults[::-1], strict=False)
        for each, default in [*pairs, *zip(takes.kwonlyargs, takes.kw_defaults, strict=True)]:
            stores = (
                t for x in inside for t, v in assignments(x) if getattr(v, "id", 0) == each.arg
            )
            names = frozenset([each.arg, *map(_last_name, stores)])
            yield from _references(default, local, names, True) if default else ()
        local |= {x.id for x in inside if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        local |= {x.arg for x in inside if isinstance(x, ast.arg)} - {"self", "cls"}
        parts = [(child, ()) for child in node.body]
    elif found := assignments(node):
        names = frozenset(_last_name(target) for target, _ in found)
        is_space = any(name.endswith("_space") for name in names)  # spaces need not follow a key
        parts = [] if is_space else [(x, [_last_name(target)]) for target, x in found]
    elif isinstance(node, ast.Dict):
        parts = [
            (x, [str(getattr(k, "value", ""))]) for k, x in zip(node.keys, node.values, strict=True)
        ]
    elif isinstance(node, ast.List | ast.Tuple):
        parts = [(child, to) for child in node.elts]
    elif isinstance(node, ast.Call):
        converts = _last_name(node.func) in ("float", "int", "float32", "array", "asarray", "copy")
        parts = [
            (node.func, to if converts else ()),
            *((x, to if converts else [""]) for x in node.args),
        ]
        parts += [(x.value, to if x.arg == "default" else [x.arg or ""]) for x in node.keywords]
    for child, names in parts:
        yield from _references(child, local, frozenset(names), is_default)


def _resolved(path: Path, body: Any, cls: Any, in_class: bool) -> tuple[Any, Path]:
    """The module or the class that defines what a path starts with, and the path from there."""
    if path[0] in ("self", "cls"):
        body, path = cls, path[1:]
    elif not (in_class and path[0] in vars(body)):
        body = inspect.getmodule(body)
    while path and isinstance(body, type | ModuleType):
        body, name = definer(body, path[0]), path[0]
        if path[1:] and isinstance(value := read(body, (name,)), type | ModuleType):
            body, path = value, path[1:]
        elif origin := _imported(body, name):
            body, path = origin[0], (origin[1], *path[1:])
        else:
            return body, () if read(body, (name,)) is MISSING else path
    return None, ()


@lru_cache(maxsize=1024)
def _imported(body: Any, name: str) -> tuple[ModuleType, str] | None:
    """The module and the original name, if the body has the name from `from ... import`."""
    for node in _body_of(body) if isinstance(body, ModuleType) else ():
        for each in node.names if isinstance(node, ast.ImportFrom) else ():
            with suppress(ImportError, KeyError):
                relative = "." * node.level + (node.module or "")
                source = sys.modules[resolve_name(relative, body.__package__)]
                own = name if each.name == "*" else each.name
                is_same = vars(source)[own] is vars(body)[name] and source is not body
                if is_same and (each.asname or own) == name:
                    return source, own
    return None


def _definitions(body: Any, name: str) -> Iterator[ast.AST]:
    for node in _body_of(body):
        found = (
            [(node.target, node.value)] if isinstance(node, ast.AugAssign) else assignments(node)
        )
        for target, value in found:
            if any(getattr(each, "id", "") == name for each in ast.walk(target)):
                yield ast.Assign([target], value)


@lru_cache(maxsize=256)
def _body_of(body: Any) -> list[Any]:
    """The statements of a module or a class, with those inside `if`, `try` and the like."""
    own: list[Any] = statements(body)
    for node in own:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            own += [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt)]
    return own


def _code_of(code: Any) -> list[Any]:
    return bodies(code) if inspect.isclass(code) else [code] * inspect.isfunction(code)


def _last_name(node: ast.expr) -> str:
    return last_name(parse_path(ast.unparse(node)))


def last_name(path: Path) -> str:
    """The last part that is not an index, without leading underscores."""
    return next((part.lstrip("_") for part in reversed(path) if part.isidentifier()), "")

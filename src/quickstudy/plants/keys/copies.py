"""Find a constant that a key's value is copied from, and that reaches the simulator another way.

After `self.mass = MASS`, the key `mass` changes the attribute. `WEIGHT = 9.81 * MASS` was worked
out at import, and would keep its old value.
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
    body: Any  # the module or the class that has the constant
    path: Path
    copied_to: frozenset[str]  # names that are given it as it is; "" for a positional argument
    derived: tuple[Any, str] | None  # the body and the name of what is worked out at import


def stale_use(roots: tuple[Any, ...], name: str, own: Any, is_argument: bool) -> str | None:
    """What would not follow a key. `roots` are the classes and the factory of the simulator."""

    def is_own(use: _Use) -> bool:
        value = read(use.body, use.path)
        is_entry = np.isscalar(value) and np.ndim(own) == 1 and value in list(own)
        return is_numeric(value) and (is_entry or np.array_equal(value, own))

    uses = _uses(roots) if is_numeric(own) else []
    copies = [use for use in uses if name in use.copied_to and is_own(use)]
    namesakes = [use for use in uses if use.path[-1].lower() == name.lower() and is_own(use)]
    copies = copies or [use for use in namesakes if "" in use.copied_to][:1]
    for source in (*copies, *namesakes):
        is_key = source.path == (name,) and source not in copies  # `constants.py` follows those
        for use in uses:
            if use[:2] != source[:2] or use.copied_to - {""} or any(use is x for x in copies):
                continue
            if use.derived and not (is_key and use.body in bodies(use.derived[0])):
                return f"{use.derived[1]} is worked out from {'.'.join(use.path)} at import"
            # A constant that is also an argument's default may be meant as the nominal value.
            if not (use.derived or is_argument) and source in copies:
                return f"its code also reads {'.'.join(use.path)} itself"
    return None if is_argument else _reused_variable(roots[0], name)


def _reused_variable(factory: Any, name: str) -> str | None:
    """As in `Sim(mass=m, weight=9.81 * m)`."""
    nodes = statements(factory) if inspect.isfunction(factory) else []
    reads = [x for node in nodes for part in getattr(node, "body", []) for x in _references(part)]
    copied = {
        path for path, to, _ in reads if name in to and path[0] in factory.__code__.co_varnames
    }
    reused = (path for path, to, _ in reads if path in copied and not to)
    return next((f"{factory.__name__} also uses its variable {'.'.join(x)}" for x in reused), None)


@lru_cache(maxsize=32)
def _uses(roots: tuple[Any, ...]) -> list[_Use]:
    """Of constants, by the roots and by all that they name."""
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
    """Each name that is read, with the names that it is copied to."""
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
        is_space = any(name.endswith("_space") for name in names)  # which no task may change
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
    """Its statements, and those inside its `if`, `try` and the like."""
    own: list[Any] = statements(body)
    own = list(getattr(own[0], "body", [])) if own and isinstance(body, type) else own
    for node in own:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            own += [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt)]
    return own


def _code_of(code: Any) -> list[Any]:
    return bodies(code) if inspect.isclass(code) else [code] * inspect.isfunction(code)


def _last_name(node: ast.expr) -> str:
    return last_name(parse_path(ast.unparse(node)))


def last_name(path: Path) -> str:
    """Without an index, or a leading underscore."""
    return next((part.lstrip("_") for part in reversed(path) if part.isidentifier()), "")

"""After `self.mass = m`, a constructor may go on with its variable, and not with the attribute."""

import ast
import inspect
from functools import lru_cache
from typing import Any, NamedTuple

from quickstudy.plants.keys.constants import assignments, statements
from quickstudy.plants.keys.paths import Path, parse_path


class Variable(NamedTuple):
    cls: type  # whose constructor has it
    name: str
    is_argument: bool
    is_reused: bool


@lru_cache(maxsize=256)
def variables(cls: Any, attribute: str, inside: Path) -> list[Variable]:
    """Those that its constructors store in the attribute, or take under its name."""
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
                    # Once a dict is stored, the variable is that very dict.
                    reused = any(x < stored.get(name, 0) for x in lines) if inside else lines[1:]
                    found.append(Variable(each, name, name in taken, bool(reused)))
    return found


def _lines_that_read(nodes: list[ast.AST], path: Path) -> list[int]:
    kinds = (ast.Name, ast.Attribute, ast.Subscript)
    loads = (x for x in nodes if isinstance(x, kinds) and isinstance(x.ctx, ast.Load))
    return [node.lineno for node in loads if parse_path(ast.unparse(node)) == path]

"""A digest of a user's code, which changes when they edit it or a module that it imports."""

import ast
import hashlib
import sys
import sysconfig
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

_NOT_THE_USERS = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_NOT_THE_USERS.append(Path(__file__).parents[1])


def source_digest(code: Any) -> bytes:
    """Of the file that defines a class or a function, and of those that it imports at its top."""
    contents: dict[str, bytes] = {}
    waiting = [getattr(code, "__module__", "")]
    while waiting:
        module = sys.modules.get(waiting.pop())
        file = getattr(module, "__file__", None) or ""
        if file in contents or any(map(Path(file).is_relative_to, _NOT_THE_USERS)):
            continue
        with suppress(OSError, SyntaxError, ValueError):  # it may have no source
            contents[file] = Path(file).read_bytes()
            for line in ast.parse(contents[file]).body:
                if isinstance(line, ast.Import):
                    waiting += [each.name for each in line.names]
                elif isinstance(line, ast.ImportFrom):
                    name = resolve_name("." * line.level + (line.module or ""), module.__package__)  # type: ignore[union-attr]
                    waiting += [name, *(f"{name}.{each.name}" for each in line.names)]
    return hashlib.sha256(b"".join(sorted(contents.values()))).digest()

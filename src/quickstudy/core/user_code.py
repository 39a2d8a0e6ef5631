"""A user's own code: import it by `file.py:Name` or `module:Name`, recognize it, and hash it."""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import json
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from quickstudy.core.errors import InputError, install_line, raised_by_user_code, suggestion

FILE_MODULE_PREFIX = "_quickstudy_"
_COPIES = "QUICKSTUDY_CODE_COPIES"  # in the environment, so that worker processes inherit it
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES.append(Path(__file__).parents[1])


def split_reference(reference: str) -> tuple[str, str]:
    location, _, attribute = reference.rpartition(":")
    if not location or not attribute:
        raise InputError(f"{reference!r} is not of the form file.py:Name or module:Name.")
    return location, attribute


def pin_reference(reference: str) -> tuple[str, str | None]:
    """The reference as it works from any folder, and the folder to import a local module from."""
    if ":" not in reference:
        return reference, None
    location, attribute = split_reference(reference)
    if location.endswith(".py"):
        return f"{Path(location).expanduser().resolve()}:{attribute}", None
    here = str(Path.cwd())
    local = importlib.machinery.PathFinder.find_spec(location.partition(".")[0], [here])
    return reference, here if local else None


def use_copies(folders: dict[str, str]) -> None:
    """From now on, import from the copy that each of these folders maps to."""
    os.environ[_COPIES] = json.dumps(folders)


@contextmanager
def without_arguments() -> Iterator[None]:
    """A simulator in a script may parse its own flags, and must not find ours."""
    ours, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = ours


def import_user_module(location: str, import_path: str | None = None) -> ModuleType:
    is_file = location.endswith(".py")
    folder = str(Path(location).parent) if is_file else import_path
    folder = json.loads(os.environ.get(_COPIES, "{}")).get(folder, folder)
    file = Path(folder or "", Path(location).name)
    if is_file and not file.is_file():
        raise InputError(f"There is no file {location}. If it has moved, give its new path.")
    if not is_file and not all(part.isidentifier() for part in location.split(".")):
        raise InputError(f"{location!r} is neither a module's name nor a path that ends in .py.")
    if folder is not None and folder not in sys.path:
        sys.path.insert(0, folder)  # as for a script, so that it finds its neighbours
    try:
        with without_arguments():
            return _import_file(file, location) if is_file else importlib.import_module(location)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {location}: there is no module {error.name!r}. Check the name, or "
            f"install its package with pip.{_other_module(error.name or '')}"
        ) from error
    except SyntaxError as error:
        where = f"{error.filename}, line {error.lineno}"
        raise InputError(f"Cannot import {location}: {error.msg} ({where}).") from error
    except SystemExit as error:
        raise InputError(
            f"{location} exits while it is imported, as a script does that lacks a required flag. "
            "Give its flags defaults, and put what it runs under if __name__ == '__main__'."
        ) from error
    except Exception as error:
        raise raised_by_user_code(f"Importing {location} failed", error) from error


def load_attribute(module: ModuleType, location: str, attribute: str) -> Any:
    found = getattr(module, attribute, None)
    if not callable(found):
        names = [name for name, value in vars(module).items() if callable(value)]
        raise InputError(
            f"{location} has no class or function {attribute!r}.{suggestion(attribute, names)}"
        )
    return found


def _other_module(missing: str) -> str:
    """Advice for a missing module. Packages of environments rename theirs with each version."""
    package = missing.rpartition(".")[0]
    found = pkgutil.iter_modules(getattr(sys.modules.get(package), "__path__", []), f"{package}.")
    if missing == "control":
        return f" {install_line('control')}"
    if missing in ("pettingzoo", "mpe2", "simpy", "pygame"):
        return f" {install_line('multiagent')}"
    return suggestion(missing, (module.name for module in found))


def _import_file(path: Path, location: str) -> ModuleType:
    # The name depends on the location alone, so workers and nodes find a task's classes under it.
    name = FILE_MODULE_PREFIX + hashlib.sha256(os.fsencode(location)).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_users_file(file: str | None) -> bool:
    """Whether a module's file is neither Python's, nor an installed package's, nor ours."""
    path = Path(file or "").absolute()  # a namespace package has none
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(file) and not is_installed and not any(map(path.is_relative_to, _LIBRARIES))


def source_digest(code: Any) -> bytes:
    """A hash of the user's file that defines `code`, and of those that it imports at its top."""
    contents: dict[str, bytes] = {}
    waiting = [getattr(code, "__module__", "")]
    while waiting:
        module = sys.modules.get(waiting.pop())
        file = getattr(module, "__file__", None) or ""
        if file in contents or not is_users_file(file):
            continue
        with suppress(OSError, SyntaxError, ValueError):  # it may have no source
            contents[file] = b""
            tree = ast.parse(Path(file).read_bytes())
            contents[file] = ast.unparse(tree).encode()  # without comments and layout
            for line in tree.body:
                if isinstance(line, ast.Import):
                    waiting += [each.name for each in line.names]
                elif isinstance(line, ast.ImportFrom):
                    name = resolve_name("." * line.level + (line.module or ""), module.__package__)  # type: ignore[union-attr]
                    waiting += [name, *(f"{name}.{each.name}" for each in line.names)]
    return hashlib.sha256(b"".join(sorted(contents.values()))).digest()

"""Take a user's own code to nodes that do not share its file system.

That is every module in use that is not installed. A package goes with its folder. A lone file may
lie among private ones, so it takes along only what it imports and the data files that it names.
"""

import ast
import glob
import os
import pickletools
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.core.user_code import (
    FILE_MODULE_PREFIX,
    import_user_module,
    is_users_file,
    use_copies,
)

DATA_ADVICE = (
    "A data file goes to the nodes only if it lies beside or below your code, and the code or an "
    '--env-arg spells out its name or a pattern such as "data/*.csv". Name it so, or put it on '
    "every node and give its absolute path."
)
_MOST_BYTES, _MOST_FILES = 100_000_000, 10_000
_NOT_SHIPPED = ("__main__", "__mp_main__", "sitecustomize", "usercustomize")
# A folder that holds one of these is a virtual environment, a run or a comparison.
_OUTPUT_MARKS = ("pyvenv.cfg", "conda-meta", "metrics.jsonl", "comparison.json")
_PATTERN = re.compile(r"[\w.*/-]+\.\w+")  # with an ending, since a bare "*" may mean anything


class Shipment(NamedTuple):
    folders: dict[str, dict[str, bytes]]  # by each folder that modules are imported from
    named_files: list[str]  # those given as file.py:Name
    working_folder: str

    def unpack(self, root: Path) -> None:
        """On a node: from here on, the driver's paths and module names lead to these copies."""
        copies = {folder: root / str(number) for number, folder in enumerate(self.folders)}
        for folder, files in self.folders.items():
            for name, content in files.items():
                (copies[folder] / name).parent.mkdir(parents=True, exist_ok=True)
                (copies[folder] / name).write_bytes(content)
        sys.path[:0] = map(str, copies.values())
        use_copies({folder: str(copy) for folder, copy in copies.items()})
        # So that an argument such as data/demand.csv is found.
        for here in (copies.get(self.working_folder), Path(self.working_folder)):
            if here is not None and here.is_dir():
                os.chdir(here)
                break
        for file in self.named_files:
            import_user_module(file)


def gather(settings: bytes) -> Shipment:
    """`settings` is the pickled task family, whose arguments may name data files."""
    arguments = _names_in(value for _, value, _ in pickletools.genops(settings))
    folders: dict[str, dict[str, bytes]] = {}
    modules, size, count = dict(_own_modules()), 0, 0
    pending = [(_base(name, file), file) for name, file in modules.items()]
    while pending:
        base, path = pending.pop()
        files = folders.setdefault(str(base), {})
        if (name := str(path.relative_to(base))) in files:
            continue
        size, count = size + path.stat().st_size, count + 1
        if size > _MOST_BYTES or count > _MOST_FILES:
            raise InputError(
                f"--ray would send over {_MOST_BYTES // 10**6} MB or {_MOST_FILES:,} files to "
                f"every node, among them {path}. Put large data on the nodes and give its absolute "
                "path, or install your package there with pip."
            )
        files[name] = path.read_bytes()
        needed = _needed_by(path, files[name], base, arguments)
        pending += [(base, x) for x in needed if os.access(x, os.R_OK) and x.is_file()]
    named = [str(file) for name, file in modules.items() if name.startswith(FILE_MODULE_PREFIX)]
    return Shipment(folders, named, str(Path.cwd()))


def _own_modules() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name in _NOT_SHIPPED:
            continue
        if is_users_file(file) and Path(file).is_file():
            yield name, Path(file).absolute()


def _base(name: str, file: Path) -> Path:
    """The folder that a module is imported from."""
    is_package = file.stem == "__init__" and not name.startswith(FILE_MODULE_PREFIX)
    return file.parents[name.count(".") + is_package]


def _needed_by(file: Path, content: bytes, base: Path, arguments: set[str]) -> Iterator[Path]:
    """The files that this one may import or read. Some of them may not exist."""
    if file.name == "__init__.py" and file.parent != base:
        yield from _files_in(file.parent)
    if file.suffix == ".xml":  # a MuJoCo model names its meshes and its other parts
        quoted = re.findall(r"""=\s*["']([^"']*)""", content.decode(errors="replace"))
        yield from _files_in(file.parent, _names_in(quoted))
    if file.suffix != ".py":
        return
    try:
        nodes = list(ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError):  # so it imports nothing
        return
    for node in nodes:  # also the imports in functions that have not run yet
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = file.parents[level - 1] if (level := getattr(node, "level", 0)) else base
            for alias in node.names if start.is_relative_to(base) else ():
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                for path in (start.joinpath(*parts[: n + 1]) for n in range(len(parts))):
                    yield from (path.with_suffix(".py"), path / "__init__.py")
    names = _names_in(node.value for node in nodes if isinstance(node, ast.Constant))
    for folder in {file.parent, base}:
        yield from _files_in(folder, names | arguments)


def _names_in(values: Iterable[object]) -> set[str]:
    """The relative paths among the values, and their parts, since code may join those."""
    paths = [PurePath(value) for value in values if isinstance(value, str)]
    paths = [path for path in paths if not path.is_absolute() and ".." not in path.parts]
    return {name for path in paths for name in (*path.parts, path.as_posix())}


def _files_in(top: Path, only: Collection[str] | None = None) -> Iterator[Path]:
    """`only` has the names of the files and subfolders to take, and patterns for more files."""
    patterns = [name for name in only or () if "*" in name and _PATTERN.fullmatch(name)]
    for folder, subfolders, names in os.walk(top, followlinks=True):
        # A link to a folder that leads here would never end.
        above = [Path(folder).resolve(), *(each.resolve() for each in Path(folder).parents)]
        inner = {name: Path(folder, name) for name in subfolders if only is None or name in only}
        subfolders[:] = [n for n, x in inner.items() if _is_source(x) and x.resolve() not in above]
        names = [x for x in names if not x.startswith(".") and (only is None or x in only)]
        names += [x for pattern in patterns for x in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207
        yield from (Path(folder, name) for name in names)


def _is_source(folder: Path) -> bool:
    skipped = folder.name.startswith(".") or folder.name == "__pycache__"
    return not skipped and not any(os.access(folder / mark, os.F_OK) for mark in _OUTPUT_MARKS)

"""Take a user's own code to nodes that do not share its file system.

That is every module in use that is not installed: a package with its folder, and a lone file with
the folder around it, where its models and data usually are.
"""

import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.core.user_code import FILE_MODULE_PREFIX, import_user_module, use_copies

_MOST_BYTES, _MOST_FILES = 100_000_000, 10_000
_NOT_SHIPPED = ("quickstudy", "__main__", "__mp_main__", "sitecustomize", "usercustomize")
_INSTALLED = {"site-packages", "dist-packages"}
# A folder that holds one of these is a virtual environment, a run or a comparison.
_OUTPUT_MARKS = ("pyvenv.cfg", "conda-meta", "metrics.jsonl", "comparison.json")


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


def gather() -> Shipment:
    folders: dict[str, dict[str, bytes]] = {}
    modules, size, count = dict(_own_modules()), 0, 0
    for base, top in sorted({_home(name, file) for name, file in modules.items()}):
        files = folders.setdefault(str(base), {})
        for path in _files_in(top):
            if (name := str(path.relative_to(base))) in files:
                continue
            size, count = size + path.stat().st_size, count + 1
            if size > _MOST_BYTES or count > _MOST_FILES:
                raise InputError(
                    f"--ray sends {top} to every node, but that would be over "
                    f"{_MOST_BYTES // 10**6} MB or {_MOST_FILES:,} files. Give your code a folder "
                    "of its own, or install it on the nodes with pip."
                )
            files[name] = path.read_bytes()
    named = [str(file) for name, file in modules.items() if name.startswith(FILE_MODULE_PREFIX)]
    return Shipment(folders, named, str(Path.cwd()))


def _own_modules() -> Iterator[tuple[str, Path]]:
    library = Path(sysconfig.get_path("stdlib"))
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] in _NOT_SHIPPED:
            continue
        path = Path(file).absolute()
        if not (_INSTALLED & set(path.parts) or path.is_relative_to(library)) and path.is_file():
            yield name, path


def _home(name: str, file: Path) -> tuple[Path, Path]:
    """The folder that a module is imported from, and the one to send."""
    depth = name.count(".") + (file.stem == "__init__" and not name.startswith(FILE_MODULE_PREFIX))
    return file.parents[depth], file.parents[max(depth - 1, 0)]


def _files_in(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top, followlinks=True):
        # A link to a folder that leads here would never end.
        above = [Path(folder).resolve(), *(each.resolve() for each in Path(folder).parents)]
        inner = {name: Path(folder, name) for name in subfolders}
        subfolders[:] = [n for n, x in inner.items() if _is_source(x) and x.resolve() not in above]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if os.access(path, os.R_OK) and path.is_file())


def _is_source(folder: Path) -> bool:
    skipped = folder.name.startswith(".") or folder.name == "__pycache__"
    return not skipped and not any(os.access(folder / mark, os.F_OK) for mark in _OUTPUT_MARKS)

"""Keep traced programs from one start to the next. JAX's cache keeps only the compiled ones.

A stale trace would give wrong results silently. So its name is a hash of all that tracing reads:
our source, the libraries' versions, JAX's settings, and every argument that is not traced. A call
that involves anyone else's code has no such name, and is traced afresh.
"""

import contextlib
import hashlib
import io
import pickle
import sys
from collections.abc import Callable
from functools import cache, cached_property, wraps
from importlib import metadata
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARIES = ("equinox", "gymnasium", "jax", "jaxlib", "numpy", "optax")
_COVERED = {"quickstudy", "builtins", "functools", *_LIBRARIES}
_folder: Path | None = None


def keep_traces_in(folder: Path | None) -> None:
    """It must be private, since what is found there is run."""
    global _folder
    _folder = folder


def kept(function: F) -> F:
    """For use under `jax.jit`, on a module's own function that nothing maps or differentiates."""

    place = (function.__module__, function.__qualname__)

    @wraps(function)
    def recalled(*arguments: Any) -> Any:
        # A saved program is for the default back end, and beside a GPU a run may choose the CPU.
        if _folder is None or jax.default_backend() != "cpu":
            return function(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        traced = {n: x for n, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        types = [repr(jax.typeof(x)) if n in traced else [x] for n, x in enumerate(leaves)]
        if (name := _name_of((place, structure, types))) is None:
            return function(*arguments)

        def trace() -> bytes:
            places = []  # the output, with each array's number in its place

            def flat(*arrays: Any) -> list[Any]:
                given = dict(enumerate(leaves)) | dict(zip(traced, arrays, strict=True))
                result = function(*jax.tree.unflatten(structure, given.values()))
                outputs, found = jax.tree.flatten(result)
                places.append(jax.tree.unflatten(found, range(len(outputs))))
                return outputs

            program = jax.export.export(jax.jit(flat))(*traced.values())
            return pickle.dumps((program.serialize(), *places))

        try:
            program, places = pickle.loads(_stored(_folder / f"{name}-trace", trace))
        except Exception:  # JAX cannot save every program, and a fault of our own is raised again
            return function(*arguments)
        outputs = jax.export.deserialize(program).call(*traced.values())
        return jax.tree.map(outputs.__getitem__, places)

    return cast(F, recalled)


def _stored(path: Path, make: Callable[[], bytes]) -> bytes:
    """The checksum tells a file that a kill or a full disk has cut short."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    content = make()
    with contextlib.suppress(OSError):
        path.write_bytes(hashlib.sha256(content).digest() + content)
    return content


def _name_of(call: Any) -> str | None:
    describer = _Describer(file := io.BytesIO())
    describer.fast = True  # or else equal calls would differ by which of their parts are one object
    try:
        describer.dump((_software(), repr(jax.config.values), call))
    except (pickle.PicklingError, TypeError, ValueError):
        return None
    return hashlib.sha256(file.getvalue()).hexdigest()


class _Describer(pickle.Pickler):
    """Writes data by value. It writes code by name, and so only code that `_software` covers."""

    def reducer_override(self, part: Any) -> Any:
        """What a `cached_property` holds follows from the rest, and is there only at times."""
        cls = type(part)
        cached = [name for name, x in vars(cls).items() if isinstance(x, cached_property)]
        if not cached:
            return NotImplemented
        return cls, (), {name: x for name, x in vars(part).items() if name not in cached}

    def persistent_id(self, part: Any) -> str | None:
        if (
            callable(part)
            and str(getattr(part, "__module__", "")).partition(".")[0] not in _COVERED
        ):
            raise pickle.PicklingError
        if not isinstance(part, type | FunctionType):
            return None
        # A gradient takes the name of its function, so the name that it is bound to is looked for.
        names = (name for name, x in vars(sys.modules[part.__module__]).items() if x is part)
        name = next(names, None)
        if name is None:
            raise pickle.PicklingError
        return f"{part.__module__}.{name}"


@cache
def _software() -> bytes:
    """With the files' times, since one may be edited before this process imports it."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    marks = sys.version, *map(metadata.version, _LIBRARIES), *(x.stat().st_mtime for x in sources)
    return hashlib.sha256(repr(marks).encode() + b"".join(map(Path.read_bytes, sources))).digest()

"""The settings of JAX that hold for the whole process, and the device that it computes on."""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from quickstudy.core.errors import InputError, warn
from quickstudy.core.machine import SharedFolder, cache_folder, private_folder

Device = Literal["cpu", "gpu"]

_LARGEST_BYTES = 1 << 30
_MOST_SPANS = 10_000
# JAX's entries, and the traces that earlier releases left beside them.
_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache|[0-9a-f]{64}-trace")


# XLA's older emitters, and LLVM's -O1. JAX 0.11 has only the newer emitters.
_QUICK_COMPILATION: dict[str, Any] = {}
if not jax.config.values["jax_disable_most_optimizations"]:  # which is quicker still
    _QUICK_COMPILATION["xla_backend_optimization_level"] = 1
if jax.__version_info__ <= (0, 10, 2):
    _QUICK_COMPILATION["xla_cpu_use_fusion_emitters"] = False

# `jax.jit` for a program of many small operations. It compiles in under half of the time and the
# memory. An actor's step runs as fast, and an update 6% to 17% slower. It cannot be nested.
quick_jit = partial(jax.jit, compiler_options=_QUICK_COMPILATION)


class _CompileClock:
    """Adds up compile time. Spans nest, and threads overlap, so spans are merged."""

    def __init__(self) -> None:
        self.seconds, self._lock = 0.0, threading.Lock()
        self._spans: list[tuple[float, float]] = []

    def note(self, event: str, start_time: float, end_time: float, **details: Any) -> None:
        if not event.startswith("/jax/core/compile/"):
            return
        with self._lock:
            while self._spans and self._spans[-1][1] > start_time:
                start, end = self._spans.pop()
                self.seconds -= end - start
                start_time, end_time = min(start, start_time), max(end, end_time)
            self.seconds += end_time - start_time
            self._spans.append((start_time, end_time))
            del self._spans[:-_MOST_SPANS]


_compile_clock = _CompileClock()
jax.monitoring.register_event_time_span_listener(_compile_clock.note)


def compile_seconds() -> float:
    """The wall-clock time that this process has spent tracing and compiling."""
    return _compile_clock.seconds


def set_up_jax() -> None:
    # Our calls are short and their results are needed at once, so handing each to another thread
    # costs more than it saves. JAX reads this only before its first computation.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _use_compile_cache()


def _use_compile_cache() -> None:
    """Whoever can write to the cache can run code here, so it is private and never in a run."""
    if (chosen := jax.config.values["jax_compilation_cache_dir"]) is not None:  # by us or the user
        try:
            if chosen and "://" not in str(chosen):
                private_folder(Path(chosen))
            return
        except SharedFolder as error:
            warn(f"JAX's compilation cache is not used: {error} Give it a folder of your own.")
            jax.config.update("jax_compilation_cache_dir", None)
            reset_cache()
        except OSError:
            return  # JAX goes without a cache that it cannot open
    try:
        folder = cache_folder("compiled")
        _remove_oldest(folder)
    except OSError:
        return  # without a cache, the start is only slower
    # A killed process or a full disk can cut an entry short. JAX then compiles afresh.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def _remove_oldest(folder: Path) -> None:
    """JAX's own size limit would lock and list the whole folder at every write."""
    ours = (path for path in folder.iterdir() if _ENTRY.fullmatch(path.name))
    entries = sorted(((path.stat(), path) for path in ours), key=lambda e: e[0].st_mtime)
    excess = sum(stat.st_size for stat, _ in entries) - _LARGEST_BYTES
    for stat, path in entries:
        if excess <= 0:
            return
        path.unlink(missing_ok=True)
        excess -= stat.st_size


def find_device(name: Device) -> Any:
    try:
        return jax.devices(name)[0]
    except RuntimeError as error:
        advice = (
            'For an NVIDIA card, run pip install ".[cuda]" in quickstudy\'s folder, and check '
            "nvidia-smi and JAX_PLATFORMS. Or use --device cpu."
            if name == "gpu"
            else "Add cpu to JAX_PLATFORMS."
        )
        raise InputError(f"JAX finds no {name.upper()} for --device {name}. {advice}") from error


@contextmanager
def on_device(name: Device | None) -> Iterator[None]:
    """Set the device for all of a learner's threads, which `jax.default_device` does not."""
    earlier = jax.config.values["jax_default_device"]
    jax.config.update("jax_default_device", earlier if name is None else find_device(name))
    try:
        yield
    finally:
        jax.config.update("jax_default_device", earlier)

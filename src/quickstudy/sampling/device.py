"""Which device the learner and the batched policy calls run on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import jax

from quickstudy.core.errors import InputError

Device = Literal["cpu", "gpu"]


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
    """For all threads, unlike `jax.default_device`: learners work in several."""
    earlier = jax.config.values["jax_default_device"]
    jax.config.update("jax_default_device", earlier if name is None else find_device(name))
    try:
        yield
    finally:
        jax.config.update("jax_default_device", earlier)

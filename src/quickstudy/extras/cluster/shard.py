"""What runs in a Ray actor: a back end of its own, on the driver's orders."""

import dataclasses
import os
import pickle
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from quickstudy.core.errors import InputError, QuickstudyWarning, RunError, blamed_on
from quickstudy.core.types import Rollout
from quickstudy.extras.cluster.shipping import Shipment
from quickstudy.sampling.batched_actor import Stop
from quickstudy.sampling.jax_setup import set_up_jax
from quickstudy.sampling.request import Usage
from quickstudy.sampling.sampler import Backend, local_backend


class Opening(NamedTuple):
    """All that a new shard needs."""

    versions: dict[str, str]
    shipment: Shipment
    settings: bytes  # the family, layout and info shapes; they load only once the code is there


class Answer(NamedTuple):
    rollout: Rollout
    stopped_at: Stop | None
    usage: Usage  # of this collection
    warnings: list[str]


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("quickstudy", "jax")}


class Shard:
    def __init__(self) -> None:
        # There is a shard for every core, and the GPU is the learner's.
        os.environ["PJRT_NPROC"] = "1"
        jax.config.update("jax_platforms", "cpu")
        set_up_jax()
        self._backend: Backend | None = None
        self._usage = Usage()
        self._code = tempfile.TemporaryDirectory(prefix="quickstudy-", ignore_cleanup_errors=True)

    def collect(self, opening: Opening | None, order: bytes) -> Answer | InputError | RunError:
        """Errors are returned, so that Ray does not wrap them in a traceback of its own."""
        before = dataclasses.replace(self._usage)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", QuickstudyWarning)
                if opening is not None:
                    self._backend = self._open(opening)
                assert self._backend is not None
                request, self._backend.stopped_at = _load(order)
                rollout = self._backend.collect(request)
        except (InputError, RunError) as error:
            return error
        used = Usage(**{name: x - getattr(before, name) for name, x in vars(self._usage).items()})
        stopped_at = None if request.quota else jax.device_get(self._backend.stopped_at)
        messages = [str(each.message) for each in caught]
        return Answer(rollout, stopped_at, used, messages)

    def ping(self) -> None:
        """Answered by a second thread, also during a collection."""

    def close(self) -> None:
        if self._backend is not None:
            self._backend.close()
        self._code.cleanup()

    def _open(self, opening: Opening) -> Backend:
        if versions() != opening.versions:
            raise InputError(
                f"This node has {versions()}, and the driver has {opening.versions}. Install the "
                "same on every node."
            )
        opening.shipment.unpack(Path(self._code.name))
        family, layout, info_shapes = _load(opening.settings)
        return local_backend(family, layout, info_shapes, self._usage)


def _load(message: bytes) -> Any:
    where = "Cannot load the environment or the actor. Are their packages installed on the node"
    with blamed_on(where):
        return pickle.loads(message)

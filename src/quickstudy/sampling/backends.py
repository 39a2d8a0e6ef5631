"""What the sampler needs of a back end, and the one that suits a family on this machine."""

from typing import Protocol

from quickstudy.core.family import Family
from quickstudy.core.types import InfoShapes, Rollout
from quickstudy.pools.bank import BankSettings
from quickstudy.sampling.compiled_backend import CompiledBackend
from quickstudy.sampling.host_backend import HostBackend
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.native_backend import NativeBackend
from quickstudy.sampling.request import Request, Usage
from quickstudy.sampling.stops import Stop
from quickstudy.sampling.vector_backend import VectorBackend


class Backend(Protocol):
    stopped_at: Stop | None

    def collect(self, request: Request) -> Rollout: ...

    def close(self) -> None: ...


def local_backend(family: Family, layout: Layout, info_shapes: InfoShapes, usage: Usage) -> Backend:
    name, spec, workers, max_envs = family.name, family.spec, layout.workers, layout.max_envs
    assert workers is not None and max_envs is not None
    if family.backend == "host":
        settings = BankSettings(family, name, spec, info_shapes)
        return HostBackend(settings, workers, max_envs, layout.timeout, usage)
    if family.backend == "native":
        return NativeBackend(family, max(workers, 1), max_envs, usage)
    if family.backend == "vector":
        return VectorBackend(family, max_envs, usage)
    return CompiledBackend(name, family.dynamics, info_shapes, max_envs)

"""Change a MuJoCo model so that it is the one that its XML would give with those values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, install_line
from quickstudy.plants.keys.holding import patched
from quickstudy.plants.keys.paths import Path, read
from quickstudy.plants.keys.writing import put

# Masses, inertias and collision trees are worked out from these by the compiler alone.
_GEOMETRY = ("pos", "quat", "size", "axis")
_LOADERS = {"from_xml_path": "from_file", "from_xml_string": "from_string"}

Values = Mapping[Path, Any]


def is_geometry(path: Path) -> bool:
    return any(part.endswith(_GEOMETRY) for part in path)


@contextmanager
def loading(load: Callable[[Callable[[], Any], Callable[[], Any]], Any]) -> Iterator[None]:
    """A model that is loaded from XML comes from load(the usual model, its spec)."""
    import mujoco

    def loader(usual: Any, parse: Any) -> Any:
        def loaded(source: Any = None, assets: Any = None, **named: Any) -> Any:
            source = named.pop("filename", named.pop("xml", source))
            return load(
                lambda: usual(source, assets, **named),
                lambda: parse(source, include=assets, assets=assets, **named),
            )

        return staticmethod(loaded)

    with ExitStack() as stack:
        for name, parser in _LOADERS.items():
            replacement = loader(getattr(mujoco.MjModel, name), getattr(mujoco.MjSpec, parser))
            stack.enter_context(patched(mujoco.MjModel, name, replacement))
        yield


def stated_inertias(spec: Any) -> tuple[int, ...]:
    """The bodies whose inertia the XML states. They keep it when their mass changes."""
    import mujoco

    spec.compile()
    if spec.compiler.inertiafromgeom == mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_TRUE:
        return ()
    return tuple(body.id for body in spec.bodies if body.explicitinertial)


def recompiled(spec: Any, geometry: Values) -> Any:
    if not hasattr(spec, "copy_back"):
        raise InputError(
            f"To vary a model's geometry, MuJoCo must be newer. {install_line('mujoco')}"
        )
    model = spec.compile()
    for path, value in geometry.items():
        put(model, path, value)
    spec.copy_back(model)
    return spec.compile()


class ModelEditor:
    """Sets the fields that MuJoCo lets us change in a compiled model, again and again."""

    def __init__(self, model: Any, stated: tuple[int, ...]) -> None:
        self.model = model
        self._mass, self._inertia = model.body_mass.copy(), model.body_inertia.copy()
        self._follows = (self._mass > 0) & ~np.isin(np.arange(model.nbody), stated)

    def set(self, values: Values) -> None:
        import mujoco

        model, before = self.model, self.model.body_mass.copy()
        for path, value in values.items():
            if np.asarray(read(model, path)).dtype.kind != "f":
                raise ValueError("only a model's real numbers can be changed safely")
            put(model, path, value)
        if (model.body_mass[self._mass > 0] <= 0).any():
            raise ValueError("a body's mass must be above zero")
        # A denser body of the same shape. From the first values, so that no rounding builds up.
        bodies = self._follows & (model.body_mass != before)
        ratios = model.body_mass[bodies] / self._mass[bodies]
        model.body_inertia[bodies] = ratios[:, None] * self._inertia[bodies]
        for path, value in values.items():  # an inertia that is a key itself has the last word
            put(model, path, value)
        mujoco.mj_setConst(model, mujoco.MjData(model))  # which overwrites the data's state

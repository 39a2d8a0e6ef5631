"""Change a MuJoCo model as if the new values were written in its XML."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, install_line
from quickstudy.plants.keys.overrides import patched
from quickstudy.plants.keys.paths import Path, read
from quickstudy.plants.keys.writing import put

# Only MuJoCo's compiler derives masses, inertias and collision trees from these fields.
_GEOMETRY = ("pos", "quat", "size", "axis")
_LOADERS = {"from_xml_path": "from_file", "from_xml_string": "from_string"}

Values = Mapping[Path, Any]


def is_geometry(path: Path) -> bool:
    return any(part.endswith(_GEOMETRY) for part in path)


@contextmanager
def intercepting_loads(load: Callable[..., Any]) -> Iterator[None]:
    """Send `MjModel.from_xml_*` to `load`, with two functions that give the model and its spec."""
    import mujoco

    def loader(from_xml: Any, parse: Any) -> Any:
        def loaded(source: Any = None, assets: Any = None, **named: Any) -> Any:
            source = named.pop("filename", named.pop("xml", source))
            return load(
                lambda: from_xml(source, assets, **named),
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
    """Sets the real-valued fields of a compiled model, for one task after another."""

    def __init__(self, model: Any, stated: tuple[int, ...]) -> None:
        self.model = model
        self._mass, self._inertia = model.body_mass.copy(), model.body_inertia.copy()
        self._inertia_scales = (self._mass > 0) & ~np.isin(np.arange(model.nbody), stated)

    def set(self, values: Values) -> None:
        import mujoco

        model, before = self.model, self.model.body_mass.copy()
        for path, value in values.items():
            if np.asarray(read(model, path)).dtype.kind != "f":
                raise ValueError("only a model's real numbers can be changed safely")
            put(model, path, value)
        if (model.body_mass[self._mass > 0] <= 0).any():
            raise ValueError("a body's mass must be above zero")
        # Inertia is proportional to mass. Scaling the original keeps rounding from building up.
        bodies = self._inertia_scales & (model.body_mass != before)
        ratios = model.body_mass[bodies] / self._mass[bodies]
        model.body_inertia[bodies] = ratios[:, None] * self._inertia[bodies]
        for path, value in values.items():  # again, since an inertia may be a key itself
            put(model, path, value)
        mujoco.mj_setConst(model, mujoco.MjData(model))  # new data, since this overwrites its state

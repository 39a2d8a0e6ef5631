"""The part of `mujoco.batch.Batch` that we use, as a loop, for MuJoCo before 4.2."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import mujoco
import numpy as np

from quickstudy.plants.adapters.mujoco import model_field

_INTEGRATION = mujoco.mjtState.mjSTATE_INTEGRATION
_STATE_FIELDS = {
    "time": "TIME",
    "qpos": "QPOS",
    "qvel": "QVEL",
    "act": "ACT",
    "qacc_warmstart": "WARMSTART",
    "ctrl": "CTRL",
    "qfrc_applied": "QFRC_APPLIED",
    "xfrc_applied": "XFRC_APPLIED",
    "mocap_pos": "MOCAP_POS",
    "mocap_quat": "MOCAP_QUAT",
}
# The kinds of named object, each with the prefix that its fields have in MjData.
_KINDS = {"body": "", "geom": "geom_", "site": "site_", "actuator": "actuator_"}


class SimulationError(RuntimeError):
    def __init__(self, ids: list[int]) -> None:
        self.ids = ids


class Batch:
    """The simulations take turns in one MjData. Threads would gain nothing under Python's lock."""

    def __init__(self, model: Any, nsim: int, nthread: int) -> None:
        self.model, self.nsim, self._data = model, nsim, mujoco.MjData(model)
        self._fresh = np.zeros(mujoco.mj_stateSize(model, _INTEGRATION))
        mujoco.mj_getState(model, self._data, self._fresh, _INTEGRATION)
        self.state = np.tile(self._fresh, (nsim, 1))
        self.warning = np.zeros((nsim, mujoco.mjtWarning.mjNWARNING.value, 2), np.int32)
        self._models = [model] * nsim
        self._outputs: dict[str, np.ndarray] = {}
        self._expanded: dict[str, np.ndarray] = {}

    def __getattr__(self, name: str) -> Any:
        if name in _KINDS or name in ("joint", "sensor"):
            return partial(_Named, self, name)
        return self.bind(name)

    def bind(self, name: str) -> np.ndarray:
        """A derived field is kept from now on."""
        shape = (self.nsim, *np.shape(getattr(self._data, name)))
        if name in _STATE_FIELDS:
            bit = getattr(mujoco.mjtState, f"mjSTATE_{_STATE_FIELDS[name]}").value
            start, size = (mujoco.mj_stateSize(self.model, bits) for bits in (bit - 1, bit))
            return self.state[:, start : start + size].reshape(shape)
        if name not in self._outputs:
            self._outputs[name] = np.zeros(shape, np.asarray(getattr(self._data, name)).dtype)
        return self._outputs[name]

    def expand(self, name: str) -> np.ndarray:
        if name not in self._expanded:
            self._expanded[name] = np.stack([model_field(self.model, name)] * self.nsim)
        return self._expanded[name]

    def set_const(self) -> None:
        """Simulations with the same values share a copy of the model."""
        models: dict[bytes, Any] = {}
        for env_id in range(self.nsim):
            values = {name: array[env_id] for name, array in self._expanded.items()}
            if (key := b"".join(value.tobytes() for value in values.values())) not in models:
                models[key] = copy.copy(self.model)
                for name, value in values.items():
                    model_field(models[key], name)[:] = value
                mujoco.mj_resetData(self.model, self._data)
                mujoco.mj_setConst(models[key], self._data)
            self._models[env_id] = models[key]

    def reset(self, ids: np.ndarray, stage: int) -> None:
        self.state[ids], self.warning[ids] = self._fresh, 0

    def forward(self, ids: np.ndarray) -> None:
        self._each(ids, mujoco.mj_forward)

    def step(self, ids: np.ndarray, nstep: int) -> None:
        self._each(ids, partial(mujoco.mj_step, nstep=nstep))

    def _each(self, ids: np.ndarray, function: Callable[[Any, Any], None]) -> None:
        data, counts, failed = self._data, self._data.warning.number, []
        outputs = [(array, name) for name, array in self._outputs.items()]
        for env_id in ids.tolist():
            model, counts[:] = self._models[env_id], 0
            mujoco.mj_setState(model, data, self.state[env_id], _INTEGRATION)
            try:
                function(model, data)
            except mujoco.FatalError:
                mujoco.mj_resetData(model, data)
                failed.append(env_id)
                continue
            mujoco.mj_getState(model, data, self.state[env_id], _INTEGRATION)
            self.warning[env_id, :, 1] += counts
            for array, name in outputs:
                array[env_id] = getattr(data, name)
        if failed:
            raise SimulationError(failed)


class _Named:
    """As in data.body("torso").xpos: that object's part of a field, for every simulation."""

    def __init__(self, batch: Batch, kind: str, key: str | int) -> None:
        self._batch, self._kind = batch, kind
        self._view = getattr(batch._data, kind)(key)

    def __getattr__(self, name: str) -> np.ndarray:
        data, part = self._batch._data, getattr(self._view, name)
        for field in ("sensordata", _KINDS.get(self._kind, "") + name, name):
            whole = getattr(data, field, np.empty(0))
            if np.shares_memory(whole, part):
                start = (part.ctypes.data - whole.ctypes.data) // whole.itemsize
                rows = self._batch.bind(field).reshape(self._batch.nsim, -1)
                return rows[:, start : start + part.size].reshape(-1, *part.shape)
        raise AttributeError(f"To read a {self._kind}'s {name}, use MuJoCo 4.2 or later.")

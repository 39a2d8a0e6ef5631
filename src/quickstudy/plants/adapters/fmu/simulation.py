"""One instance of an FMU's code. It hides the differences between FMI 2 and 3."""

import contextlib
import copy
import ctypes
import functools
import gc
import math
import re
import sys
import types
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from fmpy import calloc, fmi2, fmi3, free
from fmpy.fmi1 import FMICallException

from quickstudy.core.errors import InputError, RunError, warn
from quickstudy.plants.adapters.fmu.model import Model
from quickstudy.plants.adapters.fmu.variables import Shape, Variable

Values = Iterable[tuple[Variable, np.ndarray]]

_WARNING, _DISCARD, _FATAL = 1, 2, 4
_CATEGORIES = ("logStatusWarning", "logStatusDiscard", "logStatusError", "logStatusFatal")
_MOST_QUOTED = 5
_TOLERANCE, _MOST_SOLVER_STEPS, _MOST_EVENTS = 1e-6, 20_000, 10_000  # for model exchange
_NUMBER = re.compile(r"[-+]?\b\d[\w.+-]*")

_logged: list[tuple[int, str]] = []  # logged during the present call, with their statuses
_warned: set[tuple[Path, str]] = set()
_corrupted: dict[Path, str] = {}  # the FMUs that have returned Fatal, with the message for it
_sole_instances: weakref.WeakValueDictionary[Path, "Simulation"] = weakref.WeakValueDictionary()


class _Failure(Exception):
    """A call that failed, with what the FMU logged during it."""

    def __init__(self, error: Exception) -> None:
        log = "".join(f"\n  {text}" for _, text in _logged[-_MOST_QUOTED:])
        super().__init__(f"{error}{log}")
        self.status = getattr(error, "status", None)


class _StatusChecks:
    """FMPy makes every call through `_call`, so the standard's rules on statuses are kept here."""

    model: Model
    values: Values = ()  # of the last initialisation, to quote after a fatal status

    def _call(self, function: str, *arguments: Any) -> Any:
        model = self.model
        if model.folder in _corrupted:
            raise RunError(_corrupted[model.folder])
        _logged.clear()
        try:
            result = super()._call(function, *arguments)  # type: ignore[misc]
        except FMICallException as error:
            failure = _Failure(error)
            if error.status == _FATAL:
                _corrupted[model.folder] = (
                    f"{model.path.name} failed after a start with {_listed(self.values)}: "
                    f"{failure}\nAfter a fatal status, FMI forbids any call to the FMU in this "
                    "process, so even --on-failure end cannot go on. Correct the model, or narrow "
                    "the ranges of its inputs and keys."
                    + " PythonFMU makes every exception fatal."
                    * model.is_python
                )
                raise RunError(_corrupted[model.folder]) from None
            self._show(text for status, text in _logged if status == _WARNING)
            raise failure from None
        if _logged or result == _WARNING:
            self._show([text for _, text in _logged] or [f"{function} gave no reason."])
        return result

    def _show(self, texts: Iterable[str]) -> None:
        """A warning that differs from an earlier one only in its numbers is the same warning."""
        for text in texts:
            if (kind := (self.model.folder, _NUMBER.sub("", text))) not in _warned:
                _warned.add(kind)
                warn(f"{self.model.path.name} warns: {text}")


# FMPy reads the version from the start of the class's name.
class FMU2Checked(_StatusChecks, fmi2.FMU2Slave): ...  # type: ignore[misc]


class FMU3Checked(_StatusChecks, fmi3.FMU3Slave): ...  # type: ignore[misc]


class FMU2Equations(_StatusChecks, fmi2.FMU2Model): ...  # type: ignore[misc]


class FMU3Equations(_StatusChecks, fmi3.FMU3Model): ...  # type: ignore[misc]


class Simulation:
    """Of an FMU for co-simulation, which has a solver of its own."""

    def __init__(self, model: Model, one_per_process: bool, reuse: bool) -> None:
        self._model, self._one_per_process = model, one_per_process
        # PythonFMU's reset builds a new model object, and each new instance of it leaks memory.
        self._reuse = reuse or model.is_python
        self._fmu: Any = None
        self._start_time = model.default("startTime") or 0.0
        self._steps = 0
        self.running = False

    def start(self, values: Values) -> None:
        """Initialise the FMU. Every value is set each time, since a reset forgets them."""
        if not (self._reuse and self.running and self._reset()):
            self.close()
            self._instantiate()
        self.running, self._steps = False, 0
        fmu, tolerance = self._fmu, self._model.default("tolerance")
        fmu.values = values = list(values)
        sizes = [each for each in values if each[0].causality == "structuralParameter"]
        try:
            if sizes:
                fmu.enterConfigurationMode()
                self._set(sizes)
                fmu.exitConfigurationMode()
            self._set(x for x in values if x[0].causality not in ("structuralParameter", "input"))
            # With no stop time, since an episode may be run past its limit.
            if self._model.is_fmi2:
                fmu.setupExperiment(tolerance, self._start_time)
                fmu.enterInitializationMode()
            else:
                fmu.enterInitializationMode(tolerance, self._start_time)
            self._set(each for each in values if each[0].causality == "input")
            fmu.exitInitializationMode()
            self._begin()
        except _Failure as error:
            self._fail(f"while initialising with {_listed(values)}", error)
        self.running = True

    def advance(self, inputs: Values, size: float, count: int) -> bool:
        """Take `count` communication steps. True if the FMU asks to end the simulation."""
        time = self._start_time + self._steps * size
        try:
            self._drive(inputs)
            for _ in range(count):
                time = self._start_time + self._steps * size  # a running sum would drift
                self._steps += 1
                if self._step(time, size):
                    return True
        except _Failure as error:
            self._fail(f"at time {time:g}", error)
        return False

    def read(self, variable: Variable, shape: Shape) -> np.ndarray:
        count = [math.prod(shape)] if shape else []
        try:
            values = getattr(self._fmu, f"get{variable.kind}")([variable.reference], *count)
        except _Failure as error:
            self._fail(f"while giving {variable.name}", error)
        return np.array(values, variable.dtype).reshape(shape)

    def close(self) -> None:
        fmu, self._fmu = self._fmu, None
        running, self.running = self.running, False
        if fmu is None:
            return
        if running:
            with contextlib.suppress(_Failure, RunError):
                fmu.terminate()
        if self._model.folder in _corrupted:  # FMI forbids even freeing it
            return
        if fmu.component:
            (fmu.fmi2FreeInstance if self._model.is_fmi2 else fmu.fmi3FreeInstance)(fmu.component)
        if self._one_per_process:
            fmu.freeLibrary()  # its state is in globals, which only a new load is sure to clear
            _sole_instances.pop(self._model.folder, None)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def _instantiate(self) -> None:
        model = self._model
        if model.folder in _corrupted:
            raise RunError(_corrupted[model.folder])
        if self._one_per_process:
            self._fmu = fmu = self._load_exclusively()
        else:
            self._fmu = fmu = copy.copy(_shared_library(model))
        try:
            # PythonFMU logs an exception only with all logging on. Others would log every call.
            if model.is_fmi2:
                fmu.instantiate(callbacks=_fmi2_callbacks(), loggingOn=model.is_python)
            else:
                fmu.instantiate(logMessage=_log_fmi3, loggingOn=model.is_python)
        except Exception as error:  # FMPy raises no narrower kind
            self._fail("to start; it may need a licence, or the tool that made it", _Failure(error))
        finally:
            # At exit PythonFMU frees its hold on the interpreter twice, which corrupts the heap.
            # Inside Python that hold does nothing, so it can be dropped at once.
            if model.is_python and hasattr(fmu.dll, "finalizePythonInterpreter"):
                fmu.dll.finalizePythonInterpreter()
        declared = [each.name for each in model.description.logCategories]
        if model.is_python:
            sys.path[:] = dict.fromkeys(sys.path)  # each instance adds its folder again
        elif categories := [name for name in declared if name in _CATEGORIES]:
            with contextlib.suppress(_Failure):
                fmu.setDebugLogging(True, categories)

    def _load_exclusively(self) -> Any:
        model = self._model
        if model.folder in _sole_instances:
            gc.collect()  # the other instance may be garbage
        if model.folder in _sole_instances:
            raise InputError(
                f"{model.path.name} allows one instance in a process, and another is running. "
                "Close that one first, or give each a process of its own."
            )
        library = _load_library(model)
        _sole_instances[model.folder] = self
        return library

    def _reset(self) -> bool:
        try:
            self._fmu.reset()
        except _Failure:
            self._reuse = self.running = False
        return self._reuse

    def _set(self, values: Values) -> None:
        for variable, value in values:
            getattr(self._fmu, f"set{variable.kind}")([variable.reference], value.ravel().tolist())

    def _begin(self) -> None:
        """After the initialisation."""

    def _drive(self, inputs: Values) -> None:
        self._set(inputs)

    def _step(self, time: float, size: float) -> bool:
        return (self._step_fmi2 if self._model.is_fmi2 else self._step_fmi3)(time, size)

    def _step_fmi2(self, time: float, size: float) -> bool:
        try:
            self._fmu.doStep(time, size)
        except _Failure as error:
            with contextlib.suppress(_Failure):  # getBooleanStatus is optional
                if error.status == _DISCARD and self._fmu.getBooleanStatus(fmi2.fmi2Terminated):
                    return True
            raise
        return False

    def _step_fmi3(self, time: float, size: float) -> bool:
        # FMPy's doStep loses the request to end where it comes with a discarded step.
        event, ends, early = ctypes.c_bool(), ctypes.c_bool(), ctypes.c_bool()
        answers = [ctypes.byref(each) for each in (event, ends, early, ctypes.c_double())]
        try:
            self._fmu.fmi3DoStep(self._fmu.component, time, size, True, *answers)
        except _Failure as error:
            if not (error.status == _DISCARD and ends.value):
                raise
        return ends.value

    def _fail(self, when: str, error: _Failure) -> NoReturn:
        self.running = False
        self.close()
        raise RuntimeError(f"{self._model.path.name} failed {when}: {error}") from None


class ModelExchange(Simulation):
    """Of an FMU that has only equations. CVODE, as FMPy ships it, integrates between events."""

    _has_ended: bool
    _next_event: float

    def _begin(self) -> None:
        from fmpy.sundials import CVodeSolver  # it loads libraries that others do not need

        fmu, description = self._fmu, self._model.description
        self._handle_event(is_entered=True)
        if self._model.is_fmi2:
            sizes = description.numberOfContinuousStates, description.numberOfEventIndicators
            rates = fmu.getDerivatives
        else:
            sizes = fmu.getNumberOfContinuousStates(), fmu.getNumberOfEventIndicators()
            rates = fmu.getContinuousStateDerivatives
        # An exception cannot pass through CVODE, so it is kept until the solver returns.
        self._errors: list[Exception] = []
        calls = fmu.getContinuousStates, fmu.setContinuousStates, rates, fmu.getEventIndicators
        calls += fmu.getNominalsOfContinuousStates, fmu.setTime  # type: ignore[assignment]
        self._solver = CVodeSolver(
            *sizes,
            *(functools.partial(_keeping_errors, self._errors, call) for call in calls),
            input=types.SimpleNamespace(apply=lambda time: None),
            startTime=self._start_time,
            relativeTolerance=self._model.default("tolerance") or _TOLERANCE,
            maxNumSteps=_MOST_SOLVER_STEPS,
        )

    def _drive(self, inputs: Values) -> None:
        """An action is a jump, and so an event."""
        self._handle_event(inputs)

    def _step(self, time: float, size: float) -> bool:
        end, close = time + size, 1e-12 * (abs(time) + size)
        for _ in range(_MOST_EVENTS):
            if self._has_ended or end - time <= close:
                return self._has_ended
            target = self._next_event if self._next_event < end - close else end
            is_event = self._next_event <= target + close
            if target - time > close:
                self._solver.reset(time)
                is_root, time = self._integrate(time, target)
                is_event = is_root or is_event
                if getattr(self._model.interface, "needsCompletedIntegratorStep", True):
                    asks, self._has_ended = self._fmu.completedIntegratorStep()
                    is_event = is_event or asks
            if is_event and not self._has_ended:
                self._handle_event()
        raise _Failure(RuntimeError(f"it has over {_MOST_EVENTS:,} events in a step: it chatters."))

    def _integrate(self, time: float, target: float) -> tuple[bool, float]:
        try:
            is_root, _, time = self._solver.step(time, target)
        except RuntimeError as error:
            self._errors.append(_Failure(error))
        if self._errors:
            raise self._errors[0]
        self._fmu.setTime(time)
        return is_root, time

    def _handle_event(self, inputs: Values = (), is_entered: bool = False) -> None:
        fmu = self._fmu
        if not is_entered:
            fmu.enterEventMode()
        self._set(inputs)
        update = fmu.newDiscreteStates if self._model.is_fmi2 else fmu.updateDiscreteStates
        for _ in range(_MOST_EVENTS):
            goes_on, self._has_ended, _, _, is_timed, time = update()
            self._next_event = time if is_timed else math.inf
            if self._has_ended:
                return None
            if not goes_on:
                return fmu.enterContinuousTimeMode()
        raise _Failure(RuntimeError("its discrete states do not settle."))


def _keeping_errors(errors: list[Exception], call: Any, *arguments: Any) -> None:
    try:
        if not errors:
            call(*arguments)
    except (_Failure, RunError) as error:
        errors.append(error)


def _listed(values: Values) -> str:
    return ", ".join(f"{variable.name}={value}" for variable, value in values) or "its own values"


def _load_library(model: Model) -> Any:
    description = model.description
    kinds = (FMU3Checked, FMU2Checked) if model.has_solver else (FMU3Equations, FMU2Equations)
    try:
        with contextlib.chdir("."):  # FMPy stays in the library's folder if loading fails
            library = kinds[model.is_fmi2](
                guid=description.guid,
                modelIdentifier=model.interface.modelIdentifier,
                unzipDirectory=str(model.folder),
            )
    except Exception as error:  # FMPy raises no narrower kind
        raise InputError(
            f"The binary in {model.path} does not load here: {error}\nInstall any library that "
            "it needs, or export the FMU again for this machine."
        ) from error
    library.model = model
    return library


# Binding a library's functions takes far longer than making an instance.
_shared_library = functools.cache(_load_library)


def _log_fmi3(environment: Any, status: int, category: bytes, message: bytes | None) -> None:
    if status >= _WARNING and message:
        _logged.append((status, message.decode(errors="replace").strip()))


def _log_fmi2(environment: Any, instance: bytes, *entry: Any) -> None:
    _log_fmi3(environment, *entry)


@functools.cache
def _fmi2_callbacks() -> Any:
    """One for the process, because FMPy's proxy, which fills in printf formats, keeps only one."""
    callbacks = fmi2.fmi2CallbackFunctions()
    callbacks.logger = fmi2.fmi2CallbackLoggerTYPE(_log_fmi2)
    callbacks.allocateMemory = fmi2.fmi2CallbackAllocateMemoryTYPE(calloc)
    callbacks.freeMemory = fmi2.fmi2CallbackFreeMemoryTYPE(free)
    with contextlib.suppress(OSError):  # the proxy is not built for every platform
        from fmpy.logging import addLoggerProxy

        addLoggerProxy(ctypes.byref(callbacks))
    return callbacks

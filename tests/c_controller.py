"""An exported .c file, compiled and loaded."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def compiled(*words):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class CController:
    def __init__(self, source, *flags):
        source = Path(source).absolute()
        header, library = source.with_suffix(".h").read_text(), source.with_suffix(".so")
        options = ["-std=c99", "-O2", *STRICT, "-Wdouble-promotion", "-Wshadow", *flags]
        # In two steps, since linking with -ffast-math would set this whole process's mode.
        compiled("cc", *options, "-fPIC", "-c", source, "-o", source.with_suffix(".o"))
        compiled("cc", "-shared", source.with_suffix(".o"), "-o", library, "-lm")
        self.name, self.library = re.search(r"} (\w+)_state;", header)[1], ctypes.CDLL(library)
        self.sizes = {k: int(x) for k, x in re.findall(r"#define \w+_([A-Z]+)_SIZE (\d+)", header)}
        self.state = np.full(int(re.search(r"memory\[(\d+)", header)[1]) + 4, np.nan, "f4")
        self.call("reset", self.state)

    def call(self, function, *arguments):
        given = [x.ctypes if isinstance(x, np.ndarray) else x for x in arguments]
        return getattr(self.library, f"{self.name}_{function}")(*given)

    def step(self, observation, reward=0.0, first=False):
        """The status and the action."""
        obs, action = np.array(observation, "f4").ravel(), np.zeros(self.sizes["ACTION"], "f4")
        assert len(obs) == self.sizes["OBSERVATION"]
        status = self.call("step", self.state, obs, ctypes.c_float(reward), int(first), action)
        return status, action

    def estimate(self):
        mean, std = np.zeros((2, self.sizes["ESTIMATE"]), "f4")
        self.call("estimate", self.state, mean, std)
        return mean, std

"""Each iteration's figures, as a line of `metrics.jsonl` and for TensorBoard."""

import contextlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from quickstudy.storage.files import write_atomically, writing


class MetricsLog:
    """Opening it drops whatever was logged after the checkpoint that the run goes on from."""

    def __init__(self, folder: Path, iteration: int, env_steps: int) -> None:
        self._lines, self._events = folder / "metrics.jsonl", folder / "tensorboard"
        with writing(self._lines):
            lines = self._lines.read_bytes().splitlines(True) if self._lines.exists() else []
        while lines and _iteration_of(lines[-1]) > iteration:
            lines.pop()
        write_atomically(self._lines, b"".join(line.rstrip() + b"\n" for line in lines))

        # Not SummaryWriter: it writes in a thread, where a full disk would go unreported.
        with writing(self._events):
            self._events.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            self._writer = RecordWriter(str(self._events / name))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=env_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, metrics: dict[str, float]) -> None:
        # JSON has no NaN.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with writing(self._lines), self._lines.open("a") as file:
            file.write(json.dumps(line) + "\n")
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write_event(step=int(metrics["env_steps"]), summary=Summary(value=values))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has flushed, or has already reported this
            self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        with writing(self._events):
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()


def _iteration_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):  # cut short
        return math.inf

"""Join a Ray cluster that is already running."""

import logging
import re
import signal
import socket
import threading
from typing import Any

from quickstudy.core.errors import InputError, import_extra

_CONNECT_SECONDS = 5
_ADDRESS = re.compile(r"\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})")
_ADVICE = "Start a cluster with `ray start --head`, on or with this machine, and give its address."


def check_address(address: str) -> None:
    """Ray takes other forms too, some of which would start a cluster."""
    match = _ADDRESS.fullmatch(address)
    if address != "auto" and not (match and 0 < int(match["port"]) < 2**16):
        raise InputError(f"--ray must be HOST:PORT or auto, not {address!r}. {_ADVICE}")


def connect(address: str) -> Any:
    """The `ray` module, connected until this process ends."""
    ray = import_extra("ray", "ray", "--ray needs Ray")
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address != "auto" and address.rpartition(":")[2] != joined.rpartition(":")[2]:
            raise InputError(f"This process has joined the cluster at {joined}. Use that, or auto.")
        return ray

    if match := _ADDRESS.fullmatch(address):  # Ray itself would try for minutes
        try:
            socket.create_connection((match["host"], int(match["port"])), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise InputError(f"No Ray cluster answers at {address} ({error}). {_ADVICE}") from error
    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        problem = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot join a Ray cluster at {address}: {problem}. {_ADVICE}") from error
    finally:
        # Ray's handler exits at once, and a run that a scheduler ends must be saved first.
        if ours is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, ours)
    return ray

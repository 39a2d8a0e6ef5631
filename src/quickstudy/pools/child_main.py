"""The entry point of a child process."""

import contextlib
import fcntl
import os
import pickle
import signal
import sys
import threading

from quickstudy.core.errors import InputError, RunError, raised_by_user_code
from quickstudy.pools.relay import RelayingConnection


def _end_with_parent(lifeline: int) -> None:
    """Nothing is written to the lifeline, so it only becomes readable when the parent is gone."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # Native code can hang while it holds the GIL, and then the thread never runs. On Linux the
    # kernel's SIGIO ends the process group without it.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    channel, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]  # a simulator may parse them
    os.set_inheritable(channel, False)
    _end_with_parent(lifeline)
    # A scheduler signals every process of a job. The parent saves first, and then stops us.
    signal.signal(signal.SIGTERM, lambda number, frame: None)

    connection = RelayingConnection(channel)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has hung up
        opening = connection.recv_bytes()
        try:
            function, arguments = pickle.loads(opening)
        except (InputError, RunError) as error:
            connection.send(error)
        except Exception as error:
            where = "A worker could not load the environment (--workers 0 needs no worker)"
            connection.send(raised_by_user_code(where, error))
        else:
            function(connection, *arguments)


if __name__ == "__main__":
    main()

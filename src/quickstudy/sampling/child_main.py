"""The entry point of a child process."""

import contextlib
import os
import pickle
import signal
import sys

from quickstudy.core.errors import InputError, RunError, raised_by_user_code
from quickstudy.core.watchdog import end_with_parent
from quickstudy.sampling.process import RelayingConnection


def main() -> None:
    channel, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]  # a simulator may parse them
    os.set_inheritable(channel, False)
    end_with_parent(lifeline, -os.getpid())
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

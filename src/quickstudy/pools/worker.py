"""What runs inside a worker: a bank of environments, on the parent's orders."""

import pickle
from contextlib import closing
from multiprocessing.connection import Connection

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.global_random import seed_globals
from quickstudy.pools.bank import Bank, BankSettings
from quickstudy.pools.records import record_dtype
from quickstudy.pools.shared_memory import map_current_env, map_records


def serve(connection: Connection, settings: BankSettings, shared_file: int, number: int) -> None:
    """An empty message means step, and an empty answer means done. Data is in shared memory."""
    dtype = record_dtype(settings.spec, settings.info_shapes)
    with closing(Bank(settings, map_current_env(shared_file), f" (worker {number})")) as bank:
        while True:
            message = connection.recv_bytes()
            try:
                if message:
                    jobs, quota = pickle.loads(message)
                    seed_globals(jobs[0].seed)
                    bank.reset(map_records(shared_file, dtype, len(jobs)), jobs, quota)
                else:
                    bank.step()
            except (InputError, RunError) as error:
                connection.send(error)
            else:
                connection.send_bytes(b"")

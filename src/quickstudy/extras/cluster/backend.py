"""Join a Ray cluster, divide a collection among its actors, and redo the share of one if lost.

An order holds all that its share needs, and randomness belongs to slots. So a share gives the same
rollout wherever and however often it is run.
"""

import contextlib
import logging
import re
import signal
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from quickstudy.core import activity
from quickstudy.core.errors import InputError, RunError, import_extra, warn
from quickstudy.core.family import Family
from quickstudy.core.types import InfoShapes, Rollout
from quickstudy.core.watchdog import STARTUP_SECONDS
from quickstudy.extras.cluster import shipping
from quickstudy.extras.cluster.shard import Answer, Opening, Shard, versions
from quickstudy.sampling.batched_actor import Stop, of_tasks, take_apart
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.process import MOST_RESTARTS, pack
from quickstudy.sampling.request import Request, Usage, assemble
from quickstudy.sampling.waves import Wave, plan_shares

_CONNECT_SECONDS, _WATCH_SECONDS, _CLOSING_SECONDS = 5, 1.0, 5.0
_SAME_SOFTWARE = "Every node needs quickstudy, and the same packages as this machine."
_NO_FILE = re.compile("FileNotFoundError|no (such )?file|opening file", re.IGNORECASE)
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


@dataclass
class _Remote:
    """The driver's side of a shard."""

    actor: Any
    node: str | None  # its id, if we chose it
    answered: bool = False
    call: Any = None  # the collection under way
    ping: Any = None
    silent_seconds: float = 0.0


class RayBackend:
    def __init__(
        self, family: Family, layout: Layout, info_shapes: InfoShapes, slots: int, usage: Usage
    ) -> None:
        assert layout.ray is not None
        self._ray = ray = connect(layout.ray)
        self._usage, self._timeout = usage, layout.timeout
        free, total = ray.available_resources(), ray.cluster_resources()
        wanted = layout.workers or int(free.get("CPU", 0)) or int(total.get("CPU", 0))
        if not wanted:
            raise InputError(f"The cluster at {layout.ray} has no CPU. Add a node to it.")
        self._count = count = min(wanted, layout.max_envs or wanted)
        if count < min(wanted, slots):
            warn(f"--num-envs is {count}, so only {count} of {wanted} shards are used.")
        self._free_cpus = free.get("CPU", 0)
        self._reserves = count <= self._free_cpus

        own = layout.of_one_shard(family, slots, count, total.get("memory", 0))
        settings = pack((family, own, info_shapes))
        self._opening = ray.put(Opening(versions(), shipping.gather(settings), settings))
        self._shards: dict[int, _Remote] = {}
        self._warned: set[str] = set()
        # Kept here, so that it outlives a shard. Each part's name ends in its block's place.
        self.stopped_at: Stop | None = None

    def collect(self, request: Request) -> Rollout:
        take_apart(request.actor, len(request.tasks))  # refuses a PerTask of another length
        shares = plan_shares(*request.shape, self._count)
        try:
            answers = self._answers([self._order(request, share) for share in shares])
        finally:
            for number in [n for n, shard in self._shards.items() if shard.call is not None]:
                self._drop(number)  # its collection was abandoned

        self.stopped_at = {}
        for share, answer in zip(shares, answers, strict=True):
            parts = (answer.stopped_at or {}).items()
            self.stopped_at |= {part + _place(share): arrays for part, arrays in parts}
            self._usage.policy_seconds += answer.usage.policy_seconds / len(answers)
            self._usage.worker_restarts += answer.usage.worker_restarts
            self._usage.divergences += answer.usage.divergences
            self._usage.failures += answer.usage.failures
            for message in set(answer.warnings) - self._warned:
                self._warned.add(message)
                warn(message)
        return assemble(request, [(s, a.rollout) for s, a in zip(shares, answers, strict=True)])

    def close(self) -> None:
        if self._ray.is_initialized():  # without a connection, these calls would start a cluster
            if closing := [shard.actor.close.remote() for shard in self._shards.values()]:
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
            for number in list(self._shards):
                self._drop(number)
            # Wait until the CPUs are free, so that the next sampler does not make do with fewer.
            deadline = time.monotonic() + _CLOSING_SECONDS
            while closing and time.monotonic() < deadline:
                if self._ray.available_resources().get("CPU", 0) >= self._free_cpus:
                    break
                time.sleep(0.05)

    def _order(self, request: Request, share: Wave) -> bytes:
        tasks, place = share.tasks[: share.real_tasks], _place(share)
        own = request._replace(
            actor=of_tasks(request.actor, tasks),
            tasks=[request.tasks[task] for task in tasks],
            streams=share.take(request.streams)[: share.real_tasks, : share.real_slots],
        )
        parts = (self.stopped_at or {}).items() if request.resume else ()
        return pack((own, {k.removesuffix(place): x for k, x in parts if k.endswith(place)}))

    def _answers(self, orders: list[bytes]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        losses: Counter[int] = Counter()
        for number, order in enumerate(orders):
            self._send(number, order, first=True)
        while waiting := [number for number in range(len(orders)) if number not in answers]:
            activity.advance()
            calls, start = [self._shards[number].call for number in waiting], time.monotonic()
            done, _ = self._ray.wait(calls, num_returns=len(calls), timeout=_WATCH_SECONDS)
            # Capped, so that time spent suspended does not count as silence.
            waited = min(time.monotonic() - start, 2 * _WATCH_SECONDS)
            for number in waiting:
                shard = self._shards[number]
                if shard.call in done:
                    outcome = self._outcome(number)
                elif self._is_silent(shard, waited):
                    outcome = f"gave no sign of life for {shard.silent_seconds:.0f} s"
                else:
                    continue
                if isinstance(outcome, Answer):
                    answers[number] = outcome
                else:
                    losses[number] += 1
                    self._count_loss(number, outcome, losses[number])
                    self._send(number, orders[number], first=False)
        return [answers[number] for number in range(len(orders))]

    def _send(self, number: int, order: bytes, first: bool) -> None:
        if number not in self._shards:
            self._shards[number] = self._start(reserve=first and self._reserves)
        shard = self._shards[number]
        shard.call = shard.actor.collect.remote(None if shard.answered else self._opening, order)
        shard.ping, shard.silent_seconds = None, 0.0

    def _start(self, reserve: bool) -> _Remote:
        """A replacement reserves no CPU: after a node's loss it could wait for one for ever."""
        options: dict[str, Any] = {"num_cpus": int(reserve), "max_concurrency": 2}
        node = None if reserve else self._least_used_node()
        if node is not None:
            strategies = self._ray.util.scheduling_strategies
            options["scheduling_strategy"] = strategies.NodeAffinitySchedulingStrategy(node, True)
        return _Remote(self._ray.remote(**options)(Shard).remote(), node)

    def _least_used_node(self) -> str | None:
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        cores = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes}
        placed = Counter(shard.node for shard in self._shards.values())
        usable = filter(cores.get, cores)
        return min(usable, key=lambda node: (placed[node] + 1) / cores[node], default=None)

    def _outcome(self, number: int) -> Answer | str:
        """The shard's answer, or how the shard was lost."""
        shard, errors = self._shards[number], self._ray.exceptions
        try:
            answer = self._ray.get(shard.call)
        except errors.RayTaskError as error:
            raise RunError(f"Shard {number} failed. {_SAME_SOFTWARE}\n{error}") from None
        except errors.RayError as error:
            if getattr(error, "actor_init_failed", False):
                raise RunError(f"Shard {number} cannot start. {_SAME_SOFTWARE}\n{error}") from None
            return "was lost, with its node or its process"
        if isinstance(answer, InputError | RunError):
            advice = f"\n{shipping.DATA_ADVICE}" if _NO_FILE.search(str(answer)) else ""
            raise type(answer)(f"Shard {number}: {answer}{advice}")
        shard.call, shard.answered = None, True
        return answer

    def _is_silent(self, shard: _Remote, waited: float) -> bool:
        """Whether the shard is frozen as a whole. It watches its environments itself."""
        if shard.ping is None or self._ray.wait([shard.ping], timeout=0)[0]:
            shard.ping, shard.silent_seconds = shard.actor.ping.remote(), 0.0
        else:
            shard.silent_seconds += waited
        return shard.silent_seconds > max(self._timeout, 0 if shard.answered else STARTUP_SECONDS)

    def _count_loss(self, number: int, fate: str, losses: int) -> None:
        self._drop(number)
        if losses > MOST_RESTARTS:
            raise RunError(
                f"Shard {number} {fate}, after {MOST_RESTARTS} replacements in one collection. "
                "See `ray status` and the nodes' logs."
            )
        self._usage.worker_restarts += 1
        warn(f"Shard {number} {fate}. Redoing its share.")

    def _drop(self, number: int) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.kill(self._shards.pop(number).actor)


def _place(share: Wave) -> str:
    return f"@{share.tasks[0]},{share.slots[0]}"

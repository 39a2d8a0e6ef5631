"""Run several learners whose collections must be one and the same.

An algorithm calls `collect` in the middle of its own code, so each learner gets a thread, which
waits at every call until all have made theirs. Only the caller's thread ever samples.
"""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

Ask = Callable[[Any], Any]


class _Abandoned(Exception):
    """Another learner or the sampler has failed."""


def in_lockstep(
    learners: Sequence[Callable[[Ask], Any]], serve: Callable[[list[Any]], Sequence[Any]]
) -> list[Any]:
    """Each learner is given a function to ask with. `serve` answers a request of each."""
    if len(learners) == 1:
        return [learners[0](lambda request: serve([request])[0])]
    lines: list[tuple[SimpleQueue[Any], ...]] = [(SimpleQueue(), SimpleQueue()) for _ in learners]
    threads = [
        threading.Thread(target=_run, args=(learner, *line))
        for learner, line in zip(learners, lines, strict=True)
    ]
    try:
        for thread in threads:
            thread.start()
        while True:
            kinds, values = zip(*(said.get() for said, _ in lines), strict=True)
            if "error" in kinds:
                raise values[kinds.index("error")]
            assert len(set(kinds)) == 1, "learners with the same options make the same calls"
            if kinds[0] == "result":
                return list(values)
            for (_, answers), answer in zip(lines, serve(list(values)), strict=True):
                answers.put(answer)
    finally:
        for thread, (_, answers) in zip(threads, lines, strict=True):
            answers.put(_Abandoned)
            if thread.is_alive():
                thread.join()


def _run(learner: Callable[[Ask], Any], said: SimpleQueue[Any], answers: SimpleQueue[Any]) -> None:
    def ask(request: Any) -> Any:
        said.put(("request", request))
        if (answer := answers.get()) is _Abandoned:
            raise _Abandoned
        return answer

    try:
        said.put(("result", learner(ask)))
    except BaseException as error:
        said.put(("error", error))

"""The `quickstudy` command. A command's module is imported only when it is run."""

import contextlib
import gc
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TextIO

from quickstudy.cli import COMMANDS, supervisor
from quickstudy.cli.display import displayed
from quickstudy.core import activity, watchdog
from quickstudy.core.activity import Interrupts
from quickstudy.core.errors import InputError, QuickstudyWarning, RunError, suggestion

_HELP = "\n".join(
    [
        "usage: quickstudy COMMAND [options]",
        "",
        "Meta-reinforcement learning on your own simulator.",
        "",
        "commands:",
        *(f"  {name:9}{summary}" for name, summary in COMMANDS.items()),
        "",
        "examples:",
        '  quickstudy study sim.py:Oven --vary "power=uniform(600,2400)" --baseline pid.py:PI',
        '  quickstudy fit sim.py:Oven monday.csv --vary "power=uniform(100,9000)"',
        "  quickstudy train maml navigation",
        '  quickstudy train maml sim.py:Crane --vary "payload=uniform(1,5)" --out runs/crane',
        "  quickstudy adapt runs/crane --task payload=4.2 --out runs/heavy",
        '  quickstudy compare maml,rl2 sim.py:Crane --vary "payload=uniform(1,5)" --steps 1e6',
        "",
        "For a command's options: quickstudy COMMAND --help, or quickstudy train maml --help",
    ]
)


def main() -> None:
    # Not the system's start time of the process, which after `exec` is that of the shell.
    started = time.monotonic() - time.process_time()
    sys.stdout.flush()
    results = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    errors = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    # Stdout is for the result alone. Native code may print too, so redirect descriptor 1 itself.
    os.dup2(2, 1)
    if hasattr(os, "fork"):
        supervisor.supervised()
    sys.stderr = errors
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.unraisablehook = activity.interrupt_again
    sys.breakpointhook = _break_at_the_terminal
    # Collect garbage less often: imports and JAX's tracing make many long-lived objects.
    gc.set_threshold(20_000, 50)
    try:
        with Interrupts():
            _imported("plants.names").register_with_gymnasium()
            status = run(sys.argv[1:], results, started)
            results.close()
    except BrokenPipeError:  # as in `quickstudy list | head -1`
        status = 0
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = 130
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    supervisor.finished(status)
    sys.exit(status)


def run(arguments: Sequence[str], results: TextIO, process_started: float | None = None) -> int:
    """Run a command and give its exit status. Only its result goes to `results`.

    `process_started` is given when the command has the process to itself, as from `main`.
    """
    prints = sys.stderr if process_started is None else sys.stdout
    with warnings.catch_warnings(), contextlib.redirect_stdout(prints):
        warnings.simplefilter("always", QuickstudyWarning)
        warnings.showwarning = _warning_printer()
        try:
            output = _dispatch(arguments, process_started)
        except (InputError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt as interrupt:
            print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
            return 130
    print(output, file=results)
    return 0


def _dispatch(arguments: Sequence[str], process_started: float | None) -> str:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        return _HELP
    name, *rest = arguments
    if name == "--version":
        return f"quickstudy {import_module('importlib.metadata').version('quickstudy')}"
    if name not in COMMANDS:
        raise InputError(
            f"There is no command {name!r}.{suggestion(name, COMMANDS)} "
            f"There are: {', '.join(COMMANDS)}."
        )

    parser = _imported("cli.parser")  # imports NumPy, whose threads must start after the fork
    try:
        with (
            displayed(f"quickstudy {name}", process_started),
            activity.allowing(watchdog.DEFAULT_TIMEOUT),
        ):
            return _imported(f"cli.{name}_command").run(rest)
    except parser.HelpWanted as wanted:
        return str(wanted)


def _imported(module: str) -> Any:
    """Ctrl-C waits for the import, since JAX's native start-up can crash if it is interrupted."""
    with Interrupts() as interrupts, interrupts.held():
        return import_module(f"quickstudy.{module}")


def _break_at_the_terminal(*arguments: Any, **named: Any) -> None:
    """Let pdb print directly to stderr, as the supervisor would drop its repeated prompts."""
    import pdb

    sys.stdout = sys.stderr
    pdb.Pdb().set_trace(sys._getframe(1))


def _warning_printer() -> Callable[..., None]:
    """Each warning is shown once, however many instances and workers give it."""
    shown: set[str] = set()

    def show(message: Any, *details: Any, **named: Any) -> None:
        from rich.text import Text  # slow to import

        # Gymnasium colours its warnings, and labels them.
        text = Text.from_ansi(str(message)).plain.strip().removeprefix("WARN: ")
        # An FMU's warnings differ between workers only in their numbers, so ignore those.
        kind = re.sub(r"[-+]?\b\d[\w.+-]*", "", text) if ".fmu warns: " in text else text
        if kind not in shown:
            shown.add(kind)
            print(f"warning: {text}", file=sys.stderr)

    return show

"""Meta-reinforcement learning on your own simulator.

`__init__.pyi` lists the public names. Each loads on first use, so that workers and
`quickstudy --help` never import JAX.
"""

import os
import signal
import sys
from importlib import import_module

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _is_the_command() -> bool:
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return program.rpartition(os.sep)[2] == __name__


if _is_the_command():
    # Until it is ready for Ctrl-C, that ends it without a traceback. It registers the ids later.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
else:
    import_module("quickstudy.plants.names").register_with_gymnasium()

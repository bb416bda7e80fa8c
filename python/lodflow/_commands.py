"""The wheel's two commands, which are native programs."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from lodflow import _core, _nvidia


def _become(name: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would too.
    folders = [*_nvidia.library_folders(), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    # An editable installation leaves this file in the checkout, far from all that was compiled.
    os.execv(Path(_core.__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def run_program() -> NoReturn:
    _become("run_program")


def inspect_program() -> NoReturn:
    _become("inspect_program")

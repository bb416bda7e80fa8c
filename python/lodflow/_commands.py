"""The wheel's two commands, which are native programs."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would too.
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def run_program() -> NoReturn:
    _become("run_program")


def inspect_program() -> NoReturn:
    _become("inspect_program")

"""The flags and the report of a comparison with either version of Paddle."""

from __future__ import annotations

import argparse
import fnmatch
import sys
from pathlib import Path
from typing import Callable

from command import Lodflow


def flags(description: str, folder: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", default=["*"], help="scenarios, as in 'lstm*'")
    parser.add_argument("--run_program", type=Path, default=Path("build/bin/run_program"))
    parser.add_argument("--folder", type=Path, default=Path(folder))
    parser.add_argument("--place", default="cpu")
    return parser


def compare(
    peer: str,
    names: list[str],
    passes: Callable[[str, Lodflow, Path], bool],
    arguments: argparse.Namespace,
) -> None:
    """Runs the scenarios that the arguments choose, and exits with an error if any fails."""
    names = [n for n in names if any(fnmatch.fnmatch(n, p) for p in arguments.patterns)]
    if not names:
        sys.exit("no scenario has such a name")
    lodflow = Lodflow(arguments.run_program, arguments.place)
    failed = [name for name in names if not passes(name, lodflow, arguments.folder / name)]
    print(f"{len(names) - len(failed)} of {len(names)} scenarios agree with {peer}")
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")

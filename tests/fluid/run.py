"""Compares lodflow with PaddlePaddle Fluid 1.8, which must be installed for this Python."""

from __future__ import annotations

import argparse
import fnmatch
import shutil
import sys
import traceback
import warnings
from pathlib import Path
from typing import Iterator

import scenarios  # noqa: F401 (registers them)
from command import Lodflow, Refusal
from hand_written import word_language
from record import record
from replay import replay, resave
from scenario import SCENARIOS

HAND_WRITTEN = "hand_written"


def problems_of(name: str, lodflow: Lodflow, folder: Path) -> Iterator[str]:
    if name == HAND_WRITTEN:
        yield from word_language(lodflow, folder)
        return
    scenario = SCENARIOS[name]
    record(scenario, folder)
    for part in sorted(folder.iterdir()):
        yield from replay(lodflow, part, scenario.tolerance)
    if scenario.inference:
        yield from resave(lodflow, folder / "inference", folder / "resaved")


def passes(name: str, lodflow: Lodflow, folder: Path) -> bool:
    shutil.rmtree(folder, ignore_errors=True)
    problems = []
    try:
        problems.extend(problems_of(name, lodflow, folder))
    except Refusal as error:
        problems.append(str(error))
    except Exception:
        problems.append(traceback.format_exc())
    for problem in problems:
        print(f"{name}: {problem}", flush=True)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="scenarios, as in 'lstm*'")
    parser.add_argument("--run_program", type=Path, default=Path("build/bin/run_program"))
    parser.add_argument("--folder", type=Path, default=Path("build/fluid"))
    parser.add_argument("--place", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    names = [
        name
        for name in [*SCENARIOS, HAND_WRITTEN]
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)
    ]
    if not names:
        sys.exit("no scenario has such a name")
    lodflow = Lodflow(arguments.run_program, arguments.place)
    failed = [name for name in names if not passes(name, lodflow, arguments.folder / name)]
    print(f"{len(names) - len(failed)} of {len(names)} scenarios agree with Fluid")
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()

"""Compares lodflow with PaddlePaddle Fluid 1.8, which must be installed for this Python."""

from __future__ import annotations

import shutil
import traceback
import warnings
from pathlib import Path
from typing import Iterator

import scenarios  # noqa: F401 (registers them)
from command import Lodflow, Refusal
from comparison import compare, flags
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
    arguments = flags(__doc__, "build/fluid").parse_args()
    warnings.simplefilter("ignore")
    compare("Fluid", [*SCENARIOS, HAND_WRITTEN], passes, arguments)


if __name__ == "__main__":
    main()

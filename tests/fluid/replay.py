"""Has run_program repeat a recording, and Fluid run what run_program saves."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from command import Lodflow, Refusal
from record import LOSS, run_saved
from tensors import differences, from_lines

# Finite differences in float32 are good to about three digits.
DIFFERENCES_TOLERANCE = 5e-3


def ways_to_run(kind: str) -> Iterator[dict[str, str]]:
    for optimize in ("true", "false"):
        if kind != "differences":
            yield {"optimize": optimize}
        if kind in ("gradients", "corrected", "differences"):
            yield {"optimize": optimize, "backward": LOSS}


def ignore_gradient_lods(actual: list[dict], expected: list[dict]) -> None:
    """A saved gradient may be a plain `concat` or `scale`, whose LoD need not be the variable's."""
    for ours, theirs in zip(actual, expected):
        for name in theirs:
            if name.endswith("@GRAD"):
                ours[name] = ours[name]._replace(lod=theirs[name].lod)


def replay(lodflow: Lodflow, folder: Path, tolerance: float) -> Iterator[str]:
    """Yields what went wrong with one folder of a recording."""
    kind, feed = folder.name, folder / "feed.jsonl"
    expected = from_lines((folder / "expected.jsonl").read_text())
    if kind in ("corrected", "differences"):
        tolerance = max(tolerance, DIFFERENCES_TOLERANCE)
    for flags in ways_to_run(kind):
        try:
            actual = lodflow.run(program=folder, feed=feed, fetch=",".join(expected[0]), **flags)
            if "backward" not in flags:
                ignore_gradient_lods(actual, expected)
            problems = differences(actual, expected, tolerance)
        except Refusal as error:
            problems = [str(error)]
        yield from (f"{kind} {flags}: {problem}" for problem in problems)


def resave(lodflow: Lodflow, folder: Path, copy: Path) -> Iterator[str]:
    """Yields how Fluid's results change once lodflow has loaded and saved an inference model."""
    feed = folder / "feed.jsonl"
    lodflow.run(program=folder, feed=feed, save=copy)
    actual = run_saved(copy, from_lines(feed.read_text()))
    expected = from_lines((folder / "expected.jsonl").read_text())
    yield from (f"saved by lodflow: {problem}" for problem in differences(actual, expected, 0))

"""Fluid loads and runs a model that was written as text, and trained and saved by lodflow."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

import numpy as np

from record import run_saved
from replay import Lodflow
from tensors import Tensor, differences, to_lines

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/word_language"
WORDS = ["thoughtful", "Igel", "grenouille", "ojo", "gnocchi"]


def sequences(lists: list[list[int]]) -> Tensor:
    offsets = np.cumsum([0, *map(len, lists)]).tolist()
    return Tensor(np.concatenate(lists).astype("int64").reshape(-1, 1), [offsets])


def word_language(lodflow: Lodflow, folder: Path) -> Iterator[str]:
    """Yields how Fluid's results differ from lodflow's."""
    batch = {
        "letters": sequences([list(word.encode()) for word in WORDS]),
        "start": sequences([[0]] * len(WORDS)),
        "end": sequences([[1]] * len(WORDS)),
        "language": Tensor(np.arange(len(WORDS), dtype="int64").reshape(-1, 1), []),
    }
    folder.mkdir(parents=True)
    (folder / "feed.jsonl").write_text(to_lines([batch]))
    lodflow.run(
        program=EXAMPLE / "model.pbtxt",
        startup=EXAMPLE / "startup.pbtxt",
        feed=folder / "feed.jsonl",
        epochs=3,
        minimize="loss",
        save=folder / "model",
    )
    ours = lodflow.run(program=folder / "model", feed=folder / "feed.jsonl")
    yield from differences(ours, run_saved(folder / "model", [batch]), 1e-4)

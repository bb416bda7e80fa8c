"""Tensors between NumPy and run_program's JSON, and their comparison."""

from __future__ import annotations

import json
from typing import NamedTuple

import numpy as np


class Tensor(NamedTuple):
    values: np.ndarray
    lod: list[list[int]]

    @staticmethod
    def from_json(fields: dict) -> Tensor:
        values = np.array(fields["data"], fields["dtype"]).reshape(fields["shape"])
        return Tensor(values, fields["lod"])

    def to_json(self) -> dict:
        flat = self.values.ravel()
        # str() gives the fewest digits that read back exactly.
        data = [float(str(v)) for v in flat] if flat.dtype.kind == "f" else flat.tolist()
        return {"dtype": flat.dtype.name, "shape": self.values.shape, "lod": self.lod, "data": data}


def to_lines(batches: list[dict[str, Tensor]]) -> str:
    objects = [{name: tensor.to_json() for name, tensor in batch.items()} for batch in batches]
    return "".join(json.dumps(fields, separators=(",", ":")) + "\n" for fields in objects)


def from_lines(text: str) -> list[dict[str, Tensor]]:
    objects = [json.loads(line) for line in text.splitlines()]
    return [{name: Tensor.from_json(fields) for name, fields in o.items()} for o in objects]


def difference(actual: Tensor, expected: Tensor, tolerance: float) -> str:
    """Empty if they agree."""
    a, b = actual.values, expected.values
    if (a.dtype, a.shape, actual.lod) != (b.dtype, b.shape, expected.lod):
        return f"{a.dtype} {a.shape} {actual.lod}, not {b.dtype} {b.shape} {expected.lod}"
    allowed = 1e-6 + tolerance * np.abs(b[np.isfinite(b)], dtype=float).max(initial=0)
    wrong = np.flatnonzero(~np.isclose(a, b, 0, allowed) if b.dtype.kind == "f" else a != b)
    if wrong.size == 0:
        return ""
    at = wrong[0]
    return f"{wrong.size} of {b.size} differ; element {at} is {a.flat[at]}, not {b.flat[at]}"


def differences(actual: list[dict], expected: list[dict], tolerance: float) -> list[str]:
    """Those of the first batch that has any."""
    assert len(actual) == len(expected)
    for number, (ours, theirs) in enumerate(zip(actual, expected)):
        found = {name: difference(ours[name], theirs[name], tolerance) for name in theirs}
        if any(found.values()):
            return [f"batch {number}, {name}: {text}" for name, text in found.items() if text]
    return []

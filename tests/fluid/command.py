"""Calls run_program."""

from __future__ import annotations

import os
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tensors import Tensor, from_lines


class Refusal(Exception):
    """run_program failed."""


@dataclass
class Lodflow:
    command: Path
    place: str

    def run(self, **flags: object) -> list[dict[str, Tensor]]:
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
            flags.update(place=self.place, output=out.name)
            words = [str(self.command), *(f"--{name}={value}" for name, value in flags.items())]
            # subprocess would fork, which is slow in a process that has loaded Paddle.
            if os.system(f"{' '.join(map(shlex.quote, words))} 2>{shlex.quote(errors.name)}") != 0:
                raise Refusal(errors.read().strip())
            return from_lines(out.read())

"""Writes the recordings that tests/fluid_fixtures_test.cc replays without Fluid."""

from __future__ import annotations

import shutil
import tempfile
import warnings
from pathlib import Path

from paddle.fluid.proto import framework_pb2

import scenarios  # noqa: F401 (registers them)
from record import record
from scenario import SCENARIOS

FOLDER = Path(__file__).resolve().parent / "fixtures"
FIXTURES = [
    "attention_seq2seq.gradients",
    "beam_search.inference",
    "cond_true.gradients",
    "crf.gradients",
    "crf_tagger_trained.inference",
    "gru_initial_origin_mode.gradients",
    "if_else.gradients",
    "lstm_initial.gradients",
    "lstmp_activations.gradients",
    "schedule_piecewise.training",
    "static_rnn_constant_state.gradients",
    "static_rnn_reverse.gradients",
    "train_lazy_adam_sparse.training",
    "train_momentum_sparse_global_norm.training",
    "transformer.inference",
    "two_levels_carried.gradients",
    "warpctc.gradients",
]


def strip(path: Path) -> None:
    """Drops call stacks, which name files of this machine, and fixes the order of the rest."""
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    program.ClearField("op_compatible_map")
    for block in program.blocks:
        block.vars.sort(key=lambda variable: variable.name)
        for op in block.ops:
            kept = [a for a in op.attrs if not a.name.startswith("op_") or a.name == "op_role"]
            del op.attrs[:]
            op.attrs.extend(sorted(kept, key=lambda attribute: attribute.name))
    path.write_bytes(program.SerializeToString())


def main() -> None:
    warnings.simplefilter("ignore")
    shutil.rmtree(FOLDER, ignore_errors=True)
    for fixture in FIXTURES:
        name, kind = fixture.split(".")
        with tempfile.TemporaryDirectory() as scratch:
            record(SCENARIOS[name], Path(scratch))
            shutil.copytree(Path(scratch, kind), FOLDER / fixture)
        strip(FOLDER / fixture / "__model__")


if __name__ == "__main__":
    main()

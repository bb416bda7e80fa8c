"""Compares lodflow with Paddle 2.6, which must be installed for this Python."""

from __future__ import annotations

import shutil
import traceback
import warnings
from pathlib import Path
from typing import Iterator

from paddle.base.proto import framework_pb2

import paddle2_scenarios  # noqa: F401 (registers them)
from command import Lodflow, Refusal
from comparison import compare, flags
from paddle2_record import MODEL, record, run_saved
from paddle2_scenario import SCENARIOS, Scenario
from tensors import differences, from_lines

TOLERANCE = 2e-5
FIXTURE_FOLDER = Path(__file__).resolve().parent / "paddle2_fixtures"
FIXTURES = [
    "classifier.jit",
    "constant_float64.static",
    "encoder_causal.jit",
    "flatten.jit",
    "floor_division.static",
    "lstm_states.jit",
    "scalar_stack.static",
    "sum_of_int32.static",
    "tagger.jit",
    "tanh_rnn_deep.jit",
    "viterbi_with_ends.static",
]


def problems_of(scenario: Scenario, lodflow: Lodflow, folder: Path) -> Iterator[str]:
    feed, copy = folder / "feed.jsonl", folder / "resaved" / MODEL
    expected = from_lines((folder / "expected.jsonl").read_text())
    for optimize in ("true", "false"):
        try:
            actual = lodflow.run(program=folder / MODEL, feed=feed, optimize=optimize, save=copy)
        except Refusal as error:
            if not scenario.refusal or scenario.refusal not in str(error):
                yield str(error)
            return
        if scenario.refusal:
            yield "it was not refused"
        yield from differences(actual, expected, TOLERANCE)
    again = run_saved(copy, from_lines(feed.read_text()))
    yield from (f"saved by lodflow: {problem}" for problem in differences(again, expected, 0))


def passes(name: str, lodflow: Lodflow, folder: Path) -> bool:
    shutil.rmtree(folder, ignore_errors=True)
    scenario, exporter = name.split(".")
    try:
        record(SCENARIOS[scenario], exporter, folder)
        problems = list(problems_of(SCENARIOS[scenario], lodflow, folder))
    except Exception:
        problems = [traceback.format_exc()]
    for problem in problems:
        print(f"{name}: {problem}", flush=True)
    return not problems


def write_fixture(name: str) -> None:
    """Drops call stacks, which name the files of the machine that made the recording."""
    scenario, exporter = name.split(".")
    folder = FIXTURE_FOLDER / name
    record(SCENARIOS[scenario], exporter, folder)
    program = framework_pb2.ProgramDesc.FromString((folder / MODEL).read_bytes())
    del program.op_version_map.pair[:]
    for op in (op for block in program.blocks for op in block.ops):
        kept = [a for a in op.attrs if not a.name.startswith("op_") or a.name == "op_role"]
        del op.attrs[:]
        op.attrs.extend(kept)
    (folder / MODEL).write_bytes(program.SerializeToString())
    for pickled in folder.glob("*.info"):
        pickled.unlink()


def main() -> None:
    parser = flags(__doc__, "build/paddle2")
    parser.add_argument("--fixtures", action="store_true", help="write those of `make test` again")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.fixtures:
        shutil.rmtree(FIXTURE_FOLDER, ignore_errors=True)
        for name in FIXTURES:
            write_fixture(name)
        return

    names = [f"{name}.{way}" for name, scenario in SCENARIOS.items() for way in scenario.exporters]
    compare("Paddle", names, passes, arguments)


if __name__ == "__main__":
    main()

"""Times the training steps of the chunking example in one process, and on several ranks."""

import argparse
import json
import math
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import lodflow as lf

EXAMPLE = Path(__file__).parents[1] / "examples" / "chunking" / "run.py"
WARM_UP = 5


def train(arguments: argparse.Namespace) -> None:
    example = runpy.run_path(str(EXAMPLE))
    sentences = example["read"](arguments.data / "train.txt")
    types = {token.chunk[2:] for sentence in sentences for token in sentence} - {""}
    encode = example["Encoding"](sentences, sorted(types))
    with lf.Program() as program:
        loss, _ = example["tagger"](encode)
    model = lf.Model(program, threads=1, distributed=arguments.train == "together")
    trainer = lf.Trainer(model, loss, "adam", clip_norm=10)
    batches = lf.batches(encode(sentences), arguments.tokens, seed=0)
    timed = batches[WARM_UP : WARM_UP + arguments.steps]

    trainer.epoch(batches[:WARM_UP], progress=False)
    started = time.perf_counter()
    mean = trainer.epoch(timed, progress=False)
    step = (time.perf_counter() - started) / len(timed)
    if model.rank == 0:
        size = sum(math.prod(tensor.shape) for tensor in model.scope.values())
        print(json.dumps({"ranks": model.num_ranks, "ms": 1e3 * step, "loss": mean, "size": size}))


def milliseconds(*command: str) -> float:
    line = subprocess.check_output(command, text=True)
    print(line, end="", flush=True)
    return float(json.loads(line)["ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with CoNLL-2000's train.txt")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=600, help="in a batch, on all ranks together")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--train", choices=["alone", "together"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        train(arguments)
        return

    this = [sys.executable, *sys.argv]
    ratios = [
        milliseconds(*this, "--train=alone")
        / milliseconds("mpirun", "-n", str(arguments.ranks), *this, "--train=together")
        for _ in range(arguments.turns)
    ]
    print(
        f"{arguments.ranks} ranks are {statistics.median(ratios):.2f} times as fast as one process"
    )


if __name__ == "__main__":
    main()

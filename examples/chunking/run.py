"""Trains a BiLSTM-CRF to find the phrases of CoNLL-2000, and draws its learning curve."""

import argparse
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import lodflow as lf
from lodflow import layers, ops

Data = dict[str, list[list[int]]]


class Token(NamedTuple):
    word: str
    part_of_speech: str
    chunk: str


def shape_of(word: str) -> str:
    """Gives "Aa-0" for "Boeing-747"."""
    for kind, mark in (("[A-Z]+", "A"), ("[a-z]+", "a"), ("[0-9]+", "0")):
        word = re.sub(kind, mark, word)
    return word


# Each feature is a text, with the width of its embedding.
FEATURES: dict[str, tuple[Callable[[Token], str], int]] = {
    "word": (lambda token: re.sub("[0-9]", "0", token.word.lower()), 64),
    "part_of_speech": (lambda token: token.part_of_speech, 32),
    "shape": (lambda token: shape_of(token.word), 16),
    "prefix": (lambda token: token.word.lower()[:3], 16),
    "suffix": (lambda token: token.word.lower()[-3:], 16),
    "ending": (lambda token: token.word.lower()[-2:], 16),
}


def read(path: Path) -> list[list[Token]]:
    sentences: list[list[Token]] = [[]]
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        fields = line.split()
        if not fields:
            sentences.append([])
        elif len(fields) == 3 and re.fullmatch("O|[BI]-.+", fields[2]):
            sentences[-1].append(Token(*fields))
        else:
            sys.exit(f"{path}:{number}: expected a word, its POS tag and its chunk tag: {line!r}")
    return [sentence for sentence in sentences if sentence]


class Encoding:
    """Ids for features and tags. A text seen only once is 0, so the model meets unknown ones."""

    def __init__(self, training: list[list[Token]], chunk_types: list[str]) -> None:
        self.ids = {}
        for name, (text_of, _) in FEATURES.items():
            counts = Counter(text_of(token) for sentence in training for token in sentence)
            common = sorted(text for text, count in counts.items() if count > 1)
            self.ids[name] = {text: number for number, text in enumerate(common, 1)}
        # The order that chunk_eval expects.
        self.tags = [f"{role}-{kind}" for kind in chunk_types for role in "BI"] + ["O"]

    def __call__(self, sentences: list[list[Token]]) -> Data:
        data = {
            name: [[self.ids[name].get(text_of(token), 0) for token in s] for s in sentences]
            for name, (text_of, _) in FEATURES.items()
        }
        return data | {"tags": [[self.tags.index(token.chunk) for token in s] for s in sentences]}


def tagger(encoding: Encoding) -> tuple[lf.Var, lf.Var]:
    """Returns the loss and the F1 score."""
    embedded = [
        layers.Embedding(len(encoding.ids[name]) + 1, width, name)(
            lf.input(name, dtype="int64", lod_level=1)
        )
        for name, (_, width) in FEATURES.items()
    ]
    x = layers.dropout(ops.concat(embedded, axis=1), 0.4)
    for _ in range(2):
        x = layers.dropout(layers.LSTM(128, bidirectional=True)(x), 0.3)
    scores = layers.Linear(len(encoding.tags))(x)

    crf = layers.CRF()
    chunks = lf.output("chunks", crf.decode(scores))
    tags = lf.input("tags", dtype="int64", lod_level=1)
    f1 = ops.chunk_eval(chunks, tags, num_chunk_types=len(encoding.tags) // 2, outputs="F1-Score")
    return ops.mean(crf.loss(scores, tags)), f1


def draw(losses: list[float], scores: list[float], path: Path) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    curves = {"Training loss of a sentence": losses, "F1 on held-out training sentences": scores}
    for position, (title, values) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, 2, position, title=title, xlabel="epoch")
        axes.plot(range(1, len(values) + 1), values, marker=".")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt and test.txt")
    parser.add_argument("--output", type=Path, default=Path("build/chunking"))
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--precision", default="float32", help="on a GPU, such as bfloat16")
    parser.add_argument("--distributed", action="store_true", help="under mpirun or srun")
    arguments = parser.parse_args()
    started = time.monotonic()

    labelled, testing = read(arguments.data / "train.txt"), read(arguments.data / "test.txt")
    if len(labelled) < 2 or not testing or arguments.epochs < 1:
        sys.exit("this needs two sentences in train.txt, one in test.txt, and an epoch")
    cut = len(labelled) * 19 // 20
    chunk_types = {token.chunk[2:] for sentence in labelled + testing for token in sentence} - {""}
    encode = Encoding(labelled[:cut], sorted(chunk_types))
    training, held_out = encode(labelled[:cut]), encode(labelled[cut:])

    with lf.Program() as program:
        loss, f1 = tagger(encode)
    model = lf.Model(
        program, arguments.place, precision=arguments.precision, distributed=arguments.distributed
    )
    trainer = lf.Trainer(model, loss, "adam", clip_norm=10)
    evaluate = model.function(f1)

    losses: list[float] = []
    scores: list[float] = []
    for epoch in range(arguments.epochs):
        trainer.learning_rate = 0.004 * (1 - epoch / arguments.epochs)
        losses.append(trainer.epoch(lf.batches(training, max_tokens=600)))
        scores.append(100 * evaluate(held_out)[f1.name].item())
        if model.rank == 0:
            print(f"epoch {epoch + 1:2}: loss {losses[-1]:6.3f}, held-out F1 {scores[-1]:.2f}")
        if scores[-1] == max(scores):
            model.export(arguments.output / "model")
    if model.rank > 0:
        return
    draw(losses, scores, arguments.output / "curve.svg")

    model.load_parameters(arguments.output / "model")
    score = 100 * evaluate(encode(testing))[f1.name].item()
    print(f"Test F1 {score:.2f}, after {time.monotonic() - started:.0f} s")
    print(f"The best epoch's model and the learning curve are in {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, UnicodeError, lf.Error) as error:
        sys.exit(str(error))

"""Trains a two-level model, with a custom cell, to tell good film reviews from bad ones."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import lodflow as lf
from lodflow import layers, ops

WIDTH = 32
VOCABULARY = 20_000

Review = tuple[list[list[str]], int]


def read(folder: Path) -> list[Review]:
    """Sentences of words, and 1 for a good review. Both kinds take turns, in order of file name."""
    bad, good = (sorted((folder / kind).glob("*.txt")) for kind in ("neg", "pos"))
    if min(len(bad), len(good)) < 10:
        sys.exit(f"{folder} needs the folders neg and pos, with at least ten .txt files in each")
    files = [
        (i, path, label) for label, kind in enumerate((bad, good)) for i, path in enumerate(kind)
    ]
    reviews = []
    for _, path, label in sorted(files):
        lines = path.read_text("utf-8-sig").lower().splitlines()
        reviews.append(([line.split() for line in lines if line.strip()], label))
    return reviews


def gated_unit(sequences: lf.Var, name: str) -> lf.Var:
    """The minimal gated unit of Zhou, Wu, Zhang and Zhou (2016), whose one gate does all."""
    gate_weight = lf.parameter(f"{name}.gate", [WIDTH, WIDTH])
    weight = lf.parameter(f"{name}.candidate", [WIDTH, WIDTH])

    def step(h: lf.Var, x: lf.Var) -> tuple[lf.Var, lf.Var]:
        for_gate, for_candidate = x.split(2)
        forget = ops.sigmoid(for_gate + h @ gate_weight)
        candidate = ops.tanh(for_candidate + (forget * h) @ weight)
        h = h + forget * (candidate - h)
        return h, h

    _, states = lf.scan(step, WIDTH, layers.Linear(2 * WIDTH, name=name)(sequences))
    return states


def classifier(words: int) -> lf.Var:
    """Returns the loss."""
    documents = lf.input("documents", dtype="int64", lod_level=2)
    x = layers.dropout(layers.Embedding(words, WIDTH)(documents), 0.5)

    # The first unit sees all sentences as one batch. Pooling then removes one level at a time.
    states = ops.lod_reset(gated_unit(ops.slice_levels(x, begin=1, end=2), "words"), documents)
    sentences = ops.sequence_pool(states, pooltype="SQRT")
    summary = ops.sequence_pool(gated_unit(sentences, "sentences"), pooltype="AVERAGE")

    score = lf.output("score", layers.Linear(1)(layers.dropout(summary, 0.2)))
    return ops.mean(ops.sigmoid_cross_entropy_with_logits(score, lf.input("label")))


def accuracy(model: lf.Model, data: dict[str, list[Any]]) -> float:
    scores = model(documents=data["documents"])["score"].numpy()[:, 0]
    return float(((scores > 0) == data["label"]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Pang and Lee's folder of neg/ and pos/")
    parser.add_argument("--output", default="build/documents")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--place", default="cpu")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be positive")
    started = time.monotonic()

    reviews = read(arguments.data)
    tenth = len(reviews) // 10
    parts = reviews[: -2 * tenth], reviews[-2 * tenth : -tenth], reviews[-tenth:]
    counts = Counter(word for text, _ in parts[0] for sentence in text for word in sentence)
    ids = {word: number for number, (word, _) in enumerate(counts.most_common(VOCABULARY), 1)}

    def encode(part: list[Review]) -> dict[str, list[Any]]:
        documents = [[[ids.get(word, 0) for word in line] for line in text] for text, _ in part]
        return {"documents": documents, "label": [label for _, label in part]}

    training, held_out, testing = map(encode, parts)

    with lf.Program() as program:
        loss = classifier(len(ids) + 1)
    model = lf.Model(program, arguments.place)
    trainer = lf.Trainer(model, loss, "adam", 0.003, clip_norm=1)
    scores = []
    for epoch in range(arguments.epochs):
        batches = lf.batches(training, 12_000, length=lambda text: sum(map(len, text)))
        mean = trainer.epoch(batches)
        scores.append(accuracy(model, held_out))
        print(f"epoch {epoch + 1}: loss {mean:.3f}, held-out accuracy {scores[-1]:.1%}")
        if scores[-1] == max(scores):
            model.export(arguments.output)

    score = accuracy(lf.load(arguments.output, arguments.place), testing)
    print(f"Test accuracy {score:.1%}, after {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    try:
        main()
    except (OSError, UnicodeError, lf.Error) as error:
        sys.exit(str(error))

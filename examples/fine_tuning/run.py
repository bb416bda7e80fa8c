"""Fine-tunes a pretrained encoder to find the phrases of CoNLL-2000, from the words alone."""

import argparse
import sys
import time
from pathlib import Path

from tqdm.auto import tqdm

import lodflow as lf
from lodflow.encoders import Encoder

Sentences = list[list[str]]


def read(path: Path) -> tuple[Sentences, Sentences]:
    """The words and the chunk tags of each sentence."""
    sentences: list[list[list[str]]] = [[]]
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        if not (fields := line.split()):
            sentences.append([])
        elif len(fields) == 3:
            sentences[-1].append(fields)
        else:
            sys.exit(f"{path}:{number}: expected a word, its POS tag and its chunk tag: {line!r}")
    words, tags = ([[fields[k] for fields in s] for s in sentences if s] for k in (0, 2))
    return words, tags


def f1_score(encoder: Encoder, words: Sentences, tags: Sentences) -> float:
    with lf.Program() as program:
        found, wanted = (lf.input(x, dtype="int64", lod_level=1) for x in ("found", "wanted"))
        kinds = len(encoder.labels) // 2
        lf.output("f1", lf.ops.chunk_eval(found, wanted, num_chunk_types=kinds, outputs="F1-Score"))
    columns: dict[str, list[list[int]]] = {"found": [], "wanted": []}
    for batch in lf.batches(encoder.tokenize(words, tags), encoder.max_tokens):
        labels = batch.pop("labels")
        for scores, own in zip(encoder.model(batch)["scores"], labels, strict=True):
            starts = [i for i, label in enumerate(own) if label >= 0]
            columns["found"].append(scores.numpy()[starts].argmax(1).tolist())
            columns["wanted"].append([own[i] for i in starts])
    return 100 * float(lf.Model(program)(columns)["f1"].item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt and test.txt")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--output", type=Path, help="a new folder for the tuned model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    if arguments.output and arguments.output.exists():
        sys.exit(f"{arguments.output} exists")
    started = time.monotonic()

    training, testing = read(arguments.data / "train.txt"), read(arguments.data / "test.txt")
    kinds = sorted({tag[2:] for tags in training[1] + testing[1] for tag in tags} - {""})
    labels = [f"{role}-{kind}" for kind in kinds for role in "BI"] + ["O"]  # As in chunk_eval.
    encoder = Encoder(
        arguments.model, arguments.place, arguments.precision, task="tag", labels=labels
    )
    data = encoder.tokenize(*training)
    undecayed = lf.ParameterGroup(["*.bias", "*[Nn]orm.weight"], weight_decay=0)
    trainer = lf.Trainer(encoder.model, encoder.loss, "adamw", clip_norm=1, groups=[undecayed])

    for epoch in range(arguments.epochs):
        batches, total = lf.batches(data, max_tokens=512, seed=epoch), 0.0
        for index, batch in enumerate(tqdm(batches, leave=False, disable=None)):
            done = (epoch + (index + 0.5) / len(batches)) / arguments.epochs
            trainer.learning_rate = arguments.learning_rate * min(done / 0.1, (1 - done) / 0.9)
            total += trainer.step(batch) / len(batches)
        print(f"epoch {epoch + 1}: loss {total:.4f}")
    print(f"Test F1 {f1_score(encoder, *testing):.2f}, after {time.monotonic() - started:.0f} s")
    if arguments.output:
        encoder.save(arguments.output)


if __name__ == "__main__":
    try:
        main()
    except (OSError, UnicodeError, lf.Error) as error:
        sys.exit(str(error))

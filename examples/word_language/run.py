"""Trains a classifier of a word's language with run_program, tests it, and tries a few words."""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WORD_LISTS = {
    "English": "american-english",
    "German": "ngerman",
    "French": "french",
    "Spanish": "spanish",
    "Italian": "italian",
}
LANGUAGES = list(WORD_LISTS)
BATCH_SIZE = 128
REQUIRED_ACCURACY = 0.85

Example = tuple[str, int]


def read_words(folder: Path) -> list[list[str]]:
    """Each language's words in lower case, without those that are in more than one list.

    Case and apostrophes would give the language away: German nouns have capitals, and a quarter of
    the English list ends in 's.
    """
    lists = []
    for name in WORD_LISTS.values():
        text = (folder / name).read_text(encoding="utf-8")
        lists.append({word.lower() for word in text.split() if word.isalpha()})
    counts = Counter(word for words in lists for word in words)
    return [sorted(word for word in words if counts[word] == 1) for words in lists]


def split(lists: list[list[str]], train: int, test: int) -> tuple[list[Example], list[Example]]:
    """Disjoint training and test sets, with equally many words of each language."""
    generator = random.Random(0)
    training: list[Example] = []
    testing: list[Example] = []
    for language, words in enumerate(lists):
        chosen = [(word, language) for word in generator.sample(words, train + test)]
        training += chosen[:train]
        testing += chosen[train:]
    generator.shuffle(training)
    return training, testing


def batch_of(words: Sequence[str]) -> dict[str, object]:
    return {
        "letters": [list(word.lower().encode()) for word in words],
        "start": [[0]] * len(words),
        "end": [[1]] * len(words),
    }


def write_batches(path: Path, examples: list[Example]) -> None:
    with path.open("w") as file:
        for first in range(0, len(examples), BATCH_SIZE):
            words, languages = zip(*examples[first : first + BATCH_SIZE], strict=True)
            print(json.dumps(batch_of(words) | {"language": languages}), file=file)


def run(program: Path, flags: dict[str, object], feed: str = "") -> list[Any]:
    """Shows a command, runs it, and returns its results."""
    command = [str(program), *(f"--{name}={value}" for name, value in flags.items())]
    print("\n$", " ".join(command), flush=True)
    done = subprocess.run(command, input=feed, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(1)
    return [json.loads(line) for line in done.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="words to classify with the trained model")
    parser.add_argument("--run_program", type=Path, default=Path("build/bin/run_program"))
    parser.add_argument("--folder", type=Path, default=Path("build/word_language"))
    parser.add_argument("--word_lists", type=Path, default=Path("/usr/share/dict"))
    parser.add_argument("--place", default="cpu")
    arguments = parser.parse_args()
    folder, place = arguments.folder, arguments.place
    words = arguments.words or ["thoughtful", "Eichhörnchen", "grenouille", "murciélago", "gnocchi"]

    try:
        training, testing = split(read_words(arguments.word_lists), train=50_000, test=2_000)
    except FileNotFoundError as error:
        sys.exit(f"there is no word list {error.filename}; `make run` installs the lists")
    folder.mkdir(parents=True, exist_ok=True)
    write_batches(folder / "train.jsonl", training)
    write_batches(folder / "test.jsonl", testing)
    print(f"{len(training):,} words to train on and {len(testing):,} held out")

    started = time.monotonic()
    train = {
        "program": HERE / "model.pbtxt",
        "startup": HERE / "startup.pbtxt",
        "feed": folder / "train.jsonl",
        "minimize": "loss",
        "learning_rate": 0.003,
        "fetch": "loss",
        "place": place,
        "save": folder / "model",
    }
    run(arguments.run_program, train)
    print(f"Trained in {time.monotonic() - started:.1f} s")

    saved = {"program": folder / "model", "place": place}
    results = run(arguments.run_program, saved | {"feed": folder / "test.jsonl", "fetch": "guess"})
    guesses = [guess for result in results for guess in result["guess"]["data"]]
    right = sum(guess == language for guess, (_, language) in zip(guesses, testing, strict=True))
    print(f"Accuracy on held-out words: {right / len(testing):.1%}")

    [result] = run(arguments.run_program, saved | {"feed": "-"}, json.dumps(batch_of(words)))
    for index, word in enumerate(words):
        row = result["probabilities"]["data"][index * len(LANGUAGES) :][: len(LANGUAGES)]
        print(f"{word:>16}  {LANGUAGES[row.index(max(row))]:<8} {max(row):4.0%}")
    if right / len(testing) < REQUIRED_ACCURACY:
        sys.exit(f"the accuracy is below {REQUIRED_ACCURACY:.0%}")


if __name__ == "__main__":
    main()

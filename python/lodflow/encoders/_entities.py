"""From a label for each token to spans of a text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lodflow.encoders._tokenizer import Encoding


@dataclass(frozen=True)
class Entity:
    """`text` is the input's [start:end]. `score` is the mean probability of its labels."""

    label: str
    text: str
    start: int
    end: int
    score: float


class Token(NamedTuple):
    word: int
    start: int
    end: int
    label: int
    score: float


def join_windows(
    windows: Sequence[Encoding], probabilities: Sequence[NDArray[np.float32]], overlap: int
) -> list[Token]:
    """Of the tokens that two windows share, each gives the half that is nearer to its middle."""
    tokens: list[Token] = []
    for index, (window, rows) in enumerate(zip(windows, probabilities, strict=True)):
        fields = window.word_ids, window.offsets, rows.argmax(1).tolist(), rows.max(1).tolist()
        own = [
            Token(word, start, end, label, score)
            for word, (start, end), label, score in zip(*fields, strict=True)
            if word is not None
        ]
        if index > 0:
            del tokens[len(tokens) - overlap // 2 :]
            del own[: overlap - overlap // 2]
        tokens += own
    return tokens


def whole_words(tokens: Sequence[Token]) -> list[Token]:
    """A word has the label of its first token."""
    words: list[Token] = []
    for token in tokens:
        if words and words[-1].word == token.word:
            words[-1] = words[-1]._replace(end=token.end)
        else:
            words.append(token)
    return words


def entities(text: str, tokens: Sequence[Token], labels: Sequence[str]) -> list[Entity]:
    found = []
    for kind, run in _runs(tokens, labels):
        # A token's span may have the space before it.
        start, span = run[0].start, text[run[0].start : run[-1].end]
        start += len(span) - len(span.lstrip())
        if kind != "O" and (span := span.strip()):
            score = sum(token.score for token in run) / len(run)
            found.append(Entity(kind, span, start, start + len(span), score))
    return found


def _runs(tokens: Sequence[Token], labels: Sequence[str]) -> Iterator[tuple[str, list[Token]]]:
    """Labels are in any of the schemes IO, BIO, BIOES and BILOU."""
    run: list[Token] = []
    kind, ended = "", False
    for token in tokens:
        label = labels[token.label]
        has_part = label[1:2] == "-" and label[0] in "BIESLU"
        part, own = (label[0], label[2:]) if has_part else ("I", label)
        if run and (own != kind or ended or part in "BSU"):
            yield kind, run
            run = []
        run.append(token)
        kind, ended = own, part in "ESLU"
    if run:
        yield kind, run

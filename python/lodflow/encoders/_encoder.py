"""A pretrained model with its tokenizer, from texts to results."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lodflow._core import Error
from lodflow._model import Model
from lodflow._program import Program, Var, output
from lodflow.encoders._entities import Entity, entities, join_windows, whole_words
from lodflow.encoders._files import Files
from lodflow.encoders._pretrained import Pretrained
from lodflow.encoders._tokenizer import Encoding, Text, Tokenizer, by_tokens, warn_of_cuts

Array = NDArray[np.float32]

_IGNORED = -100
_LISTS = tuple, list, np.ndarray


class Encoder:
    """A BERT, RoBERTa, XLM-R, DistilBERT, MPNet or ModernBERT. Threads can share one.

    Args:
        name: A model's name on the Hugging Face Hub, or a folder.
        precision: As that of `lodflow.Model`, which also takes any further `options`.
        task: "encode", "classify" or "tag". The default is the one that the model's head serves.
        labels: The classes of the head. Unless they are the model's own, in any order, it gets a
            new head, which is random until it is trained.
        dropout: The rate of all dropout in training. The default is the model's own rates.
        max_length: The most tokens of a text. The default is the model's own.
        max_tokens: The tokens of a batch, which bound the memory.
        revision: A branch, tag or commit on the hub.

    Attributes:
        model: An ordinary `Model`, whose inputs `tokenize` gives.
        loss: For a model with a head, the name of its mean loss.
        prompts: The texts that the model's makers put before a query or a document, by name.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        place: str = "cpu",
        precision: str = "float32",
        *,
        task: str | None = None,
        labels: Sequence[str] | None = None,
        dropout: float | None = None,
        max_length: int | None = None,
        max_tokens: int | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise Error(f"max_tokens is {max_tokens}, but must be positive")
        if dropout is not None and not 0 <= dropout < 1:
            raise Error(f"dropout is {dropout}; it must be from 0 to below 1")
        self.name = os.fspath(name)
        try:
            self._pretrained = pretrained = Pretrained(Files(name, revision), task, labels, dropout)
            sentences = pretrained.sentences
            if max_length is None:
                max_length = sentences.transformer.get("max_seq_length", None)
            longest, overlaps = pretrained.network.longest(), pretrained.task == "tag"
            self._tokenizer = Tokenizer(pretrained.files, longest, max_length, overlaps)
            with Program() as program:
                built = pretrained.build()
                self._output = "scores" if "logits" in built else "embedding"
                output(self._output, built[self._output])
                self._loss = pretrained.loss(built["logits"]).name if "logits" in built else None
            # Without the startup program, no memory is spent on first values.
            self.model = Model(program._builder.program(), place, precision=precision, **options)
            pretrained.load_weights(self.model, options.get("seed", 0))
        except Error as error:
            raise Error(f"cannot load {self.name}: {error}") from None
        self._width = built[self._output].shape[1]
        self._inputs = self.model.inputs
        self.task, self.labels = pretrained.task, pretrained.labels
        self._classes = _classes_of(self.labels) if pretrained.has_classes else {}
        self.model._labels = self.labels
        self.max_length = self._tokenizer.limit
        self.max_tokens = max_tokens or (2048 if self.model.place == "cpu" else 16384)
        self.prompts: dict[str, str] = sentences.general.get("prompts", {})

    @property
    def loss(self) -> str:
        if self._loss is None:
            raise Error("a model that encodes has no loss; give it a head, or use build")
        return self._loss

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        progress: bool | None = None,
    ) -> Array:
        """An embedding for each text, or just one for a single string.

        `prompt` goes before each text. The default is the model's own, or that of `prompt_name`.
        `progress` shows a bar, by default if standard error is a terminal and the work is long.
        """
        self._expect("encode", "encode")
        rows = self._rows(texts, self._prompt(prompt_name, prompt), progress)
        return rows[0] if isinstance(texts, str) else rows

    def rerank(
        self, query: str, documents: Iterable[str], *, progress: bool | None = None
    ) -> Array:
        """A cross-encoder's score for each document, in their order. Higher is more relevant."""
        self._expect("classify", "rerank")
        if len(self.labels) != 1:
            raise Error(
                f"{self.name} has {len(self.labels)} classes, and no one score; use classify"
            )
        if not isinstance(query, str):
            raise TypeError(f"the query is no string, but {query!r:.60}")
        if isinstance(documents, str):
            raise TypeError("documents is a list of texts, and not one")
        return self._rows([(query, document) for document in documents], "", progress)[:, 0]

    def classify(self, texts: str | Iterable[Text], *, progress: bool | None = None) -> Array:
        """For each text, or pair of texts, the probability of each of `labels`."""
        self._expect("classify", "classify")
        rows = self._rows(texts, "", progress)
        return rows[0] if isinstance(texts, str) else rows

    def tag(
        self, texts: str | Iterable[str], *, words: bool = True, progress: bool | None = None
    ) -> Any:
        """For each text its list of `Entity`, or just one list for a single string.

        A long text is not cut, but goes through in overlapping windows. With `words`, a word has
        the label of its first token. Without, each token has its own.
        """
        self._expect("tag", "tag")
        waiting: deque[tuple[str, list[Encoding]]] = deque()
        listed: deque[str] = deque()

        def remembered() -> Iterator[Text]:
            for text in self._checked(texts, ""):
                listed.append(str(text))
                yield text

        def windows() -> Iterator[Encoding]:
            for encoding in _bar(self._tokenizer.encode(remembered()), texts, progress):
                waiting.append((listed.popleft(), own := [encoding, *encoding.overflowing]))
                yield from own

        found: list[list[Entity]] = []
        scores: list[Array] = []
        for batch in by_tokens(windows(), self.max_tokens):
            scores += np.split(self._run(batch), np.cumsum([len(x) for x in batch[:-1]], dtype=int))
            while waiting and len(waiting[0][1]) <= len(scores):
                text, own = waiting.popleft()
                tokens = join_windows(own, scores[: len(own)], self._tokenizer.overlap)
                del scores[: len(own)]
                found.append(entities(text, whole_words(tokens) if words else tokens, self.labels))
        return found[0] if isinstance(texts, str) else found

    def tokenize(
        self, texts: Iterable[Any], labels: Iterable[Any] | None = None
    ) -> dict[str, list[Any]]:
        """The inputs of `model`, with an example for each text, as `lodflow.batches` takes them.

        To train, give a label for each text. For tagging, give each text as a list of words, and a
        list with a label for each word. A word's first token gets it, and the others are ignored.
        """
        if isinstance(texts, str):
            texts, labels = [texts], None if labels is None else [labels]
        return self._examples(list(texts), labels)

    def _examples(self, texts: list[Any], labels: Iterable[Any] | None) -> dict[str, list[Any]]:
        in_words = self.task == "tag" and not any(isinstance(text, str) for text in texts)
        if in_words:
            encodings = self._tokenizer.encode_words(texts)
        else:
            encodings = list(self._tokenizer.encode(self._checked(texts, self._prompt(None, None))))
        warn_of_cuts([i for i, x in enumerate(encodings) if x.overflowing], self.max_length)
        data: dict[str, list[Any]] = {"ids": [encoding.ids for encoding in encodings]}
        if "types" in self._inputs:
            data["types"] = [self._tokenizer.types_of(encoding) for encoding in encodings]
        if labels is None:
            return data
        if self.task == "encode" or (self.task == "tag" and not in_words):
            raise Error("labels need a model with a head, and for tagging texts as lists of words")
        if len(labels := list(labels)) != len(texts):
            raise Error(f"there are {len(texts)} texts, but labels for {len(labels)}")
        if not in_words:
            return data | {
                "labels": [np.atleast_1d(self._target(x, i)) for i, x in enumerate(labels)]
            }
        data["labels"] = []
        for i, (words, tags, encoding) in enumerate(zip(texts, labels, encodings, strict=True)):
            if len(tags) != len(words):
                raise Error(f"text {i} has {len(words)} words, but {len(tags)} labels")
            unused = {word: self._target(tag, i) for word, tag in enumerate(tags)}
            data["labels"].append([unused.pop(word, _IGNORED) for word in encoding.word_ids])
        return data

    def build(self) -> dict[str, Var]:
        """Adds the network to the current `Program`, for a head or a loss of your own.

        It gives the "states" of the tokens, and the "embedding", or the "logits" and "scores". A
        model of that program still needs the weights, from `encoder.model.scope`.
        """
        return self._pretrained.build()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the present weights and the tokenizer, for `Encoder` and for transformers."""
        self._pretrained.save(self.model, Path(folder).expanduser())

    def __repr__(self) -> str:
        return f"Encoder({self.name!r}, task={self.task!r}, place={self.model.place!r})"

    def _expect(self, task: str, use: str) -> None:
        if self.task != task:
            hint = '; load it with task="encode"' if task == "encode" else ""
            raise Error(f"{self.name} is a model to {self.task} with, and cannot {use}{hint}")

    def _target(self, label: Any, position: int) -> Any:
        """A class's index, or for a model without classes a row of numbers."""
        if hasattr(label, "tolist"):
            label = label.tolist()
        if isinstance(label, str | int) and label in self._classes:
            return self._classes[label]
        if not self._classes:
            if np.size(label) != len(self.labels) or np.asarray(label).dtype.kind not in "biuf":
                raise Error(f"text {position} needs a number for each of {self.labels}: {label!r}")
            row = np.asarray(label, np.float32).ravel()
            is_score = (row >= 0) & (row <= 1) | (row == _IGNORED)
            if not (self._pretrained.is_regression or is_score.all()):
                raise Error(f"text {position} has the label {label!r}, but scores go from 0 to 1")
            return row
        raise Error(f"text {position} has the label {label!r}, which is none of {self.labels}")

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            return prompt
        name = name or self._pretrained.sentences.general.get("default_prompt_name", None)
        if name is not None and name not in self.prompts:
            raise Error(f"{self.name} has no prompt {name!r}, only {list(self.prompts)}")
        return "" if name is None else self.prompts[name]

    def _checked(self, texts: str | Iterable[Any], prompt: str) -> Iterator[Text]:
        if isinstance(texts, bytes | Mapping | set) or hasattr(texts, "columns"):
            raise TypeError(f"expected a list of texts, not a {type(texts).__name__}")
        lower = self._pretrained.sentences.transformer.get("do_lower_case", False)
        for i, text in enumerate([texts] if isinstance(texts, str) else texts):
            is_pair = self.task == "classify" and isinstance(text, _LISTS) and len(text) == 2
            parts = list(text) if is_pair else [text]
            if not all(isinstance(part, str) for part in parts):
                raise TypeError(f"text {i} is no string, but {text!r:.60}")
            try:
                "".join(parts).encode()
            except UnicodeEncodeError as error:
                raise Error(f"text {i} is no valid Unicode: {error}") from None
            parts = [(prompt + part).lower() if lower else prompt + part for part in parts]
            yield (parts[0], parts[1]) if is_pair else parts[0]

    def _run(self, batch: list[Encoding]) -> Array:
        rows = self.model(self._tokenizer.feeds(batch, self._inputs))[self._output].numpy()
        if not np.isfinite(rows).all():
            raise Error(
                f"{self.name} gives values that are not finite; either its weights are not, or it"
                ' overflows float16 and needs precision="bfloat16"'
            )
        return rows

    def _rows(self, texts: str | Iterable[Text], prompt: str, progress: bool | None) -> Array:
        encodings = _bar(self._tokenizer.encode(self._checked(texts, prompt)), texts, progress)
        rows, cut, done = np.empty((0, self._width), np.float32), list[int](), 0
        for batch in by_tokens(encodings, self.max_tokens):
            cut += [
                i for i, x in enumerate(batch, done) if len(x) == self.max_length and x.overflowing
            ]
            if done + len(batch) > len(rows):
                rows.resize((2 * done + len(batch), self._width), refcheck=False)
            rows[done : done + len(batch)] = self._run(batch)
            done += len(batch)
        rows.resize((done, self._width), refcheck=False)
        warn_of_cuts(cut, self.max_length)
        return rows


def _classes_of(labels: Sequence[str]) -> dict[object, int]:
    """A class goes by its name, and by its index unless that could be another's name."""
    classes: dict[object, int] = {_IGNORED: _IGNORED}
    classes.update({label: i for i, label in enumerate(labels)})
    if not any(label.isdigit() and label != str(i) for i, label in enumerate(labels)):
        classes.update({i: i for i in range(len(labels))})
    return classes


def _bar(items: Iterable[Encoding], texts: object, progress: bool | None) -> Iterable[Encoding]:
    if progress is False or isinstance(texts, str):
        return items
    from tqdm.auto import tqdm

    total = len(texts) if isinstance(texts, Sized) else None
    hidden, delay = (False, 0) if progress else (None, 1)
    return tqdm(items, total=total, unit=" texts", leave=False, disable=hidden, delay=delay)

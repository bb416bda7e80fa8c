"""From texts to the inputs of a model."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from lodflow._core import Error
from lodflow._tensor import LoDTensor
from lodflow.encoders._files import Files, Settings

Text = str | tuple[str, str]
Encoding = Any

# So many texts, or characters, are tokenized at a time.
_CHUNK_TEXTS, _CHUNK_CHARACTERS = 1024, 1 << 19


class TruncationWarning(UserWarning):
    """Some texts were cut at the model's limit. `positions` has their indices."""

    positions: list[int]


def warn_of_cuts(positions: list[int], limit: int) -> None:
    if not positions:
        return
    listed = ", ".join(map(str, positions[:5])) + ", ..." * (len(positions) > 5)
    warning = TruncationWarning(f"cut {len(positions)} of the texts to {limit} tokens: at {listed}")
    warning.positions = positions
    warnings.warn(warning, stacklevel=4)


@dataclass
class Window:
    """A part of a long text's Encoding, with its special tokens. The first lists the others."""

    ids: list[int]
    type_ids: list[int]
    word_ids: list[int | None]
    offsets: list[tuple[int, int]]
    overflowing: list["Window"] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)


def _in_windows(encoding: Encoding, limit: int, overlap: int) -> Encoding:
    """Some releases of tokenizers leave out all but the first of their own windows."""
    if len(encoding) <= limit:
        return encoding
    columns = encoding.ids, encoding.type_ids, encoding.word_ids, encoding.offsets
    words = [i for i, word in enumerate(encoding.word_ids) if word is not None]
    begin, end = words[0], words[-1] + 1
    room = limit - (len(encoding) - (end - begin))
    first, *others = (
        Window(*(own[:begin] + own[i : min(i + room, end)] + own[end:] for own in columns))
        for i in range(begin, end - overlap, room - overlap)
    )
    first.overflowing = others
    return first


class Tokenizer:
    """With `overlaps`, the windows of a text that is past the limit share a quarter of it."""

    def __init__(self, files: Files, longest: int, limit: int | None, overlaps: bool) -> None:
        settings = files.settings("tokenizer_config.json")
        settings.expect({"auto_map": None, "truncation_side": "right", "do_basic_tokenize": True})
        self._tokenizer = _read(files, settings)
        own = settings.get("model_max_length", settings.get("max_len", longest))
        self.limit: int = int(min(own, longest)) if limit is None else limit
        least = self._tokenizer.num_special_tokens_to_add(True) + 2
        if type(self.limit) is not int or not least <= self.limit <= longest:
            raise Error(f"max_length is {self.limit!r}; it must be from {least} to {longest}")
        self.overlap = (self.limit - least) // 4 if overlaps else 0
        self._tokenizer.no_padding()
        self._overlaps = overlaps
        if overlaps:
            self._tokenizer.no_truncation()
        else:
            self._tokenizer.enable_truncation(self.limit)
        kind = str(settings.get("tokenizer_class", files.settings("config.json").get("model_type")))
        named = settings.get("model_input_names", None)
        self._has_types = (
            kind.lower().startswith("bert") if named is None else "token_type_ids" in named
        )
        self._spaces_words = isinstance(
            self._tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel
        )

    def encode(self, texts: Iterable[Text]) -> Iterator[Encoding]:
        encode = self._windows if self._overlaps else self._tokenizer.encode_batch_fast
        chunk: list[Text] = []
        characters = 0
        for text in texts:
            chunk.append(text)
            characters += len(text) if isinstance(text, str) else sum(map(len, text))
            if len(chunk) == _CHUNK_TEXTS or characters >= _CHUNK_CHARACTERS:
                yield from encode(chunk)
                chunk, characters = [], 0
        yield from encode(chunk)

    def encode_words(self, sentences: Sequence[Sequence[str]]) -> list[Encoding]:
        """Each word gets the tokens that it would have in running text."""
        if self._spaces_words and not self._tokenizer.pre_tokenizer.add_prefix_space:
            sentences = [[" " * (i > 0) + w for i, w in enumerate(words)] for words in sentences]
        listed = [list(words) for words in sentences]
        return self._windows(listed, in_words=True)

    def _windows(self, texts: Sequence[Any], in_words: bool = False) -> list[Encoding]:
        encodings = self._tokenizer.encode_batch(texts, is_pretokenized=in_words)
        return [_in_windows(encoding, self.limit, self.overlap) for encoding in encodings]

    def types_of(self, encoding: Encoding) -> list[int]:
        return list(encoding.type_ids) if self._has_types else [0] * len(encoding)

    def feeds(self, encodings: Sequence[Encoding], inputs: Sequence[str]) -> dict[str, LoDTensor]:
        lengths = [[len(encoding) for encoding in encodings]]
        columns = {"ids": (encoding.ids for encoding in encodings)}
        if "types" in inputs:
            columns["types"] = (self.types_of(encoding) for encoding in encodings)
        return {
            name: LoDTensor.from_lengths(
                lengths, np.fromiter(chain.from_iterable(rows), np.int64)[:, None]
            )
            for name, rows in columns.items()
        }


def by_tokens(encodings: Iterable[Encoding], max_tokens: int) -> Iterator[list[Encoding]]:
    batch: list[Encoding] = []
    tokens = 0
    for encoding in encodings:
        if batch and tokens + len(encoding) > max_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(encoding)
        tokens += len(encoding)
    if batch:
        yield batch


def _read(files: Files, settings: Settings) -> Any:
    if not (version := tokenizers.__version__).startswith("0."):
        raise Error(f'tokenizers {version} gives no offsets of tokens; pip install "tokenizers<1"')
    kind = str(settings.get("tokenizer_class", "")).removesuffix("Fast")
    word_pieces = ["BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer"]
    try:
        if files.has("tokenizer.json"):
            tokenizer = tokenizers.Tokenizer.from_file(str(files.folder / "tokenizer.json"))
        elif files.has("vocab.txt") and kind in ["", *word_pieces]:
            tokenizer = _word_piece(files, settings)
        else:
            raise Error(f"it has no tokenizer.json, which its {kind or 'tokenizer'} needs")
    except Error:
        raise
    except Exception as error:  # tokenizers raises no narrower type.
        raise Error(f"its tokenizer cannot be read: {error}") from None

    # As in transformers, these settings overrule those of tokenizer.json.
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        normalizer.lowercase = settings.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = settings.get("strip_accents", normalizer.strip_accents)
        chinese = settings.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
        normalizer.handle_chinese_chars = chinese
    if isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = settings.get("add_prefix_space", splitter.add_prefix_space)
    return tokenizer


def _word_piece(files: Files, settings: Settings) -> Any:
    named = settings.values | files.settings("special_tokens_map.json").values
    special = {}
    for role in ("unk", "sep", "cls", "pad", "mask"):
        token = named.get(f"{role}_token") or f"[{role.upper()}]"
        special[f"{role}_token"] = token["content"] if isinstance(token, dict) else token
    ready = tokenizers.BertWordPieceTokenizer(str(files.folder / "vocab.txt"), **special)
    added = files.settings("added_tokens.json").values
    ready.add_tokens(sorted(added, key=added.__getitem__))
    return tokenizers.Tokenizer.from_str(ready.to_str())

"""A model's files, in a folder or on the Hugging Face Hub. Only JSON, text and safetensors."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lodflow._core import Error

DESCRIPTIONS = [
    "config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
]
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", "[0-9]_*/model.safetensors"]
_REQUIRED: Any = object()


class Settings:
    """A JSON object, whose errors name its file. A null counts as absent."""

    def __init__(self, file: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise Error(f"{file} has a {type(values).__name__} where an object belongs")
        self.file = file
        self.values: dict[str, Any] = values

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.values.get(key)) is not None:
            return value
        if default is _REQUIRED:
            raise Error(f"{self.file} has no {key}")
        return default

    def size(self, key: str, default: int = _REQUIRED) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise Error(f"{self.file} has {key} = {value!r}, which is no positive integer")
        return value

    def part(self, key: str) -> "Settings":
        return Settings(self.file, self.get(key, {}))

    def choice(self, key: str, known: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, default)
        if value not in list(known):
            listed = ", ".join(map(repr, known))
            raise Error(f"{self.file} has {key} = {value!r}, but lodflow knows only {listed}")
        return value

    def expect(self, defaults: Mapping[str, Any]) -> None:
        """Refuses any other value of these settings."""
        for key, default in defaults.items():
            if (value := self.get(key, default)) != default and (value or default):
                raise Error(f"{self.file} has {key} = {value!r}, which lodflow does not support")


class Files:
    """The weights are fetched last, so that a model which is refused costs no download."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.folder = Path(name).expanduser()
        self._repository: str | None = None
        if self.folder.is_dir():
            if revision is not None:
                raise Error("a revision is for a model on the hub, and this is a folder")
        elif self.folder.exists():
            raise Error("it is a file; give the folder that has config.json")
        elif not isinstance(name, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise Error("there is no such folder")
        else:
            self._repository = name
            self._download(DESCRIPTIONS, revision)
        if not self.has("config.json"):
            raise Error("it has no config.json")

    def _download(self, patterns: list[str], revision: str | None) -> None:
        import huggingface_hub
        from tqdm.auto import tqdm

        class IfSlow(tqdm):  # type: ignore[type-arg]
            def __init__(self, *arguments: Any, name: object = None, **options: Any) -> None:
                super().__init__(*arguments, **options | {"delay": 2, "disable": None})

        try:
            folder = huggingface_hub.snapshot_download(
                self._repository, revision=revision, allow_patterns=patterns, tqdm_class=IfSlow
            )
        except (OSError, ValueError) as error:
            raise Error(f"it is no folder, and the hub does not give it: {error}") from error
        self.folder = Path(folder)

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def json(self, file: str, default: Any) -> Any:
        try:
            return json.loads((self.folder / file).read_bytes()) if self.has(file) else default
        except ValueError as error:
            raise Error(f"{file} is no JSON: {error}") from None

    def settings(self, file: str) -> Settings:
        """Empty if there is no such file."""
        return Settings(file, self.json(file, {}))

    def weights(self) -> list[Path]:
        """Those of the transformer, and of any later modules."""
        if self._repository is not None:
            self._download(_WEIGHTS, self.folder.name)
        whole, shards, modules = (sorted(self.folder.glob(pattern)) for pattern in _WEIGHTS)
        if not whole and not shards:
            raise Error(
                "it has no model.safetensors. lodflow reads no pickle such as pytorch_model.bin, "
                "since that can run code; save_pretrained of transformers converts one"
            )
        return (whole or shards) + modules

"""A model's files as a program: its task, its head, its outputs and its loss."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lodflow import layers, ops
from lodflow._core import Error
from lodflow._model import Model
from lodflow._program import Var, input
from lodflow.encoders._architectures import network_for
from lodflow.encoders._files import DESCRIPTIONS, Files, Settings
from lodflow.encoders._sentences import SentenceModules
from lodflow.encoders._weights import Parameter, Weights, write

_HEADS = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification"}
# Heads for pretraining, which serve no task here.
_HEADLESS = ("Model", "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction")
_TRUNK = ("embeddings.", "encoder.", "transformer.", "layers.")


class Pretrained:
    def __init__(
        self, files: Files, task: str | None, labels: Sequence[str] | None, dropout: float | None
    ) -> None:
        self.files = files
        self.config = files.settings("config.json")
        self.network = network_for(self.config)
        self.network.dropout_rate = dropout
        self.sentences = SentenceModules(files)
        if task not in (None, "encode", *_HEADS):
            raise Error(f"the task is {task!r}; it must be encode, classify or tag")
        self.task = task or self._own_task()
        self._has_new_head = False
        if labels is not None:
            self.labels = self._checked(labels)
            self._has_new_head = not self._has_head_for(self.labels)
            if self._has_new_head:
                self.config.values.pop("problem_type", None)
        elif self.task != "encode" and self.task != self._own_task():
            raise Error(f"it has no head to {task} with; give labels, and fine-tune a new one")
        else:
            self.labels = [] if self.task == "encode" else self._own_labels()

    def _own_task(self) -> str:
        name = str(self.config.get("architectures", ["Model"])[0])
        for task, ending in _HEADS.items():
            if name.endswith(ending):
                return task
        if not name.endswith(_HEADLESS):
            raise Error(f'it is a {name}, whose head lodflow lacks; task="encode" leaves that out')
        return "encode"

    def _own_labels(self) -> list[str]:
        count = self.config.size("num_labels", 2)
        named = self.config.get("id2label", {str(i): f"LABEL_{i}" for i in range(count)})
        return [Settings("id2label of config.json", named).get(str(i)) for i in range(len(named))]

    def _checked(self, labels: Sequence[str]) -> list[str]:
        if self.task == "encode":
            raise Error('labels are for a new head, so give task="classify" or task="tag" too')
        least = 2 if self.task == "tag" else 1
        if isinstance(labels, str | set | int) or not least <= len(set(labels)) == len(labels):
            raise Error(f"labels must be a list of {least} or more different names, not {labels!r}")
        if not all(isinstance(label, str) for label in labels):
            raise TypeError(f"labels are the names of the classes, as strings, not {labels!r}")
        return list(map(str, labels))

    def _has_head_for(self, labels: list[str]) -> bool:
        name = str(self.config.get("architectures", ["Model"])[0])
        return name.endswith(_HEADS[self.task]) and sorted(labels) == sorted(self._own_labels())

    def build(self) -> dict[str, Var]:
        """Declares the inputs and parameters in the current program."""
        network = self.network
        network.in_head = False
        states = network.states(input("ids", dtype="int64", lod_level=1))
        if self.task == "encode":
            return {"states": states, "embedding": self.sentences.embed(network, states)}
        network.in_head = True
        logits = (network.tag if self.task == "tag" else network.classify)(states, len(self.labels))
        return {"states": states, "logits": logits, "scores": self._scores(logits)}

    @property
    def has_classes(self) -> bool:
        """Whether exactly one of the labels holds for each text or token."""
        return self._problem() == "single_label_classification"

    @property
    def is_regression(self) -> bool:
        return self._problem() == "regression"

    def _problem(self) -> str:
        usual = "single_label_classification" if len(self.labels) > 1 else ""
        return usual if self.task == "tag" else str(self.config.get("problem_type", usual))

    def _scores(self, logits: Var) -> Var:
        if self.has_classes:
            return ops.softmax(logits)
        sigmoid, identity = (
            "torch.nn.modules.activation.Sigmoid",
            "torch.nn.modules.linear.Identity",
        )
        places = [
            (self.sentences.general, "activation_fn"),
            (self.config.part("sentence_transformers"), "activation_fn"),
            (self.config, "sbert_ce_default_activation_function"),
        ]
        named = [s.choice(key, (sigmoid, identity)) for s, key in places if s.get(key, None)]
        usual = identity if self.is_regression else sigmoid
        return ops.sigmoid(logits) if [*named, usual][0] == sigmoid else ops.assign(logits)

    def loss(self, logits: Var) -> Var:
        """Each label has a class, or in other problems a row of numbers."""
        if self.has_classes:
            labels = input("labels", dtype="int64", lod_level=int(self.task == "tag"))
            return layers.cross_entropy(logits, labels)
        targets = input("labels", [-1, len(self.labels)])
        if self.is_regression:
            return ops.square(logits - targets).mean()
        return ops.sigmoid_cross_entropy_with_logits(logits, targets).mean()

    def load_weights(self, model: Model, seed: int) -> None:
        weights = Weights(self.files.folder, self.files.weights(), self.network.PREFIX)
        parameters = self.network.parameters
        for name in weights:
            if name.startswith(_TRUNK) and name not in parameters and not name.endswith("_ids"):
                raise Error(f"its weights have {name}, for which its settings leave no place")
        generator = np.random.default_rng(seed)
        for name, parameter in parameters.items():
            is_last = name.startswith("classifier") and parameter.shape[0] == len(self.labels)
            if is_last and not self._has_new_head and self.labels != self._own_labels():
                order = list(map(self._own_labels().index, self.labels))
                model.scope[name] = weights.read(name, parameter)[..., order]
            elif not (
                parameter.is_head and self._has_new_head and (is_last or name not in weights)
            ):
                model.scope[name] = weights.read(name, parameter)
            elif parameter.transposed:
                model.scope[name] = generator.normal(0, 0.02, parameter.shape[::-1])
            else:
                model.scope[name] = np.full(parameter.shape, float(name.endswith(".weight")))

    def save(self, model: Model, folder: Path) -> None:
        """The folder appears whole, or not at all."""
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Error(f"{folder} exists; save to a new or an empty folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            self._write(model, Path(scratch) / "model")
            os.replace(Path(scratch) / "model", folder)

    def _write(self, model: Model, folder: Path) -> None:
        # Pooling and prompts do not hold for a new head.
        of_sentences = ("modules", "sentence_", "config_sentence", "[0-9]")
        for pattern in DESCRIPTIONS:
            if self._has_new_head and pattern.startswith(of_sentences):
                continue
            for file in self.files.folder.glob(pattern):
                copy = folder / file.relative_to(self.files.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        config = {key: x for key, x in self.config.values.items() if not key.endswith("dtype")}
        config["architectures"] = [self.network.CLASS + _HEADS.get(self.task, "Model")]
        if self.labels:
            config = {key: x for key, x in config.items() if not key.endswith("num_labels")}
            config["id2label"] = dict(enumerate(self.labels))
            config["label2id"] = {label: i for i, label in enumerate(self.labels)}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

        by_module: dict[str, dict[str, tuple[str, Parameter]]] = {}
        for name, parameter in self.network.parameters.items():
            module, key = name.split(".", 1) if name[0].isdigit() else ("", name)
            if self.labels and (not parameter.is_head or name.startswith("pooler.")):
                key = f"{self.network.PREFIX}.{name}"
            by_module.setdefault(module, {})[key] = name, parameter
        for module, parameters in by_module.items():
            write(folder / module / "model.safetensors", model, parameters)

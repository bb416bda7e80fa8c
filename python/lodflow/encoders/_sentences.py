"""What sentence-transformers adds to a model: pooling, further modules, prompts and a limit."""

import re

from lodflow import ops
from lodflow._core import Error
from lodflow._program import Var
from lodflow.encoders._files import Files, Settings
from lodflow.encoders._layers import Network

# For each mode, its flag in older files and the pool's type. They are joined in this order.
_POOLS = {
    "cls": ("pooling_mode_cls_token", "FIRST"),
    "max": ("pooling_mode_max_tokens", "MAX"),
    "mean": ("pooling_mode_mean_tokens", "AVERAGE"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "SQRT"),
    "lasttoken": ("pooling_mode_lasttoken", "LAST"),
}
_ON_EMBEDDINGS = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


class SentenceModules:
    """A model that has none takes the mean of its states, as it does in sentence-transformers."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.general = files.settings("config_sentence_transformers.json")
        self.general.choice("model_type", ["SentenceTransformer", "CrossEncoder"], "CrossEncoder")
        found = sorted(files.folder.glob("sentence_*_config.json"))
        self.transformer = files.settings(found[0].name if found else "sentence_bert_config.json")
        unknown = ["processing_kwargs", "query_length", "document_length", "query_expansion"]
        self.transformer.expect(dict.fromkeys([*unknown, "tokenizer_args", "config_args"]))
        self._modules: list[tuple[str, str]] = []
        for entry in files.json("modules.json", []):
            module = Settings("modules.json", entry)
            package, _, kind = str(module.get("type")).rpartition(".")
            known = ("Transformer", "Pooling", "Dense", "Normalize")
            if kind not in known or not package.startswith("sentence_transformers"):
                raise Error(f"its module {module.get('type')} is none of {', '.join(known)}")
            path = str(module.get("path", ""))
            if not re.fullmatch("" if kind == "Transformer" else r"\d_\w+", path):
                raise Error(f"modules.json has its {kind} in the unusual folder {path!r}")
            self._modules.append((kind, path))
        kinds = " ".join(kind for kind, _ in self._modules)
        if not re.fullmatch("(Transformer( Pooling( Dense| Normalize)*)?)?", kinds):
            raise Error(f"its modules are {kinds}, which do not make one embedding for each text")

    def embed(self, network: Network, states: Var) -> Var:
        if len(self._modules) < 2:
            return ops.sequence_pool(states, pooltype="AVERAGE")
        x = _pool(self._settings(self._modules[1][1]), states)
        for kind, path in self._modules[2:]:
            if kind == "Dense":
                x = _dense(self._settings(path), network, path, x)
            else:
                self._files.settings(f"{path}/config.json").expect(_ON_EMBEDDINGS)
                x = x / ops.maximum(ops.sqrt((x * x).sum(1, keepdims=True)), 1e-12)
        return (
            x[:, : self.general.size("truncate_dim")] if self.general.get("truncate_dim", 0) else x
        )

    def _settings(self, path: str) -> Settings:
        if not self._files.has(f"{path}/config.json"):
            raise Error(f"modules.json names {path}, but there is no {path}/config.json")
        return self._files.settings(f"{path}/config.json")


def _pool(settings: Settings, states: Var) -> Var:
    settings.expect({"include_prompt": True, "pooling_mode_weightedmean_tokens": False})
    flagged = [mode for mode, (flag, _) in _POOLS.items() if settings.get(flag, False)]
    modes = settings.get("pooling_mode", flagged or "mean")
    pools = []
    for mode in [modes] if isinstance(modes, str) else modes:
        Settings(settings.file, {"pooling_mode": mode}).choice("pooling_mode", _POOLS)
        pools.append(ops.sequence_pool(states, pooltype=_POOLS[mode][1]))
    return ops.concat(pools, axis=1) if len(pools) > 1 else pools[0]


def _dense(settings: Settings, network: Network, path: str, x: Var) -> Var:
    settings.expect(_ON_EMBEDDINGS | {"use_residual": False})
    tanh, identity = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
    activation = settings.choice("activation_function", (tanh, identity), tanh)
    y = network.linear(
        f"{path}.linear", x, settings.size("out_features"), settings.get("bias", True)
    )
    return ops.tanh(y) if activation == tanh else y

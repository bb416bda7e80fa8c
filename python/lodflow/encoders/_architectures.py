"""One description for each family: from ids to a state for each token, and its usual heads."""

from typing import ClassVar

from lodflow import ops
from lodflow._program import Var, input
from lodflow.encoders._files import Settings
from lodflow.encoders._layers import Network, Rotation, bucketed_bias


def _first(states: Var) -> Var:
    return ops.sequence_pool(states, pooltype="FIRST")


class Bert(Network):
    """Its variants differ mostly in their names."""

    PREFIX = "bert"  # Of the weights' names, in a file that has a head too.
    CLASS = "Bert"  # Of the names of its classes in transformers.
    WIDTH, INNER_WIDTH = "hidden_size", "intermediate_size"
    LAYERS, HEADS = "num_hidden_layers", "num_attention_heads"
    ACTIVATION, DROPOUT = "hidden_act", "hidden_dropout_prob"
    ATTENTION_DROPOUT: ClassVar[tuple[str, float]] = "attention_probs_dropout_prob", 0.1
    LAYER = "encoder.layer"
    PROJECTIONS = ("attention.self.query", "attention.self.key", "attention.self.value")
    MIXER = ("attention.output.dense", "attention.output.LayerNorm")
    FEED_FORWARD = ("intermediate.dense", "output.dense", "output.LayerNorm")
    TOKEN_TYPES: ClassVar[int] = 2

    def longest(self) -> int:
        return self.config.size("max_position_embeddings", 512) - self.first_position()

    def first_position(self) -> int:
        return 0

    def normalized(self, name: str, x: Var) -> Var:
        return self.norm(name, x, self.config.get("layer_norm_eps", 1e-12))

    def dropped(self, x: Var) -> Var:
        return self.dropout(x, self.DROPOUT, 0.1)

    def position_bias(self) -> Var | None:
        return None

    def positions(self, ids: Var) -> Var:
        return ops.sequence_positions(ids)

    def attention(self, q: Var, k: Var, v: Var, bias: Var | None = None, window: int = 0) -> Var:
        heads, rate = self.config.size(self.HEADS), self.rate(*self.ATTENTION_DROPOUT)
        return ops.sequence_attention(
            q, k, v, bias, num_heads=heads, window=window, dropout_prob=rate
        )

    def states(self, ids: Var) -> Var:
        x = self.dropped(self.normalized("embeddings.LayerNorm", self.embeddings(ids)))
        bias = self.position_bias()
        for index in range(self.config.size(self.LAYERS)):
            x = self.layer(f"{self.LAYER}.{index}.", x, bias)
        return x

    def embeddings(self, ids: Var) -> Var:
        config, width = self.config, self.config.size(self.WIDTH)
        x = self.embedding("embeddings.word_embeddings", ids, config.size("vocab_size"), width)
        if self.TOKEN_TYPES:
            count = config.size("type_vocab_size", self.TOKEN_TYPES)
            types = input("types", dtype="int64", lod_level=1)
            x += self.embedding("embeddings.token_type_embeddings", types, count, width)
        count = self.longest() + self.first_position()
        return x + self.embedding(
            "embeddings.position_embeddings", self.positions(ids), count, width
        )

    def layer(self, name: str, x: Var, bias: Var | None) -> Var:
        width = x.shape[1]
        q, k, v = (self.linear(name + part, x, width) for part in self.PROJECTIONS)
        mixed = self.attention(q, k, v, bias)
        dense, norm = self.MIXER
        x = self.normalized(name + norm, x + self.dropped(self.linear(name + dense, mixed, width)))
        up, down, norm = self.FEED_FORWARD
        inner = self.linear(name + up, x, self.config.size(self.INNER_WIDTH))
        branch = self.linear(name + down, self.activate(inner, self.ACTIVATION), width)
        return self.normalized(name + norm, x + self.dropped(branch))

    def head_dropped(self, x: Var) -> Var:
        return self.dropout(x, "classifier_dropout", self.config.get(self.DROPOUT, 0.1))

    def classify(self, states: Var, classes: int) -> Var:
        pooled = ops.tanh(self.linear("pooler.dense", _first(states), states.shape[1]))
        return self.linear("classifier", self.head_dropped(pooled), classes)

    def tag(self, states: Var, classes: int) -> Var:
        return self.linear("classifier", self.head_dropped(states), classes)


class Roberta(Bert):
    PREFIX, CLASS = "roberta", "Roberta"

    def first_position(self) -> int:
        return int(self.config.get("pad_token_id", 1)) + 1

    def positions(self, ids: Var) -> Var:
        """A padding token, which a text may spell out, is not counted, and has its own position."""
        first = self.first_position()
        return ops.sequence_positions(ids, ids == first - 1) + first

    def classify(self, states: Var, classes: int) -> Var:
        pooled = self.linear("classifier.dense", self.head_dropped(_first(states)), states.shape[1])
        return self.linear("classifier.out_proj", self.head_dropped(ops.tanh(pooled)), classes)


class XlmRoberta(Roberta):
    CLASS = "XLMRoberta"


class DistilBert(Bert):
    PREFIX, CLASS = "distilbert", "DistilBert"
    WIDTH, INNER_WIDTH, LAYERS, HEADS = "dim", "hidden_dim", "n_layers", "n_heads"
    ACTIVATION, DROPOUT = "activation", "dropout"
    ATTENTION_DROPOUT = "attention_dropout", 0.1
    LAYER = "transformer.layer"
    PROJECTIONS = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
    MIXER = ("attention.out_lin", "sa_layer_norm")
    FEED_FORWARD = ("ffn.lin1", "ffn.lin2", "output_layer_norm")
    TOKEN_TYPES = 0

    def classify(self, states: Var, classes: int) -> Var:
        pooled = ops.relu(self.linear("pre_classifier", _first(states), states.shape[1]))
        return self.linear("classifier", self.dropout(pooled, "seq_classif_dropout", 0.2), classes)


class MpNet(Roberta):
    PREFIX, CLASS = "mpnet", "MPNet"
    PROJECTIONS = ("attention.attn.q", "attention.attn.k", "attention.attn.v")
    MIXER = ("attention.attn.o", "attention.LayerNorm")
    TOKEN_TYPES = 0

    def position_bias(self) -> Var:
        self.config.expect({"relative_attention_num_buckets": 32, "pad_token_id": 1})
        heads = self.config.size(self.HEADS)
        return bucketed_bias(self.parameter("encoder.relative_attention_bias.weight", 32, heads))


class ModernBert(Bert):
    """It has norms before its branches, rotary positions, windows and gated activations."""

    PREFIX, CLASS = "model", "ModernBert"
    ATTENTION_DROPOUT = "attention_dropout", 0.0

    def normalized(self, name: str, x: Var) -> Var:
        config = self.config
        return self.norm(name, x, config.get("norm_eps", 1e-5), config.get("norm_bias", False))

    def states(self, ids: Var) -> Var:
        config, width = self.config, self.config.size(self.WIDTH)
        x = self.embedding("embeddings.tok_embeddings", ids, config.size("vocab_size"), width)
        x = self.dropout(self.normalized("embeddings.norm", x), "embedding_dropout", 0)
        positions, head_width = self.positions(ids), width // config.size(self.HEADS)
        rotations = {
            kind: Rotation(positions, head_width, self.rotary_base(kind, old_key, default))
            for kind, old_key, default in [
                ("full_attention", "global_rope_theta", 160_000),
                ("sliding_attention", "local_rope_theta", 10_000),
            ]
        }
        for index in range(config.size(self.LAYERS)):
            name, kind = f"layers.{index}.", self.kind_of(index)
            window = config.size("local_attention", 128) // 2 + 1
            normed = self.normalized(name + "attn_norm", x) if index > 0 else x
            x += self.attend(name, normed, rotations[kind], window * (kind != "full_attention"))
            x += self.feed_forward(name, self.normalized(name + "mlp_norm", x))
        return self.normalized("final_norm", x)

    def kind_of(self, index: int) -> str:
        kinds = ("full_attention", "sliding_attention")
        if listed := self.config.get("layer_types", []):
            one = Settings(self.config.file, {"layer_types": dict(enumerate(listed)).get(index)})
            return str(one.choice("layer_types", kinds))
        return kinds[index % self.config.size("global_attn_every_n_layers", 3) > 0]

    def rotary_base(self, kind: str, old_key: str, default: float) -> float:
        rotary = self.config.part("rope_parameters").part(kind)
        rotary.expect({"rope_type": "default", "partial_rotary_factor": 1})
        return float(rotary.get("rope_theta", self.config.get(old_key, default)))

    def attend(self, name: str, x: Var, rotate: Rotation, window: int) -> Var:
        width, bias = x.shape[1], self.config.get("attention_bias", False)
        q, k, v = self.linear(name + "attn.Wqkv", x, 3 * width, bias).split(3)
        mixed = self.attention(rotate(q), rotate(k), v, window=window)
        return self.dropout(
            self.linear(name + "attn.Wo", mixed, width, bias), *self.ATTENTION_DROPOUT
        )

    def feed_forward(self, name: str, x: Var) -> Var:
        inner, bias = self.config.size(self.INNER_WIDTH), self.config.get("mlp_bias", False)
        inputs, gates = self.linear(name + "mlp.Wi", x, 2 * inner, bias).split(2)
        gated = self.activate(inputs, "hidden_activation") * gates
        return self.linear(name + "mlp.Wo", self.dropout(gated, "mlp_dropout", 0), x.shape[1], bias)

    def classify(self, states: Var, classes: int) -> Var:
        first = self.config.choice("classifier_pooling", ("cls", "mean"), "cls") == "cls"
        return self.tag(
            ops.sequence_pool(states, pooltype="FIRST" if first else "AVERAGE"), classes
        )

    def tag(self, states: Var, classes: int) -> Var:
        bias = self.config.get("classifier_bias", False)
        x = self.linear("head.dense", states, states.shape[1], bias)
        x = self.normalized("head.norm", self.activate(x, "classifier_activation"))
        return self.linear("classifier", self.dropout(x, "classifier_dropout", 0), classes)


_FAMILIES: dict[str, type[Bert]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
}


def network_for(config: Settings) -> Bert:
    family = _FAMILIES[config.choice("model_type", _FAMILIES)]
    config.expect(
        {
            "position_embedding_type": "absolute",
            "is_decoder": False,
            "is_causal": False,
            "add_cross_attention": False,
            "pruned_heads": None,
            "quantization_config": None,
            "rope_scaling": None,
            "auto_map": None,  # It names code of the model's own.
        }
    )
    return family(config)

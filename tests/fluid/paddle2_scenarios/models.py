"""Small models of the kinds that people publish."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle2_scenario import add, floats, ids, lengths

WORDS = ids(11, "batch", "steps")
X = floats("batch", "steps", 8)


def encoder(layers=2, **options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, **options), layers)


class Causal(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encoder = encoder(1)

    def forward(self, x):
        steps = paddle.shape(x)[1]
        ahead = paddle.triu(paddle.full([steps, steps], float("-inf")), 1)
        behind = paddle.tril(paddle.ones([steps, steps], "int64"))
        return self.encoder(x, ahead), self.encoder(x, behind)


add("encoder", encoder, X)
add("encoder_norm_first", lambda: encoder(activation="gelu", normalize_before=True), X)
add("encoder_fixed_sizes", encoder, floats(2, 3, 8))
add("encoder_float_mask", encoder, X, floats("batch", 2, "steps", "steps"))
add("encoder_bool_mask", encoder, X, ids(2, "batch", 1, 1, "steps", dtype="bool", low=1))
add("encoder_causal", Causal, X)
add("transformer", lambda: nn.Transformer(8, 2, 1, 1, 12), X, floats("batch", 3, 8))


class Ernie(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 8, padding_idx=0)
        self.positions = nn.Embedding(8, 8)
        self.segments = nn.Embedding(2, 8)
        self.norm = nn.LayerNorm(8)
        self.dropout = nn.Dropout(0.1)
        self.encoder = encoder(1, activation="gelu")
        self.pooler = nn.Linear(8, 8)
        self.classifier = nn.Linear(8, 3)

    def positions_of(self, words):
        ones = paddle.ones_like(words, dtype="int64")
        return paddle.cumsum(ones, axis=1) - ones

    def forward(self, words, segments):
        mask = paddle.unsqueeze((words == 0).astype("float32") * -1e4, axis=[1, 2])
        x = self.words(words) + self.positions(self.positions_of(words)) + self.segments(segments)
        states = self.encoder(self.dropout(self.norm(x)), mask)
        scores = self.classifier(paddle.tanh(self.pooler(states[:, 0])))
        return F.softmax(scores), scores.argmax(-1), states[:, 1:-1]


class Bert(Ernie):
    def positions_of(self, words):
        steps = paddle.arange(paddle.shape(words)[1], dtype="int64")
        return steps.unsqueeze(0).expand_as(words)


class Roberta(Ernie):
    def positions_of(self, words):
        real = (words != 0).astype("int64")
        return paddle.cumsum(real, axis=1) * real + 1


for model in (Ernie, Bert, Roberta):
    add(model.__name__.lower(), model, WORDS, ids(2, "batch", "steps", dtype="int32"))


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 4)
        self.gru = nn.GRU(4, 4, num_layers=2, direction="bidirectional")
        self.emission = nn.Linear(8, 5)
        self.transition = self.create_parameter([5, 5])

    def forward(self, words, length):
        states, _ = self.gru(self.words(words), sequence_length=length)
        return paddle.text.viterbi_decode(self.emission(states), self.transition, length)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 4, padding_idx=0)
        self.lstm = nn.LSTM(4, 3, direction="bidirect")
        self.attention = nn.Linear(6, 1)
        self.output = nn.Linear(24, 2)

    def forward(self, words, length):
        states, (h, _) = self.lstm(self.words(words), sequence_length=length)
        mask = F.sequence_mask(length, paddle.shape(words)[1], "float32").unsqueeze(-1)
        mean = (states * mask).sum(1) / mask.sum(1).clip(min=1e-9)
        scores = self.attention(states)
        scores = paddle.where(mask > 0, scores, paddle.full_like(scores, -1e9))
        attended = paddle.bmm(F.softmax(scores, 1).transpose([0, 2, 1]), states).squeeze(1)
        pooled = paddle.concat([h[-2, :, :], h[-1, :, :], mean, states.max(1), attended], 1)
        return F.log_softmax(self.output(pooled)), F.normalize(mean)


class TextCnn(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 4)
        self.filters = nn.LayerList(nn.Conv1D(4, 3, width, padding="same") for width in (2, 3))
        self.head = nn.Sequential(
            nn.BatchNorm1D(6), nn.Silu(), nn.AdaptiveMaxPool1D(1), nn.Flatten(), nn.Linear(6, 2)
        )

    def forward(self, words):
        x = self.words(words).transpose([0, 2, 1])
        return self.head(paddle.concat([conv(x) for conv in self.filters], 1))


class Generator(nn.Layer):
    """Python's control flow, which paddle.jit.save turns into blocks."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8)

    def forward(self, x):
        total = paddle.zeros_like(x[:, 0])
        for t in range(paddle.shape(x)[1]):
            total = total + x[:, t] * t.astype("float32")
        if total.sum() > 0:
            total = self.lstm(x)[0][:, -1]
        return total


def images():
    return nn.Sequential(
        nn.Conv2D(2, 4, 3, padding=1),
        nn.BatchNorm2D(4),
        nn.Hardswish(),
        nn.Upsample(scale_factor=2),
        nn.Conv2D(4, 4, 3, groups=4),
        nn.ReLU6(),
        nn.MaxPool2D(2),
        nn.AvgPool2D(2, ceil_mode=True, padding=1, exclusive=False),
        nn.Hardsigmoid(),
        nn.AdaptiveAvgPool2D(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    )


add("tagger", Tagger, WORDS, lengths())
add("classifier", Classifier, WORDS, lengths())
add("text_cnn", TextCnn, WORDS)
add("python_control_flow", Generator, X, exporters=("jit",))
add("images", images, floats("batch", 2, 4, "steps"))

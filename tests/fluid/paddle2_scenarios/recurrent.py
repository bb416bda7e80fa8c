"""Recurrent layers and Viterbi's algorithm."""

from functools import partial

import paddle
from paddle import nn

from paddle2_scenario import add, floats, function, given, lengths

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh_rnn": nn.SimpleRNN,
    "relu_rnn": partial(nn.SimpleRNN, activation="relu"),
}
X = floats("batch", "steps", 3)


class WithLengths(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, length):
        return self.layer(x, sequence_length=length)


class WithEverything(WithLengths):
    def forward(self, x, length, h, c):
        return self.layer(x, (h, c) if isinstance(self.layer, nn.LSTM) else h + c, length)


def add_layers(name, kind):
    deep = partial(kind, 3, 4, num_layers=2, direction="bidirect", dropout=0.3)
    state = floats(4, "batch", 4)
    add(name, lambda: kind(3, 4), X)
    add(f"{name}_deep", deep, X)
    add(f"{name}_time_major", lambda: kind(3, 4, 3, time_major=True), floats("steps", "batch", 3))
    add(f"{name}_fixed_sizes", deep, floats(2, 3, 3))
    add(f"{name}_lengths", lambda: WithLengths(deep()), X, lengths())
    add(f"{name}_int32_lengths", lambda: WithLengths(kind(3, 4)), X, lengths("int32", spare=1))
    add(f"{name}_states", lambda: WithEverything(deep()), X, lengths(low=0), state, state)


for name, kind in KINDS.items():
    add_layers(name, kind)


def add_viterbi(name, ends):
    def decode(emission, transition, length):
        return paddle.text.ViterbiDecoder(transition, ends)(emission, length)

    emission, transition = floats("batch", "steps", 6), floats(6, 6)
    function(name, decode, emission, transition, lengths())
    function(f"{name}_short", decode, emission, transition, lengths(spare=1))
    function(f"{name}_empty", decode, floats(4, 3, 6), transition, given([0, 3, 1, 0]))


add_viterbi("viterbi", False)
add_viterbi("viterbi_with_ends", True)

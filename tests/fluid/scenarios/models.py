"""Whole models, small, of the kinds in PaddlePaddle's book and model zoo."""

from __future__ import annotations

from functools import partial

from paddle import fluid
from paddle.fluid import layers, nets
from paddle.fluid.framework import Variable

from scenario import LENGTHS, Inputs, Results, add, scenario

WORDS = 12
WIDTH = 4
SENTENCES = [[5, 2, 7, 3]]
END = 1


def embed(ids: Variable, sparse: bool, name: str | None = None) -> Variable:
    return layers.embedding(ids, [WORDS, WIDTH], sparse, param_attr=name)


def classify(s: Inputs, features: Results, classes: int = 2) -> Results:
    scores, label = layers.fc(features, classes, act="softmax"), s.ids(classes)
    return layers.mean(layers.cross_entropy(scores, label)), scores, layers.accuracy(scores, label)


def sentiment_conv(s: Inputs, sparse: bool) -> Results:
    words = embed(s.ids(WORDS, SENTENCES), sparse)
    pool = partial(nets.sequence_conv_pool, words, WIDTH, act="tanh", pool_type="sqrt")
    return classify(s, [pool(filter_size=3), pool(filter_size=4)])


def sentiment_lstm(s: Inputs, sparse: bool) -> Results:
    below = [embed(s.ids(WORDS, SENTENCES), sparse)]
    for depth in range(3):
        mixed = layers.fc(below, 4 * WIDTH)
        below = [mixed, layers.dynamic_lstm(mixed, 4 * WIDTH, is_reverse=depth % 2 == 1)[0]]
    return classify(s, [layers.sequence_pool(layer, "max") for layer in below])


def word2vec(s: Inputs, sparse: bool) -> Results:
    context = layers.concat([embed(s.ids(WORDS), sparse, "shared") for _ in range(4)], 1)
    return classify(s, layers.fc(context, 8, act="sigmoid"), WORDS)


def recommender(s: Inputs, sparse: bool) -> Results:
    user = layers.concat([layers.fc(embed(s.ids(WORDS), sparse), WIDTH) for _ in range(3)], 1)
    genres = layers.sequence_pool(embed(s.ids(WORDS, LENGTHS), sparse), "sum")
    title = embed(s.ids(WORDS, SENTENCES), sparse)
    title = nets.sequence_conv_pool(title, WIDTH, 3, act="tanh", pool_type="sum")
    sides = [layers.fc(side, 6, act="tanh") for side in (user, layers.concat([genres, title], 1))]
    rating = layers.scale(layers.cos_sim(*sides), 5.0)
    return layers.mean(layers.square_error_cost(rating, s.targets([1]))), rating


def bidirectional_gru(x: Variable) -> Variable:
    run = [layers.dynamic_gru(layers.fc(x, 3 * WIDTH), WIDTH, is_reverse=r) for r in (False, True)]
    return layers.concat(run, 1)


def crf_tagger(s: Inputs, sparse: bool) -> Results:
    words, tags = embed(s.ids(WORDS, SENTENCES), sparse), s.ids(5, SENTENCES)
    emission = layers.fc(bidirectional_gru(bidirectional_gru(words)), 5)
    transition = fluid.ParamAttr("transition", learning_rate=0.2)
    loss = layers.mean(layers.linear_chain_crf(emission, tags, transition))
    path = layers.crf_decoding(emission, transition)
    return loss, path, layers.chunk_eval(path, tags, "IOB", 2)[2]


def encode(s: Inputs, sparse: bool) -> tuple[Variable, Variable, Variable]:
    """The source's states, their keys for attention, and the decoder's first state."""
    states = bidirectional_gru(embed(s.ids(WORDS, SENTENCES), sparse))
    first = layers.fc(layers.sequence_first_step(states), WIDTH, act="tanh")
    return states, layers.fc(states, WIDTH, bias_attr=False), first


def attention_seq2seq(s: Inputs, sparse: bool) -> Results:
    states, keys, first = encode(s, sparse)
    target = embed(s.ids(WORDS, LENGTHS), sparse)
    rnn = layers.DynamicRNN()
    with rnn.block():
        word = rnn.step_input(target)
        states, keys = rnn.static_input(states), rnn.static_input(keys)
        h = rnn.memory(first, need_reorder=True)
        query = layers.sequence_expand(layers.fc(h, WIDTH, bias_attr=False), keys)
        weights = layers.sequence_softmax(layers.fc(layers.tanh(keys + query), 1, bias_attr=False))
        weighted = layers.elementwise_mul(states, layers.reshape(weights, [-1]), axis=0)
        mixed = layers.fc([layers.sequence_pool(weighted, "sum"), word], 3 * WIDTH)
        new = layers.gru_unit(mixed, h, 3 * WIDTH)[0]
        rnn.update_memory(h, new)
        rnn.output(layers.fc(new, WORDS, act="softmax"))
    scores = rnn()
    return layers.mean(layers.cross_entropy(scores, s.ids(WORDS, LENGTHS))), scores


def click_through(s: Inputs, sparse: bool) -> Results:
    slots = [
        layers.sequence_pool(embed(s.ids(WORDS, LENGTHS), sparse, "ids"), "sum") for _ in "abc"
    ]
    hidden = layers.fc(layers.concat([*slots, s.targets([3])], 1), 8, act="relu")
    scores, label = layers.fc(hidden, 2, act="softmax"), s.ids(2)
    return layers.mean(layers.cross_entropy(scores, label)), scores, layers.auc(scores, label)[0]


def language_model(s: Inputs, sparse: bool) -> Results:
    """Padded, with a StaticRNN whose cell is spelled out."""
    words = layers.transpose(embed(s.ids(WORDS, width=[5, 1]), sparse), [1, 0, 2])
    first_h, first_c = s.targets([WIDTH]), s.targets([WIDTH])
    rnn = layers.StaticRNN()
    with rnn.step():
        word, h, c = rnn.step_input(words), rnn.memory(first_h), rnn.memory(first_c)
        i, j, f, o = layers.split(layers.fc(layers.concat([word, h], 1), 4 * WIDTH), 4)
        new_c = c * layers.sigmoid(f) + layers.sigmoid(i) * layers.tanh(j)
        new_h = layers.tanh(new_c) * layers.sigmoid(o)
        rnn.update_memory(h, new_h)
        rnn.update_memory(c, new_c)
        rnn.step_output(new_h)
    logits = layers.fc(layers.reshape(layers.transpose(rnn(), [1, 0, 2]), [-1, WIDTH]), WORDS)
    return layers.mean(layers.softmax_with_cross_entropy(logits, s.ids(WORDS, 20))), logits


def transformer(s: Inputs, sparse: bool) -> Results:
    """One padded encoder layer, with two heads."""
    x, length = layers.sequence_pad(
        embed(s.ids(WORDS, SENTENCES), sparse), layers.zeros([1], "float32"), 7
    )
    mask = layers.unsqueeze(layers.sequence_mask(length, 7, "float32"), [1, 2])
    bias = layers.expand(layers.scale(mask, 1e4, -1.0, bias_after_scale=False), [1, 2, 7, 1])
    bias.stop_gradient = True
    q, k, v = (
        layers.transpose(layers.reshape(layers.fc(x, WIDTH, 2), [0, 0, 2, 2]), [0, 2, 1, 3])
        for _ in range(3)
    )
    weights = layers.softmax(layers.matmul(q, k, transpose_y=True, alpha=0.7) + bias)
    mixed = layers.reshape(layers.transpose(layers.matmul(weights, v), [0, 2, 1, 3]), [0, 0, WIDTH])
    x = layers.layer_norm(x + mixed, begin_norm_axis=2)
    x = x + layers.fc(layers.fc(x, 8, 2, act="gelu"), WIDTH, 2)
    return classify(s, layers.sequence_pool(layers.sequence_unpad(x, length), "average"))


for model in (
    sentiment_conv,
    sentiment_lstm,
    word2vec,
    recommender,
    crf_tagger,
    attention_seq2seq,
    click_through,
    language_model,
    transformer,
):
    add(model.__name__, partial(model, sparse=False))
    add(
        f"{model.__name__}_trained",
        partial(model, sparse=True),
        optimizer=partial(fluid.optimizer.Adagrad, 0.1, epsilon=1e-2),
    )


@scenario()
def text_recognizer(s: Inputs) -> Results:
    """Each column of an image's features is a step for CTC."""
    image = layers.batch_norm(layers.conv2d(s.floats([1, 4, 12], 2), 2, 3, padding=1), act="relu")
    columns = layers.transpose(layers.pool2d(image, 2, "max", 2), [0, 3, 1, 2])
    steps = layers.lod_reset(layers.reshape(columns, [-1, 4]), target_lod=[0, 6, 12])
    logits, label = layers.fc(bidirectional_gru(steps), 4), s.ids(3, [[2, 3]], dtype="int32")
    return layers.warpctc(logits, label, blank=3), layers.ctc_greedy_decoder(logits, 3)


def beam_search(s: Inputs, beam: int, steps: int, accumulated: bool) -> Results:
    """The book's decoder: one loop step expands every prefix, and keeps the best of each source."""
    first = encode(s, sparse=False)[2]
    one_each = [[1] * 4] * 2
    step, limit = (layers.fill_constant([1], "int64", n, force_cpu=True) for n in (0, steps))
    states = layers.array_write(first, step)
    ids = layers.array_write(s.given([[0]] * 4, one_each), step)
    scores = layers.array_write(s.given([[0]] * 4, one_each, "float32"), step)
    more = layers.less_than(step, limit)
    loop = layers.While(more)
    with loop.block():
        old_ids, old_scores = layers.array_read(ids, step), layers.array_read(scores, step)
        state = layers.sequence_expand(layers.array_read(states, step), old_scores)
        new = layers.fc([state, embed(old_ids, sparse=False)], WIDTH, act="tanh")
        logits = layers.scale(layers.fc(layers.lod_reset(new, old_scores), 6), 4.0)
        best, candidates = layers.topk(layers.softmax(logits), beam)
        if accumulated:
            best = layers.elementwise_add(layers.log(best), layers.reshape(old_scores, [-1]), 0)
        new_ids, new_scores = layers.beam_search(
            old_ids, old_scores, candidates, best, beam, END, is_accumulated=accumulated
        )
        layers.increment(step)
        for value, array in ((new, states), (new_ids, ids), (new_scores, scores)):
            layers.array_write(value, step, array)
        running = layers.logical_not(layers.is_empty(new_ids))
        layers.logical_and(layers.less_than(step, limit), running, out=more)
    return layers.beam_search_decode(ids, scores, beam, END)


add("beam_search", partial(beam_search, beam=3, steps=6, accumulated=True), gradients="none")
add("beam_search_long", partial(beam_search, beam=4, steps=30, accumulated=False), gradients="none")

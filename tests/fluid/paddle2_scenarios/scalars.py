"""Tensors with no axes, which Paddle has from 2.5 on."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle2_scenario import add, floats, function, given, ids

A = floats(2)
X = floats("batch", "steps", 3)
INDEX = given(1)

function("scalar_results", lambda x: (x.sum(), x.mean() * 2, x.argmax(), x[0, 0, 0]), X)
function("scalar_input", lambda x, s: (x * s, s + 1), X, floats())
function("scalar_stack", lambda a: a * paddle.stack([a.min(), a.max()]), A)
function("scalar_stack_last", lambda a: paddle.stack([a.min(), a.max()], -1), A)
function("scalar_unsqueeze", lambda a: (a.sum().unsqueeze(0), a[0].unsqueeze([0, -1])), A)
function("scalar_unstack", lambda a: paddle.stack(paddle.unstack(a)[::-1]), A)
function("scalar_views", lambda a: (a[0].reshape([1, 1]), a[0].flatten(), a[:1].squeeze()), A)
function("scalar_reshape", lambda a: paddle.stack([a[:1].reshape([]), a[1]]), A)
function("scalar_copies", lambda a: (a[0].expand([2, 3]), a[0].tile([2]), a[0].expand_as(a)), A)
function("scalar_shape", lambda a: (paddle.shape(a[0]), paddle.numel(a)), A)
function("scalar_reductions", lambda a: paddle.stack([a[0].sum(), a[1].max(keepdim=True)]), A)
function("scalar_cumsum", lambda a: a[0].cumsum(), A)
function("scalar_transpose", lambda a: a[0].transpose([]), A)
function("scalar_gather", lambda x, i: (paddle.gather(x, i, 1), paddle.gather(x, i - 1)), X, INDEX)
function("scalar_index", lambda x, i: (x[:, i], x[:, :i], x[i - 1, -i]), X, INDEX)
function("scalar_one_hot", lambda i: F.one_hot(i, 3), INDEX)
function("scalar_mask", lambda i: F.sequence_mask(i, 3), INDEX)
function("scalar_where", lambda a: paddle.where(a.sum() > 0, a, a.min()), A)
function("scalar_dot", lambda a: paddle.stack([a @ a, a[0]]), A)
function("scalar_sizes", lambda x: paddle.stack([paddle.shape(x)[1], paddle.shape(x)[0]]), X)
add("scalar_embedding", lambda: nn.Embedding(4, 3), ids(4))

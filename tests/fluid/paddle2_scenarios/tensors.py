"""Single operations."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import setitem

from paddle2_scenario import add, floats, function, given, ids, lengths

X = floats("batch", "steps", 4)
FIXED = floats(3, 4, 5)
IMAGES = floats("batch", 2, 3, "steps")
WHOLE = ids(9, "batch", "steps", low=-9)
SIGNED = (given([-7, 7, -7, 7, -6, 0]), given([2, 2, -2, -2, 3, -1]))

add("flatten", nn.Flatten, X)
function("flatten_ranges", lambda x: (x.flatten(), x.flatten(0, 1), x.flatten(-2, -2)), X)
function("floor_division", lambda a, b: (a // b, a % b, a // 2, a % 3), *SIGNED)
function("float_remainder", lambda x, y: x % y, X, X)
function("true_division", lambda a, b: (a / b, a / 2, a * 0.5, a + 0.5), *SIGNED)
function("whole_functions", lambda a: (-a, a.maximum(-a)), WHOLE)
function("whole_abs", paddle.abs, WHOLE, refusal="no kernel for int64")
function("softplus_threshold", lambda x: F.softplus(x, 2, 1), X)
function("sum_of_bool", lambda a: ((a > 0).sum(1), (a > 0).sum()), WHOLE)
function("sum_of_int32", lambda a: a.sum(), given([2**31 - 1, 2**31 - 1, 5], "int32"))
function("sum_as", lambda a: (a.sum(1, "float32"), (a > 0).sum(0, "int32")), WHOLE)
function("reductions", lambda x: (x.mean([0, 2]), x.prod(-1), x.min(1, True)), X)
function("truth", lambda x: ((x > 0).all(1), (x > 0).any(), ~(x > 0) & (x < 1) | (x > 1)), X)
function("statistics", lambda x: (x.var(-1), x.std(1)), X)
function("norms", lambda x: (F.normalize(x, axis=-1), x.norm(1, 1), x.norm(3, 0, True)), X)
function("cosine", lambda x, y: F.cosine_similarity(x, y, -1), X, X)
function("best", lambda x: (*x.topk(2), x.argmin(1, True), x.argmax(dtype="int32")), X)
function("cumsum_as", lambda a: (a.cumsum(1, "float32"), a.cumsum()), WHOLE)
function("rounding", lambda x: (x.round(), x.floor(), x.ceil()), given([-1.5, 0.5, 2.5], "float32"))
function("products", lambda x: (x @ x.transpose([0, 2, 1]), paddle.matmul(x, x, True)), X)
function("einsum", lambda x: paddle.einsum("bik,bjk->bij", x, x), X, refusal="einsum")

for dtype in ("float32", "int32", "int64", "bool"):
    values = np.array([[0.1, 2], [0, -3]]).astype(dtype)
    function(
        f"constant_{dtype}",
        lambda x, values=values: paddle.concat([x, paddle.assign(values)]),
        given(values, dtype),
    )
function(
    "constant_float64",
    lambda x: x + paddle.to_tensor([0.1, 1e300], "float64"),
    given([0, 1], "float64"),
)
function("constant_large", lambda a: (a + 2**53 + 1, paddle.full_like(a, 2**40 + 1)), WHOLE)
function("constant_ranges", lambda x: x + paddle.arange(0, 2, 0.5) + paddle.ones([4]), X)

ACTIVATIONS = "relu6 elu gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid silu softplus"
for name in f"{ACTIVATIONS} softsign swish tanhshrink".split():
    function(name, lambda x, name=name: getattr(F, name)(x * 4), X)
function("erf", paddle.erf, X)

function("slices", lambda x: (x[:, -1], x[..., 1:3], x[:, None, :, 0], x[0, :, None]), X)
function("strides", lambda x: (x[:, ::2], x[:, ::-1], x[..., 3:0:-2], x[::2, 1, -1::-3]), X)
function("strides_clamped", lambda x: (x[:, -9:9:3], x[:, 9:-9:-1], x[:, :-2:-1]), FIXED)
function("splits", lambda x: (*x.split([1, -1], 2), *x.chunk(2, -1), *x.unbind(2)), X)
function("copies", lambda x: (x.tile([2, 1]), x.tile([2, 1, 1, 2]), x[:1].expand([2, -1, -1])), X)
function("flip", lambda x: x.flip([0, -1]), X)
function("triangles", lambda x: (x.tril(), x.triu(1), x.tril(-1), (x > 0).triu(-1)), X)
function("picks", lambda x, i: (x.gather(i, 2), x.index_select(i, 2)), X, ids(4, 3))
function("last_steps", lambda x, n: x[paddle.arange(paddle.shape(x)[0]), n - 1], X, lengths())
function("picks_by_list", lambda x: (x[:, [1, 0]], x[[0, 0]]), X)
function("gather_nd", paddle.gather_nd, FIXED, ids(3, "batch", "steps", 2))
function("where_broadcast", lambda x: paddle.where(x[..., :1] > 0, x, x[:1] * 2), X)
function("masked_fill", lambda x: x.masked_fill(x[..., :1] > 0, -1e4), X)
function("one_hot", lambda i: F.one_hot(i, 5), ids(5, "batch", "steps"))
function("pad", lambda x: F.pad(x, [0, 0, 1, 2, 0, 1], value=0.5), X)
function("dynamic_reshape", lambda x: x.reshape([paddle.shape(x)[0], -1, 2]).reshape([0, -1]), X)
function("dynamic_axis", lambda x, i: x.sum(i), X, given([1]), refusal="variable")


def assignment(name, index, value, *inputs):
    function(f"set_{name}", lambda x, v=value: (setitem(x * 2, index, v), x), X, *inputs)


assignment("number", np.s_[:, 0], 0.1)
assignment("strides", np.s_[..., ::-2], -1)
assignment("nothing", np.s_[:, 9:], 1)
assignment("array", np.s_[0, 1:], np.float32([1, 2, 3, 4]))
assignment("tensor", np.s_[:, -1], None, floats("batch", 4))
assignment("column", np.s_[..., 1], None, floats("batch", 1))
assignment("new_axis", np.s_[:, None, 0, :2], None, floats("batch", 1, 2))
assignment("leading_ones", np.s_[0, 0], None, floats(1, 1, 4))
function("set_at_index", lambda x, i: setitem(x * 2, np.s_[:, i], 3), X, given(1))
function("set_whole", lambda a: setitem(a + 1, np.s_[:, 0], 2**53 + 1), WHOLE)
function("set_bool", lambda a: setitem(a > 0, np.s_[:, 1:], True), WHOLE)


class SetInPlace(nn.Layer):
    def forward(self, x):
        y = x * 2
        y[:, 0] = x[:, -1]
        y[..., 1:3] = 0
        return y


add("set_in_place", SetInPlace, X, exporters=("jit",))


for name, options in {
    "scale": {"scale_factor": 2},
    "fractions": {"scale_factor": [1.5, 0.7]},
    "size": {"size": [7, 3]},
    "channels_last": {"size": [3, 4], "data_format": "NHWC"},
}.items():
    function(f"nearest_{name}", lambda x, options=options: F.interpolate(x, **options), IMAGES)
function("nearest_like", lambda x: F.interpolate(x, paddle.shape(x)[2:] * 3), IMAGES)

for name, options in {
    "ceil": {"kernel_size": 2, "ceil_mode": True},
    "padded_ceil": {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
    "same": {"kernel_size": 2, "stride": 1, "padding": "SAME"},
}.items():
    function(f"average_{name}", lambda x, o=options: F.avg_pool2d(x, exclusive=False, **o), IMAGES)

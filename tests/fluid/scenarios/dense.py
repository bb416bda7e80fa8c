"""The arithmetic, loss, layer and shape operators. Inputs have a LoD, to see what keeps it."""

from __future__ import annotations

from functools import partial

import numpy as np
from paddle import fluid
from paddle.fluid import layers

from scenario import LENGTHS, Inputs, Results, add, operator, parameter, scenario

ROWS = sum(LENGTHS[0])
OUT = {"Out": "float32"}
TOP_K = {**OUT, "Indices": "int64"}


def unary(
    name: str, layer: str = "", width: tuple = (2, 3), low: float = -3, **arguments: object
) -> None:
    """Adds a scenario that gives one input and `arguments` to a function of `layers`."""
    gradients = arguments.pop("gradients", "serialized")
    function = getattr(layers, layer or name)
    add(
        name, lambda s: function(s.floats(width, LENGTHS, low, 3), **arguments), gradients=gradients
    )


# Arithmetic.

for name in ("relu", "sigmoid", "tanh", "exp", "abs", "square", "softplus", "softsign", "gelu"):
    unary(name)
for name in ("leaky_relu", "elu", "relu6", "swish", "hard_sigmoid", "softmax", "mean"):
    unary(name)
for name in ("sin", "cos", "sign", "floor", "ceil", "round"):
    unary(name)
for name in ("log", "sqrt"):
    unary(name, low=0.1)
unary("leaky_relu_alpha", "leaky_relu", alpha=0.3)
unary("elu_alpha", "elu", alpha=0.4)
unary("relu6_threshold", "relu6", threshold=1.0)
unary("swish_beta", "swish", beta=1.7)
unary("hard_sigmoid_steep", "hard_sigmoid", slope=0.6, offset=0.3)
unary("gelu_approximate", "gelu", approximate=True)
unary("pow", low=0.1, factor=2.5)
unary("scale", scale=2.0, bias=1.0)
unary("scale_bias_first", "scale", scale=2.0, bias=1.0, bias_after_scale=False)
unary("softmax_axis", "softmax", axis=1)
unary("clip", min=-1.0, max=0.5)
unary("clip_by_norm", max_norm=2.0, gradients="none")
unary("cumsum", axis=1)
unary("cumsum_backwards", "cumsum", exclusive=True, reverse=True)
unary("l2_normalize", axis=1)
for mode in ("all", "channel", "element"):
    unary(f"prelu_{mode}", "prelu", mode=mode)
add("scale_tensor", lambda s: layers.scale(s.floats([3]), s.targets([], 1)))
add("sum", lambda s: layers.sums([s.floats([3], LENGTHS), s.floats([3], ROWS)] * 2))
add("cos_sim", lambda s: layers.cos_sim(s.floats([3], LENGTHS), s.floats([3], ROWS)))
add("cos_sim_one_row", lambda s: layers.cos_sim(s.floats([3]), s.floats([3], 1)))

for name in ("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod"):
    unary(f"{name}_all", name, width=(1,))
    unary(f"{name}_last", name, dim=-1)
    unary(f"{name}_kept", name, dim=1, keep_dim=True)
    unary(f"{name}_outer", name, width=(2, 1), dim=[0, 2])


def elementwise(s: Inputs, name: str, y: list[int], axis: int) -> Results:
    x = s.floats([2, 3], LENGTHS, 0.5, 2)
    return getattr(layers, name)(x, s.floats(y[1:], y[0], 0.5, 2), axis)


BROADCASTS = {
    "same": ([ROWS, 2, 3], -1),
    "last": ([3], -1),
    "middle": ([2], 1),
    "rows": ([ROWS, 1], 0),
    "ones": ([ROWS, 1, 3], -1),
    "scalar": ([1], -1),
}
for formula in ("add", "sub", "mul", "div", "max", "min", "pow"):
    for form, (y, axis) in BROADCASTS.items():
        name = f"elementwise_{formula}"
        add(f"{name}_{form}", partial(elementwise, name=name, y=y, axis=axis))
add(
    "elementwise_small_x", lambda s: layers.elementwise_sub(s.floats([], 3), s.floats([3], LENGTHS))
)
add("elementwise_lod_of_y", lambda s: s.floats([3], ROWS) * s.floats([3], LENGTHS))

add("mul", lambda s: layers.fc(s.floats([2, 3], LENGTHS), 4))
add("mul_col_dims", lambda s: layers.fc(s.floats([2, 3], LENGTHS), 4, num_flatten_dims=2))
add(
    "fc",
    lambda s: operator(
        "fc",
        {"Input": s.floats([3], LENGTHS), "W": parameter(3, 4), "Bias": parameter(4)},
        OUT,
        activation_type="relu",
    ),
    gradients="none",
)


def matmul(s: Inputs, x: list[int], y: list[int], **options: object) -> Results:
    return layers.matmul(s.floats(x[1:], x[0]), parameter(*y), **options)


add("matmul", lambda s: layers.matmul(s.floats([3], LENGTHS), parameter(3, 2)))
add("matmul_transposed", partial(matmul, x=[3, 2], y=[4, 3], transpose_x=True, transpose_y=True))
add("matmul_batch", partial(matmul, x=[2, 2, 3, 4], y=[2, 2, 5, 4], transpose_y=True, alpha=0.5))
add("matmul_shared_y", partial(matmul, x=[2, 3, 4], y=[4, 5]))
add("matmul_shared_x", partial(matmul, x=[3, 4], y=[2, 4, 5]))
add("matmul_vector", partial(matmul, x=[2, 3, 4], y=[4]))
add("matmul_dot", partial(matmul, x=[4], y=[4]))

# Losses.


def cross_entropy(s: Inputs, soft: bool, logits: bool, **options: object) -> Results:
    x = s.floats([4], LENGTHS, 0.1, 1)
    label = layers.softmax(s.targets([4], LENGTHS)) if soft else s.ids(4, LENGTHS)
    label.stop_gradient = True
    layer = layers.softmax_with_cross_entropy if logits else layers.cross_entropy
    return layer(x, label, soft_label=soft, **options)


for name, logits in {"cross_entropy": False, "softmax_with_cross_entropy": True}.items():
    add(name, partial(cross_entropy, soft=False, logits=logits))
    add(
        f"{name}_ignored",
        partial(cross_entropy, soft=False, logits=logits, ignore_index=2),
        # On a CPU, Fluid 1.8 gives the logits of an ignored row a gradient.
        gradients="corrected" if logits else "serialized",
    )
    add(f"{name}_soft", partial(cross_entropy, soft=True, logits=logits))
add(
    "cross_entropy_first_version",
    lambda s: operator(
        "cross_entropy", {"X": s.floats([4], 4, 0.1, 1), "Label": s.ids(4)}, {"Y": "float32"}
    ),
)
add(
    "softmax_with_cross_entropy_axis",
    lambda s: layers.softmax_with_cross_entropy(s.floats([3, 2]), s.ids(3, width=[1, 2]), axis=1),
)
add(
    "sigmoid_cross_entropy",
    lambda s: layers.sigmoid_cross_entropy_with_logits(
        s.floats([3], LENGTHS), s.targets([3], LENGTHS)
    ),
)
add(
    "sigmoid_cross_entropy_normalized",
    lambda s: layers.sigmoid_cross_entropy_with_logits(
        s.floats([3]), s.ids(3, width=[3], dtype="float32"), ignore_index=2, normalize=True
    ),
)
add("log_loss", lambda s: layers.log_loss(s.floats([1], LENGTHS, 0.1, 0.9), s.targets([1], ROWS)))
add("square_error_cost", lambda s: layers.square_error_cost(s.floats([2]), s.targets([2])))

# Layers.

add("lookup_table", lambda s: layers.embedding(s.ids(5, LENGTHS), [5, 3], padding_idx=2))
add("lookup_table_v2", lambda s: fluid.embedding(s.ids(5, LENGTHS), [5, 3], padding_idx=-1))
add("lookup_table_v2_flat", lambda s: fluid.embedding(s.ids(5, width=[]), [5, 3]))
for mode in ("downgrade_in_infer", "upscale_in_train"):
    options = {"dropout_implementation": mode}
    unary(f"dropout_{mode}", "dropout", dropout_prob=0.3, is_test=True, gradients="none", **options)
    unary(f"dropout_{mode}_never", "dropout", dropout_prob=0.0, **options)
    unary(f"dropout_{mode}_always", "dropout", dropout_prob=1.0, **options)
unary("layer_norm")
unary("layer_norm_last", "layer_norm", begin_norm_axis=2, epsilon=1e-3)
unary("layer_norm_bare", "layer_norm", scale=False, shift=False)
unary("batch_norm", width=(3, 2, 2))
unary("batch_norm_rows", "batch_norm", width=(3,))
unary("batch_norm_nhwc", "batch_norm", width=(2, 2, 3), data_layout="NHWC")
unary("batch_norm_global", "batch_norm", width=(3, 2, 2), use_global_stats=True)


@scenario(gradients="none")
def batch_norm_statistics(s: Inputs) -> Results:
    y = layers.batch_norm(s.floats([3, 2]), moving_mean_name="m", moving_variance_name="v")
    return y, y.block.var("m"), y.block.var("v")


conv2d = partial(unary, layer="conv2d", width=(4, 6, 5), num_filters=2, filter_size=[3, 2])
conv2d("conv2d")
conv2d("conv2d_strided", stride=[2, 1], padding=[1, 2], dilation=[1, 2])
conv2d("conv2d_groups", groups=2, padding=[1, 0, 2, 1])
conv2d("conv2d_depthwise", groups=4, num_filters=8, use_cudnn=False)
conv2d("conv2d_same", padding="SAME", stride=2)
conv2d("conv2d_nhwc", data_format="NHWC", padding="VALID")
for kind in ("max", "avg"):
    pool2d = partial(unary, layer="pool2d", width=(2, 6, 5), pool_type=kind, pool_size=[3, 2])
    pool2d(f"pool2d_{kind}", pool_stride=2, pool_padding=1)
    pool2d(f"pool2d_{kind}_ceil", pool_stride=2, ceil_mode=True)
    pool2d(f"pool2d_{kind}_inclusive", pool_stride=2, pool_padding=1, exclusive=False)
    pool2d(f"pool2d_{kind}_global", global_pooling=True)
    pool2d(f"pool2d_{kind}_same", pool_stride=2, pool_padding="SAME", data_format="NHWC")
    pool2d(f"pool2d_{kind}_adaptive", layer="adaptive_pool2d", pool_size=[4, 2])

# Shapes, indices and constants.

unary("reshape", shape=[0, -1])
unary("reshape_rows", "reshape", shape=[-1, 3])
unary("transpose", perm=[0, 2, 1])
unary("transpose_rows", "transpose", perm=[2, 0, 1])
unary("squeeze", width=(1, 3, 1), axes=[-1])
unary("squeeze_all", "squeeze", width=(1, 3, 1), axes=[])
unary("unsqueeze", axes=[1, -1])
unary("unsqueeze_rows", "unsqueeze", axes=[0])
unary("split", num_or_sections=3)
unary("split_sections", "split", num_or_sections=[3, -1, 2], dim=0)
unary("slice", axes=[1, 2], starts=[1, -2], ends=[9, 3])
unary("slice_rows", "slice", axes=[0], starts=[2], ends=[-1])
unary("expand", expand_times=[1, 2, 3])
unary("expand_rows", "expand", expand_times=[2, 1, 1])
unary("flatten", axis=2)
unary("unstack", axis=1)
unary("pad", paddings=[0, 0, 1, 0, 2, 1], pad_value=0.5)
unary("label_smooth", width=(4,), epsilon=0.2, gradients="none")
unary("reverse", axis=[0, 2])
add("expand_as", lambda s: layers.expand_as(parameter(2, 3), parameter(4, 3, trainable=False)))
unary("shape", gradients="none")
unary("argmax", axis=1, gradients="none")
unary("zeros_like", gradients="none")
add("top_k", lambda s: operator("top_k", {"X": s.floats([2, 3], LENGTHS)}, TOP_K, k=2))
add("slice_decrease", lambda s: s.floats([2, 3], LENGTHS)[:, 1])
add(
    "reshape_tensor",
    lambda s: [
        layers.reshape(s.floats([6]), layers.assign(np.int32([3, 8]))),
        layers.reshape(s.floats([6]), [layers.fill_constant([1], "int32", 2), -1]),
    ],
)
for name, attrs in {
    "reshape": {"shape": [0, 6]},
    "transpose": {"axis": [0, 2, 1, 3]},
    "squeeze": {"axes": [1]},
    "unsqueeze": {"axes": [1]},
}.items():
    add(
        f"{name}_first_version",
        lambda s, n=name, a=attrs: operator(n, {"X": s.floats([1, 2, 3], LENGTHS)}, OUT, **a),
    )
for axis in (0, 1, -1):
    for name in ("concat", "stack"):
        add(
            f"{name}_axis_{axis}",
            lambda s, n=name, a=axis: getattr(layers, n)([s.floats([2], LENGTHS) for _ in "xy"], a),
        )
add("gather", lambda s: layers.gather(s.floats([3], LENGTHS), s.ids(5, ROWS, []), overwrite=False))
add("gather_column", lambda s: layers.gather(s.floats([3]), s.given([[2], [0]], dtype="int32")))
add("cast", lambda s: layers.cast(layers.cast(s.floats([3], LENGTHS), "float64"), "float32"))
unary("cast_integer", "cast", dtype="int32", gradients="none")
add(
    "one_hot",
    lambda s: [
        layers.one_hot(s.ids(4, LENGTHS), 4),
        layers.one_hot(s.ids(6), 3, True),
        fluid.one_hot(s.ids(4, LENGTHS), 4),
    ],
    gradients="none",
)


@scenario(gradients="none")
def constants(s: Inputs) -> Results:
    x = s.floats([3], LENGTHS)
    return [
        layers.fill_constant([2, 3], "int64", 2**40 + 1),
        layers.fill_constant([s.given([3], dtype="int32"), 2], "float32", 0.25),
        layers.fill_constant_batch_size_like(x, [-1, 2], "float32", 1.5),
        layers.fill_constant_batch_size_like(x, [2, -1], "int64", 3, 1, 1),
        layers.assign(np.float32([[1.5, 2], [3, 4]])),
        layers.assign(np.int32([1, -2])),
        layers.range(1, 8, 3, "int64"),
        layers.ones_like(x),
    ]


@scenario(gradients="none")
def comparisons(s: Inputs) -> Results:
    x, y = s.ids(3, LENGTHS), s.ids(3, ROWS)
    names = ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal")
    found = [getattr(layers, name)(x, y) for name in names]
    joins = (layers.logical_and, layers.logical_or, layers.logical_xor)
    found += [join(found[1], found[3]) for join in joins] + [layers.logical_not(found[0])]
    found += [layers.reduce_all(found[0]), layers.reduce_any(found[0], dim=0)]
    return [layers.cast(truth, "int32") for truth in found]


@scenario(gradients="none")
def integer_arithmetic(s: Inputs) -> Results:
    x, y = s.ids(20, LENGTHS), s.ids(4, ROWS) + 1
    return x + y, x - y, x * y, x // y, x % y, layers.reduce_sum(x), layers.reduce_max(x)

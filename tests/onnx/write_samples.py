"""Writes the small models beside this file, which C++ tests run and the fuzzer starts from."""

from pathlib import Path

import numpy as np
import onnx

SAMPLES = {
    "control_flow": """(float[t,2] x, int64 n) => (total, rows, chosen, state) {
        doubled, rows = Loop<body = loop (int64 i, bool c, float[t,2] v) => (c, next, row) {
            next = Add(v, v)
            row = Gather<axis=0>(v, i) }>(n, "", x)
        total = ReduceSum<keepdims=0>(doubled)
        one = Constant<value_int=1>()
        is_one = Equal(n, one)
        chosen = If<then_branch = a () => (p) { p = Relu(x) },
                    else_branch = b () => (q) { q = Softmax<axis=0>(x) }>(is_one)
        state, all = Scan<num_scan_inputs=1, scan_input_directions=[1],
            body = scan (float[2] h, float[2] u) => (sum, sum) { sum = Add(h, u) }>(w2, x) }""",
    "recurrent": """(float[t,n,2] x, int32[n] lengths) => (y, h, z) {
        y, h = LSTM<hidden_size=2, direction="bidirectional">(x, w2x8x2, w2x8x2, w2x16, lengths)
        g = GRU<hidden_size=2, clip=2.0>(x, w1x6x2, w1x6x2)
        s = Squeeze(g)
        z = Sigmoid(s) }""",
    "windows": """(float[n,2,7,t] x) => (y, z) {
        c = Conv<pads=[1,1,1,1], strides=[2,1], dilations=[1,1], group=1>(x, w2x2x3x3, w2)
        a = PRelu(c, w2x1x1)
        t = ConvTranspose<strides=[2,3], pads=[0,1,1,0], output_padding=[1,0]>(a, w2x2x3x3)
        m = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,1,1], ceil_mode=1>(t)
        y = AveragePool<kernel_shape=[1,3], dilations=[1,1], count_include_pad=1>(m)
        sizes = Constant<value_ints=[5,4]>()
        z = Resize<mode="cubic", axes=[2,3], antialias=1>(x, "", "", sizes) }""",
    "shapes": """(float[n,4] x, int64[2,1] ids) => (y, best, where, hot, scattered, picked) {
        size = Shape<start=0, end=1>(x)
        rest = Constant<value_ints=[2,-1]>()
        shape = Concat<axis=0>(size, rest)
        cube = Reshape(x, shape)
        turned = Transpose<perm=[2,0,1]>(cube)
        pads = Constant<value_ints=[0,1,0,0,-1,1]>()
        padded = Pad<mode="reflect">(turned, pads)
        a, b = Split<axis=2, num_outputs=2>(padded)
        counts = Constant<value_ints=[1,2,1]>()
        tiled = Tile(a, counts)
        first = Constant<value_ints=[-1]>()
        last = Constant<value_ints=[-9]>()
        y = Slice(tiled, first, last, first, first)
        k = Constant<value_ints=[2]>()
        best, where = TopK<axis=1>(x, k)
        hot = OneHot<axis=0>(ids, k, w2)
        scattered = ScatterND(x, ids, w2x4)
        picked = GatherElements<axis=1>(x, ids) }""",
    "attention": """(float[n,t,4] x) => (y) {
        normal = LayerNormalization<axis=-1>(x, w4, w4)
        a = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(normal, x, x)
        scores = Einsum<equation="...ik,...jk->...ij">(a, x)
        lower = Trilu<upper=0>(scores)
        axis = Constant<value_int=1>()
        sums = CumSum<reverse=1>(lower, axis)
        mean = ReduceMean(sums)
        flat = Flatten<axis=2>(a)
        z = Gemm<transB=1, alpha=0.5>(flat, w2x4, w2)
        y = Mul(z, mean) }""",
}

for name, graph in SAMPLES.items():
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": 23]> {name} {graph}')
    # A name such as w2x3 stands for weights of that shape.
    for weights in sorted({x for node in model.graph.node for x in node.input if x[1:2].isdigit()}):
        shape = [int(size) for size in weights[1:].split("x")]
        values = np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, weights))
    onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))

"""Small ONNX models from text, and their comparison with ONNX Runtime."""

import numpy as np
import pytest

import lodflow as lf

pytest.importorskip("onnx.reference")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def parsed(text, opset=18, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def sessions(model, place="cpu"):
    """lodflow's and ONNX Runtime's."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    provider = "CPUExecutionProvider" if place == "cpu" else "CUDAExecutionProvider"
    ours = lf.onnx.InferenceSession(source, providers=[provider])
    assert ours.get_providers()[0] == provider
    return ours, onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def assert_same(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        scale = max(1, np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_agrees(model, *feeds, place="cpu", tolerance=1e-5):
    """The first feeds get a plan for their shapes, and the others the general one."""
    ours, theirs = sessions(model, place)
    for each in feeds:
        assert_same(ours.run(None, each), theirs.run(None, each), tolerance)

"""Runs the onnx package's own tests of single operators. As a script, writes the page on them."""

import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import lodflow as lf

REFUSAL = "the model needs what lodflow does not have: "

# Those that open and give other results, and why.
DIFFERING = {
    r"test_training_dropout(_default)?(_mask)?$": "Dropout in training mode is an error.",
    r"test_logsoftmax_small_log_probability_float(32|64).*_expanded": (
        "The formula that it spells out is less accurate than the test asks."
    ),
    r"test_dft_inverse_opset19": "The expected values are less accurate than the test asks.",
    r"test_bernoulli": "The expected values are NumPy's random numbers.",
    r"test_affine_grid_3d_align_corners_expanded": "A rank inside a subgraph depends on the run.",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "An average leaves out the cells that only `ceil_mode` adds, as ONNX Runtime's does."
    ),
}


def types_in(graph):
    for node in graph.node:
        yield node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from types_in(attribute.g)


def cases():
    """Those that have only operators that lodflow claims."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    claimed = set(lf.onnx.supported_operators())
    return [test for test in tests if set(types_in(test.model.graph)) <= claimed]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def lacks_of(case, place):
    """Checks a case, unless lodflow refuses it. Returns what it lacks."""
    providers = ["CPUExecutionProvider" if place == "cpu" else "CUDAExecutionProvider"]
    try:
        session = lf.onnx.InferenceSession(case.model.SerializeToString(), providers=providers)
    except lf.Error as error:
        if not str(error).startswith(REFUSAL):
            raise
        return str(error).removeprefix(REFUSAL).split("; ")
    assert session.get_providers()[0] == providers[0]
    if any("bfloat16" in arg.type for arg in session.get_inputs() + session.get_outputs()):
        return ["bfloat16 arrays"]
    for inputs, outputs in case.data_sets:
        names = [arg.name for arg in session.get_inputs()]
        found = session.run(None, dict(zip(names, map(as_array, inputs), strict=True)))
        for actual, expected in zip(found, map(as_array, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            # lodflow rounds a float16 result once, and the expected one was rounded at each step.
            halves = "float16" in case.name or "fp16" in case.name
            rtol = max(case.rtol, 2e-3) if halves else case.rtol
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)
    return []


def reason_to_differ(case):
    return next((why for name, why in DIFFERING.items() if re.match(name, case.name)), None)


def outcomes(place="cpu"):
    """For each case: "passes", "differs", what lodflow lacks for it, or the error."""
    for case in cases():
        try:
            yield case, "differs" if reason_to_differ(case) else lacks_of(case, place) or "passes"
        except (AssertionError, lf.Error) as error:
            yield case, error


def page(results):
    passed, others, reasons = Counter(), Counter(), defaultdict(int)
    for case, outcome in results:
        types = set(types_in(case.model.graph))
        own = {node.op_type for node in case.model.graph.node} & {"If", "Loop", "Scan"} or types
        if len(own) == 1:
            (passed if outcome == "passes" else others)[own.pop()] += 1
        if outcome == "differs":
            reasons[reason_to_differ(case)] += 1
        elif outcome != "passes":
            lack = re.sub(r"^the type .*", "an element type that lodflow lacks", outcome[0])
            reasons[f"It needs {re.sub(r', .*', '', lack)}."] += 1
    operators = lf.onnx.supported_operators()
    total = sum(outcome == "passes" for _, outcome in results)
    version = ".".join(onnx.__version__.split(".")[:2])
    return "\n".join(
        [
            "# ONNX's operators",
            "",
            "<!-- `make docs` writes this page. -->",
            "",
            f"lodflow [opens](onnx.md) {len(operators)} operators. Of the node tests in version "
            f"{version} of the onnx package,",
            f"{len(results):,} use only these, and {total:,} of them pass. The others are:",
            "",
            "| Tests | Reason |",
            "|--:|---|",
            *(f"| {count} | {why} |" for why, count in sorted(reasons.items())),
            "",
            "The next table counts the tests of one operator alone.",
            "",
            "| Operator | Pass | Others |",
            "|---|--:|--:|",
            *(f"| {name} | {passed[name] or ''} | {others[name] or ''} |" for name in operators),
            "",
        ]
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(list(outcomes())), "utf-8")

import pytest

pytest.importorskip("onnx.backend.test")

from onnx_backend import outcomes, page  # noqa: E402


def test_the_node_tests_of_onnx_pass_as_the_page_says(place, root):
    results = list(outcomes(place))
    failures = {case.name: str(x)[:300] for case, x in results if isinstance(x, Exception)}
    assert not failures
    assert page(results) == (root / "docs/onnx_operators.md").read_text("utf-8"), "run `make docs`"

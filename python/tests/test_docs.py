"""Runs the code of the documentation: `python` blocks, and `pycon` blocks with their output."""

import doctest
import re

import pytest


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/pytorch_layers.md",
        "docs/python.md",
        "docs/variables.md",
        "docs/layers.md",
        "docs/onnx_export.md",
        "docs/pytorch.md",
        "docs/pytorch_scan.md",
        "docs/onnx.md",
        "docs/loops.md",
        "docs/streams.md",
    ],
)
def test_the_code_runs_as_shown(page, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (root / page).read_text("utf-8")
    if "import torch" in text:
        pytest.importorskip("torch")
    if "import onnx" in text:
        pytest.importorskip("onnxruntime")
    blocks = re.findall(r"^```(python|pycon)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    names = {}
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page, page, 0)
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
            assert runner.run(session, clear_globs=False).failed == 0
            names.update(session.globs)

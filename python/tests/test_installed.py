"""What can go wrong in packaging. .ci/wheels also runs these on each kind of installation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lodflow as lf
from lodflow import ops

PACKAGE = Path(lf.__file__).parent
USE_LODFLOW = """
import lodflow as lf
with lf.Program() as program:
    lf.output("y", lf.input("x", [-1, 1]) @ lf.parameter("w", [1, 1], 3))
lf.Model(program).save("model")
assert lf.load("model")(x=[2])["y"].item() == 6
"""
NEIGHBOURS = {
    "torch": "import torch; assert (torch.ones(99, 99) @ torch.ones(99, 99)).max() == 99",
    "google.protobuf": "from google.protobuf.wrappers_pb2 import Int32Value as Number\n"
    "assert Number.FromString(Number(value=7).SerializeToString()).value == 7",
}


@pytest.fixture
def kind():
    if "LODFLOW_INSTALLED" not in os.environ:
        pytest.skip("this is the checkout's package; .ci/wheels tests installed ones")
    assert PACKAGE.is_relative_to(sys.prefix)
    return os.environ["LODFLOW_INSTALLED"]


def python(code, folder):
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_it_shares_a_process(neighbour, order, tmp_path):
    pytest.importorskip(neighbour)
    parts = [USE_LODFLOW, NEIGHBOURS[neighbour]][::order] * 2
    assert python("\n".join([*parts, "print('done')"]), tmp_path) == "done\n"


def test_the_cpu_needs_no_cuda_and_no_other_package(tmp_path):
    loaded = python(USE_LODFLOW + "print(open('/proc/self/maps').read())", tmp_path)
    assert "liblodflow.so" in loaded
    for name in ("liblodflow_cuda", "libcublas", "libnvrtc", "libcuda", "libtorch", "libmpi"):
        assert name not in loaded


@pytest.mark.parametrize(("optimize", "slot"), [(True, "W"), (False, "Y")])
def test_the_passes_recognise_the_built_in_operators(optimize, slot):
    """An error shows whether the weights are in the slot of `mul`, or of the fused `fc`."""
    with lf.Program() as program:
        product = lf.input("x", [-1, -1]) @ lf.parameter("w", [3, 3])
        lf.output("y", ops.tanh(product + lf.parameter("b", [3])))
    with pytest.raises(lf.Error, match=f"{slot} 'w' is"):
        lf.Model(program, optimize=optimize)(x=[[1, 2]])


def test_it_has_types():
    assert (PACKAGE / "py.typed").exists() and "class Tensor" in (PACKAGE / "_core.pyi").read_text()
    assert "def sequence_pool(X: Var" in (PACKAGE / "ops.pyi").read_text("utf-8")


def test_the_commands_are_installed(kind, tmp_path):
    python(USE_LODFLOW, tmp_path)
    folder, model = Path(sys.executable).parent, tmp_path / "model"
    command = [folder / "run_program", f"--program={model}", "--feed=-"]
    assert json.loads(subprocess.check_output(command, input=b'{"x": [2]}'))["y"]["data"] == [6]
    assert b"mul" in subprocess.check_output([folder / "inspect_program", model])


def test_the_cuda_library_is_found_if_it_was_built(kind):
    try:
        outcome = lf.LoDTensor([], [1]).to("cuda").place
    except lf.Error as error:
        outcome = str(error)
    assert (outcome == "cuda:0" or "no usable GPU" in outcome) == (kind == "cuda"), outcome

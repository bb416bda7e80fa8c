"""What can go wrong in packaging. .ci/wheels also runs these on each kind of installation."""

import json
import os
import re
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
# Without a GPU this fails, but only after it has loaded all the libraries.
ASK_FOR_A_GPU = """
import lodflow as lf
try:
    outcome = lf.LoDTensor([], [1]).to("cuda").place
except lf.Error as error:
    outcome = str(error)
"""
PRINT_MAPS = "print(open('/proc/self/maps').read())"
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


@pytest.fixture
def pips_cuda():
    """The folder of pip's libraries for the CUDA that lodflow was built with."""
    library = backend("cuda")
    folders = [Path(entry, "nvidia/cu13/lib") for entry in sys.path]
    folders = [folder for folder in folders if (folder / "libcublas.so.13").exists()]
    if not folders or b"libcublas.so.13" not in library.read_bytes():
        pytest.skip("this needs CUDA 13, both in lodflow and from pip")
    return folders[0]


def backend(name):
    (core,) = set(re.findall(r"/.*/liblodflow\.so", Path("/proc/self/maps").read_text()))
    library = Path(core).with_name(f"liblodflow_{name}.so")
    if not library.exists():
        pytest.skip(f"{library.name} was not built")
    return library


def python(code, folder, loader=(), **environment):
    command = [*loader, sys.executable, "-c", code]
    return subprocess.check_output(command, cwd=folder, env=os.environ | environment, text=True)


def cuda_libraries(text):
    return {Path(path).resolve() for path in re.findall(r"/\S*/lib(?:cublas|nvrtc)\S*", text)}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_it_shares_a_process(neighbour, order, tmp_path):
    pytest.importorskip(neighbour)
    parts = [USE_LODFLOW + ASK_FOR_A_GPU, NEIGHBOURS[neighbour]][::order] * 2
    loaded = python("\n".join([*parts, PRINT_MAPS]), tmp_path)
    assert "liblodflow.so" in loaded
    names = [library.name for library in cuda_libraries(loaded)]
    assert len(names) == len(set(names)), "each has loaded a library of its own"


def test_the_cpu_needs_no_cuda_and_no_other_package(tmp_path):
    loaded = python(USE_LODFLOW + PRINT_MAPS, tmp_path)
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


def test_pips_cuda_is_preferred_and_compiles_without_a_toolkit(pips_cuda, tmp_path):
    compile_a_kernel = """
import ctypes
nvrtc, program = ctypes.CDLL("libnvrtc.so.13"), ctypes.c_void_p()
source = b"__global__ void Kernel(float* x) { *x = expf(*x); }"
assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None) == 0
assert nvrtc.nvrtcCompileProgram(program, 0, None) == 0
"""
    # Those who have a toolkit often point this variable at it.
    path = f"/usr/local/cuda/lib64:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    loaded = python(ASK_FOR_A_GPU + compile_a_kernel + PRINT_MAPS, tmp_path, LD_LIBRARY_PATH=path)
    assert "liblodflow_cuda.so" in loaded
    assert {library.parent for library in cuda_libraries(loaded)} == {pips_cuda.resolve()}


def test_pips_nccl_is_preferred(tmp_path):
    backend("nccl")
    if not any(Path(entry, "nvidia/nccl/lib").exists() for entry in sys.path):
        pytest.skip("pip has installed no NCCL")
    # Only a model on a GPU would call LoadNcclBackend.
    code = "import ctypes, lodflow\nctypes.CDLL('liblodflow.so')._ZN7lodflow15LoadNcclBackendEv()\n"
    (library,) = set(re.findall(r"/.*/libnccl\.so.*", python(code + PRINT_MAPS, tmp_path)))
    assert library.endswith("nvidia/nccl/lib/libnccl.so.2")


def test_the_command_takes_pips_cuda(kind, pips_cuda, tmp_path):
    python(USE_LODFLOW, tmp_path)
    command = [Path(sys.executable).parent / "run_program", "--program=model", "--place=cuda"]
    log = subprocess.run(
        [*command, "--feed=-"],
        input='{"x": [2]}',
        cwd=tmp_path,
        env=os.environ | {"LD_DEBUG": "libs"},
        capture_output=True,
        text=True,
    ).stderr
    loaded = cuda_libraries("\n".join(re.findall("calling init: .*", log)))
    assert {library.parent for library in loaded} == {pips_cuda.resolve()}


def test_without_cudas_libraries_it_says_what_to_install(kind, tmp_path):
    backend("cuda")
    # The loader's cache is what tells it of the toolkit.
    loader = re.findall(r"/.*/ld-linux.*", Path("/proc/self/maps").read_text())[0]
    hide_pips = (
        "import os, sys; sys.path = [p for p in sys.path if not os.path.isdir(p + '/nvidia')]"
    )
    code = hide_pips + USE_LODFLOW + ASK_FOR_A_GPU + "print(outcome)"
    outcome = python(code, tmp_path, [loader, "--inhibit-cache"], LD_LIBRARY_PATH="")
    if outcome == "cuda:0\n" or "no usable GPU" in outcome:
        pytest.skip("the toolkit is in a folder that the loader always searches")
    assert re.search(r"pip install 'lodflow\[cuda(\d+)\]'.*libcublas\.so\.\1", outcome), outcome

"""Rows that pass to other libraries, and from them."""

import ctypes

import numpy as np
import pytest

import lodflow as lf
from lodflow import LoDTensor

IS_COPIED = 2


def flags_of(capsule):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    header = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(header + 24).value


def test_a_copy_is_made_on_request_and_flagged(place):
    tensor = LoDTensor([], [1.0, 2.0]).to(place)
    for copy, flags in [(None, 0), (False, 0), (True, IS_COPIED)]:
        assert flags_of(tensor.__dlpack__(max_version=(1, 0), copy=copy)) == flags
    np.from_dlpack(tensor, device="cpu", copy=True)[:] = 0
    assert np.from_dlpack(tensor, device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError, match="type 4"):
        tensor.__dlpack__(dl_device=(4, 0))


def test_numpy_gets_a_view_or_an_error_if_it_forbids_a_copy():
    array = np.zeros(2, np.float32)
    assert np.shares_memory(np.asarray(LoDTensor([], array), copy=False), array)
    with pytest.raises(ValueError, match="no view"):
        np.asarray(LoDTensor([], array), float, copy=False)
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="bfloat16 on cpu has no view"):
        np.asarray(LoDTensor([], torch.zeros(2, dtype=torch.bfloat16)), copy=False)


def test_rows_on_a_gpu_have_no_view_on_the_cpu(gpu):
    tensor = LoDTensor([], [1.0]).to(gpu)
    with pytest.raises(ValueError, match="no view"):
        np.asarray(tensor, copy=False)
    with pytest.raises(BufferError, match="without a copy"):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)


@pytest.mark.parametrize("stream", [None, -1, 1, 2])
def test_each_default_stream_is_taken(stream, gpu):
    for rows in ([1.0], []):
        LoDTensor([], rows).to(gpu).__dlpack__(stream=stream)
    assert LoDTensor([], [2.0]).to(gpu).item() == 2


@pytest.mark.parametrize("taken_by", ["from_dlpack", "to_torch"])
def test_a_result_lasts_until_its_consumers_stream_has_read_it(taken_by, gpu):
    torch = pytest.importorskip("torch")
    with lf.Program() as program:
        lf.output("y", lf.input("x") * 2)
    model = lf.Model(program, gpu, results_on_device=True)
    ones = np.ones((1 << 16, 1), np.float32)
    square, stream = torch.zeros(8192, 8192, device=gpu), torch.cuda.Stream()
    take = torch.from_dlpack if taken_by == "from_dlpack" else LoDTensor.to_torch
    for _ in range(3):
        torch.cuda.synchronize()
        result = model(x=ones)["y"]
        with torch.cuda.stream(stream):
            rows = take(result)
            for _ in range(4):
                square @ square
            late = rows.clone()
        del rows, result
        # These runs wait only for the current stream, and would be given the same memory.
        others = [model(x=ones * 5)["y"] for _ in range(4)]
        stream.synchronize()
        assert late.eq(2).all() and others[0].numpy().min() == 10


def test_borrowed_rows_are_finished_before_they_pass_to_another_stream(gpu):
    torch = pytest.importorskip("torch")
    rows, square = torch.zeros(4, device=gpu), torch.ones(4096, 4096, device=gpu)
    tensor, stream = LoDTensor([], rows), torch.cuda.Stream()
    rows.copy_((square @ square)[0, :4])
    capsule = tensor.__dlpack__(stream=stream.cuda_stream)
    with torch.cuda.stream(stream):
        assert torch.from_dlpack(capsule).tolist() == [4096] * 4


def test_a_producer_whose_work_cannot_be_awaited_is_not_borrowed_from():
    class Producer:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **options):
            pytest.fail("its memory was taken")

    with pytest.raises(lf.Error, match="a tensor holds numbers"):
        LoDTensor([], Producer())

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodflow as lf
from lodflow import LoDTensor

DOCUMENTS = [[[1], [], [2, 3]], [], [[4]]]


def test_offsets_lengths_and_lists_describe_the_same_batch():
    made = LoDTensor([[0, 3, 3, 4], [0, 1, 1, 3, 4]], [1, 2, 3, 4])
    from_lengths = LoDTensor.from_lengths([[3, 0, 1], [1, 0, 2, 1]], np.arange(1, 5))
    for tensor in (made, from_lengths, LoDTensor.from_lists(DOCUMENTS)):
        assert tensor.tolist() == DOCUMENTS
        assert tensor.lod == [[0, 3, 3, 4], [0, 1, 1, 3, 4]]
        assert tensor.lengths == [[3, 0, 1], [1, 0, 2, 1]]
        assert (len(tensor), tensor.num_levels, tensor.num_elements(1)) == (3, 2, 4)
        assert (tensor.shape, tensor.dtype, tensor.place) == ((4,), "int64", "cpu")
    assert LoDTensor.from_lengths([1, 0, 2], [7, 8, 9]).tolist() == [[7], [], [8, 9]]


def test_setters_check_that_rows_and_offsets_fit():
    tensor = LoDTensor()
    tensor.set_tensor(np.arange(3))
    tensor.set_lod([np.array([0, 1, 3], np.uint8)])
    tensor.set_tensor([7.0, 8.0, 9.0])
    with pytest.raises(lf.Error, match="ends at 3 but there are 2 rows"):
        tensor.set_tensor([1, 2])
    for lod, message in [
        ([[1, 2]], "if .1, 2. are lengths"),
        ([[0, 2, 1, 3]], "falls"),
        ([[0, 1.5, 3]], "list of integers"),
        ([0, 1, 3], "list of integers"),
    ]:
        with pytest.raises(lf.Error, match=message):
            tensor.set_lod(lod)
    assert (tensor.tolist(), tensor.dtype) == ([[7], [8, 9]], "float32")


def test_indexing_and_slicing_give_views(place):
    tensor = LoDTensor.from_lists(DOCUMENTS).to(place)
    assert [item.tolist() for item in tensor] == DOCUMENTS
    assert tensor[0][-1].tolist() == [2, 3]
    assert tensor[0][2][np.int32(1)].item() == 3
    assert tensor[1:].tolist() == DOCUMENTS[1:]
    assert tensor[2:1].tolist() == tensor[7:].tolist() == []
    assert tensor.slice_levels(0, 1).tolist() == [[1, 2, 3], [], [4]]
    assert tensor.slice_in_level(1, 1, 3).tolist() == [[], [2, 3]]
    assert tensor[2].place == place
    for index in (3, -4, slice(None, None, 2)):
        with pytest.raises(IndexError):
            tensor[index]


@pytest.mark.parametrize(
    ("lists", "options", "lod", "shape", "dtype"),
    [
        ([[], [0.5]], {}, [[0, 0, 1]], (1,), "float32"),
        ([[[1, 2]], []], {"lod_level": 1}, [[0, 1, 1]], (1, 2), "int64"),
        ([np.ones((2, 3)), [], np.ones((1, 3))], {}, [[0, 2, 2, 3]], (3, 3), "float64"),
        ([[np.ones(2, np.int32)], [np.array([])]], {}, [[0, 1, 2], [0, 2, 2]], (2,), "int32"),
        ([np.ones((0, 3), bool)], {}, [[0, 0]], (0, 3), "bool"),
        ([[], [[]]], {"dtype": np.int32}, [[0, 0, 1], [0, 0]], (0,), "int32"),
        ([], {"lod_level": 2}, [[0], [0]], (0,), "float32"),
        (np.array([[1], [2, 3]], object), {}, [[0, 1, 3]], (3,), "int64"),
        ([np.ones(1, np.uint64), [-1]], {}, [[0, 1, 2]], (2,), "int64"),
        ([LoDTensor.from_lists([[1], [2]])], {}, [[0, 2], [0, 1, 2]], (2,), "int64"),
        ((range(2), (5,)), {}, [[0, 2, 3]], (3,), "int64"),
    ],
)
def test_lists_and_arrays_nest_to_any_depth(lists, options, lod, shape, dtype):
    tensor = LoDTensor.from_lists(lists, **options)
    assert (tensor.lod, tensor.shape, tensor.dtype) == (lod, shape, dtype)


@pytest.mark.parametrize(
    ("lists", "options", "message"),
    [
        ([[1], 2], {}, "nested unevenly"),
        ([1, 2], {"lod_level": 1}, "too little for lod_level 1"),
        ([[1], [2, 3]], {"lod_level": 0}, "higher lod_level"),
        ([np.ones((1, 2)), np.ones((1, 3))], {}, r"\(2,\) and \(3,\)"),
        ([["1"]], {}, "holds numbers"),
        ([np.ma.array([1, 2], mask=[0, 1])], {}, "no mask"),
        ([[None]], {}, "holds numbers"),
        ([[1], {2: 3}], {}, "not a dict"),
        (["12"], {"lod_level": 1}, "not a str"),
        ([[1.5]], {"dtype": "int64"}, "floating-point"),
        ([[2**31]], {"dtype": "int32"}, "2147483648 does not fit"),
        ([[2**63]], {}, "does not fit in int64"),
        ([[2**63 + 1], [-1]], {}, "9223372036854775809 does not fit in int64"),
        ([[2]], {"dtype": bool}, "does not fit"),
    ],
)
def test_lists_that_would_be_misread_are_refused(lists, options, message):
    with pytest.raises(lf.Error, match=message):
        LoDTensor.from_lists(lists, **options)


def test_a_list_that_holds_itself_meets_the_limit():
    endless = []
    endless.append(endless)
    with pytest.raises(lf.Error, match=r"limit of 64 \(LODFLOW_MAX_LOD_LEVELS\)"):
        LoDTensor.from_lists(endless)


@pytest.mark.parametrize(("flags", "reported"), [([], False), (["-X", "dev"], True)])
def test_only_developers_hear_of_a_tensor_that_outlives_python(flags, reported):
    script = "import lodflow, ctypes as c; c.pythonapi.Py_IncRef(c.py_object(lodflow.LoDTensor()))"
    done = subprocess.run([sys.executable, *flags, "-c", script], capture_output=True, check=True)
    assert (b"leaked" in done.stderr) == reported


def test_padding_goes_both_ways_at_any_depth():
    tensor = LoDTensor.from_lists(DOCUMENTS)
    padded = tensor.to_padded(-1)
    assert padded.shape == (3, 3, 2)
    assert padded[0].tolist() == [[1, -1], [-1, -1], [2, 3]]
    assert LoDTensor.from_padded(padded, tensor.lengths).tolist() == DOCUMENTS
    vectors = np.arange(12).reshape(2, 3, 2)
    assert LoDTensor.from_padded(vectors, [0, 2]).tolist() == [[], [[6, 7], [8, 9]]]
    assert LoDTensor.from_padded(vectors[:0], []).to_padded().shape == (0, 0, 2)
    for lengths in ([4, 1], [1], [1, 1, 1], [1, -1], [1, 2**60]):
        with pytest.raises(lf.Error, match="the lengths need|negative"):
            LoDTensor.from_padded(vectors, lengths)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "float16", "float64"])
def test_numpy_shares_memory_both_ways(dtype):
    array = np.zeros((3, 2), dtype)
    tensor = LoDTensor([[0, 1, 3]], array)
    tensor[1].numpy()[0, 1] = 1
    assert array[1, 1] == 1
    for view in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        assert view.dtype == dtype and np.shares_memory(view, array)
    assert not np.shares_memory(np.array(tensor), array)


def test_a_view_keeps_borrowed_memory_until_it_goes():
    array = np.arange(4)
    alive = weakref.ref(array)
    view = LoDTensor([[0, 1, 4]], array)[1].numpy()
    del array
    gc.collect()
    assert alive() is not None and view.tolist() == [1, 2, 3]
    del view
    assert alive() is None


BASE = np.arange(24).reshape(4, 6)


@pytest.mark.parametrize(
    "array",
    [
        BASE.T,
        BASE[::-1, ::2],
        np.broadcast_to(BASE[0], (3, 6)),
        np.frombuffer(BASE.tobytes(), BASE.dtype),
        np.frombuffer(bytearray(b"." + BASE.tobytes()), BASE.dtype, offset=1),
        *(BASE.astype(dtype) for dtype in (">i4", ">f8", "int16", "uint16", "uint32", "uint64")),
    ],
)
def test_other_layouts_and_widths_are_converted(array):
    tensor = LoDTensor([], array)
    assert_array_equal(tensor.numpy(), array)
    assert not np.shares_memory(tensor.numpy(), array)


def test_pickles_and_copies_keep_all_but_the_place(place):
    tensor = LoDTensor.from_lists(DOCUMENTS, dtype="int8").to(place)
    for twin in (pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        assert (twin.tolist(), twin.dtype, twin.place) == (DOCUMENTS, "int8", "cpu")
    assert pickle.loads(pickle.dumps(LoDTensor())).shape == (0,)


def test_a_stored_pickle_still_opens(root):
    stored = (root / "tests/compatibility/tensor.pickle").read_bytes()
    assert pickle.loads(stored).tolist() == [[1], [], [2, 3]]


def test_repr_shows_the_brackets_and_stays_short():
    assert repr(LoDTensor.from_lists([[0.5], []])) == (
        "LoDTensor([[0.5], []], dtype=float32, shape=(1,), lod_level=1)"
    )
    assert repr(LoDTensor([], np.arange(1000))) == (
        "LoDTensor([0, 1, 2, ..., 997, 998, 999], dtype=int64, shape=(1000,))"
    )

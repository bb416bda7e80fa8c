"""run_program's .npz files, against NumPy itself."""

import io
import json
import subprocess
import zipfile

import numpy as np
import pytest

ROWS = np.arange(12).reshape(2, 3, 2)


@pytest.fixture
def echo(root, tmp_path):
    """Runs a program that fetches its input x."""

    def run(*flags, dtype="FP32", dims=(-1, 3, 2), lod_level=0):
        tensor = f"tensor {{ data_type: {dtype} dims: {list(dims)} }} lod_level: {lod_level}"
        program = tmp_path / "echo.pbtxt"
        program.write_text(
            f'blocks {{ vars {{ name: "x" type {{ lod_tensor {{ {tensor} }} }} }} }}'
        )
        command = [root / "build/bin/run_program", f"--program={program}", "--fetch=x", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def feed(tmp_path):
    def save(arrays, how=np.savez):
        how(tmp_path / "données 1.npz", **arrays)
        return f"--feed={tmp_path / 'données 1.npz'}"

    return save


@pytest.mark.parametrize("how", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", "i1", "u1", ">i2", "u4", ">i8", "u8"])
def test_any_array_of_numbers_gives_the_same(echo, feed, how, order, dtype):
    done = echo(feed({"x": np.array(ROWS, dtype, order=order)}, how))
    assert json.loads(done.stdout)["x"]["data"] == list(range(12))


def test_large_ids_and_levels_come_back(echo, feed, tmp_path):
    arrays = {"x": [2**62 + 1, -3, 5], "x.lod0": [0, 0, 2], "x.lod1": np.int32([0, 1, 3])}
    echo(feed(arrays), f"--output={tmp_path / 'out.npz'}", dtype="INT64", dims=(-1, 1), lod_level=2)
    assert {name: array.tolist() for name, array in np.load(tmp_path / "out.npz").items()} == {
        "x": [[2**62 + 1], [-3], [5]],
        "x.lod0": [0, 0, 2],
        "x.lod1": [0, 1, 3],
    }


@pytest.mark.parametrize(
    ("declared", "dtype"),
    [("BOOL", bool), ("UINT8", "u1"), ("INT32", "i4"), ("FP16", "f2"), ("BF16", "f4")],
)
@pytest.mark.parametrize("rows", [0, 2])
def test_numpy_reads_each_type(echo, feed, tmp_path, declared, dtype, rows):
    x = ROWS[:rows].astype(dtype)
    echo(feed({"x": x}), f"--output={tmp_path / 'out.npz'}", dtype=declared)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["x"], x, strict=True)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": ROWS + 0.5}, "0.5 is not an exact int32"),
        ({"x": ROWS << 31}, "2147483648 does not fit in int32"),
        ({"x": np.array([[1], [2, 3]], object)}, "pickled Python objects"),
        ({"x": np.array(["a"])}, "its type 'U1'"),
        ({"x": np.zeros(1, [("a", "i4")])}, "records"),
        ({"x": ROWS, "x.lod0": [1, 1]}, "if [1, 1] are lengths"),
        ({"x": ROWS, "x.lod1": [0, 2]}, "feed 'x.lod1'"),
        ({"arr_0": ROWS}, "feed 'arr_0': the program has no such variable"),
    ],
)
def test_what_would_be_misread_is_refused(echo, feed, arrays, cause):
    done = echo(feed(arrays), dtype="INT32")
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


def test_a_shape_that_the_bytes_do_not_fill_is_refused(echo, tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**11, 3, 2)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert "needs 2400000000000 bytes, and it has 0" in echo(f"--feed={tmp_path / 'a.npz'}").stderr

"""The same script, alone and on real ranks of this machine."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import lodflow as lf

SCRIPT = """
import json, random, sys
import lodflow as lf
from lodflow import layers, ops

with lf.Program() as program:
    x = layers.Embedding(20, 8)(lf.input("words", dtype="int64", lod_level=1))
    x = layers.Attention(8)(layers.LSTM(4, bidirectional=True)(x))
    summary, _ = lf.scan(layers.GRU(4).step, layers.Linear(4)(ops.sequence_pool(x)), x)
    scores = layers.Linear(3)(lf.scan(layers.GRU(4).step, summary, x)[1])
    loss = ops.mean(layers.CRF().loss(scores, lf.input("tags", dtype="int64", lod_level=1)))
    two_tasks = loss + (summary**2).mean()
model = lf.Model(program, distributed=sys.argv[1] != "alone")
trainer = lf.Trainer(model, loss, "momentum", 0.01, clip_norm=1)
lazy = lf.Trainer(model, two_tasks, "lazy_adam", 0.001, epsilon=1e-3)

draw = random.Random(0)
losses = []
for step in range(50):
    words = [draw.choices(range(20), k=draw.randint(0, 9)) for _ in range(draw.randint(1, 5))]
    is_whole = step % 5 < 3 or sys.argv[1] == "alone"
    parts = [words] if is_whole else [words[:2], words[2:3], words[3:]]
    batches = [{"words": p, "tags": [[word % 3 for word in s] for s in p]} for p in parts]
    losses.append((lazy if step % 5 == 4 else trainer).step(batches))
    if sys.argv[1] == "failing" and model.rank == 1 and step == 9:
        raise ValueError("the disk is on fire")
model.save(sys.argv[1])
if model.rank == 0:
    print(json.dumps([model.num_ranks, losses]))
"""
ON_THIS_MACHINE = {"pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo"}


@pytest.fixture
def run(tmp_path):
    if not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    (tmp_path / "train.py").write_text(SCRIPT)
    settings = {f"OMPI_MCA_{name}": value for name, value in ON_THIS_MACHINE.items()}

    def start(mode):
        mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
        command = [*([] if mode == "alone" else mpirun), sys.executable, "train.py", mode]
        return subprocess.run(
            ["timeout", "60", *command],
            cwd=tmp_path,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=False,
        )

    return start


def test_ranks_train_as_one_process(run, tmp_path):
    alone, together = run("alone"), run("together")
    assert (together.returncode, together.stderr) == (0, "")
    assert json.loads(together.stdout) == [3, pytest.approx(json.loads(alone.stdout)[1], 1e-5)]
    actual, expected = (lf.load(tmp_path / mode).scope for mode in ("together", "alone"))
    for name, tensor in expected.items():
        assert actual[name].numpy() == pytest.approx(tensor.numpy(), abs=1e-5)


def test_an_exception_on_one_rank_ends_all(run, tmp_path):
    done = run("failing")
    assert done.returncode == 1 and "the disk is on fire" in done.stderr
    assert not (tmp_path / "failing").exists()

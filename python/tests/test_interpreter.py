"""Signals, the end of the interpreter, and the other libraries of a process."""

import os
import subprocess
import sys

import pytest

ENDLESS = """
import lodflow as lf
from lodflow import ops

with lf.Program() as program:
    limit = lf.input("limit", [1], "int64")
    count = ops.fill_constant(shape=[1], dtype="int64")
    more = count < limit

    def step():
        ops.increment(count, into=count)
        ops.less_than(count, limit, into=more)

    ops.while_(more, sub_block=step)
    lf.output("count", count)
model = lf.Model(program)
"""


def python(script, **settings):
    command = [sys.executable, "-c", script]
    options = {"capture_output": True, "text": True, "timeout": 100}
    done = subprocess.run(command, env=os.environ | settings, check=False, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_handler_of_any_signal_runs_during_a_run():
    script = """
import os, signal, sys, threading
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped")))
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
model(limit=[2**60])
"""
    assert python(ENDLESS + script, LODFLOW_MAX_LOOP_STEPS=str(2**60)) == "stopped\n"


def test_a_run_goes_on_after_a_handler_that_returns():
    script = """
import signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
print(model(limit=[3_000_000])["count"].item())
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    assert python(ENDLESS + script) == "3000000\n"


@pytest.mark.parametrize("limit", [10, 2**60])
def test_a_daemon_thread_in_a_call_lets_the_process_end(limit):
    script = f"""
import threading, time
def serve():
    while True:
        model(limit=[{limit}])
threading.Thread(target=serve, daemon=True).start()
time.sleep(0.1)
"""
    python(ENDLESS + script, LODFLOW_MAX_LOOP_STEPS=str(2**60))


@pytest.mark.parametrize("first", ["lodflow", "torch"])
def test_workers_keep_all_cores_though_openmp_binds_threads(first):
    pytest.importorskip(first)
    cores = len(os.sched_getaffinity(0))
    script = f"""
import {first}, os, numpy as np, lodflow as lf
with lf.Program() as program:
    lf.output("y", lf.ops.exp(lf.input("x")))
before = set(os.listdir("/proc/self/task"))
lf.Model(program, threads=2)(x=np.zeros(1 << 22, np.float32))
(worker,) = set(os.listdir("/proc/self/task")) - before
while len(os.sched_getaffinity(int(worker))) < {cores}:
    os.sched_yield()
"""
    python(script, OMP_PROC_BIND="true", OMP_PLACES="threads")


def test_a_call_leaves_the_threads_gpu_as_it_was(gpu):
    script = f"""
import ctypes, lodflow as lf
with lf.Program() as program:
    lf.output("y", lf.input("x") * lf.parameter("w", [1], 2.0))
result = lf.Model(program, "{gpu}", results_on_device=True)(x=[3.0])["y"]
print(result.item())
del result
context = ctypes.c_void_p(1)
ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
print(context.value)
"""
    assert python(script) == "6.0\nNone\n"

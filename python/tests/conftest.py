import os
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

import lodflow as lf


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} x {reason}")


@cache
def why_no_gpu():
    try:
        lf.LoDTensor([], [0]).to("cuda")
    except lf.Error as error:
        return str(error)
    return None


@pytest.fixture
def gpu():
    if reason := why_no_gpu():
        (pytest.fail if os.environ.get("LODFLOW_REQUIRE_GPU") else pytest.skip)(reason)
    return "cuda:0"


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def root():
    return Path(__file__).parents[2]


@pytest.fixture
def models():
    if "LODFLOW_SHARED" not in os.environ:
        pytest.skip("LODFLOW_SHARED does not name a folder of sample models")
    return Path(os.environ["LODFLOW_SHARED"]) / "models"


@pytest.fixture
def torch_place(place):
    """Seeds PyTorch, and makes its new tensors on each device in turn."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.device(place):
        yield place

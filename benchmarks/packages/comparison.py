"""Trains a package's model as it is written and with lodflow, from one seed, and compares them."""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch

Change = Callable[[torch.nn.Module], object]


@dataclass
class Job:
    """A new model, with the package's own ways to train and to score it."""

    model: torch.nn.Module
    train: Callable[[], object]
    score: Callable[[], float]


@dataclass
class Result:
    losses: np.ndarray
    first_gradients: dict[str, np.ndarray]
    score: float
    training_seconds: float
    first_step_seconds: float
    scoring_seconds: float


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--rounding",
        action="store_true",
        help="also train in PyTorch from weights that differ in their last bit, which shows how "
        "far rounding alone takes two runs apart",
    )
    return parser


def change_last_bits(model: torch.nn.Module) -> None:
    for weights in model.parameters():
        weights.data.nextafter_(2 * weights.data)


def run(make_job: Callable[[], Job], change: Change | None) -> Result:
    job = make_job()
    if change:
        change(job.model)
    losses: list[torch.Tensor] = []
    gradients: dict[str, np.ndarray] = {}
    first_step_end = 0.0

    # The packages have their own training loops, and this is the one call that all of them make.
    def backward(loss: torch.Tensor) -> None:
        nonlocal first_step_end
        torch.autograd.backward(loss)
        losses.append(loss.detach())
        if len(losses) == 1:
            for name, weights in job.model.named_parameters():
                if weights.grad is not None:
                    gradients[name] = weights.grad.numpy(force=True).copy()
            first_step_end = time.perf_counter()

    start = time.perf_counter()
    with mock.patch.object(torch.Tensor, "backward", backward):
        job.train()
    curve = torch.stack(losses).numpy(force=True)  # This waits for a GPU.
    trained = time.perf_counter()
    score = job.score()
    scoring = time.perf_counter() - trained
    return Result(curve, gradients, score, trained - start, first_step_end - start, scoring)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30))


def report(name: str, metric: str, result: Result, theirs: Result) -> None:
    print(f"{name}\n  first loss  {result.losses[0]:.7g}")
    if result is not theirs:
        error, worst = max(
            (relative_error(result.first_gradients[key], gradient), key)
            for key, gradient in theirs.first_gradients.items()
        )
        print(f"  first gradients differ by at most {error:.1e} of the largest, in {worst}")
    means = (f"{part.mean():.5g}" for part in np.array_split(result.losses, 8))
    print(f"  mean loss in each eighth of {len(result.losses)} steps  {'  '.join(means)}")
    print(f"  {metric}  {result.score:.4f}")
    later, their_later = (r.training_seconds - r.first_step_seconds for r in (result, theirs))
    for what, seconds, their_seconds in (
        ("training", result.training_seconds, theirs.training_seconds),
        ("training after the first step", later, their_later),
        ("scoring", result.scoring_seconds, theirs.scoring_seconds),
    ):
        gain = "" if result is theirs else f", {their_seconds / seconds:.2f} times as fast"
        print(f"  {what}  {seconds:.2f} s{gain}", flush=True)


def in_a_child(work: Callable[[], Result]) -> Result:
    """Only the result is pickled, since a forked child has all the rest."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    result: Result = receiver.recv()
    child.join()
    return result


def compare(
    make_job: Callable[[], Job], metric: str, changes: Mapping[str, Change], rounding: bool
) -> None:
    sides: dict[str, Change | None] = {"PyTorch": None, **changes}
    if rounding:
        sides["PyTorch, from other last bits"] = change_last_bits
    results = []
    for name, change in sides.items():
        # In a process of its own, each side pays for all that it starts or compiles.
        results.append(in_a_child(partial(run, make_job, change)))
        report(name, metric, results[-1], results[0])

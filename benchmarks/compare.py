#!/usr/bin/env python3
"""Runs bench_workloads beside the peers, and prints lodflow's speed over the fastest of them."""

import argparse
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import peers
import torch
import turns

WIDTHS = [32, 96, 100, 128, 200, 256, 300, 512, 1024]


def time_lodflow(
    names: list[str], args: argparse.Namespace, *more_flags: str, **environment: str
) -> dict[str, float]:
    flags = [
        f"--{flag}={getattr(args, flag)}" for flag in ("device", "seconds", "precision", "turns")
    ]
    command = [args.program, *flags, *more_flags, f"--threads={torch.get_num_threads()}", *names]
    rows = map(
        json.loads, subprocess.check_output(command, env=os.environ | environment).splitlines()
    )
    return {row["workload"]: row["us"] for row in rows}


def time_peers(name: str, args: argparse.Namespace) -> dict[str, float]:
    """Under several precisions, a peer's name says which."""
    times = {}
    for precision in args.against or [args.precision]:
        peers.set_precision(precision)
        for peer, step in peers.peers_of(name, args.device):
            label = f"{peer}, {precision}" if args.against else peer
            times[label] = turns.microseconds_per_batch(step, args.device, args.seconds)
    return times


@dataclass
class Round:
    ours: float
    peers: dict[str, float]

    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours


def median_rounds(names: list[str], args: argparse.Namespace) -> list[Round]:
    """The sides take turns. Each workload keeps the round of the median ratio, or the lower one."""
    rounds = [
        [Round(us, time_peers(name, args)) for name, us in time_lodflow(names, args).items()]
        for _ in range(args.rounds)
    ]
    return [sorted(own, key=Round.ratio)[(args.rounds - 1) // 2] for own in zip(*rounds)]


def print_table(names: list[str], args: argparse.Namespace) -> None:
    print("| Workload | lodflow, µs | Peer as written | Fastest peer | Which | Ratio |")
    print("|---|--:|--:|--:|---|--:|")
    for name in names:
        (median,) = median_rounds([name], args)
        times = median.peers
        fastest = min(times, key=times.__getitem__)
        as_written = [
            us for peer, us in times.items() if "graph" not in peer and "limit" not in peer
        ]
        usual = min(as_written or times.values())
        cells = [f"{us:,.0f}" for us in (median.ours, usual, times[fastest])]
        cells += [fastest, f"{median.ratio():.2f}"]
        print(f"| {name} |", *(f"{cell} |" for cell in cells), flush=True)


def print_sweep(kind: str, args: argparse.Namespace) -> None:
    print(f"| {kind} |", *(f"{width} |" for width in args.widths))
    print("|---|" + "--:|" * len(args.widths))
    for batch in args.batches:
        row = median_rounds([f"{kind}-{width}-{batch}" for width in args.widths], args)
        print(f"| {batch} |", *(f"{median.ratio():.2f} |" for median in row), flush=True)


def print_primitives(size: str, args: argparse.Namespace) -> None:
    """Layers written as loops of primitive operators, beside the built-in ones."""
    print("| Layer | Built in, µs | From primitives | Times as long |")
    print("|---|--:|--:|--:|")
    for kind in ("lstm-train", "lstm-infer", "gru-train", "gru-infer"):
        name = f"{kind}-{size}"
        built_in, loop = time_lodflow([name, f"primitive_{name}"], args).values()
        print(f"| {name} | {built_in:,.0f} | {loop:,.0f} | {loop / built_in:.2f} |", flush=True)


def print_first_runs(names: list[str], args: argparse.Namespace) -> None:
    """A first call in two new processes, which share a kernel cache. CUDA's own cache is off."""
    print("| First call | Empty cache, ms | Warm cache |")
    print("|---|--:|--:|")
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            settings = {"LODFLOW_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
            times = [time_lodflow([name], args, "--first_run", **settings)[name] for _ in range(2)]
        print(f"| {name} |", *(f"{us / 1000:,.1f} |" for us in times), flush=True)


def print_memory(name: str, args: argparse.Namespace) -> None:
    """What the runs reserve on a GPU beyond inputs and weights, beside the first peer's."""
    _, step = next(peers.peers_of(name, "cuda"))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch in range(turns.BATCHES):
        step(batch)
    theirs = (torch.cuda.memory_reserved() - before) / 1e6
    flags = "--device=cuda", "--memory", f"--precision={args.precision}", f"--turns={args.turns}"
    ours = float(subprocess.check_output([args.program, *flags, name]))
    print(f"| {name} | {ours:,.0f} | {theirs:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each peer")
    parser.add_argument("--turns", type=int, default=turns.BATCHES, help="how many batches")
    parser.add_argument("--rounds", type=int, default=1, help="to take the median of")
    parser.add_argument("--precision", choices=peers.PRECISIONS, default="float32")
    parser.add_argument(
        "--against",
        choices=peers.PRECISIONS,
        action="append",
        help="the peers' precision, if another",
    )
    parser.add_argument("--memory", action="store_true", help="compare GPU memory, not time")
    parser.add_argument("--first_run", action="store_true", help="time lodflow's first call")
    parser.add_argument("--primitives", metavar="WIDTH-BATCH", help="loops against built-in layers")
    parser.add_argument("--sweep", action="append", default=[], help="a kind, such as gru-train")
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, help="to sweep")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64, 512], help="to sweep")
    parser.add_argument(
        "--program", default=Path(__file__).parent.parent / "build/bin/bench_workloads"
    )
    args = parser.parse_args()
    turns.BATCHES = args.turns
    torch.manual_seed(0)
    peers.set_precision(args.precision)
    if args.memory:
        for name in args.workloads:
            print_memory(name, args)
        return
    if args.first_run:
        print_first_runs(args.workloads or ["custom-cell-train"], args)
        return
    if args.primitives:
        print_primitives(args.primitives, args)
    for kind in args.sweep:
        print_sweep(kind, args)
    if args.workloads or not (args.sweep or args.primitives):
        print_table(args.workloads or peers.usual(args.device), args)


if __name__ == "__main__":
    main()

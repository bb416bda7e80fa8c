#!/usr/bin/env python3
"""Runs bench_workloads beside the peers, and prints lodflow's speed over the fastest of them."""

import argparse
import json
import subprocess
from pathlib import Path

import peers
import torch

WIDTHS = [32, 96, 100, 128, 200, 256, 300, 512, 1024]


def time_lodflow(names: list[str], args: argparse.Namespace) -> dict[str, float]:
    flags = [f"--{flag}={getattr(args, flag)}" for flag in ("device", "seconds", "tf32")]
    command = [args.program, *flags, f"--threads={torch.get_num_threads()}", *names]
    rows = map(json.loads, subprocess.check_output(command).splitlines())
    return {row["workload"]: row["us"] for row in rows}


def time_peers(name: str, args: argparse.Namespace) -> dict[str, float]:
    return {
        peer: peers.microseconds_per_batch(step, args.device, args.seconds)
        for peer, step in peers.peers_of(name, args.device)
    }


def print_table(names: list[str], args: argparse.Namespace) -> None:
    print("| Workload | lodflow, µs | Peer as written | Fastest peer | Which | Ratio |")
    print("|---|--:|--:|--:|---|--:|")
    for name in names:
        times = time_peers(name, args)
        ours = time_lodflow([name], args)[name]
        fastest = min(times, key=times.__getitem__)
        usual = min(us for peer, us in times.items() if "graph" not in peer and "limit" not in peer)
        cells = [f"{us:,.0f}" for us in (ours, usual, times[fastest])]
        cells += [fastest, f"{times[fastest] / ours:.2f}"]
        print(f"| {name} |", *(f"{cell} |" for cell in cells), flush=True)


def print_sweep(kind: str, args: argparse.Namespace) -> None:
    print(f"| {kind} |", *(f"{width} |" for width in WIDTHS))
    print("|---|" + "--:|" * len(WIDTHS))
    for batch in args.batches:
        ours = time_lodflow([f"{kind}-{width}-{batch}" for width in WIDTHS], args)
        ratios = [min(time_peers(name, args).values()) / us for name, us in ours.items()]
        print(f"| {batch} |", *(f"{ratio:.2f} |" for ratio in ratios), flush=True)


def print_memory(name: str, args: argparse.Namespace) -> None:
    """What the runs reserve on a GPU beyond inputs and weights, beside the first peer's."""
    _, step = next(peers.peers_of(name, "cuda"))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch in range(peers.BATCHES):
        step(batch)
    theirs = (torch.cuda.memory_reserved() - before) / 1e6
    ours = float(subprocess.check_output([args.program, "--device=cuda", "--memory", name]))
    print(f"| {name} | {ours:,.0f} | {theirs:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each peer")
    parser.add_argument("--tf32", action="store_true", help="on both sides")
    parser.add_argument("--memory", action="store_true", help="compare GPU memory, not time")
    parser.add_argument("--sweep", action="append", default=[], help="a kind, such as gru-train")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64, 512], help="to sweep")
    parser.add_argument(
        "--program", default=Path(__file__).parent.parent / "build/bin/bench_workloads"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = args.tf32
    if args.memory:
        for name in args.workloads:
            print_memory(name, args)
        return
    for kind in args.sweep:
        print_sweep(kind, args)
    if args.workloads or not args.sweep:
        usual = [name for name in peers.usual(args.device) if name != "custom-cell-train"]
        print_table(args.workloads or usual, args)


if __name__ == "__main__":
    main()

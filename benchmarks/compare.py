#!/usr/bin/env python3
"""Runs bench_workloads beside the peers, and prints lodflow's speed over the fastest of them."""

import argparse
import json
import subprocess
from pathlib import Path

import peers
import torch

WIDTHS = [32, 64, 96, 100, 128, 200, 256, 300, 512, 1024]
BATCHES = [1, 8, 64, 512]


def time_lodflow(name: str, args: argparse.Namespace) -> float:
    flags = [f"--{flag}={getattr(args, flag)}" for flag in ("device", "seconds", "tf32")]
    command = [args.program, *flags, f"--threads={torch.get_num_threads()}", name]
    return float(json.loads(subprocess.check_output(command))["us"])


def compare(name: str, args: argparse.Namespace) -> None:
    times = {
        peer: peers.microseconds_per_batch(step, args.device, args.seconds)
        for peer, step in peers.peers_of(name, args.device)
    }
    ours = time_lodflow(name, args)
    fastest = min(times, key=times.__getitem__)
    as_written = min(us for peer, us in times.items() if "graph" not in peer and "limit" not in peer)
    print(
        f"| {name} | {ours:,.0f} | {as_written:,.0f} | {times[fastest]:,.0f} | {fastest} "
        f"| {times[fastest] / ours:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each peer")
    parser.add_argument("--tf32", action="store_true", help="on both sides")
    parser.add_argument("--sweep", metavar="CELL-MODE", help="widths and batches, as in gru-train")
    parser.add_argument(
        "--program", default=Path(__file__).parent.parent / "build/bin/bench_workloads"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = args.tf32
    names = args.workloads or [n for n in peers.usual(args.device) if n != "custom-cell-train"]
    if args.sweep:
        names = [f"{args.sweep}-{width}-{batch}" for width in WIDTHS for batch in BATCHES]
    print("| Workload | lodflow, µs | Peer as written | Fastest peer | Which | Ratio |")
    print("|---|--:|--:|--:|---|--:|")
    for name in names:
        compare(name, args)


if __name__ == "__main__":
    main()

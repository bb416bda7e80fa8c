"""Runs clang-tidy on every C++ file of some build folders, except those that have passed unchanged.

An operator's .cu file is checked as the C++ that it also is. The few files that only nvcc compiles
are not: clang-tidy cannot read the headers of a newer CUDA.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lodflow-tidy"
SETUP = subprocess.check_output(["clang-tidy", "--version"]) + (ROOT / ".clang-tidy").read_bytes()


def check(entry: dict[str, str]) -> bool:
    words = shlex.split(entry["command"])
    flags = [word for word in words[1 : words.index("-o")] if word != "-Werror"]
    source = subprocess.check_output([words[0], *flags, "-E", "-C", "-dD", entry["file"]])
    everything = SETUP + " ".join(flags).encode() + source
    mark = PASSED / hashlib.sha256(everything.replace(bytes(ROOT), b"")).hexdigest()
    if mark.exists():
        return True
    command = ["clang-tidy", "--quiet", entry["file"], "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
        return False
    mark.touch()
    return True


def main(folders: list[Path]) -> int:
    entries = [
        entry
        for folder in folders
        for entry in json.loads((folder / "compile_commands.json").read_text())
        if "nvcc" not in entry["command"].split()[0]
        and not Path(entry["file"]).is_relative_to(folder.resolve())
    ]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(check, entries)).count(False)
    print(f"clang-tidy: {failures} of {len(entries)} files have findings")
    return 1 if failures or not entries else 0


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))

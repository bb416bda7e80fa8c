"""Runs clang-tidy on the C++ files of some build folders, except those that have passed unchanged.

An operator's .cu file is checked as the C++ that it also is. The few files that only nvcc compiles
are not: clang-tidy cannot read the headers of a newer CUDA.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# From version 22 on, it spends no time on the declarations of system headers.
TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lodflow-tidy"
SETUP = subprocess.check_output([TIDY, "--version"], text=True) + (ROOT / ".clang-tidy").read_text()
# What -H prints for each header that is read.
HEADER_LINE = re.compile(r"^\.+ (.*)\n", re.MULTILINE)
# The flags that load a precompiled header, whose format only the compiler that made it can read.
PRECOMPILED = re.compile(r" (-Winvalid-pch|-fpch-preprocess|-include \S*cmake_pch\S*)")
INCLUDE = re.compile(r'^#include "(.*)"', re.MULTILINE)

run = functools.partial(subprocess.run, capture_output=True, text=True, check=False)


def portable(text: str) -> str:
    """Lets checkouts in different places share the cache."""
    return text.replace(str(ROOT), ".")


def record(*parts: str) -> Path:
    return CACHE / hashlib.sha256(portable("\n".join(parts)).encode()).hexdigest()


@functools.cache
def digest(name: str) -> str:
    file = ROOT / name
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else "missing"


def check(file: str, command: str) -> bool:
    """The cache lists a file's headers, and has a mark for each state of them that has passed."""
    words = shlex.split(PRECOMPILED.sub("", command))
    flags = [word for word in words[1 : words.index("-o")] if word != "-Werror"]
    listing = record(SETUP, *flags, file, digest(file))

    def mark(headers: str) -> Path:
        return record(listing.name, *map(digest, headers.splitlines()))

    if listing.exists() and mark(listing.read_text()).exists():
        return True
    tidy = [TIDY, "--quiet", file, "--", *flags, "-H"]
    result = run(tidy)
    # RapidJSON 1.1.0 has a template that nothing uses, and that clang now refuses to parse.
    if "rapidjson/document.h:319:" in result.stdout:
        result = run([*tidy, "-fdelayed-template-parsing"])
    if result.returncode != 0:
        print(result.stdout, HEADER_LINE.sub("", result.stderr), flush=True)
        return False
    headers = portable("\n".join(sorted(set(HEADER_LINE.findall(result.stderr)))))
    listing.write_text(headers)
    mark(headers).touch()
    return True


def sources_of(file: str) -> list[str]:
    """A unity build compiles a generated file that includes several of ours."""
    return INCLUDE.findall(Path(file).read_text()) if "/Unity/" in file else [file]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="a file has the flags of the first")
    parser.add_argument("--only", default="", help="a pattern that a file's path must contain")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    commands = {
        file: entry["command"]
        for folder in reversed(options.folders)
        for entry in json.loads((folder / "compile_commands.json").read_text())
        for file in sources_of(entry["file"])
        if "nvcc" not in entry["command"].split()[0]
        and not Path(file).is_relative_to(folder.resolve())
        and re.search(options.only, portable(file))
    }
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        failures = list(pool.map(check, commands, commands.values())).count(False)
    print(f"clang-tidy: {failures} of {len(commands)} files have findings")
    return 1 if failures or not commands else 0


if __name__ == "__main__":
    sys.exit(main())

"""Adds to repaired wheels the licences of the libraries in them, as licenses/LIBRARY/FILE."""

import argparse
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from auditwheel.wheeltools import InWheel  # type: ignore[import-untyped]

Texts = dict[str, bytes]
# Gives the licences of the package that has a file whose path ends so.
Finder = Callable[[str], Texts]

COMPILED_IN = {
    "fmt": "fmt/format.h",
    "highway": "hwy/highway.h",
    "rapidjson": "rapidjson/document.h",
}


def read(*files: Path) -> Texts:
    return {file.name: file.read_bytes() for file in files if file.is_file()}


def first_comment(header: Path) -> Texts:
    comment, end, _ = header.read_bytes().partition(b"*/")
    return {"LICENSE": comment + end} if b"Copyright" in comment else {}


def from_conda(prefix: Path, ending: str) -> Texts:
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if any(file.endswith(f"/{ending}") for file in package["files"]):
            return read(*Path(package["extracted_package_dir"]).glob("info/licenses/**/*"))
    return {}


def from_debian(ending: str) -> Texts:
    if not shutil.which("dpkg-query"):
        sys.exit("The licences come from Debian's packages. Elsewhere, use `make manylinux-wheels`")
    search = ["dpkg-query", "--search", f"*/{ending}"]
    owner = subprocess.run(search, capture_output=True, text=True, check=False).stdout
    texts = read(Path("/usr/share/doc", owner.partition(":")[0], "copyright"))
    cited = re.findall(rb"/usr/share/common-licenses/[\w.-]*\w", texts.get("copyright", b""))
    return texts | read(*(Path(file.decode()) for file in cited))


def of_nanobind() -> dict[str, Texts]:
    files = {x.name: Path(x.locate()) for x in importlib.metadata.files("nanobind") or []}
    return {"nanobind": read(files["LICENSE"]), "robin_map": first_comment(files["robin_map.h"])}


def cuda_toolkit() -> Path:
    """Asks nvcc, since the one on the PATH can be a script that lies outside its toolkit."""
    dry_run = ["nvcc", "--dryrun", "--preprocess", "--x=cu", os.devnull]
    settings = subprocess.run(dry_run, capture_output=True, text=True, check=True).stderr
    return Path(re.findall(r"^#\$ _HERE_=(.+)", settings, re.MULTILINE)[-1]).resolve().parent


def of_cuda() -> dict[str, Texts]:
    toolkit = cuda_toolkit()
    terms = read(toolkit / "EULA.txt", *toolkit.glob("dist-info/*cuda_runtime*/licenses/*"))
    cub = next((toolkit / "include").glob("**/cub/device/device_radix_sort.cuh"), None)
    return {
        "cudart": terms or from_debian("libcudart_static.a"),
        "cub": first_comment(cub) if cub else {},
    }


def licenses_for(root: Path, conda: Path | None) -> dict[str, Texts]:
    find: Finder = partial(from_conda, conda) if conda else from_debian
    found = {name: find(header) for name, header in COMPILED_IN.items()} | of_nanobind()
    for library in root.glob("lodflow.libs/*"):
        # auditwheel has put a hash into the name.
        name, version = re.split(r"-[0-9a-f]{8}(?=\.)", library.name)
        found[name] = find(name + version)
    if conda:
        found["libstdc++"] = read(*conda.glob("share/licenses/gcc/*"))
    if any(root.glob("lodflow/lib/liblodflow_cuda*")):
        found |= of_cuda()
    return found


def add_licenses(wheel: Path, conda: Path | None) -> None:
    with InWheel(wheel, wheel) as root:
        [metadata] = root.glob("*.dist-info")
        for library, texts in licenses_for(root, conda).items():
            if not texts:
                sys.exit(f"Found no licence for {library}, which is in {wheel.name}")
            folder = metadata / "licenses" / library
            folder.mkdir(parents=True)
            for name, text in texts.items():
                (folder / name).write_bytes(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, nargs="+")
    parser.add_argument("--conda", type=Path, help="the libraries' environment, if not Debian's")
    options = parser.parse_args()
    for wheel in options.wheels:
        add_licenses(wheel, options.conda and options.conda.resolve())


if __name__ == "__main__":
    main()

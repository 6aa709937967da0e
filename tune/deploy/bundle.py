"""Gathers what a C or C++ program needs to run a module with no Python."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import BinaryIO

from fusetune.core.errors import FusetuneError
from fusetune.deploy.header import header
from fusetune.formats.manifest import Manifest
from fusetune.runtime.cuda_libraries import TVM_LIBRARY, relinked
from fusetune.runtime.loaders import ProgramNeeds, loader_for, read_module
from fusetune.system.cuda_packages import needed_major
from fusetune.system.files import replacing
from fusetune.system.installation import package_folder, pinned_tvm

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_README = """# A fusetune module for C and C++

Build the example in this folder, and run it from anywhere:

```sh
{line}
./example
```

| file | content |
| --- | --- |
| `model.so` | The model with its weights. It is native code: trust it as you would any library |
| `manifest.json` | Its device, and its inputs, outputs and kernels at each set of sizes |
| `model.h` | The first set of sizes, and any ranges, for `example.c` |
| `lib/`, `include/` | TVM's runtime, and the headers of its C and C++ interfaces |
| `licenses/` | The licences of those two folders |

The example does not check the file's checksum. `fusetune bundle` did, when it made this copy.
"""


def write_bundle(module: Path, folder: Path, runtime: Path | None = None) -> str:
    """Return the example's build line. `runtime` holds TVM's packages, if not those installed."""
    file, manifest = read_module(module)
    with file:
        needs = loader_for(manifest.device).program_needs(manifest)
        libraries = ["tvm_runtime", *needs.libraries]
        copies = dict(_runtime_files(runtime, libraries, _machine(file)))
        line = _build_line(libraries)
        texts = _texts(manifest, needs, line)
        _check_folder(folder)
        for name, text in texts.items():
            with replacing(folder / name) as target:
                target.write(text.encode())
        file.seek(0)
        with replacing(folder / "model.so") as target:
            shutil.copyfileobj(file, target)
    for name, path in copies.items():
        contents = path.read_bytes()
        if path.name == TVM_LIBRARY:
            contents = relinked(contents, needed_major(manifest.ptx_release))
        with replacing(folder / name) as target:
            target.write(contents)
    return line


def _check_folder(folder: Path) -> None:
    """Only an earlier bundle's files are replaced, and not a project's own README."""
    readme, title = folder / "README.md", _README.partition("\n")[0].encode()
    is_bundle = readme.is_file() and readme.read_bytes().startswith(title)
    if folder.is_dir() and any(folder.iterdir()) and not is_bundle:
        raise FusetuneError(
            f"{folder} holds other files than a bundle's; name a new or empty folder"
        )


def _machine(library: BinaryIO) -> str:
    library.seek(18)
    return _ELF_MACHINES.get(int.from_bytes(library.read(2), "little"), "another processor")


def _runtime_files(
    root: Path | None, libraries: list[str], machine: str
) -> Iterator[tuple[str, Path]]:
    """Give each file's name in the bundle, and its source."""
    tvm, ffi = (root / name if root else package_folder(name) for name in ("tvm", "tvm_ffi"))
    for path in (ffi / "lib/libtvm_ffi.so", *(tvm / f"lib/lib{each}.so" for each in libraries)):
        problem = f"there is no {path}"
        if path.is_file():
            with path.open("rb") as library:
                found = _machine(library)
            problem = "" if found == machine else f"TVM's runtime here is for {found}"
        if problem:
            pins = " ".join(f"{name}=={version}" for name, version in pinned_tvm().items())
            raise FusetuneError(
                f"the module is for {machine}, and {problem}; add `--runtime DIR`, after `pip "
                f"install --target DIR --platform manylinux_2_28_{machine} --no-deps {pins}`"
            )
        yield f"lib/{path.name}", path
    for path in sorted((ffi / "include").glob("*/**/*.h")):
        yield path.relative_to(ffi).as_posix(), path
    for package, name in ((tvm, "apache_tvm"), (ffi, "apache_tvm_ffi")):
        if not (licences := sorted(package.parent.glob(f"{name}-*.dist-info/licenses/*"))):
            raise FusetuneError(f"the licence of {package} is missing; install it again with pip")
        yield from ((f"licenses/{name}/{path.name}", path) for path in licences if path.is_file())


def _build_line(libraries: list[str]) -> str:
    # Nothing names these libraries' symbols: they register their functions as they load.
    linked = " ".join(f"-l{each}" for each in (*libraries, "tvm_ffi"))
    return (
        f"${{CC:-cc}} example.c -o example -Iinclude -Llib -Wl,--no-as-needed {linked} "
        "-Wl,--allow-shlib-undefined,-rpath,'$ORIGIN/lib'"
    )


def _texts(manifest: Manifest, needs: ProgramNeeds, line: str) -> dict[str, str]:
    return {
        "README.md": _README.format(line=line) + (needs.advice and f"\n{needs.advice}\n"),
        "example.c": resources.files("fusetune.deploy").joinpath("example.c").read_text("utf-8"),
        "model.h": header(manifest),
        "manifest.json": json.dumps(asdict(manifest), indent=2) + "\n",
    }

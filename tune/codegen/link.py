"""Writes a compiled TVM module as a shared library."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusetune.system.installation import package_folder
from fusetune.system.scratch import scratch_folder


def link(
    module: Any,
    linker: str,
    path: Path,
    sources: Sequence[Path],
    source_flags: Sequence[str] = (),
    pack_imports: Callable[..., str] | None = None,
) -> None:
    """`sources` are objects, or C that can use tvm-ffi's headers and embed its neighbours."""
    compiled = [str(each) for each in sources if each.suffix == ".o"]
    sources = [each for each in sources if each.suffix != ".o"]
    with scratch_folder() as folder:
        searched = [folder, package_folder("tvm_ffi") / "include", *(s.parent for s in sources)]

        # A module with no kernel is C source to TVM, which then adds `options` for its headers.
        def run_linker(output: str, objects: Sequence[str], options: Sequence[str] = ()) -> None:
            command = [linker, "-shared", "-fPIC", "-o", output, *objects, *compiled, *options]
            command += [f"-I{each}" for each in searched]
            # g++ applies the language only to the first file after it.
            command += [word for source in sources for word in ("-x", "c", str(source))]
            command += [*source_flags, "-Werror=implicit-function-declaration"] if sources else []
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise RuntimeError(" ".join(result.stderr.split()))

        module.export_library(
            path, fcompile=run_linker, workspace_dir=str(folder), fpack_imports=pack_imports
        )

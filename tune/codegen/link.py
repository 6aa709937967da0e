"""Writes a compiled TVM module as a shared library."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fusetune.codegen.cuda_imports import pack_imports
from fusetune.codegen.linker import find_linker
from fusetune.codegen.nvrtc import cuda_headers
from fusetune.core.device import Device, Gpu
from fusetune.core.installation import package_folder
from fusetune.core.scratch import scratch_folder


def link(module: Any, device: Device, path: Path, sources: Sequence[Path] = ()) -> None:
    """`sources` are more C files. They can use tvm-ffi's headers, and embed their neighbours."""
    with scratch_folder() as folder:
        searched = [folder, package_folder("tvm_ffi") / "include", *(s.parent for s in sources)]

        # A module with no kernel is C source to TVM, which then adds `options` for its headers.
        def run_linker(output: str, objects: Sequence[str], options: Sequence[str] = ()) -> None:
            command = [find_linker(device), "-shared", "-fPIC", "-o", output, *objects, *options]
            command += [f"-I{each}" for each in searched]
            command += ["-x", "c", *map(str, sources)] if sources else []
            if sources and isinstance(device, Gpu):
                # With no libc to link with, the launcher asks for no particular version of it.
                command += ["-O2", f"-I{cuda_headers()}", "-nodefaultlibs", "-lgcc"]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise RuntimeError(" ".join(result.stderr.split()))

        pack = partial(pack_imports, device) if isinstance(device, Gpu) else None
        module.export_library(
            path, fcompile=run_linker, workspace_dir=str(folder), fpack_imports=pack
        )

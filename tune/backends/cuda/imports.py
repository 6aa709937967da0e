"""The CUDA modules that a compiled TVM module imports.

Without a driver, TVM would store the kernels' source, and compile it by Python at each load. So
they are compiled here and put in its place, in the same way whether or not there is a driver.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from fusetune.backends.cuda.nvrtc import Compiled, compile_cuda
from fusetune.core.device import Gpu
from fusetune.system import host

_WORD = 8
# The weights are among the imports. The linker puts .lrodata last, so that gigabytes of it leave
# the code within reach of the rest.
_EMBEDDING = """
    .section .lrodata, "a"
    .globl __tvm_ffi__library_bin
    .balign 16
__tvm_ffi__library_bin:
.Limports:
    .incbin "imports.bin"
    .section .note.GNU-stack, "", %progbits
"""
_TABLE = """
    .section .data.rel.ro, "aw"
    .globl fusetune_kernel_count, fusetune_kernels
    .hidden fusetune_kernel_count, fusetune_kernels
    .balign 8
fusetune_kernel_count:
    .quad {count}
fusetune_kernels:
"""
_KERNEL = re.compile(r'extern "C" __global__ void (?:__\w+__\([^)]*\) )*(\w+)\(')


def cuda_sources(module: Any) -> list[str]:
    """Return the CUDA C of all the modules that `module` imports, however indirectly."""
    own = [module.inspect_source()] if module.kind == "cuda" else []
    return own + [source for each in module.imports for source in cuda_sources(each)]


def compile_imports(module: Any, isa: str) -> dict[str, Compiled]:
    """Compile those sources side by side."""
    sources = cuda_sources(module)
    with ThreadPoolExecutor(host.physical_cores()) as pool:
        return dict(zip(sources, pool.map(compile_cuda, sources, repeat(isa)), strict=True))


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(_WORD, "little") + data


def _kernel_table(places: Mapping[str, tuple[int, int]]) -> str:
    """Write launcher/kernels.h's table. `places` has the offset and size of each source's image."""
    kernels = {name: place for source, place in places.items() for name in _KERNEL.findall(source)}
    rows, names, owners = [], [], dict[int, int]()
    for number, (name, (offset, size)) in enumerate(sorted(kernels.items())):
        image, owner = f".Limports + {offset}", owners.setdefault(offset, number)
        rows.append(f"    .quad .Lname{number}, {image}, {size}, {owner}\n")
        names.append(f'.Lname{number}:\n    .asciz "{name}"\n')
    return "".join([_TABLE.format(count=len(kernels)), *rows, *names])


def pack_imports(gpu: Gpu, module: Any, _system: bool, _prefix: str, folder: str) -> str:
    """Serialise the imports as TVM does, replace each CUDA source, and return a file to link.

    tvm-ffi's loader reads: a length, two vectors of words that give the tree of imports, and then
    each module's kind and, except for the library itself, its bytes.
    """
    compiled = compile_imports(module, gpu.isa)
    serialised = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module)
    old, position = np.from_dlpack(serialised).data, _WORD

    def read(unit: int = 1) -> memoryview:
        """Copy nothing, since one entry holds all the weights."""
        nonlocal position
        start = position + _WORD
        position = start + unit * int.from_bytes(old[position:start], "little")
        return old[start:position]

    modules = len(read(_WORD)) // _WORD - 1
    read(_WORD)
    parts: list[bytes | memoryview] = [old[_WORD:position]]
    places: dict[str, tuple[int, int]] = {}
    for _ in range(modules):
        kind = bytes(read())
        parts.append(_sized(kind))
        if kind == b"cuda":
            # Its bytes are the code's format, the kernels' signatures, and the code.
            entry = bytes(read()).removeprefix(_sized(b"cuda"))
            source = next(each for each in compiled if entry.endswith(_sized(each.encode())))
            signatures = entry.removesuffix(_sized(source.encode()))
            image = compiled[source].image
            parts.append(_sized(_sized(b"fatbin") + signatures + _sized(image)))
            places[source] = _WORD + sum(map(len, parts)) - len(image), len(image)
        elif kind != b"_lib":
            parts += [len(whole := read()).to_bytes(_WORD, "little"), whole]
    with Path(folder, "imports.bin").open("wb") as file:
        file.writelines([sum(map(len, parts)).to_bytes(_WORD, "little"), *parts])
    Path(folder, "imports.s").write_text(_EMBEDDING + _kernel_table(places))
    return str(Path(folder, "imports.s"))

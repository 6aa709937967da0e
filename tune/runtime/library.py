"""Opens a module's code with TVM's runtime alone.

`import tvm` would also load the compiler, which takes seconds and most of a small model's memory,
and would replace `sys.excepthook`.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, BinaryIO

import tvm_ffi

from fusetune.core.errors import FusetuneError, summarize
from fusetune.system.installation import package_folder

_POOLED_ALLOCATOR = 2
_loads = itertools.count(1)


@cache
def tvm_runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(package_folder("tvm") / "lib/libtvm_runtime.so"), ctypes.RTLD_GLOBAL)


def runtime_function(name: str) -> Any:
    tvm_runtime()
    return tvm_ffi.get_global_func(name)


def open_library(file: BinaryIO) -> Any:
    """Load the very bytes that were checked, whatever has become of their path."""
    # The loader answers a path that it has seen with the library it loaded then. So each load
    # spells its number into the path, in steps that lead nowhere.
    detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
    try:
        load = runtime_function("ffi.Module.load_from_file.so")
        return load(f"/proc/self/fd/{detour}{file.fileno()}", "so")
    except RuntimeError as error:
        raise FusetuneError(f"cannot load {file.name}: {summarize(error)}") from error


def launcher_function(library: Any, name: str) -> Any:
    return library.get_function(f"fusetune_{name}", query_imports=True)


def start_machine(library: Any, *devices: tuple[int, int]) -> Any:
    """Return a virtual machine for one thread at a time.

    Each device is a DLPack kind and a number. The host is the last.
    """
    machine = library["vm_load_executable"]()
    triples = ((int(kind), index, _POOLED_ALLOCATOR) for kind, index in devices)
    machine["vm_initialization"](*itertools.chain(*triples))
    return machine


def observe_machine(machine: Any, hook: Callable[..., None]) -> None:
    """Give `hook` the name and the arguments of each of the machine's calls, before and after."""

    def observe(_function: Any, name: str, _is_before: bool, _result: Any, *args: Any) -> int:
        hook(name, *args)
        return 0

    machine["set_instrument"](observe)

"""Starts CUDA for TVM, and keeps what TVM does to a thread's current device from the caller."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm

from fusetune.core.errors import FusetuneError
from fusetune.runtime.cuda_libraries import cuda_runtime
from fusetune.system import driver

RELAXED_CAPTURE = 2
"""The mode in which a thread may allocate and load code while a stream is being captured."""

exclusive = threading.RLock()
"""Held around what concerns a whole device. That would spoil an older module's captures at load."""
_was_used = _is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = _was_used


os.register_at_fork(after_in_child=_note_fork)


def start_cuda(index: int = 0) -> Any:
    """Return a GPU as TVM's device."""
    cuda_runtime()
    return tvm.cuda(index)


def is_forked() -> bool:
    return _is_forked


def check_process() -> None:
    if _is_forked:
        raise FusetuneError(
            "CUDA does not work in a process that was forked after using it; start this one "
            "with multiprocessing's 'spawn', or load modules only after the fork"
        )


def swap_context(context: ctypes.c_void_p) -> ctypes.c_void_p:
    """Make a context the thread's, and return the one that was."""
    previous = driver.handle("cuCtxGetCurrent")
    if previous.value != context.value:
        driver.call("cuCtxSetCurrent", context)
    return previous


def is_capturing(stream: int) -> bool:
    """The default stream never is."""
    if not stream:
        return False
    status = ctypes.c_int()
    driver.call("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)


def current_device() -> int:
    index = ctypes.c_int()
    cuda_runtime().cudaGetDevice(ctypes.byref(index))
    return index.value


@contextmanager
def in_context(index: int) -> Iterator[None]:
    """Enclose calls of the driver for that GPU. Any thread's capture goes on unharmed."""
    global _was_used
    check_process()
    _was_used = True
    context, mode = swap_context(driver.primary_context(index)), ctypes.c_int(RELAXED_CAPTURE)
    driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        swap_context(context)


@contextmanager
def working_on(index: int) -> Iterator[None]:
    """Enclose anything of TVM's that allocates, frees or launches: it sets the device for good.

    One thread is inside at a time.
    """
    check_process()
    with exclusive:
        device = current_device()
        try:
            with in_context(index):
                yield
        finally:
            # A thread that had no context may be left with the runtime's memory of our device.
            if current_device() != device:
                cuda_runtime().cudaSetDevice(device)

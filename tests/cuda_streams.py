"""What a caller does around a module with CUDA's own functions: streams, copies and captures."""

import ctypes
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import tvm
import tvm_ffi

from fusetune.runtime.cuda_context import start_cuda
from fusetune.system import driver

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
is_emulated = "EMULATOR_FOLDER" in os.environ
needs_emulator = pytest.mark.skipif(not is_emulated, reason="it steers the emulator's driver")


def upload(array, index=0):
    return tvm.runtime.tensor(array, start_cuda(index))


class Stream:
    def __init__(self, index=0):
        self.device = start_cuda(index)
        self.handle = ctypes.c_void_p(self.device.create_raw_stream())

    def current(self):
        return tvm_ffi.use_raw_stream(self.device, self.handle.value)

    def call(self, module, *inputs):
        with self.current():
            return module(*inputs)

    def copy(self, target, source):
        size = ctypes.c_size_t(source.numel() * source.dtype.itemsize)
        addresses = (ctypes.c_void_p(each.data_ptr()) for each in (target, source))
        driver.call("cuMemcpyAsync", *addresses, size, self.handle)

    def follow(self, other):
        driver.call("cuEventRecord", event := driver.untimed_event(), other.handle)
        driver.call("cuStreamWaitEvent", self.handle, event, 0)

    def wait(self):
        driver.call("cuStreamSynchronize", self.handle)

    @contextmanager
    def capture(self, mode=GLOBAL):
        """As `torch.cuda.graph` does, keep only the instantiated graph."""
        graph, ready = ctypes.c_void_p(), ctypes.c_void_p()
        driver.call("cuStreamBeginCapture_v2", self.handle, mode)
        try:
            with self.current():
                yield ready
        finally:
            driver.call("cuStreamEndCapture", self.handle, ctypes.byref(graph))
        driver.call("cuGraphInstantiateWithFlags", ctypes.byref(ready), graph, ctypes.c_uint64(0))
        driver.call("cuGraphDestroy", graph)

    def replay(self, graph):
        driver.call("cuGraphLaunch", graph, self.handle)


@contextmanager
def traced():
    """Count what the emulator's driver is asked for, by this process and those that it starts."""
    counts, path = Counter(), Path("trace.txt").absolute()
    path.write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMULATOR_TRACE", str(path))
        yield counts
    counts.update(path.read_text().splitlines())

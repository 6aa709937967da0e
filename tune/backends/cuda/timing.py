"""Times a kernel on a GPU as it runs in a model: as one of many launches in a CUDA graph.

Events around a single launch would add about 3 µs to it, which is as long as many kernels take, and
would charge a schedule of two launches twice. In a model, a kernel's activations have just been
written, and its weights come from DRAM. So the launches share their activations, each has its own
copy of the weights, and the L2 cache is flushed before each replay.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import tvm
import tvm_ffi

from fusetune.backends.guarded import GUARD_BYTES, Guarded
from fusetune.core.arrays import stored_dtype
from fusetune.core.device import Gpu
from fusetune.runtime.cuda_context import RELAXED_CAPTURE, start_cuda
from fusetune.system import driver

_GRAPH_SECONDS, _MOST_LAUNCHES = 5e-4, 64
"""A graph is about this long, so that the events' own time is under 2% of it."""
_TURN_SECONDS = 0.002
_FEWEST_REPLAYS, _MOST_REPLAYS = 3, 8
_SHORTEST_SECONDS = 1e-7
"""Below what events resolve. A function may launch nothing at all."""
_FEWEST_FLUSHED_BYTES = 64 << 20
_COPY_ALIGNMENT = 256


@cache
def _flushed_memory() -> Any:
    """Filling this also takes long enough for the host to queue the graph behind it."""
    size = max(4 * driver.local_gpu().l2_bytes, _FEWEST_FLUSHED_BYTES)
    return tvm.runtime.empty([size], "uint8", start_cuda())


@cache
def _stream() -> ctypes.c_void_p:
    """The default stream cannot be captured."""
    return ctypes.c_void_p(start_cuda().create_raw_stream())


@cache
def _event(number: int) -> ctypes.c_void_p:
    return driver.handle("cuEventCreate", 0)


class CudaKernel:
    method = Gpu.timing_method

    def __init__(
        self, function: Callable[..., Any], buffers: Sequence[Guarded], constants: Sequence[int]
    ) -> None:
        """`constants` are the positions of the buffers that hold weights."""
        self._function, self._buffers, self._constants = function, buffers, constants
        self._copies = [tvm.runtime.tensor(each.raw, start_cuda()) for each in buffers]
        self._arguments = [
            _view(copy, GUARD_BYTES, each) for copy, each in zip(self._copies, buffers, strict=True)
        ]
        start_cuda().sync()

    def run(self) -> None:
        self._function(*self._arguments)
        for copy, buffer in zip(self._copies, self._buffers, strict=True):
            buffer.raw[...] = copy.numpy()

    def take_turn(self) -> list[float]:
        """The first replay warms the clocks, and says how many more there is time for."""
        launches, replay = self._graph
        (first,) = _time(replay, 1)
        replays = int(min(max(_TURN_SECONDS / first, _FEWEST_REPLAYS), _MOST_REPLAYS))
        return [seconds / launches for seconds in _time(replay, replays)]

    @cached_property
    def _graph(self) -> tuple[int, Callable[[], None]]:
        """Return the number of launches, and a function that queues them all."""
        function, once = self._function, [self._arguments]
        # The first launch of all loads the code.
        alone = min(_time(lambda: _launch(function, once), 2))
        count = int(min(max(_GRAPH_SECONDS / alone, 1), _MOST_LAUNCHES))
        # The graph holds only addresses.
        self._launches = launches = self._with_own_weights(count)
        with suppress(RuntimeError):
            graph = _capture(lambda: _launch(function, launches))
            weakref.finalize(self, driver.call, "cuGraphExecDestroy", graph).atexit = False
            return count, lambda: driver.call("cuGraphLaunch", graph, _stream())
        # Where the driver refuses a capture, a module launches singly too.
        return count, lambda: _launch(function, launches)

    def _with_own_weights(self, count: int) -> list[list[Any]]:
        """Return the arguments of each launch.

        Copies are used again only once they add up to a flush of the cache.
        """
        starts, total = {}, 0
        for position in self._constants:
            starts[position] = total
            total += -(-self._buffers[position].array.nbytes // _COPY_ALIGNMENT) * _COPY_ALIGNMENT
        copies = min(count, 1 + _flushed_memory().shape[0] // max(total, 1))
        memory = tvm.runtime.empty([copies * total], "uint8", start_cuda())
        sets = [list(self._arguments) for _ in range(copies)]
        for number, arguments in enumerate(sets):
            for position, start in starts.items():
                buffer, source = self._buffers[position], arguments[position]
                arguments[position] = target = _view(memory, number * total + start, buffer)
                addresses = (ctypes.c_void_p(each.data_ptr()) for each in (target, source))
                size = ctypes.c_size_t(buffer.array.nbytes)
                driver.call("cuMemcpyAsync", *addresses, size, _stream())
        return [sets[launch % copies] for launch in range(count)]


def _launch(function: Callable[..., Any], launches: Sequence[Sequence[Any]]) -> None:
    with tvm_ffi.use_raw_stream(start_cuda(), _stream().value):
        for arguments in launches:
            function(*arguments)


def _capture(work: Callable[[], None]) -> ctypes.c_void_p:
    graph = ctypes.c_void_p()
    driver.call("cuStreamBeginCapture_v2", _stream(), RELAXED_CAPTURE)
    try:
        work()
    finally:
        driver.call("cuStreamEndCapture", _stream(), ctypes.byref(graph))
    try:
        return driver.handle("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    finally:
        driver.call("cuGraphDestroy", graph)


def _time(work: Callable[[], None], runs: int) -> list[float]:
    """Return the seconds of each run of what `work` queues, after a flush of the L2 cache."""
    memory, stream = _flushed_memory(), _stream()
    address, size = ctypes.c_uint64(memory.data_ptr()), ctypes.c_size_t(memory.shape[0])
    pairs = [(_event(2 * run), _event(2 * run + 1)) for run in range(runs)]
    for start, stop in pairs:
        driver.call("cuMemsetD8Async", address, 0, size, stream)
        driver.call("cuEventRecord", start, stream)
        work()
        driver.call("cuEventRecord", stop, stream)
    driver.call("cuEventSynchronize", pairs[-1][1])
    times, milliseconds = [], ctypes.c_float()
    for start, stop in pairs:
        driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, stop)
        times.append(max(milliseconds.value / 1e3, _SHORTEST_SECONDS))
    return times


def _view(memory: Any, offset: int, like: Guarded) -> Any:
    """Return the part of some bytes on the GPU that starts at `offset`, in a buffer's form."""
    dtype = stored_dtype(like.array.dtype.name)
    view = memory._create_view(tvm_ffi.Shape(like.array.shape), dtype, offset)
    # Kernels refuse a tensor whose offset is kept apart from its address.
    return tvm.get_global_func("vm.builtin.ensure_zero_offset")(view)

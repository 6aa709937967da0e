"""During a capture, the emulator refuses what CUDA's documentation says that a driver does."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_streams import GLOBAL, RELAXED, THREAD_LOCAL, Stream, needs_emulator, upload
from networks import randn

from fusetune.system import driver

pytestmark = [pytest.mark.gpu, needs_emulator]


def allocate():
    driver.call("cuCtxSetCurrent", driver.primary_context(0))
    return driver.handle("cuMemAlloc_v2", ctypes.c_size_t(64))


def test_a_replay_uses_the_captured_addresses_and_a_capture_runs_nothing():
    stream, source, target = Stream(), upload(randn(8)), upload(np.ones(8, np.float32))
    with stream.capture() as graph:
        stream.copy(target, source)
    stream.wait()
    assert (target.numpy() == 1).all()
    source.copyfrom(later := randn(8, seed=1))
    stream.replay(graph)
    stream.wait()
    assert (target.numpy() == later).all()


@pytest.mark.parametrize(
    "mistake", ["wait", "allocation", "pageable", "graph", "older event", "whole context"]
)
def test_a_mistake_fails_and_spoils_the_capture(mistake):
    stream, memory, host = Stream(), upload(randn(8)), randn(8)
    with stream.capture() as graph:
        stream.copy(memory, memory)
    driver.call("cuEventRecord", event := driver.untimed_event(), stream.handle)
    addresses = ctypes.c_void_p(memory.data_ptr()), ctypes.c_void_p(host.ctypes.data)
    arguments = {
        "wait": ("cuStreamSynchronize", stream.handle),
        "allocation": ("cuMemAlloc_v2", ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(64)),
        "pageable": ("cuMemcpyAsync", *addresses, ctypes.c_size_t(32), stream.handle),
        "graph": ("cuGraphLaunch", graph, stream.handle),
        "older event": ("cuStreamWaitEvent", stream.handle, event, 0),
        "whole context": ("cuCtxRecordEvent", driver.primary_context(0), event),
    }[mistake]
    with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"), stream.capture():
        with pytest.raises(RuntimeError, match=r"CAPTURE_(UNSUPPORTED|ISOLATION)"):
            driver.call(*arguments)


def test_the_mode_says_which_threads_may_allocate():
    stream = Stream()
    with ThreadPoolExecutor(1) as other:
        with stream.capture(RELAXED):
            assert allocate().value
        with stream.capture(THREAD_LOCAL):
            assert other.submit(allocate).result().value
        with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"), stream.capture(GLOBAL):
            assert "CAPTURE_UNSUPPORTED" in str(other.submit(allocate).exception())


def test_the_default_stream_cannot_be_captured_and_an_event_keeps_to_its_gpu():
    second, first = Stream(1), Stream(0)
    with pytest.raises(RuntimeError, match="CAPTURE_UNSUPPORTED"):
        driver.call("cuStreamBeginCapture_v2", None, RELAXED)
    driver.call("cuEventRecord", event := driver.untimed_event(), first.handle)
    with pytest.raises(RuntimeError, match="INVALID_HANDLE"):
        driver.call("cuEventRecord", event, second.handle)

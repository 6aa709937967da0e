"""A block may have several shared arrays, of any types."""

import numpy as np
import pytest
import tvm
import tvm_ffi

from fusetune.backends.registry import backend_for
from fusetune.runtime.cuda_context import start_cuda
from fusetune.schedules.cuda import threads
from fusetune.schedules.template import Launch
from fusetune.system.driver import local_gpu
from fusetune.tir.statements import define, parameter

COUNT = 37


def body():
    source, target = parameter(COUNT), parameter(3 * COUNT)
    with threads.launch(Launch((1,), COUNT)) as (_, thread):
        arrays = threads.shared_arrays((COUNT, "int8"), (COUNT, "float32"), (COUNT, "int64"))
        for number, each in enumerate(arrays):
            threads.store(each, thread, source[thread] * (number + 1))
        threads.barrier()
        for number, each in enumerate(arrays):
            threads.store(target, number * COUNT + thread, each[COUNT - 1 - thread])


@pytest.mark.gpu
def test_each_array_keeps_its_own_values(tmp_path):
    x = np.random.default_rng(0).uniform(-100, 100, COUNT).astype(np.float32)
    gpu, backend = start_cuda(), backend_for(local_gpu())
    backend.link(backend.compile_function(define(body)), tmp_path / "kernel.so")
    source, target = (tvm.runtime.tensor(each, gpu) for each in (x, np.tile(x, 3)))
    tvm_ffi.load_module(tmp_path / "kernel.so")["kernel"](source, target)
    expected = [np.trunc(x), 2 * x, np.trunc(3 * x)]
    np.testing.assert_array_equal(target.numpy().reshape(3, COUNT)[:, ::-1], expected)

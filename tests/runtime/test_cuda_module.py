import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_models
import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from cuda_streams import is_emulated
from networks import Function, assert_close, build_and_check, in_float64, randn
from torch import nn

import fusetune
from fusetune.backends.cuda.toolchain import toolchain
from fusetune.runtime.cuda_context import start_cuda
from fusetune.system import driver

pytestmark = pytest.mark.gpu


def two_layers():
    network = Function(lambda a, b, x, y: b(a(x).relu()) + y, nn.Linear(24, 32), nn.Linear(32, 8))
    return network, fusetune.build(network, (torch.randn(16, 24), torch.randn(8)))


def expected(network, *arrays):
    return in_float64(network, [torch.as_tensor(each).cpu() for each in arrays])[0]


def test_arrays_on_the_gpu_stay_there_and_follow_their_streams():
    (network, module), gpu = two_layers(), start_cuda()
    assert module.device.endswith(f"sm_{gpu.compute_version.replace('.', '')}")
    inputs = [(randn(16, 24, seed=seed), randn(8, seed=seed)) for seed in range(3)]
    tensors = [[tvm.runtime.tensor(array, gpu) for array in pair] for pair in inputs]
    streams, outputs = [gpu.create_raw_stream() for _ in inputs], []
    for stream, pair in zip(streams, tensors, strict=True):
        with tvm_ffi.use_raw_stream(gpu, stream):
            outputs.append(module(*pair))
    assert all(output.device == gpu for output in outputs)
    # The calls share their scratch memory, so the last one's stream has waited for the others.
    gpu.sync(streams[-1])
    for output, pair in zip(outputs, inputs, strict=True):
        assert_close(output.numpy(), expected(network, *pair))

    with pytest.raises(fusetune.FusetuneError, match=r"is on the GPU and .* is not"):
        module(tensors[0][0], inputs[0][1])
    with pytest.raises(fusetune.FusetuneError, match=r"has shape \(8,\)"):
        module(tensors[0][1], tensors[0][1])


def test_torch_tensors_are_read_in_stream_order():
    if not torch.cuda.is_available():
        pytest.skip("torch cannot use this GPU")
    (network, module), stream = two_layers(), torch.cuda.Stream()
    x, y = torch.zeros(24, 16, device="cuda"), torch.randn(9, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x.normal_()
        doubled = 2 * module(x.T, y[1:])
    stream.synchronize()
    assert doubled.is_cuda
    assert_close(doubled.cpu().numpy(), 2 * expected(network, x.T, y[1:]))


def test_torch_captures_a_call_and_owns_its_outputs():
    if not torch.cuda.is_available():
        pytest.skip("torch cannot use this GPU")
    (network, module), graph = two_layers(), torch.cuda.CUDAGraph()
    x, y = torch.randn(16, 24, device="cuda"), torch.randn(8, device="cuda")
    before = torch.cuda.memory_allocated()
    first = module(x, y)
    assert torch.cuda.memory_allocated() > before
    assert_close(first.cpu().numpy(), expected(network, x, y))
    with torch.cuda.graph(graph):
        doubled = 2 * module(x + 1, y)
    x.normal_()
    graph.replay()
    assert_close(doubled.cpu().numpy(), 2 * expected(network, x + 1, y))


def test_a_forked_child_is_told_that_it_has_no_gpu():
    (_, module), inputs = two_layers(), (randn(16, 24), randn(8))
    module(*inputs)

    def fork():
        if (child := os.fork()) == 0:
            try:
                module(*inputs)
            finally:
                os._exit(7 if "process that was forked" in str(sys.exception()) else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    # A new thread has no pool of CPU workers, which could not be forked with the tests' short spin.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fork).result() == 7


def test_indices_are_checked_on_the_gpu_too():
    module = fusetune.build(nn.Embedding(10, 4).eval(), torch.tensor([1, 2]))
    with pytest.raises(fusetune.FusetuneError, match="must lie from"):
        module(tvm.runtime.tensor(np.array([3, 10]), start_cuda()))


def test_operators_with_no_template_are_bound_to_threads():
    def function(x, y):
        values, indices = x.topk(3)
        scattered = y.scatter(1, x.argsort(1)[:, :2], values[:, :2])
        chosen = torch.where(x > 0, x.cumsum(0), y.gather(1, indices).sum())
        return scattered, chosen, x.double().sort(0).values, x.argmax(1).float(), (x > y).float()

    module = build_and_check(Function(function), (5, 300), (5, 300), output="net.so")
    # A graph could not keep memory that a kernel takes from TVM's pool.
    assert b"TVMBackendAllocWorkspace" not in Path("net.so").read_bytes()
    assert "cuda.generic" in {kernel.template for kernel in module.kernels}


def test_fp16_keeps_what_would_overflow_in_float32():
    network = Function(lambda q, k, v: (q @ k.mT - 1e5).softmax(-1) @ v)
    inputs = tuple(torch.randn(20, 16) for _ in range(3))
    module = fusetune.build(network, inputs, precision="fp16")
    assert_close(module(*inputs).numpy(), expected(network, *inputs), 2e-2)


def test_a_module_built_with_no_driver_runs_on_a_newer_gpu(monkeypatch):
    command = [sys.executable, "-m", "fusetune", "build", "gpu_models:transformer", "-o", "old.so"]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    options = ["--target", "cuda:sm_75", "--precision", "fp16", "--json"]
    assert not json.loads(subprocess.check_output(command + options, env=environment))["verified"]
    if is_emulated:
        with monkeypatch.context() as older:
            older.setenv("EMULATOR_DRIVER", str(toolchain().release - 10))
            with pytest.raises(fusetune.FusetuneError, match=r"PTX of CUDA 13\.\d+ .* too new for"):
                fusetune.load("old.so")
    if driver.release() < toolchain().release:
        pytest.skip("the driver is older than NVRTC")
    network, (x,) = gpu_models.transformer()
    assert_close(fusetune.load("old.so")(x).numpy(), expected(network, x), 3e-3)

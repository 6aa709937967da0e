"""Seeded random schedules of the integer templates equal int64 exactly, in each instruction set."""

from dataclasses import replace

import numpy as np
import pytest
from cpu_kernels import run_on_cpu
from cuda_kernels import run_on_gpu
from integer_products import Product, extreme

from fusetune.backends.cpu.backend import CpuBackend
from fusetune.backends.registry import backend_for
from fusetune.backends.targets import resolve_device
from fusetune.core.device import GPU_ARCHITECTURES
from fusetune.schedules.cpu.templates.integer_winograd import IntegerWinograd
from fusetune.schedules.registry import templates_for
from fusetune.system import driver, host

KINDS = ["matmul", "conv", "depthwise"]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(2 * metafunc.config.getoption("shapes")))


def random_schedules(call, device, rng, count):
    for template in templates_for(call.workload, device, None):
        space = list(template.space)
        yield from ((template, space[pick]) for pick in rng.permutation(len(space))[:count])


def devices_here():
    """Give each device to schedule for, with the one to compile for.

    AVX-512's VNNI has AVX-VNNI's instructions too, under another encoding, and LLVM computes the
    products of plain NEON on any processor.
    """
    names = host.instruction_sets()
    for name in names:
        yield (device := resolve_device(f"cpu:{name}", 2)), device
    if "avx512-vnni" in names and "avx-vnni" not in names:
        yield resolve_device("cpu:avx-vnni", 2), resolve_device("cpu:avx512-vnni", 2)
    yield resolve_device("cpu:neon", 2), resolve_device("cpu", 2)


@pytest.mark.parametrize("kind", KINDS)
def test_cpu_schedules_are_exact(kind, seed, request):
    product, rng = Product(kind, seed), np.random.default_rng(seed)
    call, buffers = product.kernel()
    count = max(1, request.config.getoption("schedules") // 2)
    for device, compiled_for in devices_here():
        for template, knobs in random_schedules(call, device, rng, count):
            print(device, knobs, call.workload.key)
            output = run_on_cpu(template, knobs, call, buffers, compiled_for)
            np.testing.assert_array_equal(output.reshape(product.expected.shape), product.expected)


@pytest.mark.parametrize(("m", "channels"), [(2, 10), (3, 300), (4, 34), (4, 226)])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_winograd_is_exact_up_to_its_largest_sums(m, channels, dtype):
    rng, ends = np.random.default_rng(channels), np.iinfo(dtype)
    x = extreme(rng, (1, 9, 14, channels), ends.min, ends.max).astype(dtype)
    w = extreme(rng, (21, channels, 3, 3), -128, 127).astype(np.int8)
    x[0, :4, :4], x[0, 4:, :4], w[0], w[1] = ends.min, ends.max, -128, 127
    zero = np.array(rng.choice([ends.min, ends.max, ends.min + 77]), dtype)
    product = Product.channels_last(x, w, zero)
    call, buffers = product.kernel()
    devices = list(devices_here())
    for device, compiled_for in devices[:1] + devices[-1 - m % len(devices) :][:1]:
        template = IntegerWinograd(call.workload, device)
        knobs = rng.choice([each for each in template.space if each["m"] == m])
        output = run_on_cpu(template, knobs, call, buffers, compiled_for)
        np.testing.assert_array_equal(output.reshape(product.expected.shape), product.expected)


def test_winograd_leaves_out_a_patch_whose_sums_might_not_fit():
    x, w = np.ones((1, 8, 8, 228), np.uint8), np.ones((16, 228, 3, 3), np.int8)
    workload = Product.channels_last(x, w, np.array(0, np.uint8)).kernel()[0].workload
    assert IntegerWinograd(workload, resolve_device("cpu", 1)).space.choices["m"] == [2, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_schedules_are_exact(kind, seed, request):
    product, rng, here = Product(kind, seed), np.random.default_rng(seed), driver.local_gpu()
    call, buffers = product.kernel()
    device = GPU_ARCHITECTURES["sm_75"] if seed % 2 else here
    count = max(1, request.config.getoption("schedules") // 2)
    for template, knobs in random_schedules(call, device, rng, count):
        print(device, knobs, call.workload.key)
        output = run_on_gpu(template, knobs, buffers)
        np.testing.assert_array_equal(output.reshape(product.expected.shape), product.expected)


@pytest.mark.parametrize(
    ("isa", "small_weights", "wanted", "unwanted"),
    [
        ("avx512-vnni", False, "vpdpbusd", "vpmadd"),
        ("avx-vnni", False, "{vex}\tvpdpbusd", "zmm"),
        ("avx512", False, "vpmaddwd", "vpdp"),
        ("avx2", False, "vpmaddwd", "vpmaddubsw"),
        ("avx2", True, "vpmaddubsw", "vpdp"),
        ("neon-dotprod", False, "sdot", "smull"),
        ("neon", False, "smull", "sdot"),
    ],
)
def test_each_instruction_set_gets_its_own_product(isa, small_weights, wanted, unwanted):
    workload = Product("matmul", 0).kernel()[0].workload
    workload = replace(workload, family=replace(workload.family, small_weights=small_weights))
    device = CpuBackend.device_for(isa, 1)
    (template,) = templates_for(workload, device, None)
    knobs = min(template.space, key=lambda each: template.estimate(each).seconds)
    assembly = backend_for(device).compile_function(template.emit(knobs)).inspect_source("s")
    assert wanted in assembly and unwanted not in assembly

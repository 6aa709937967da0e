"""The formulas for vectors, against NumPy in a wider type."""

import numpy as np
import pytest
import tvm_ffi

from fusetune.backends.cpu.backend import CpuBackend
from fusetune.core.arrays import aligned, aligned_empty
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.functions import FUNCTIONS
from fusetune.system import host
from fusetune.tir.statements import define, keep, parameter, serial

EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, 3, -3, np.inf, -np.inf, np.nan, 1e-40, 1e30, -1e30, 1e-30]


def computed(name, isa, *arrays):
    size, dtype = arrays[0].size, arrays[0].dtype.name

    def body():
        *sources, target = (parameter(size, dtype) for _ in range(len(arrays) + 1))
        with serial(size // 16) as number:
            args = (keep(loops.load(each, number * 16, 16)) for each in sources)
            loops.store(target, number * 16, FUNCTIONS[name](*args), 16)

    kernel = CpuBackend(CpuBackend.device_for(isa, 1), 0).compile_function(define(body))["kernel"]
    result = aligned_empty([size], dtype)
    kernel(*map(tvm_ffi.from_dlpack, (*map(aligned, arrays), result)))
    return result


def samples(dtype, rng):
    reach = np.log(np.finfo(dtype).max)
    sizes = np.exp(rng.uniform(-1.1 * reach, reach, 4000)) * rng.choice([-1, 1], 4000)
    near = rng.standard_normal((4, 4000)) * [[0.01], [1], [30], [1e5]]
    return np.concatenate([EDGES, sizes, 1 + near[0], *near]).astype(dtype)


def assert_within_ulps(actual, exact, ulps):
    expected = exact.astype(actual.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(expected[finite]))
    assert errors.max() <= ulps
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("isa", [host.instruction_sets()[0], host.instruction_sets()[-1]])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("log", "log1p", "sin", "cos", "tan", "asin", "acos")),
        *((name, "float32") for name in ("atan", "sinh", "cosh", "asinh", "acosh", "atanh")),
        *((name, "float64") for name in ("exp", "log", "tanh", "sin")),
    ],
)
def test_a_function_is_within_4_ulp(name, dtype, isa):
    x = samples(dtype, np.random.default_rng(0))
    with np.errstate(all="ignore"):
        assert_within_ulps(computed(name, isa, x), getattr(np, name)(x.astype(np.longdouble)), 4)


@pytest.mark.parametrize(("name", "ulps"), [("power", 1), ("atan2", 4)])
def test_a_function_of_two_has_the_special_cases_of_c(name, ulps):
    rng = np.random.default_rng(0)
    x, y = (each.ravel() for each in np.meshgrid(EDGES, EDGES))
    x = np.concatenate([x, rng.standard_normal(4000) * 9]).astype("float32")
    y = np.concatenate([y, (rng.standard_normal(4000) * 9).round(1)]).astype("float32")
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype("float64"), y)
        assert_within_ulps(computed(name, host.instruction_sets()[0], x, y), exact, ulps)

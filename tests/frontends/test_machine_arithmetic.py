"""NaN, infinity and wrapping, in kernels that go through TVM's own passes."""

import numpy as np
import pytest
import torch
import tvm
from networks import TARGETS, Function
from torch.nn import functional
from tvm import relax

import fusetune
from fusetune.frontends.unscheduled import run_unscheduled

SPECIAL = [np.nan, np.inf, -np.inf, 0, 1, -2]


def pairs_of(values, dtype):
    """Return two square arrays that together hold every pair of the values."""
    return [np.array(each, dtype) for each in np.meshgrid(values, values)]


def assert_like_torch(function, example, inputs, target):
    module = fusetune.build(Function(function), example, target=target)
    for actual, expected in zip(module(*inputs), function(*inputs), strict=True):
        torch.testing.assert_close(torch.as_tensor(actual), expected, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
def test_float64_keeps_nan_and_infinity_through_extremes(target):
    def extremes(a, b):
        return (
            *(a.relu(), a.clamp(-1, 1), torch.maximum(a, b), torch.minimum(a, b), a != b),
            *(b.amax(-1), b.amin(-1), a.amax(-1), functional.max_pool1d(b, 3, 2, 1)),
            functional.max_pool2d(a, 2),
        )

    inputs = [torch.tensor(each)[None] for each in pairs_of(SPECIAL, "float64")]
    assert_like_torch(extremes, tuple(torch.randn(2, 1, 6, 6).double()), inputs, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["uint8", pytest.param("int8", marks=pytest.mark.slow)])
def test_narrow_integers_wrap(dtype, target):
    def wrapping(a, b):
        return -a, a.sign(), (a - b).float(), (~a).float(), (a * b) < 100, a // (b | 1)

    limits = np.iinfo(dtype)
    levels = np.array([limits.min, limits.max, -1, 0, 1, 100]).astype(dtype)
    inputs = tuple(map(torch.tensor, pairs_of(levels, dtype)))
    assert_like_torch(wrapping, inputs, inputs, target)


def kept_as_written(expressions, dtype):
    """Return TIR that stores each expression of `a` and `b`, in loops that cannot be lifted."""
    given = f'T.Buffer((36,), "{dtype}")'
    stores = "".join(
        f'        Y[{row}, i] = T.Cast("float32", {each})\n' for row, each in enumerate(expressions)
    )
    return tvm.script.from_source(f"""
@T.prim_func(s_tir=True)
def written(A: {given}, B: {given}, Y: T.Buffer(({len(expressions)}, 36), "float32")):
    for i in range(36):
        a: T.let = A[i]
        b: T.let = B[i]
{stores}""")


def assert_like_numpy(formulas, values, dtype, target):
    a, b = (each.ravel() for each in pairs_of(values, dtype))
    # The examples make the unscheduled reference meet these values too.
    module = fusetune.build(kept_as_written(formulas, dtype), (a, b), target=target)
    with np.errstate(all="ignore"):
        expected = [formula(a, b).astype("float32") for formula in formulas.values()]
    np.testing.assert_array_equal(module(a, b), expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_hand_written_tir_does_not_take_floats_for_real_numbers(dtype, target):
    formulas = {
        "a == a": lambda a, b: a == a,
        "a != a": lambda a, b: a != a,
        "a <= a": lambda a, b: a <= a,
        "not a < b": lambda a, b: ~(a < b),
        "a < b or a >= b": lambda a, b: (a < b) | (a >= b),
        "a - a": lambda a, b: a - a,
        "(a + b) - b": lambda a, b: (a + b) - b,
        "a / a": lambda a, b: a / a,
        "T.max(a, b)": np.maximum,
        "T.min(a, b)": np.minimum,
    }
    assert_like_numpy(formulas, SPECIAL, dtype, target)


@pytest.mark.parametrize("target", TARGETS)
def test_hand_written_tir_wraps_narrow_integers(target):
    formulas = {
        "a * b": lambda a, b: a * b,
        "a << T.uint16(3)": lambda a, b: a << np.uint16(3),
        "~a": lambda a, b: ~a,
        'T.Cast("int32", a + T.uint16(200)) < 100': lambda a, b: a + np.uint16(200) < 100,
        'T.Cast("int32", T.Cast("int8", a)) < 0': lambda a, b: a.astype("int8") < 0,
    }
    assert_like_numpy(formulas, [0, 1, 200, 32768, 65400, 65535], "uint16", target)


def calling(function, *params):
    builder = relax.BlockBuilder()
    with builder.function("main", list(params)):
        builder.emit_func_output(builder.emit(function(*params)))
    return builder.get()


def test_constants_are_folded_with_their_nans():
    table = np.float32(SPECIAL)
    x = relax.Var("x", relax.TensorType([6], "float32"))
    source = calling(lambda x: x + relax.op.nn.relu(relax.const(table)), x)
    with pytest.warns(UserWarning, match="not finite"):
        module = fusetune.build(source)
    np.testing.assert_array_equal(module(np.zeros(6, "float32")), np.maximum(table, 0))


def test_the_reference_quantises_a_nan_to_the_least_integer():
    x = relax.Var("x", relax.TensorType([6], "float32"))
    scale, zero = relax.const(1, "float32"), relax.const(0, "int8")
    run = run_unscheduled(calling(lambda x: relax.op.quantize(x, scale, zero), x))
    np.testing.assert_array_equal(run([np.float32(SPECIAL)])[0], [-128, 127, -128, 0, 1, -2])


def test_a_grid_point_that_is_not_finite_reads_inside_the_image():
    def sampled(image, grid):
        return [functional.grid_sample(image, grid, padding_mode="border", align_corners=False)] * 2

    image, grid = torch.randn(1, 2, 4, 5), torch.tensor(np.stack(pairs_of(SPECIAL, "float32"), -1))
    assert_like_torch(sampled, (image, torch.randn(1, 6, 6, 2)), (image, grid[None]), "cpu")

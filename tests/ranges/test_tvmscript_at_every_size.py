"""TIR and Relax whose own expressions clamp, round or branch on a size, against NumPy."""

import numpy as np
import pytest
import tvm
from networks import assert_close, randn
from tvm import te, tirx

import fusetune

slow = pytest.mark.slow


def computed(length, element):
    n = te.var("n", "int64")
    x = te.placeholder((n, 3), name="x")
    return te.create_prim_func([x, te.compute((length(n), 3), lambda i, j: element(x, n, i, j))])


def fraction(n):
    return (n.astype("float32") * 0.45).astype("int64")


def check(source, reference, low, high):
    module = fusetune.build(source, dim={"n": f"{low}..{high}"})
    for n in range(low, high + 1):
        x = randn(n, 3, seed=n)
        actual, expected = module(x), reference(x, n)
        assert actual.shape == expected.shape
        assert_close(actual, expected)
    return module


@pytest.mark.parametrize(
    ("length", "element", "reference", "regions"),
    [
        pytest.param(
            lambda n: tirx.min(n, 6),
            lambda x, n, i, j: x[tirx.max(n - 6, 0) + i, j] * 2,
            lambda x, n: x[-6:] * 2,
            2,
            id="the last few",
        ),
        pytest.param(
            lambda n: n,
            lambda x, n, i, j: tirx.if_then_else(n == 37, x[i, j] + 1, x[i, j] * 3),
            lambda x, n: x + 1 if n == 37 else x * 3,
            1,
            id="one odd size",
            marks=slow,
        ),
        pytest.param(
            lambda n: 7,
            lambda x, n, i, j: tirx.if_then_else(i < n, x[i, j], 0.0) + 1,
            lambda x, n: np.pad(x, [(0, 7), (0, 0)])[:7] + 1,
            2,
            id="padded or cut",
        ),
        pytest.param(
            lambda n: n,
            lambda x, n, i, j: x[i, j] - x[fraction(n), j] * 2,
            lambda x, n: x - x[int(np.float32(n) * np.float32(0.45))] * 2,
            None,
            id="a fraction",
            marks=slow,
        ),
        pytest.param(
            lambda n: n,
            lambda x, n, i, j: x[i, j] / tirx.max(n.astype("float32"), 7.5),
            lambda x, n: x / max(n, 7.5),
            1,
            id="a clamped scale",
            marks=slow,
        ),
        pytest.param(
            lambda n: (n + 4) // 5,
            lambda x, n, i, j: x[i * 5, j] * (n % 3 + 2).astype("float32"),
            lambda x, n: x[::5] * (n % 3 + 2),
            None,
            id="roundings",
            marks=slow,
        ),
    ],
)
def test_a_tensor_expression_is_right_at_every_size(length, element, reference, regions):
    module = check(computed(length, element), reference, 1, 90)
    assert regions is None or regions <= len(module.variants) <= regions + 1


RELAX = """
@I.ir_module
class Module:
    @T.prim_func(s_tir=True, private=True)
    def scaled(x: T.handle, y: T.handle):
        m = T.int64()
        X = T.match_buffer(x, (m, T.int64(3)), "float32")
        Y = T.match_buffer(y, (m, T.int64(3)), "float32")
        for i, j in T.grid(m, 3):
            with T.sblock("Y"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = X[vi, vj] * T.Select(m > 40, T.float32(2), T.float32(5))

    @R.function
    def main(x: R.Tensor(("n", 3), "float32")):
        n = T.int64()
        with R.dataflow():
            y = R.call_tir(Module.scaled, (x,), R.Tensor((n, 3), "float32"))
            z = R.exp(R.strided_slice(y, axes=[0], begin=[-4], end=[1000]))
            R.output(z)
        return z
"""


def test_relax_is_followed_through_a_slice_and_into_tir():
    source = tvm.script.from_source(RELAX)
    check(source, lambda x, n: np.exp(x[-4:] * (2 if n > 40 else 5)), 2, 60)

"""A user's loops become a program as they are written."""

import numpy as np
import pytest
import torch
import tvm
from networks import TARGETS, Function, assert_close, fused, randn
from tvm import te, tirx

import fusetune
from fusetune import FusetuneError
from fusetune.frontends.inputs import Given
from fusetune.frontends.resolve import import_model
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.passes import fuse_traced


def function(shapes, body):
    buffers = ", ".join(f'{n}: T.Buffer({shape}, "float32")' for n, shape in shapes.items())
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return tvm.script.from_source(f"@T.prim_func(s_tir=True)\ndef kernel({buffers}):\n{lines}")


DISTANCES = (
    {"B": (40, 20), "A": (30, 20), "C": (30, 40)},
    """
for j, i in T.grid(40, 30):
    C[i, j] = 0.0
    for k in range(20):
        C[i, j] += (A[i, k] - B[j, k]) * (A[i, k] - B[j, k])
""",
)


@pytest.mark.parametrize("target", TARGETS)
def test_a_nest_is_one_kernel(target):
    module, b, a = (
        fusetune.build(function(*DISTANCES), target=target),
        randn(40, 20),
        randn(30, 20, seed=1),
    )
    assert len(module.kernels) == 1
    assert_close(module(b, a), ((a[:, None].astype(float) - b) ** 2).sum(2))


def test_it_has_the_key_of_the_same_program_in_torch():
    network = Function(lambda x, y: (x[:, None] - y).square().sum(-1))
    (expected,) = fused(network, torch.randn(30, 20), torch.randn(40, 20), programs=True).calls
    (model,) = import_model(function(*DISTANCES), Given())
    assert [call.workload for call in fuse_traced(model.traced, FusionOptions()).calls] == [
        expected.workload
    ]


UPDATES = {
    "in-init": """
for i, j, k in T.grid(12, 18, 20):
    with T.sblock("C"):
        vi, vj, vk = T.axis.remap("SSR", [i, j, k])
        with T.init():
            C[vi, vj] = C[vi, vj] * 0.5
        C[vi, vj] += A[vi, vk] * B[vk, vj]
""",
    "two-nests": """
for i, j in T.grid(12, 18):
    C[i, j] *= 0.5
for i, k, j in T.grid(12, 20, 18):
    C[i, j] += A[i, k] * B[k, j]
""",
    "through-another": """
old = T.sblock_alloc_buffer((12, 18), "float32")
for i, j in T.grid(12, 18):
    old[i, j] = C[i, j] * 0.5
for i, j in T.grid(12, 18):
    C[i, j] = old[i, j]
    for k in range(20):
        C[i, j] += A[i, k] * B[k, j]
""",
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", UPDATES)
def test_a_buffer_that_is_read_first_is_an_input_and_an_output(case, target):
    source = function({"A": (12, 20), "C": (12, 18), "B": (20, 18)}, UPDATES[case])
    module = fusetune.build(source, target=target)
    assert [each.name for each in (*module.inputs, *module.outputs)] == ["A", "C", "B", "C"]
    assert module.kernels[-1].template in ("cpu.program", "cuda.gemm")
    a, c, b = (randn(*each.shape, seed=n) for n, each in enumerate(module.inputs))
    given = c.copy()
    assert_close(module(a, given, b), 0.5 * c + a.astype(float) @ b)
    assert np.array_equal(given, c)


def test_a_recurrence_in_a_buffer_makes_no_input_of_it():
    body = """
for i in range(9):
    if i > 0:
        Y[i] = Y[i - 1] + X[i]
    else:
        Y[i] = X[i]
"""
    module, x = fusetune.build(function({"X": (9,), "Y": (9,)}, body)), randn(9)
    assert_close(module(x), x.astype(float).cumsum())


@pytest.mark.parametrize("target", TARGETS)
def test_a_reducer_of_ones_own_keeps_its_order(target):
    x, k = te.placeholder((37, 300), name="x"), te.reduce_axis((0, 300))
    horner = te.comm_reducer(lambda old, new: old * -0.9 + new, lambda dtype: tirx.const(1, dtype))
    y = te.compute((37,), lambda i: horner(x[i, k], axis=k))
    module, values = fusetune.build(te.create_prim_func([x, y]), target=target), randn(37, 300)
    assert module.kernels[0].template == f"{target}.program"
    assert_close(
        module(values), np.polyval([np.ones(37), *values.T.astype(float)], np.full(37, -0.9))
    )


def test_a_read_outside_a_buffer_is_refused_in_a_nest_that_is_kept():
    shapes, body = DISTANCES
    with pytest.raises(FusetuneError, match="reads outside the buffer 'B'"):
        fusetune.build(function(shapes, body.replace("B[j, k]", "B[j + 1, k]")))


OLDER = "from tvm.script import tirx as T\n@T.prim_func{}\ndef f(A: T.Buffer((4,), 'float32')):\n"
OLDER += "    with T.{}('b'):\n        A[0] = 1.0\n"


@pytest.mark.parametrize(
    "text",
    [
        "from tvm.script import tir as T",
        "import tvm.tir",
        OLDER.format("(s_tir=True)", "block"),
        OLDER.format("", "sblock"),
    ],
)
def test_an_older_spelling_gets_advice(text, tmp_path):
    (tmp_path / "old.py").write_text(text)
    with pytest.raises(FusetuneError, match=r"older TVM.*tirx.*s_tir=True.*T\.sblock"):
        fusetune.build("old.py:f")

import numpy as np
import pytest
import torch
import tvm
from networks import TARGETS, assert_close, randn
from torch.nn import functional
from tvm import te, topi

import fusetune
from fusetune import FusetuneError
from fusetune.core.families import Matmul


def script(text):
    return tvm.script.from_source(text)


def function(parameters, body):
    buffers = ", ".join(f'{n}: T.Buffer({shape}, "float32")' for n, shape in parameters.items())
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return script(f"@T.prim_func(s_tir=True)\ndef kernel({buffers}):\n{lines}")


def check(source, reference, **options):
    module = fusetune.build(source, **options)
    inputs = [randn(*spec.shape, seed=i) for i, spec in enumerate(module.inputs)]
    assert_close(module(*inputs), reference(*(torch.tensor(x).double() for x in inputs)).numpy())
    return [kernel.template for kernel in module.kernels]


MATRICES = {"A": (12, 20), "B": (20, 18), "C": (12, 18)}
MATMULS = [
    """
for i, j, k in T.grid(12, 18, 20):
    with T.sblock("C"):
        vi, vj, vk = T.axis.remap("SSR", [i, j, k])
        with T.init():
            C[vi, vj] = 0.0
        C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
""",
    """
for i0, j, k, i1 in T.grid(3, 18, 20, 4):
    if k == 0:
        C[i0 * 4 + i1, j] = 0.0
    C[i0 * 4 + i1, j] += B[k, j] * A[i0 * 4 + i1, k]
""",
    """
for i, j in T.grid(12, 18):
    total = T.alloc_buffer((1,), "float32")
    total[0] = 0.0
    for k in range(20):
        total[0] += A[i, k] * B[k, j]
    C[i, j] = total[0]
""",
]
CONVOLUTION = (
    {"X": (2, 9, 9, 4), "W": (3, 3, 4, 8), "Y": (2, 5, 5, 8)},
    """
for n, h, w, f in T.grid(2, 5, 5, 8):
    Y[n, h, w, f] = 0.0
    for r, s, c in T.grid(3, 3, 4):
        Y[n, h, w, f] += W[r, s, c, f] * T.if_then_else(
            1 <= h * 2 + r and h * 2 + r < 10 and 1 <= w * 2 + s and w * 2 + s < 10,
            X[n, h * 2 + r - 1, w * 2 + s - 1, c], 0.0)
    Y[n, h, w, f] = T.max(Y[n, h, w, f], 0.0)
""",
)


def convolution(x, w):
    y = functional.conv2d(x.movedim(-1, 1), w.permute(3, 2, 0, 1), stride=2, padding=1)
    return y.relu().movedim(1, -1)


@pytest.mark.parametrize("body", MATMULS)
def test_a_matmul_gets_the_tiled_template_however_it_is_written(body, monkeypatch):
    monkeypatch.setattr(Matmul, "template_gain", lambda *_: 2)
    assert check(function(MATRICES, body), torch.matmul) == ["cpu.matmul"]


def test_a_padded_convolution_with_an_activation_is_one_tiled_kernel():
    assert check(function(*CONVOLUTION), convolution) == ["cpu.conv"]


@pytest.mark.gpu
def test_hand_written_functions_are_tiled_on_a_gpu_too():
    templates = check(function(MATRICES, MATMULS[0]), torch.matmul)
    templates += check(function(*CONVOLUTION), convolution)
    assert not any("generic" in name for name in templates)


@pytest.mark.parametrize(
    "body",
    [
        "Y[0] = X[0]\nfor i in range(1, 9):\n    Y[i] = Y[i - 1] + X[i]",
        'S = T.alloc_buffer((1,), "float32")\nS[0] = 0.0\n'
        "for i in range(9):\n    S[0] += X[i]\n    Y[i] = S[0]",
    ],
)
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_iterations_that_depend_on_one_another_keep_their_order(body, target):
    check(function({"Y": (9,), "X": (9,)}, body), lambda x: x.cumsum(0), target=target)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in range(9):\n    Y[i] = X[i + 1]", "reads outside the buffer 'X'"),
        ('for i in T.thread_binding(9, "threadIdx.x"):\n    Y[i] = X[i]', "plain loops"),
        ("T.evaluate(0)", "has no output"),
    ],
)
def test_a_function_that_cannot_be_a_module_is_refused(body, message):
    with pytest.raises(FusetuneError, match=message):
        fusetune.build(function({"X": (9,), "Y": (9,)}, body))


def test_relax_and_tir_mix_at_several_sizes_and_indices_are_checked():
    source = script("""
@I.ir_module
class Module:
    @T.prim_func(s_tir=True, private=True)
    def row_peaks(x: T.handle, y: T.handle):
        n = T.int64()
        X = T.match_buffer(x, (n, T.int64(6)), "float32")
        Y = T.match_buffer(y, (n,), "float32")
        for i, k in T.grid(n, 6):
            with T.sblock("Y"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Y[vi] = T.min_value("float32")
                Y[vi] = T.max(Y[vi], T.tanh(X[vi, vk]))

    @R.function
    def main(table: R.Tensor((5, 6), "float32"), ids: R.Tensor(("n",), "int64")):
        n = T.int64()
        with R.dataflow():
            rows = R.nn.relu(R.take(table, ids, axis=0))
            peaks = R.call_tir(Module.row_peaks, (rows,), R.Tensor((n,), "float32"))
            R.output(peaks)
        return peaks
""")
    module, table = fusetune.build(source, dim="n=2,3"), randn(5, 6)
    for ids in ([4, 0], [1, 1, 3]):
        assert_close(module(table, np.array(ids)), np.tanh(table[ids].clip(0)).max(1))
    with pytest.raises(FusetuneError, match="must lie from 0 to 4"):
        module(table, np.array([5, 0]))


@pytest.mark.parametrize("name", ["main", "function"])
def test_a_function_may_have_any_name_and_so_may_its_parameters(name):
    a, b = te.placeholder((4,)), te.placeholder((4,))
    results = te.compute((4,), lambda i: a[i] - b[i]), te.compute((2,), lambda i: a[i] * b[i])
    module = fusetune.build(te.create_prim_func([a, b, *results]).with_attr("global_symbol", name))
    x, y = randn(4), randn(4, seed=1)
    outputs = module.run({"placeholder": x, "placeholder_1": y})
    assert_close(outputs["compute"], x - y)
    assert_close(outputs["compute_1"], (x * y)[:2])


@pytest.mark.parametrize("target", TARGETS)
def test_tensor_expressions_may_count_in_32_bits(target):
    x = te.placeholder((1, 3, 8, 8), "float32", "x")
    results = topi.argmax(x, 2, select_last_index=True), topi.nn.adaptive_pool(x, (3, 3), "avg")
    module = fusetune.build(te.create_prim_func([x, *results]), target=target)
    levels = randn(1, 3, 8, 8).round()
    places, means = module(levels)
    np.testing.assert_array_equal(places, 7 - levels[:, :, ::-1].argmax(2))
    assert_close(means, functional.adaptive_avg_pool2d(torch.tensor(levels), 3).numpy())


@pytest.mark.parametrize(
    ("decorator", "message"),
    [
        ("T.prim_func(s_tir=True)", r"model\.py:6:\d+: Undefined variable: C"),
        ("T.prim_func", r"model\.py:\d+:\d+: .*not well-formed.* does not support statement"),
    ],
)
def test_an_error_in_a_script_keeps_its_line_and_its_cause(decorator, message, tmp_path):
    (tmp_path / "model.py").write_text(f"""from tvm.script import tirx as T

@{decorator}
def kernel(A: T.Buffer((1,), "float32"), B: T.Buffer((1,), "float32")):
    with T.sblock("B"):
        B[0] = {"C" if "s_tir" in decorator else "A"}[0]
""")
    with pytest.raises(FusetuneError, match=message):
        fusetune.build("model.py:kernel")


@pytest.mark.parametrize(
    ("body", "advice"), [("B[v] = A[v] ** 2", "T.pow"), ("x = A[v]; B[v] = x * x", "T.let")]
)
def test_python_that_a_script_cannot_have_gets_advice(body, advice, tmp_path):
    (tmp_path / "model.py").write_text(f"""from tvm.script import tirx as T

@T.prim_func(s_tir=True)
def kernel(A: T.Buffer((1,), "float32"), B: T.Buffer((1,), "float32")):
    for i in range(1):
        with T.sblock("B"):
            v = T.axis.remap("S", [i])
            {body}
""")
    with pytest.raises(FusetuneError, match=advice):
        fusetune.build("model.py:kernel")


def indexing(body):
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    shapes = 'X: T.Buffer((9, 5), "float32"), I: T.Buffer((9,), "int32")'
    return script(f"@T.prim_func(s_tir=True)\ndef f({shapes}, Y: T.Buffer((9, 5))):\n{lines}")


def scattered(x, at):
    total = np.zeros(x.shape)
    np.add.at(total, at, x)
    return total


EACH = "for i, j in T.grid(9, 5):\n    "
CLEARED = f"{EACH}Y[i, j] = 0.0\n{EACH}"
BLOCK = f'{EACH}with T.sblock("Y"):\n        a, b = T.axis.remap("SS", [i, j])\n        '
INDEXING = [
    (f"{EACH}Y[i, j] = X[I[i], j]", lambda x, at: x[at]),
    (f"{EACH}Y[i, j] = X[8 - I[I[i]], j]", lambda x, at: x[8 - at[at]]),
    (f"{EACH}at = I[i]\n    Y[i, j] = X[at, j]", lambda x, at: x[at]),
    (f"{BLOCK}at: T.let = I[a]\n        Y[a, b] = X[at, b]", lambda x, at: x[at]),
    (f"{CLEARED}for k in range(9):\n        Y[i, j] += X[I[k], j]", lambda x, at: x[at].sum(0)),
    (f"{CLEARED}Y[I[i], j] += X[i, j]", scattered),
    (f"{CLEARED}at = I[i]\n    Y[at, j] += X[i, j]", scattered),
    (f"{CLEARED}at: T.let = I[i]\n    Y[at, j] += X[i, j]", scattered),
]


@pytest.mark.parametrize(("body", "reference"), INDEXING)
def test_an_index_from_memory_that_leaves_its_buffer_is_an_error(body, reference):
    module, x = fusetune.build(indexing(body), target="cpu"), randn(9, 5)
    at = np.random.default_rng(0).integers(0, 9, 9, np.int32)
    assert_close(module(x, at), np.broadcast_to(reference(x.astype(float), at), x.shape))
    for at[4] in (9, -1, 2**30):
        with pytest.raises(FusetuneError, match="must lie from 0 to 8"):
            module(x, at)


def test_an_index_that_the_function_passes_over_or_clamps_is_no_error():
    skipping = f"{EACH}Y[i, j] = T.if_then_else(I[i] >= 0, X[I[i], j], T.float32(0))"
    clamping = f"{EACH}Y[i, j] = X[T.max(T.min(I[i], 8), 0), j]"
    skips, clamps = (fusetune.build(indexing(each), target="cpu") for each in (skipping, clamping))
    x, at = randn(9, 5), np.arange(-3, 6, dtype=np.int32)
    assert_close(skips(x, at), x[at] * (at >= 0)[:, None])
    assert_close(clamps(x, at * 3), x[(at * 3).clip(0, 8)])
    with pytest.raises(FusetuneError, match="the indices into 'X'"):
        skips(x, at * 3)

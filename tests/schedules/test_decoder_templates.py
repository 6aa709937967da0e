"""Seeded random schedules of packed matmuls and of cached attention, against float64."""

import random
from math import prod

import numpy as np
import pytest
import torch
from cpu_kernels import arguments_after_run
from cuda_kernels import arguments_after_launch
from networks import TARGETS, assert_close
from torch.nn import functional as f

from fusetune.backends.targets import resolve_device
from fusetune.core.arrays import as_stored, bfloat16
from fusetune.core.families import CachedAttention, PackedMatmul, SourceAttention
from fusetune.core.matrix import Matrix, Rounded
from fusetune.core.operand import Operand
from fusetune.core.precision import BRAIN_FLOAT, FULL, HALF
from fusetune.core.view import View
from fusetune.core.words import FORMS
from fusetune.core.workload import Step, Workload
from fusetune.measure.compare import kernel_tolerance
from fusetune.schedules.registry import templates_for
from fusetune.system import driver, host


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("shapes")))


def operand(shape, dtype="float32", order=None, constant=False):
    return Operand(dtype, prod(shape), View.dense(shape, order), constant)


def runs(workload, inputs, target, rng, count):
    """Give the arguments after each of some schedules of each template."""
    for _ in range(count):
        if target == "cuda":
            device = driver.local_gpu()
        else:
            # LLVM computes the vectors and the products of plain NEON on any processor.
            isa = rng.choice([*host.instruction_sets(), "neon"])
            device = resolve_device(f"cpu:{isa}", rng.choice([1, 2, 4]))
        for template in templates_for(workload, device, None):
            knobs = rng.choice(list(template.space))
            print(device, template.name, knobs, workload.key)
            if target == "cuda":
                yield arguments_after_launch(template, knobs, inputs)
            else:
                here = device if isa != "neon" else resolve_device("cpu", 2)
                yield arguments_after_run(template, knobs, inputs, here)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS)
def test_packed_matmuls(form, seed, target, request):
    rng = random.Random(f"{form} {seed}")
    rows, columns = rng.choice([[1, 3], [2, 11, 29, 70]][seed % 2]), rng.choice([6, 48, 70, 138])
    depth, norm = rng.choice([7, 64, 200, 900]), rng.choice([None, "rms_norm", "layer_norm"])
    x, gain, shift = torch.randn(rows, depth), *torch.randn(2, depth)
    matrix = Matrix.of(Rounded("", torch.randn(columns, depth).numpy(), FORMS[form]))
    weights, wide = {None: [], "rms_norm": [gain], "layer_norm": [gain, shift]}[norm], x.double()
    if norm:
        wide = getattr(f, norm)(wide, [depth], *(each.double() for each in weights), eps=1e-5)
    expected, is_gated = wide.numpy() @ matrix.values(), rng.random() < 0.5
    steps = ["even y", "odd y", "multiply t0 t1"] * is_gated
    expected = expected[:, ::2] * expected[:, 1::2] if is_gated else expected
    order = rng.choice([None, [1, 0]])
    workload = Workload(
        PackedMatmul(form, -columns % 16, norm, norm and 1e-5, is_gated or None),
        (
            operand(x.shape, order=order),
            operand(matrix.panels_shape, constant=True),
            *(operand([depth], constant=True) for _ in weights),
        ),
        (operand(expected.shape),),
        epilogue=tuple(map(Step.parse, steps)),
        precision=HALF if target == "cuda" and rng.random() < 0.4 else FULL,
    )
    inputs = [(x.T if order else x).numpy(), matrix.panels(), *(each.numpy() for each in weights)]
    count = max(1, request.config.getoption("schedules") // 2)
    for arguments in runs(workload, inputs, target, rng, count):
        assert_close(
            arguments[len(inputs)].reshape(expected.shape), expected, kernel_tolerance(workload)
        )


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_no_sum_of_integers_overflows_and_nan_stays(form):
    """Rows and columns of one sign and size give the greatest sums."""
    x = np.repeat(np.float32([[3e20], [-1e-20], [0], [1]]), 3000, 1)
    x[3, 1234] = np.nan
    matrix = Matrix.of(Rounded("", np.repeat(np.float32([[1], [-2]]), 3000, 1), FORMS[form]))
    operands = operand(x.shape), operand(matrix.panels_shape, constant=True)
    workload = Workload(PackedMatmul(form, 14), operands, (operand([4, 2]),))
    for arguments in runs(workload, [x, matrix.panels()], "cpu", random.Random(form), 1):
        np.testing.assert_allclose(
            arguments[2].reshape(4, 2), x.astype(float) @ matrix.values(), 2e-4
        )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tokens", [1, 21])
def test_cached_attention(tokens, seed, target, request):
    """What the cache holds beyond its filled part is NaN, as after an earlier run it may be."""
    rng = random.Random(f"{tokens} {seed}")
    shared, group, capacity = rng.choice([1, 3]), rng.choice([1, 2, 7]), 150
    depth, features = rng.choice([(6, 6), (64, 64), (24, 80), (128, 128)])
    shapes = (shared * group, tokens, depth), (shared, tokens, depth), (shared, tokens, features)
    q, k, v = map(torch.randn, shapes)
    caches = [torch.randn(shared, capacity, width) for width in (depth, features)]
    operands = [operand(each, order=[1, 0, 2]) for each in shapes]
    workload = Workload(
        CachedAttention(0.3, window := rng.choice([None, 1, 37])),
        (*operands, *(operand(each.shape) for each in caches), operand([], "int64")),
        (operand([shared * group, tokens, features]),),
        precision=HALF if target == "cuda" and seed % 2 else FULL,
    )
    starts = [0, rng.randrange(capacity - tokens), capacity - tokens, capacity - tokens + 1]
    for start in starts[seed % 2 :: 2]:
        before, end = [each.clone() for each in caches], start + tokens
        for cache in before:
            cache[:, start:] = torch.nan
        after = [each.clone() for each in before]
        for cache, new in zip(after, (k, v), strict=True) if end <= capacity else ():
            cache[:, start:end] = new
        inputs = [
            *(each.transpose(0, 1).numpy() for each in (q, k, v)),
            *(c.numpy() for c in before),
        ]
        count = max(1, request.config.getoption("schedules") // 2)
        for arguments in runs(workload, [*inputs, np.array(start)], target, rng, count):
            for actual, wanted in zip(arguments[3:5], after, strict=True):
                np.testing.assert_array_equal(actual, wanted.ravel())
            if end <= capacity:
                seen = torch.ones(tokens, end).tril(start).triu(start + 1 - (window or end)).bool()
                tensors = (each.double() for each in (q, *(each[:, :end] for each in after)))
                expected = f.scaled_dot_product_attention(
                    *tensors, seen, scale=0.3, enable_gqa=True
                )
                tolerance = 2e-5 if workload.precision == FULL else kernel_tolerance(workload)
                assert_close(arguments[6], expected.numpy().ravel(), tolerance)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("apart", [None, True])
@pytest.mark.parametrize("kind", [CachedAttention, SourceAttention])
def test_attention_with_biases_sinks_sources_and_places(kind, apart, seed, target, request):
    """The conversations' caches are stretches of one, which begin `gap` rows apart."""
    rng, appends = random.Random(f"{kind.name} {apart} {seed}"), kind.appends
    shared, group, tokens, gap = rng.choice([1, 3]), rng.choice([1, 2]), rng.choice([2, 5]), 64
    width, heads = rng.choice([6, 64]), shared * group
    q, k, v = (torch.randn(count, tokens, width).double() for count in (heads, shared, shared))
    caches = torch.randn(2, shared, tokens * gap, width).double()
    bias, sinks = torch.randn(heads, tokens * gap), torch.randn(heads)
    starts = [rng.randint(1, gap - tokens) for _ in range(tokens)]
    family = kind(
        0.3, rng.choice([None, 9]) if appends else None, None, apart, appends or None, True
    )
    given = {"q": q, "k": k, "v": v, "keys": caches[0], "values": caches[1]}
    given = {n: x.float().numpy() for n, x in (given | {"bias": bias, "sinks": sinks}).items()}
    given |= {"start": np.array(starts if apart else starts[0])}
    given |= {"places": np.arange(tokens) * gap * width}
    expected = torch.empty_like(q)
    for token in range(tokens):
        first, count = (token * gap, starts[token]) if apart else (0, starts[0])
        if appends:
            end = first + count + (1 if apart else token + 1)
            caches[:, :, end - 1] = torch.stack([k, v])[:, :, token]
            seen = caches[:, :, max(first, end - (family.window or end)) : end]
        else:
            seen = caches.flatten(1, 2)[:, first : first + shared * count]
        keys, values = seen.reshape(2, shared, -1, width).repeat_interleave(group, 1)
        scores = 0.3 * (keys @ q[:, token, :, None])[..., 0]
        scores += bias[:, : scores.shape[1]].flip(1) * appends
        weights = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, None, :-1]
        expected[:, token] = (weights @ values)[:, 0]
    inputs = [given[name] for name in family.roles]
    operands = tuple(operand(each.shape, each.dtype.name) for each in inputs)
    workload = Workload(family, operands, (operand(q.shape),))
    assert_close(family.reference()(*inputs), expected.numpy(), 2e-5)
    count = max(1, request.config.getoption("schedules") // 2)
    for arguments in runs(workload, inputs, target, rng, count):
        assert_close(arguments[len(inputs)], expected.numpy().ravel(), 2e-5)
        for position, after in zip(family.caches, caches, strict=True):
            np.testing.assert_array_equal(arguments[position], after.float().ravel())


@pytest.mark.skipif(not resolve_device("cpu", 1).has_bfloat16, reason="it needs avx512_bf16")
@pytest.mark.parametrize("tokens", [1, 21])
def test_a_cache_in_bfloat16(tokens, seed):
    rng, device = random.Random(f"{tokens} {seed}"), resolve_device("cpu", 2)
    start, width = rng.randrange(130), rng.choice([6, 64])
    q, k, v = (torch.randn(heads, tokens, width) for heads in (4, 2, 2))
    caches = torch.randn(2, 2, 150, width).bfloat16().float()
    caches[:, :, start:] = torch.nan
    stored = [as_stored(each.numpy().astype(bfloat16())) for each in caches]
    caches[:, :, start : start + tokens] = torch.stack([k, v]).bfloat16()
    new, old = (operand(x.shape) for x in (q, k, v)), [operand(stored[0].shape, "bfloat16")] * 2
    operands = *new, *old, operand([], "int64")
    workload = Workload(CachedAttention(0.3), operands, (operand(q.shape),), precision=BRAIN_FLOAT)
    seen = torch.ones(tokens, start + tokens).tril(start).bool()
    expected = f.scaled_dot_product_attention(
        q, *caches[:, :, : start + tokens], seen, scale=0.3, enable_gqa=True
    )
    for template in templates_for(workload, device, None):
        inputs = [q.numpy(), k.numpy(), v.numpy(), *stored, np.array(start)]
        arguments = arguments_after_run(template, rng.choice(list(template.space)), inputs, device)
        assert_close(
            arguments[6], expected.numpy().ravel(), 1e-2 if "bf16" in template.name else 2e-5
        )
        np.testing.assert_array_equal(arguments[3].view(bfloat16()).astype("f"), caches[0].ravel())


@pytest.mark.parametrize("isa", host.instruction_sets())
def test_every_float16_is_widened_exactly(isa):
    halves, device = (
        np.arange(2**16, dtype=np.uint16).view(np.float16),
        resolve_device(f"cpu:{isa}", 1),
    )
    matrix = Matrix.of(Rounded("", halves[:, None], FORMS["fp16"]))
    operands = operand([1, 1]), operand(matrix.panels_shape, constant=True)
    workload = Workload(PackedMatmul("fp16", 0), operands, (operand([1, 2**16]),))
    (template,) = templates_for(workload, device, None)
    knobs, inputs = next(iter(template.space)), [np.ones(1, np.float32), matrix.panels()]
    np.testing.assert_array_equal(arguments_after_run(template, knobs, inputs, device)[2], halves)

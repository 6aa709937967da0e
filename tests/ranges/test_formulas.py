"""A range is imported once, with formulas: what that keeps of fusion, and what it can build."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from networks import TARGETS, Function, assert_close, randn
from torch import nn
from torch.nn import functional as f
from tvm import te

import fusetune
from fusetune import FusetuneError
from fusetune.core.families import Matmul
from fusetune.core.region import Region, Split, Unproved
from fusetune.core.size import Range
from fusetune.frontends.algebra import graph
from fusetune.fusion import passes
from fusetune.operators.shapes import broadcast_shapes, kept_by_slice
from fusetune.tir.sizes import deciding


def check(network, shape, target="cpu", **ranges):
    """Compare with torch along the diagonal of the ranges, and return the module."""
    dim = {name: f"{sizes[0]}..{sizes[-1]}" for name, sizes in ranges.items()}
    spelled = ",".join(map(str, shape))
    module = fusetune.build(network, input=f"inputs_0={spelled}", dim=dim, target=target)
    for step in range(max(map(len, ranges.values()))):
        x = torch.randn([ranges[n][step % len(ranges[n])] if n in ranges else n for n in shape])
        assert_close(module(x.numpy()), network(x).detach().numpy(), 1e-4)
    return module


def test_a_range_is_imported_and_fused_once():
    network = Function(lambda conv, x: f.max_pool2d(conv(x), 2).mean((2, 3)), nn.Conv2d(3, 4, 3, 2))
    with (
        mock.patch.object(graph, "_traced", wraps=graph._traced) as imports,
        mock.patch.object(passes, "fuse", wraps=passes.fuse) as fusions,
    ):
        check(network, ("b", 3, "h", "w"), b=range(1, 5), h=range(9, 40), w=range(12, 33))
    assert (imports.call_count, fusions.call_count) == (1, 1)


def test_a_mask_that_is_made_from_the_length_is_still_known_to_be_causal():
    def attend(x):
        mask = torch.full([x.shape[1]] * 2, -torch.inf).triu(1)
        return (x @ x.mT / 3 + mask).softmax(-1) @ x

    with mock.patch.object(passes, "update_state", wraps=passes.update_state) as last_pass:
        check(Function(attend), ("b", "n", 8), b=range(1, 4), n=range(1, 30))
    (call,) = last_pass.call_args.args[0].calls
    assert call.workload.family.causal == 0 and len(call.inputs) == 3


def test_a_table_of_the_positions_is_computed_at_build_time():
    def waves(x):
        angles = torch.arange(x.shape[0])[:, None] * 0.3 ** torch.arange(4)
        return x + torch.cat([angles.sin(), angles.cos()], 1)

    assert len(check(Function(waves), ("n", 8), n=range(1, 40)).kernels) == 1


def test_positions_past_the_end_of_their_table_are_refused():
    network = Function(lambda rows, x: x + rows(torch.arange(x.shape[0])), nn.Embedding(30, 4))
    with pytest.raises(FusetuneError, match="index 30 at n=31 is outside an axis of size 30"):
        fusetune.build(network, input="inputs_0=n,4", dim="n=1..40")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: f.adaptive_avg_pool2d(x, (3, 5)) + f.adaptive_max_pool1d(x[0], 5)[:, :3],
        lambda x: f.avg_pool2d(x, x.shape[2:]) + f.adaptive_max_pool2d(x, 1),
        lambda x: f.interpolate(x, scale_factor=0.45, mode="bilinear"),
        lambda x: x.roll(3, -1).sort().values,
    ],
    ids=["adaptive pools", "global pools", "a resize", "a roll and a sort"],
)
def test_windows_that_follow_the_sizes_are_one_region(forward, target):
    module = check(Function(forward), (1, 2, "h", "w"), target, h=range(6, 26), w=range(7, 42))
    assert len(module.variants) == 1


@pytest.mark.parametrize("antialias", [False, True])
def test_a_cubic_resize_to_a_fixed_size(antialias):
    resize = Function(lambda x: f.interpolate(x, (9, 4), mode="bicubic", antialias=antialias))
    check(resize, (1, 2, "h", 6), h=range(10, 40))


def test_relay_is_cut_where_a_slice_passes_the_end():
    Path("net.relay").write_text("""
        def @main(%x: Tensor[(?, 3), float32]) {
            tanh(strided_slice(%x, begin=[-7, 0], end=[37, 3], strides=[2, 1]))
        }
    """)
    module = fusetune.build("net.relay", input="x=n,3", dim="n=1..40")
    for n in range(1, 41):
        assert_close(module(x := randn(n, 3, seed=n)), np.tanh(x[-7:37:2]))


def test_loops_over_a_range_get_the_templates(monkeypatch):
    monkeypatch.setattr(Matmul, "template_gain", lambda *_: 2)
    n, k, tap = te.var("n"), te.reduce_axis((0, 6)), te.reduce_axis((0, 3))
    x, w = te.placeholder((n, 6), name="x"), te.placeholder((6, 3, 5), name="w")
    y = te.compute((n - 2, 5), lambda i, j: te.sum(x[i + tap, k] * w[k, tap, j], [k, tap]))
    r = te.reduce_axis((0, n - 2))
    z = te.compute((5, 5), lambda i, j: te.sum(y[r, i] * y[n - 3 - r, j], r), name="z")
    module = fusetune.build(te.create_prim_func([x, w, z]), dim="n=4..40")
    assert {"cpu.conv", "cpu.matmul"} <= {each.template for each in module.kernels}
    for rows in (4, 17, 40):
        a, b = randn(rows, 6), randn(6, 3, 5)
        c = sum(a[t : rows - 2 + t].astype(float) @ b[:, t] for t in range(3))
        assert_close(module(a, b), c.T @ c[::-1])


def regions(compute, box):
    """Give each region into which `compute` cuts the box, with what it returns there."""
    try:
        with deciding(region := Region(box)):
            result = compute(region.sizes["n"])
    except Split as split:
        for part in split.boxes:
            yield from regions(compute, part)
    else:
        yield region, result


def test_a_slice_keeps_what_pythons_does_at_every_length():
    rng, bounds = np.random.default_rng(0), [None, 0, 1, 5, 17, -1, -4, -19]
    for _ in range(60):
        start, stop = rng.choice(bounds, 2)
        part = start, stop, int(rng.choice([1, 2, 3, -1, -2]))
        for region, kept in regions(lambda n, p=part: kept_by_slice(n, *p), (Range("n", 1, 30),)):
            for n in region.box[0].sizes:
                first, count = (x if isinstance(x, int) else x.at({"n": n}) for x in kept)
                assert range(first, first + count * part[2], part[2]) == range(n)[slice(*part)]


def test_two_spellings_of_one_length_broadcast_and_two_lengths_do_not():
    with deciding(region := Region((Range("n", 1, 50), Range("m", 1, 50)))):
        n, m = region.sizes.values()
        (half,) = broadcast_shapes([n - n // 2], [(n + 1) // 2], [1])
        assert [half.at({"n": each}) for each in (6, 7)] == [3, 4]
        with pytest.raises(ValueError, match="do not broadcast"):
            broadcast_shapes([n], [m])
        with pytest.raises(Unproved, match="needs the number n to be fixed"):
            range(n)

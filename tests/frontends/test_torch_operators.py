"""The operators of ordinary models. Each group is one model, which saves builds."""

import math

import pytest
import torch
from networks import TARGETS, Function, needs
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import fusetune
from fusetune import FusetuneError

on_each_target = pytest.mark.parametrize("target", TARGETS)


def check(function, draw, *weights, target="cpu", also=(), rtol=1e-4, atol=1e-5):
    """Build on one draw of the inputs. Compare with eager torch on another, and on `also`."""
    torch.manual_seed(0)
    network = Function(function, *weights)
    module = fusetune.build(network, tuple(draw()), target=target, threads=1)
    for inputs in (draw(), *also):
        outputs = module.run({s.name: x for s, x in zip(module.inputs, inputs, strict=True)})
        with torch.no_grad():
            expected = pytree.tree_leaves(network(*inputs))
        actual = [each.cpu() for each in outputs.values()]
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    return module


def normal(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


@on_each_target
def test_windows_and_strides(target):
    def windows(x):
        how = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}
        return (
            x.unfold(2, 4, 3).unfold(3, 2, 2),
            F.unfold(x, **how),
            F.fold(F.unfold(x, **how) + 1, x.shape[2:], **how),
            x.as_strided((3, 4), (5, 2), 7),
            x[:, 1:].as_strided((2, 3), (1, 2)),
            x.as_strided_scatter(x[0, 0, :2, :3], (2, 3), (9, 2), 1),
        )

    check(windows, normal((2, 3, 7, 6)), target=target)


def test_a_view_that_needs_the_strides_kept_by_an_in_place_operator():
    def filled(x):
        turned = x.transpose(1, 2) * 2
        turned.masked_fill_(turned > 1, 0.0)
        flat = turned.transpose(1, 2).view(2, -1)
        flat[:, 3] = 7
        return flat, turned

    check(filled, normal((2, 3, 5)))


@on_each_target
def test_spectra(target):
    def spectra(window, x):
        spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
        shaped = spectrum * torch.sigmoid(spectrum.real)
        return (
            spectrum.abs() ** 2,
            torch.istft(shaped, 16, 4, window=window, length=60),
            torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * (1 + 2j), s=(3, 63)),
            torch.view_as_real(torch.fft.ifft(x, 10, dim=0).resolve_conj()),
        )

    check(spectra, normal((2, 64)), torch.hann_window(16), target=target)


def test_complex_arithmetic():
    def arithmetic(turn, x, y):
        z, w = torch.view_as_complex(x), torch.polar(y.abs(), y)
        results = (
            z * turn.conj() - 2j * w + y,
            z / w + 1 / z,
            (1j * y).exp() + z.log() + z.sqrt() + z**2 + z.sgn(),
            torch.cat([z, w, y]).T @ torch.cat([w, z, z]),
            torch.where(y > 0, z, 1j)[[2, 0]].mean(0),
            F.pad(torch.complex(y, z.conj().imag), (1, 2)),
        )
        return [*map(torch.view_as_real, results), z.angle(), (z * 1e30).abs(), z.norm(), z == w]

    check(arithmetic, normal((3, 4, 2), (3, 4)), torch.randn(4, dtype=torch.complex64))


def test_a_complex_output_is_told_to_become_pairs():
    with pytest.raises(FusetuneError, match=r"is complex.*view_as_real"):
        fusetune.build(Function(torch.fft.rfft), torch.randn(8))


@on_each_target
def test_embedding_bags_in_all_their_forms(target):
    def bags(table, ids, offsets, weights):
        closed = F.pad(offsets, (0, 1), value=12)
        return (
            *(F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("sum", "mean", "max")),
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
            F.embedding_bag(ids, table, closed, padding_idx=1, include_last_offset=True),
            F.embedding_bag(ids.view(4, 3), table, mode="max", padding_idx=-1),
            F.embedding_bag(
                ids.view(4, 3), table, mode="sum", per_sample_weights=weights.view(4, 3)
            ),
        )

    def draw(offsets=(0, 2, 2, 7, 12)):
        return torch.randint(3, (12,)), torch.tensor(offsets), torch.randn(12)

    module = check(bags, draw, torch.randn(3, 6), target=target, also=[draw((0, 0, 1, 2, 3))])
    for wrong in ((1, 2, 3, 4, 5), (0, 5, 4, 6, 7), (0, 1, 2, 3, 13)):
        with pytest.raises(FusetuneError, match="offsets"):
            module(*draw(wrong))


def masked(share=0.5):
    return torch.randn(3, 5, 4), torch.rand(3, 5) < share


@on_each_target
def test_writes_through_a_mask(target):
    def writes(row, matrix, x, mask):
        a, b, c, d, e = (x.clone() for _ in range(5))
        a[mask] = row
        b[mask] += row
        c[mask] = torch.relu(x[mask] @ matrix)
        d[mask, 1] = x[mask][:, 2] * 2
        e[:, mask[0]] = x[:, mask[0]].flip(0)
        return a, b, c, d, e, x.masked_scatter(mask[..., None], x.flip(0))

    weights = torch.randn(4), torch.randn(4, 4)
    check(writes, masked, *weights, target=target, also=[masked(0), masked(1)])


def test_reads_through_a_mask():
    def reads(x, mask):
        rows, moved = x[mask], x[mask] * 2
        moved[:, [0, 2]] -= 1
        moved[:, 1::2] = rows[:, :2]
        return (
            (rows.sum(), rows.mean(0), rows.sum() / (rows.shape[0] + 1), rows.median()),
            (rows, mask.nonzero(), x.masked_select(x > 1), x[:, mask[0], 2]),
            (torch.cat([rows[:, 0], x[0, 0], x[x > 0]]), torch.ones_like(rows), rows.view(-1, 2)),
            (moved, rows[1:], rows[torch.arange(rows.shape[0]), rows.argmin(1)]),
            (rows.gather(1, rows.argmax(1, keepdim=True)), torch.arange(rows.shape[0])),
        )

    check(reads, masked, also=[masked(0), masked(1)])


def test_values_that_do_not_fit_their_mask_are_an_error_of_the_call():
    def write(x, mask):
        return x.index_put((mask,), x[:2] * 2)

    module = check(write, lambda: (torch.randn(4), torch.tensor([True, False, False, True])))
    with pytest.raises(FusetuneError, match="left over by the mask"):
        module(torch.randn(4), torch.ones(4, dtype=torch.bool))


@pytest.mark.parametrize(
    "function", [lambda x: x[x > 0].flip(0), lambda x: x[x > 0] + x, lambda x: x[: (x > 0).sum()]]
)
def test_what_would_read_the_padding_of_a_selection_is_refused(function):
    with pytest.raises(FusetuneError, match=r"depends on the inputs' values|data-dependent"):
        fusetune.build(Function(function), torch.rand(5))


@on_each_target
def test_scatters_with_reductions(target):
    def scatters(x, index, source):
        return (
            *(
                x.scatter_reduce(0, index, source, how, include_self=how in ("prod", "amin"))
                for how in ("sum", "prod", "mean", "amax", "amin")
            ),
            x.scatter_reduce(1, index[:2, :7], source, "amax"),
            x.index_reduce(0, index[:, 0], source, "mean"),
            x.index_add(0, index[:, 1], source, alpha=2),
            (x > 0).index_put((index[:, 0],), source > 0, accumulate=True),
        )

    def draw():
        source = torch.randn(9, 20).index_fill(1, torch.tensor([3]), math.nan)
        return torch.randn(4, 20), torch.randint(4, (9, 20)), source

    check(scatters, draw, target=target)


@on_each_target
@needs("torch", "2.13")
def test_statistics_and_searches(target):
    def statistics(x):
        holed = x.masked_fill(x > 1, math.nan)
        return (
            (torch.var_mean(x, 1), torch.std_mean(x, correction=0), x.quantile(0.3, 1)),
            (x.median(1), x.median(), holed.median(1), holed.nanmedian(1), x.kthvalue(2, 0)),
            (x.round().mode(1), holed.cummax(1), x.cummin(0), x.logcumsumexp(1), x.histc(5)),
            (torch.searchsorted(x.sort().values, holed, right=True), torch.cdist(x, x[:2], 1)),
        )

    check(statistics, normal((5, 8)), target=target)


def test_instance_norms_and_antialiased_resizing():
    stored = nn.InstanceNorm2d(3, affine=True, track_running_stats=True)
    stored(torch.randn(2, 3, 4, 4) * 2 + 1)

    def images(norm, x):
        resized = (
            F.interpolate(x, size, mode=mode, antialias=True, align_corners=corners)
            for size, mode, corners in [
                ((4, 15), "bilinear", False),
                ((1, 5), "bicubic", True),
                ((13, 4), "bilinear", True),
            ]
        )
        return norm(x), F.instance_norm(x), *resized

    check(images, normal((2, 3, 9, 11)), stored)


@on_each_target
@needs("torch", "2.13")
def test_linear_algebra(target):
    def algebra(a, b):
        square = a @ a.mT + torch.eye(4)
        factor = torch.linalg.cholesky(square)
        return (
            (factor, torch.cholesky_solve(b, factor), torch.linalg.solve(a, b), a.det()),
            (torch.linalg.qr(b), torch.linalg.svdvals(b), torch.linalg.pinv(b)),
        )

    module = check(algebra, normal((2, 4, 4), (2, 4, 3)), target=target, rtol=1e-3, atol=1e-4)
    with pytest.raises(FusetuneError, match="singular"):
        module(torch.ones(2, 4, 4), torch.ones(2, 4, 3))


_EDGES = [0.0, -0.0, 1.0, -1.0, -3.0, 1e-20, 0.5, 30.5, -7.25, 1e4, math.nan]
_OF_ONE = """gammaln digamma erfc erfcx erfinv ndtri i0 i1e bessel_j1 bessel_y0 modified_bessel_k1
    scaled_modified_bessel_k0 i0e i1 log_ndtr""".split()  # noqa: SIM905
_OF_TWO = """zeta gammainc gammaincc chebyshev_polynomial_u hermite_polynomial_h
    laguerre_polynomial_l legendre_polynomial_p""".split()  # noqa: SIM905


@on_each_target
def test_special_functions_match_torch_in_float64(target):
    def functions(x, n):
        ones = [getattr(torch.special, name)(x) for name in _OF_ONE]
        return [*ones, *(getattr(torch.special, name)(x.nan_to_num(), n) for name in _OF_TWO)]

    def draw():
        x = torch.cat([torch.randn(60) * 4, torch.rand(20), torch.tensor(_EDGES)])
        return x.double(), torch.rand(len(x), dtype=torch.float64) * 9

    check(functions, draw, target=target, rtol=1e-6, atol=1e-9)


@on_each_target
def test_the_bits_of_floats(target):
    def bits(x, y):
        return (
            (x.copysign(y).view(torch.int32), x.signbit(), x.nextafter(y), x.frexp()),
            (x.fmax(y), x.ldexp(torch.arange(-6, 7))),
        )

    def draw():
        x = torch.tensor([*_EDGES, math.inf, -math.inf])
        return x, x[torch.randperm(len(x))]

    check(bits, draw, target=target, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_is_rounded_before_whatever_can_jump(dtype):
    def jumps(x, y):
        product, small = x * y, x * 0.001 + 1
        stored = torch.empty_like(x).copy_(x.float() * 1.001)
        return (
            (product.nan_to_num(), product.isfinite(), (product * 0.5).clamp(-60000, 60000) > 4e4),
            ((product / 4).clamp(max=64000) / 64).to(torch.int32),
            (product.abs().mean(1).isinf(), (product[:, None] @ small[..., None] / 64).isfinite()),
            ((x + y) % 3, (x + y).fmod(0.7), 300.7 % (x + 0.3), (x / 3).floor(), (x / 3).long()),
            ((x + y) // 0.7, (x + 0.3).div(y, rounding_mode="trunc"), (x * 0.37).round()),
            (small == 1, small > 1.101, small >= torch.tensor(1.2501), small == small.roll(1)),
            (small.argmax(1), small.sort(stable=True).indices, small.cummax(1).indices),
            (stored.float(), (x * 20) == (x * 20).long() + 1),
        )

    check(jumps, lambda: (torch.randn(2, 64, 8) * 180).to(dtype).unbind(), rtol=0, atol=0)


def _nms(boxes, scores, threshold):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in scores.argsort(descending=True, stable=True).tolist():
        sides = boxes[kept, 2:].minimum(boxes[i, 2:]) - boxes[kept, :2].maximum(boxes[i, :2])
        shared = sides.clamp(min=0).prod(1)
        kept += [] if (shared / (areas[i] + areas[kept] - shared) > threshold).any() else [i]
    return torch.tensor(kept, dtype=torch.int64)


def _roi_align(x, rois, scale, height, width, samples, aligned):
    def points(low, high, bins, length):
        extent = high - low if aligned else (high - low).clamp(min=1)
        at = low + (torch.arange(bins * samples) + 0.5) / (bins * samples) * extent
        weights = (1 - (at.clamp(0, length - 1)[:, None] - torch.arange(length)).abs()).relu()
        return (weights * ((at >= -1) & (at <= length))[:, None]).view(bins, samples, -1).mean(1)

    pooled = [x.new_zeros(0, x.shape[1], height, width)]
    for image, (x1, y1, x2, y2) in zip(
        rois[:, 0], rois[:, 1:] * scale - 0.5 * aligned, strict=True
    ):
        rows, columns = points(y1, y2, height, x.shape[2]), points(x1, x2, width, x.shape[3])
        pooled.append((rows @ x[int(image)] @ columns.T)[None])
    return torch.cat(pooled)


@pytest.fixture(scope="module")
def torchvision():
    """torchvision's two schemas, with plain references, unless the real ones are loaded."""
    if not hasattr(torch.ops.torchvision, "nms"):
        define, library = torch.library.define, "torchvision"
        define(f"{library}::nms", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        define(
            f"{library}::roi_align",
            "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
            "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
        )
        torch.library.impl(f"{library}::nms", "CPU", _nms)
        torch.library.impl(f"{library}::roi_align", "CPU", _roi_align)
        torch.library.register_fake(
            f"{library}::nms",
            lambda boxes, *_: boxes.new_empty(
                torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64
            ),
        )
        torch.library.register_fake(
            f"{library}::roi_align",
            lambda x, rois, _, h, w, *__: x.new_empty(rois.shape[0], x.shape[1], h, w),
        )
    return torch.ops.torchvision


@on_each_target
@needs("torch", "2.13")
def test_a_detector_with_torchvision_operators(torchvision, target):
    def detect(features, boxes, scores):
        boxes, scores = boxes[scores > 0.2], scores[scores > 0.2]
        kept = torchvision.nms(boxes, scores, 0.3)[:12]
        rois = torch.cat([torch.ones_like(boxes[kept][:, :1]), boxes[kept]], 1)
        return kept, scores[kept], torchvision.roi_align(features, rois, 0.5, 2, 3, 2, True)

    def draw(best=1.0):
        corner = torch.rand(30, 2) * 10
        boxes = torch.cat([corner, corner + torch.rand(30, 2) * 12 - 1], 1)
        return torch.randn(2, 4, 9, 8), boxes, torch.rand(30) * best

    check(detect, draw, target=target, also=[draw(0.1), draw(0.25)])


@on_each_target
def test_zeros_and_cancelling_terms_keep_nans_infinities_and_signs(target):
    def with_zeros(x, one):
        results = [[v * 0.0, 0.0 / v, v / 0.0, v / -0.0, 1 / (v * 0 + 0.0)] for v in (x, one)]
        results += [x.double().amax(), x.double().amin()]
        return results, x.cumsum(0) * 0, F.leaky_relu(one, 0.0), (x.floor() + one) - one

    odd = [[torch.full((19,), v), torch.full((1,), v)] for v in (math.nan, -math.inf, 0.0, -2.0)]
    with pytest.warns(UserWarning, match="proves little"):
        check(with_zeros, normal(19, 1), target=target, also=odd)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_grid_samples_inside_an_image_and_beyond_it(mode):
    def sampled(image, grid):
        paddings = {"zeros": False, "border": True, "reflection": False}
        return [F.grid_sample(image, grid, mode, *each) for each in paddings.items()]

    check(sampled, lambda: [torch.randn(2, 3, 9, 11), torch.randn(2, 5, 19, 2)])

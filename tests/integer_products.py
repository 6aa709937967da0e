"""Products of bytes with ragged sizes and extreme values, and their results in int64."""

import numpy as np
import torch
from onnx_graphs import parsed

from fusetune.frontends.inputs import Given
from fusetune.frontends.resolve import import_model
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.passes import fuse_traced


def extreme(rng, shape, low, high):
    """Most values lie at the ends, where an instruction that saturates would show it."""
    values = rng.integers(low, high + 1, shape)
    return np.choose(rng.integers(0, 5, shape), [low, low, high, high, values])


class Product:
    """One of `matmul`, `conv` and `depthwise`, as a model of one kernel."""

    def __init__(self, kind, seed):
        rng = np.random.default_rng([seed, len(kind)])
        pick = lambda *values: values[rng.integers(len(values))]  # noqa: E731
        dtype, peak = pick("uint8", "uint8", "int8"), pick(64, 128)
        if kind == "matmul":
            depth = pick(3, 37, 64, 200, 516)
            shapes = (pick(1, 2), pick(1, 13, 70), depth), (depth, pick(5, 48, 77))
            line = "Y = MatMulInteger(x, w, zero)"
        else:
            shapes, line, self._geometry = self._convolution(kind, pick)
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = extreme(rng, shapes[0], *ends).astype(dtype)
        w = extreme(rng, shapes[1], -peak, min(peak, 127)).astype(np.int8)
        # A zero point at the least value lets a convolution skip its border.
        zero = np.array(ends[0] if seed % 2 else extreme(rng, (), *ends), dtype)
        centred, wide = torch.tensor(x.astype(np.int64) - zero), torch.tensor(w.astype(np.int64))
        self.expected = (
            centred @ wide if kind == "matmul" else self._by_taps(centred, wide)
        ).numpy()
        if kind != "matmul" and rng.random() < 0.7:
            first, last = [0, x.ndim - 1, *range(1, x.ndim - 1)], [0, *range(2, x.ndim), 1]
            line = line.replace("Y =", "y =").replace("(x,", "(image,")
            line = f"image = Transpose<perm = {first}>(x) {line} Y = Transpose<perm = {last}>(y)"
            x, self.expected = x.transpose(last).copy(), self.expected.transpose(last)
        self.x, self.model = x, parsed(line, {"x": x}, {"w": w, "zero": zero})

    @classmethod
    def channels_last(cls, x, w, zero):
        """Return a padded convolution of just these values."""
        own = cls.__new__(cls)
        own._geometry = [1, 1], [1, 1], [1] * 4, 1
        centred = torch.tensor(x.astype(np.int64) - zero).movedim(-1, 1)
        own.expected = own._by_taps(centred, torch.tensor(w).long()).movedim(1, -1).numpy()
        lines = """image = Transpose<perm = [0, 3, 1, 2]>(x)
            y = ConvInteger<pads = [1, 1, 1, 1]>(image, w, zero)
            Y = Transpose<perm = [0, 2, 3, 1]>(y)"""
        own.x, own.model = x, parsed(lines, {"x": x}, {"w": w, "zero": zero})
        return own

    @staticmethod
    def _convolution(kind, pick):
        rank = pick(1, 2, 2, 2, 3)
        taps, strides, gaps = (
            [pick(*of) for _ in range(rank)] for of in ((1, 3, 3, 5), (1, 2), (1, 1, 2))
        )
        pads = [pick(0, 1, 1, 2) for _ in range(2 * rank)]
        if kind == "depthwise":
            groups, channels, filters = pick(5, 32, 43), 1, 1
        else:
            groups, channels, filters = pick(1, 1, 3), pick(3, 7, 16, 68), pick(5, 32, 37)
        image = [(n - 1) * gap + pick(1, 6, 24 // rank) for n, gap in zip(taps, gaps, strict=True)]
        shapes = (pick(1, 2), groups * channels, *image), (groups * filters, channels, *taps)
        attributes = f"strides = {strides}, dilations = {gaps}, pads = {pads}, group = {groups}"
        return shapes, f"Y = ConvInteger<{attributes}>(x, w, zero)", (strides, gaps, pads, groups)

    def _by_taps(self, x, w):
        strides, gaps, pads, groups = self._geometry
        rank = len(strides)
        x = torch.nn.functional.pad(
            x, [pads[i + side] for i in range(rank)[::-1] for side in (0, rank)]
        )
        for axis, (taps, stride, gap) in enumerate(zip(w.shape[2:], strides, gaps, strict=True)):
            x = x.unfold(2 + axis, (taps - 1) * gap + 1, stride)[..., ::gap]
        images, _, *pixels = x.shape[: 2 + rank]
        patches = x.reshape(images, groups, w.shape[1], int(np.prod(pixels)), -1)
        filters = w.reshape(groups, len(w) // groups, w.shape[1], -1)
        return torch.einsum("ngcpt,gfct->ngfp", patches, filters).reshape(images, len(w), *pixels)

    def kernel(self):
        """Return the call, and the buffers that it reads."""
        (model,) = import_model(self.model, Given())
        graph = fuse_traced(model.traced, FusionOptions())
        (call,), values = graph.calls, {0: self.x, **graph.constants}
        assert call.workload.family.is_integer
        return call, [values[number] for number in call.inputs]

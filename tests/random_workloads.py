"""Seeded random layers with ragged sizes, each of which fuses into one kernel, and their checks."""

from dataclasses import replace
from functools import partial

import torch
from cuda_kernels import run_on_gpu
from networks import Function, assert_close, channels_last, fused, in_float64
from torch import nn
from torch.nn import functional as f

from fusetune.core.precision import FULL


def size(rng, most=150):
    """Half of the sizes allow wide accesses, and hardly any fills its tiles."""
    unit = rng.choice([1, 1, 2, 4, 8, 8])
    return unit * rng.randint(1, max(1, most // unit))


def activation(rng):
    return rng.choice([torch.relu, f.gelu, torch.tanh, torch.neg])


def image_layer(rng, function, layers, images):
    """`images` are NCHW shapes, which are fed that way or channels last."""
    if rng.random() < 0.3:
        return Function(function, *layers), images
    return channels_last(function, *layers), [(n, *rest, c) for n, c, *rest in images]


def matmul(rng, rows):
    depth, columns, last = size(rng, 300), size(rng), activation(rng)
    form = rng.randrange(4)
    if form == 0:
        function = Function(lambda m, x, skip: last(m(x)) + skip, nn.Linear(depth, columns))
        return function, [(rows, depth), (rows, columns)]
    if form == 1:
        start = rng.choice([1, 2, 8])
        function = Function(
            lambda m, x: m(x[:, start:]).view(rows, 2, -1).transpose(0, 1),
            nn.Linear(depth, 2 * columns),
        )
        return function, [(rows, start + depth)]
    left, right = rng.choice([1, -1]), rng.choice([1, -1])
    function = Function(
        lambda a, b: last((a if left > 0 else a.mT) @ (b if right > 0 else b.mT) / 9)
    )
    return function, [(2, *(rows, depth)[::left]), (2, *(depth, columns)[::right])]


def convolution(rng, groups, channels, filters):
    rank, last = rng.choice([1, 2, 2, 2, 3]), activation(rng)
    taps, strides, padding, dilation = (
        [rng.choice(values) for _ in range(rank)]
        for values in ([1, 2, 3, 3], [1, 1, 2], [0, 1, 1, 2], [1, 1, 2])
    )
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1]
    conv = kind(groups * channels, groups * filters, taps, strides, padding, dilation, groups)
    shape = (rng.randint(1, 2), groups * channels, *(rng.randint(5, 60 // rank**2) for _ in taps))
    shapes = [shape, conv(torch.empty(shape)).shape]
    return image_layer(rng, lambda conv, x, skip: last(conv(x) + skip), [conv], shapes)


def product(rng, seed):
    if seed % 3 == 0:
        return matmul(rng, size(rng))
    return convolution(
        rng, rng.choice([1, 1, 3]), size(rng, 40) + 8 * (seed % 3 - 1), size(rng, 70) + 1 - seed % 2
    )


def pool(rng, seed):
    window, stride = rng.choice([2, 3, 5]), rng.randint(1, 3)
    geometry = {"padding": rng.randint(0, window // 2), "ceil_mode": rng.random() < 0.5}
    if seed % 2:
        layer = nn.MaxPool2d(window, stride, **geometry)
    else:
        layer = nn.AvgPool2d(window, stride, count_include_pad=rng.random() < 0.5, **geometry)
    shape = (2, size(rng, 40), rng.randint(6, 14), rng.randint(6, 14))
    return image_layer(rng, lambda layer, x: layer(x), [layer], [shape])


def rows(rng, seed):
    axis, shape = (
        rng.choice([0, 1, 2, 2, 2]),
        [rng.randint(2, 9), size(rng, 24) + 1, size(rng, 16) + 1],
    )
    shape[axis] = size(rng, rng.choice([40, 400, 3000])) + 4
    if seed % 8 == 1:
        norm = nn.LayerNorm(shape[max(axis, 1) :])
        norm.weight.data.normal_(), norm.bias.data.normal_()
        return Function(lambda norm, x: f.gelu(norm(x)), norm), [shape]
    if seed % 8 == 2:
        return channels_last(lambda x: x.mean((2, 3))), [(2, *shape)]
    function = {
        0: lambda x: (x * 0.5 if seed else x).softmax(axis),
        3: lambda x: x.log_softmax(axis),
        4: lambda x: x.square().sum(axis).sqrt(),
        5: lambda x: x.amax((0, axis) if axis else 0),
        6: lambda x: x.mean(axis, keepdim=True),
        7: lambda x: x.mT.var(axis, correction=0),
    }[seed % 8]
    return Function(function), [shape]


def elementwise(rng, seed, orders=((0, 1, 2), (1, 0, 2), (2, 0, 1))):
    order, last, shape = (
        rng.choice(orders),
        activation(rng),
        [size(rng, n) + 2 for n in (6, 70, 70)],
    )
    if seed % 3 == 2:
        return Function(lambda x: x[:, 1:].permute(order)), [shape]
    other = [rng.choice([1, shape[axis]]) for axis in order]
    return Function(lambda x, y: last(x.permute(order)) * y), [shape, other]


def generic(rng, seed):
    shape, axis = [size(rng, 12) + 1 for _ in range(3)], rng.randrange(3)
    function = [
        lambda x: x.repeat(2, 1, 3).cos().relu(),
        lambda x: x.cumsum(axis),
        lambda x: f.pad(x.mT, (1, 2, 0, 3)) + 1,
        lambda x: x[:, [1, 0, 0]].relu(),
        lambda x: f.interpolate(x, scale_factor=2, mode="linear"),
        lambda x: x.sin(),
    ][seed % 6]
    return Function(function), [shape]


def attention(rng, seed):
    heads, queries, keys = rng.choice([1, 2]), size(rng, 100), size(rng, 150) + 1
    depth, features = (size(rng, rng.choice([24, 80, 256])) for _ in range(2))
    shapes = [(2, 2, queries, depth), (2, heads, keys, depth), (2, heads, keys, features)]
    attend = partial(f.scaled_dot_product_attention, enable_gqa=True)
    if seed % 3 == 0:
        return Function(partial(attend, is_causal=True)), shapes
    if seed % 3 == 1:
        return Function(attend), [*shapes, (rng.choice([1, queries]), keys)]
    turned = [(*shape[:2], *shape[:1:-1]) for shape in shapes]
    return Function(lambda q, k, v: attend(q.mT, k.mT, v.mT).tanh()), turned


def towers(rng, rows, make):
    """Layers of different sizes on inputs of their own, which write into one concat."""
    widths = [size(rng, 100) + 2 * i + 1 for i in range(rng.randint(2, 4))]

    def joined(*args):
        return torch.cat([layer(x) for layer, x in zip(args, args[len(widths) :], strict=False)], 1)

    return Function(joined, *map(make, widths)), [(rows, width) for width in widths]


def linear_towers(rng, rows):
    return towers(rng, rows, lambda width: nn.Linear(width, size(rng, 100)))


class Kernel:
    """A network of one kernel. `half` is a precision of 16 bits, in which it computes if `halved`.
    Else it computes in `wide`.

    Its values are those that 16 bits hold exactly, so only results of 16 bits are rounded. Each of
    its tensors is stored in 16 bits with the chance `narrow`.
    """

    def __init__(self, rng, network, shapes, half, *, halved=True, narrow=0.6, wide=FULL):
        self._half, self._type, self._halved = half, getattr(torch, half.dtype), halved
        network = network.to(self._type).float()
        inputs = [torch.randn(shape).to(self._type).float() for shape in shapes]
        graph = fused(network, *inputs, precision=(half if halved else wide).name)
        (call,), (self._expected,) = graph.calls, in_float64(network, inputs)
        values = dict(enumerate(x.numpy() for x in inputs)) | dict(graph.constants)
        self._inputs = [values[number] for number in call.inputs]
        self.workload, self.body = call.workload, graph.functions[call.workload].body

        def stored(each):
            is_narrow = not each.constant and rng.random() < narrow
            return replace(each, dtype=half.dtype) if is_narrow else each

        # A model's own inputs and outputs may be narrow in any precision.
        has_narrow = (halved or rng.random() < 0.5) and not self.workload.parts
        for name in ("operands", "extras", "outputs") * has_narrow:
            operands = tuple(map(stored, getattr(self.workload, name)))
            self.workload = replace(self.workload, **{name: operands})

    def check(self, template, knobs):
        print(template.device.target_isa, knobs, self.workload.key)
        output = run_on_gpu(template, knobs, self._inputs)
        rounds_weights = self._halved and self.workload.family.name == "attention"
        rounds = output.dtype == self._half.dtype or rounds_weights
        tolerance = torch.finfo(self._type).eps if rounds else 5e-5
        assert_close(output.astype(float).reshape(self._expected.shape), self._expected, tolerance)

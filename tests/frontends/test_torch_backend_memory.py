"""torch.compile: strides, aliases and writes."""

import pytest
import torch
from compiling import Twins, built, compiled  # noqa: F401
from networks import Function, batch_norm, needs
from torch import nn

# ruff: noqa: F811

slow = pytest.mark.slow


def test_results_have_eagers_strides_and_aliases(built):
    def forward(conv, image, x, wide, mask, nothing):
        turned = x.transpose(1, 2) * 2
        turned.masked_fill_(mask, 0.0)
        y = x.exp()
        made = (conv(image), turned.transpose(1, 2).view(2, -1), turned, wide + 1, nothing * 2)
        aliases = (y, y, y[1, :, 1:], y.mT, x, x[0], x.contiguous(), x.clone(), y.reshape(-1))
        strided = y.mT.neg().as_strided((2, 3), (7, 2), 1), turned.reshape(-1), y[0].expand(2, 3, 5)
        return made, aliases, strided, {"none": None, "number": 3, "size": x.shape[1] * 0.5}

    image = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    args = torch.randn(2, 3, 5), torch.randn(6, 9)[::2, 1:5].T, torch.rand(2, 5, 3) < 0.4
    twins = Twins(Function(forward, nn.Conv2d(3, 4, 3))).check(image, *args, torch.empty(0, 3))
    assert (len(built), twins.warnings) == (1, [])


@needs("torch", "2.13")
def test_writes_reach_inputs_buffers_and_their_views(built):
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
            self.register_buffer("rows", torch.randn(4, 5))

        def forward(self, x, cache, place, out):
            before, column = x * 2, x[:, 1]
            self.calls += 1
            self.rows.index_copy_(0, place, x[:1].sin())
            cache[:, 3] = x.tanh()
            x.T[1:3].mul_(self.calls)
            inner = x + self.rows.sum(0)
            left, right = inner.split([2, 3], 1)
            left.zero_()
            right[0] -= column[1]
            inner.unsqueeze_(0)
            torch.mul(x, 3, out=out)
            return before, column, inner, right, (cache @ x[:, :, None]), x.add_(1)

    twins = Twins(Writer())
    for place in torch.tensor([[0], [3], [1]]):
        twins.check(torch.randn(2, 5), torch.randn(2, 6, 5), place, torch.empty(2, 5))
    assert (len(built), twins.warnings) == (1, [])


def test_inputs_may_share_memory_in_some_calls_only():
    def forward(a, b):
        a.add_(1)
        return b * 2

    twins, x = Twins(forward), torch.randn(8)
    twins.check(x[:4], x[4:]).check(x[:4], x[2:6])
    twins.check(
        make=lambda: [torch.from_numpy(a[i : i + 4]) for a in [x.numpy() * 1] for i in (1, 0)]
    )
    assert not twins.warnings


def test_a_write_in_place_after_a_graph_break():
    def forward(x):
        y = x + 1
        row = y[0]
        torch._dynamo.graph_break()
        y.relu_()
        return row, y

    assert not Twins(forward).check(torch.randn(3, 4)).warnings


def test_results_and_inputs_are_the_callers_own():
    model = compiled(lambda small, large: (small + 1, large.T + 1))
    small, large = torch.randn(3), torch.randn(600, 500)
    first = model(small, large)
    for each in model(small * 2, large * 2):
        each.zero_()
    torch.testing.assert_close(first, (small + 1, large.T + 1), check_stride=True)
    assert [each.resize_(1 << 20).numel() for each in (first[0], small, large)] == [1 << 20] * 3


@slow
def test_running_statistics_are_updated_by_one_module(built):
    twins = Twins(nn.Sequential(nn.Conv2d(2, 3, 1), batch_norm(3), nn.ReLU()))
    for _ in range(4):
        twins.check(torch.randn(4, 2, 5, 5))
    assert (len(built), twins.warnings) == (1, [])


def through_a_diagonal(x):
    y = x * 2
    y.diagonal().add_(1)
    return y.sin()


def through_another_type(x):
    x.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return x + 1


def through_data(x):
    x.data.mul_(2)
    x.detach()[0] = 1
    return x * 3


def through_strides(x):
    y = x.T + 1
    y.as_strided((2, 2), (5, 1), 1).zero_()
    return y * 2, x.as_strided((3,), (2,), 2) + 1


def of_the_shape(x):
    x.t_()
    x.unsqueeze_(0)
    return x[:, 1] + 1


def of_the_size(x):
    out = torch.empty(0)
    torch.add(x, 1, out=out)
    return out * 2


def of_many(x):
    rows = list((x * 2).unbind())
    torch._foreach_add_(rows, 1)
    return torch.stack(rows), rows[0]


def across_a_gap(x):
    y = x + 1
    row, column = y[0], y[:, 0]
    noise = torch.rand_like(y)
    row.add_(noise[1])
    return column * 2, y


def by_a_swap(x):
    x[0], x[1] = x[1].clone(), x[0].clone()
    x[x > 1] = 0
    x[torch.tensor([3, 2])] += 1
    return x.sum(0)


def of_a_broadcast(x):
    y = x[0].cos().expand(3, 4)
    return y, y.contiguous().add_(1), torch.broadcast_tensors(x[:1], x[:, :1] + 1)


def of_a_wider_type(x):
    y = x.half()
    y += x
    return y.mul_(x > 0), x.long().clamp_(0, 1)


def in_inference_mode(x):
    with torch.inference_mode():
        y = x + 1
        y[0].mul_(2)
    return y


@slow
@pytest.mark.parametrize(
    "function",
    [
        *(through_a_diagonal, through_another_type, through_data, through_strides, of_the_shape),
        *(of_the_size, of_many, across_a_gap, by_a_swap, of_a_broadcast, of_a_wider_type),
        in_inference_mode,
    ],
)
def test_an_unusual_write(function):
    twins = Twins(function, 2e-3)
    for start in (0, 1):
        twins.check(torch.randn(5, 4)[start : start + 4])

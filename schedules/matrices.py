"""A matmul or a convolution as a batch of matrix products, by maps alone."""

from fusetune.core.families import Conv
from fusetune.core.view import Shape, View, coalesce
from fusetune.core.workload import Workload


def channels_last(view: View) -> View:
    return view.permute([0, *range(2, len(view.axes)), 1])


def as_matrices(workload: Workload, view: View) -> View:
    """Return any tensor of a matmul as [batch, rows, columns].

    Where all of a batch shares the right operand, the batch becomes more rows.
    """
    leading = len(view.axes) - 2
    if len(workload.operands[1].shape) == 2:
        return view.merge(0, leading + 1, 1)
    return view.merge(leading, 1, 1)


def as_pixels(view: View) -> View:
    """Return a convolution's result as [output pixel, filter]."""
    return channels_last(view).merge(len(view.axes) - 1, 1)


def patches(workload: Workload, image: View) -> View:
    """From a [N, spatial..., C] map, return the overlapping [group, pixel, (tap, channel)] one."""
    conv = workload.attributes(Conv)
    images, _, *pixels = workload.output.shape
    _, channels, *taps = workload.operands[1].shape
    number, *spatial, channel = (axis[0][1] if axis else 0 for axis in image.axes)

    def walk(counts: list[int], steps: Shape) -> list[tuple[int, int]]:
        return [(n, step * s) for n, step, s in zip(counts, steps, spatial, strict=True)]

    axes = (
        [(conv.groups, channels * channel)],
        [(images, number), *walk(pixels, conv.strides)],
        [*walk(taps, conv.dilation), (channels, channel)],
    )
    return View(tuple(map(coalesce, axes)), image.offset)


def filter_matrices(workload: Workload) -> View:
    """Return a convolution's weights as [group, (tap, channel), filter]."""
    weights, groups = workload.operands[1].view, workload.attributes(Conv).groups
    filters, *rest = channels_last(weights).axes
    count, stride = weights.shape[0] // groups, filters[0][1] if filters else 0
    axes = ([(groups, count * stride)], [f for axis in rest for f in axis], [(count, stride)])
    return View(tuple(map(coalesce, axes)), weights.offset)

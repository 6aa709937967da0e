"""Copies an image into scratch, with its channels last and a border of zeros."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from fusetune.core.view import View
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.square import columns, turned
from fusetune.schedules.template import Launch
from fusetune.tir.statements import let, parallel, parameter, serial, when

Padding = Sequence[tuple[int, int]]


def bordered(source: View, padding: Padding) -> View:
    """Both maps are [N, spatial..., C]."""
    borders = [0, *map(sum, padding), 0]
    return View.dense([n + border for n, border in zip(source.shape, borders, strict=True)])


def is_transposed(source: View, lanes: int) -> bool:
    """Tell whether a copy would turn whole squares of pixels and channels."""
    line = Tensor(None, View(source.axes[-2:]))
    return source.shape[-1] >= lanes and turned(line, lanes) is not None


def copy_launch(target: View) -> Launch:
    return Launch(target.shape[:-2])


def emit_copy(source: Tensor, padding: Padding, lanes: int) -> Tensor:
    view, before = bordered(source.view, padding), [0, *(pair[0] for pair in padding)]
    *outer, width, channels = view.shape
    target, transposes = (
        Tensor(parameter(prod(view.shape)), view),
        is_transposed(source.view, lanes),
    )
    with parallel(*outer) as line:
        own = [index - shift for index, shift in zip(line, before, strict=False)]
        with serial(width) as column:
            pixel = [*own, column - before[-1]]
            inside = let(loops.within(pixel, source.view.shape[:-1]))
            for channel, count in loops.tiles(channels, lanes):
                value = loops.splat(0.0, count)
                if not transposes:
                    value = loops.either(inside, source.load([*pixel, channel], count), 0.0, count)
                target.store([*line, column, channel], value, count)
        if transposes:
            with when(loops.within(own, source.view.shape[:-2])):
                start = let(source.view.locate([*own, 0, 0]))
                row = replace(source, view=View(source.view.axes[-2:], start))
                for channel, count in loops.tiles(channels, lanes):
                    for column, value in columns(row, channel, count, lanes):
                        target.store([*line, column + before[-1], channel], value, count)
    return target

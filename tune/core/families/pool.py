"""Max and average pools, and the other operators that amount to one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod

from fusetune.core.families.family import Anchor, Operands, Operator
from fusetune.core.families.windowed import Windowed, geometry, has_channels_first
from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.nests import Nests, Tensor, Term, are_inside, reduce, select
from fusetune.core.view import Shape

_RANKS = (1, 2, 3)
_MAXIMA = tuple(f"max_pool{rank}d" for rank in _RANKS)
_AVERAGES = tuple(f"avg_pool{rank}d" for rank in _RANKS)
_ADAPTIVE = tuple(f"adaptive_avg_pool{rank}d" for rank in _RANKS)


@dataclass(frozen=True)
class Pool(Windowed):
    """`mode` is `max` or `average`. An average divides by its taps in the padding too only with
    `count_padding`.
    """

    mode: str
    window: Shape
    count_padding: bool

    name = "pool"
    operators = (*_MAXIMA, *_AVERAGES, *_ADAPTIVE, "mean")

    @classmethod
    def recognize(cls, operator: Operator) -> Anchor | None:
        attributes, rank = operator.attributes, len(operator.operands[0])
        if operator.name == "mean":
            axes = sorted(axis % rank for axis in attributes["axis"] or ())
            is_global = rank >= 4 and axes == list(range(2, rank))
            return cls._tiled_average(operator, (1,) * (rank - 2)) if is_global else None
        if not has_channels_first(attributes):
            return None
        if operator.name in _ADAPTIVE:
            return cls._tiled_average(operator, operator.result[2:])
        is_max = operator.name in _MAXIMA
        pool = cls(
            mode="max" if is_max else "average",
            window=tuple(attributes["pool_size"]),
            count_padding=not is_max and bool(attributes["count_include_pad"]),
            **geometry(attributes),
        )
        return pool.anchor(operator.result, rank)

    @classmethod
    def _tiled_average(cls, operator: Operator, sizes: Shape) -> Anchor | None:
        """Return the average over equal windows that tile the image, and give it `sizes`."""
        images, channels, *lengths = operator.operands[0]
        if any(length % size for length, size in zip(lengths, sizes, strict=True)):
            return None
        window = tuple(length // size for length, size in zip(lengths, sizes, strict=True))
        pool = cls(window, (1,) * len(sizes), ((0, 0),) * len(sizes), "average", window, False)
        return pool.anchor((images, channels, *sizes), len(operator.result))

    @property
    def is_max(self) -> bool:
        return self.mode == "max"

    def is_plain_average(self) -> bool:
        return not self.is_max and not (self.count_padding and any(map(any, self.padding)))

    def takes_bytes(self) -> bool:
        return self.is_max

    def taps(self, operands: Operands) -> Shape:
        return self.window

    def as_stages(self, nests: Nests, operands: Sequence[Tensor], result: Shape) -> Tensor:
        (image,), lengths = operands, operands[0].shape[2:]

        def element(at: list[Term]) -> Term:
            steps = zip(at[2:], self.strides, nests.over(self.window), self.dilation, strict=True)
            padded = [pixel * stride + tap * gap for pixel, stride, tap, gap in steps]
            places = [
                place - before for place, (before, _) in zip(padded, self.padding, strict=True)
            ]
            counted = inside = are_inside(places, lengths)
            tap = image([*at[:2], *places], inside.value)
            if self.is_max:
                return reduce("max", select(inside, tap, -inf))
            if self.count_padding:
                ends = [n + sum(pair) for n, pair in zip(lengths, self.padding, strict=True)]
                counted = are_inside(padded, ends)
            if counted.value is TRUE:
                return reduce("sum", tap) / prod(self.window)
            return reduce("sum", tap) / reduce("sum", counted.astype("float32"))

        return nests.define(result, element)

    def template_gain(self, operands: Operands, result: Shape) -> float:
        """Its templates have vectors along the channels."""
        return 1.1 if operands[0].view.order[-1] == 1 else 0.25

    def flops(self, operands: Operands, result: Shape) -> int:
        return prod(result) * prod(self.window)

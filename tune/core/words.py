"""How a packed matrix holds each of its columns, as words of 32 bits.

    integer forms:   the column's scale, in float32
    for each block of 64 weights:
        int4:        four multipliers in int8, one for each group of 16
        uint4:       two scales in float32, one for each span of 32. The lowest 4 bits of each
                     are also the span's zero point
        the weights

A word's weights alternate between its halves, so that one shift of both halves lays bare two
neighbours. An int4 is stored plus 8. A weight is its integer × its multiplier × its scale.
uint4 holds what a model has rounded itself, and counts as floats: (integer − zero point) × scale.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetune.core.arrays import Array, bfloat16
from fusetune.core.quantization import INT8_PEAK

BLOCK, SPAN, GROUP = 64, 32, 16
PANEL = 16
"""Kernels find so many columns side by side, each word next to the same one of its neighbours."""
INT4_ZERO, _MOST_MULTIPLIER = 8, 63
_REACHES = (8, 7, 7.5, 8.5)
"""How many steps from zero a group's largest weight is tried at."""


@dataclass(frozen=True)
class Form:
    """`peak` bounds an integer times its multiplier, and is 0 for floats."""

    name: str
    bits: int
    peak: int = 0

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def dtype(self) -> Any:
        """That of a weight, if those are floats."""
        return bfloat16() if self.name == "bf16" else np.dtype(f"float{self.bits}")

    @property
    def has_groups(self) -> bool:
        return self.bits == 4 and self.peak > 0

    @property
    def has_spans(self) -> bool:
        return self.bits == 4 and not self.peak

    @property
    def header_words(self) -> int:
        """Those of a block, before its weights."""
        return self.has_groups + self.has_spans * BLOCK // SPAN

    @property
    def block_words(self) -> int:
        return self.header_words + BLOCK // self.per_word

    @property
    def first_block(self) -> int:
        """The word at which it starts."""
        return int(self.peak > 0)

    def words(self, depth: int) -> int:
        return self.first_block + -(-depth // BLOCK) * self.block_words


FORMS = {
    each.name: each
    for each in (
        Form("float32", 32),
        Form("bf16", 16),
        Form("fp16", 16),
        Form("int8", 8, INT8_PEAK),
        Form("int4", 4, INT4_ZERO * _MOST_MULTIPLIER),
        Form("uint4", 4),
    )
}


def encode(columns: Array, form: Form, largest: float | None = None) -> Array:
    """Round [column, depth] to [column, word]. int8 columns may share a `largest` magnitude."""
    count, padding = len(columns), [(0, 0), (0, -columns.shape[1] % BLOCK)]
    if form.has_spans:
        spans = np.pad(columns, padding).reshape(count, -1, SPAN)
        scales = np.abs(spans).max(2, keepdims=True) / (INT4_ZERO - 1)
        levels = np.rint(spans / np.where(scales, scales, 1)).reshape(count, -1) + INT4_ZERO
        return encode_spans(levels, scales[..., 0], np.full(scales.shape[:2], INT4_ZERO))
    if not form.peak:
        return np.ascontiguousarray(np.pad(columns.astype(form.dtype), padding)).view(np.uint32)
    values = np.ascontiguousarray(np.pad(columns, padding), np.float32)
    peaks = np.abs(values).max(1, keepdims=True, initial=largest or 0)
    scales = peaks / np.float32(form.peak)
    steps = values / np.where(scales, scales, 1)
    if form.has_groups:
        integers, multipliers = _in_groups(steps)
        weights = _joined(integers + INT4_ZERO, form).reshape(count, -1, form.block_words - 1)
        blocks = np.dstack([multipliers.view(np.uint32).reshape(count, -1), weights])
    else:
        blocks = _joined(np.rint(steps).clip(-form.peak, form.peak).astype(np.int8), form)
    return np.hstack([scales.view(np.uint32), blocks.reshape(count, -1)])


def encode_spans(levels: Array, scales: Array, zeros: Array) -> Array:
    """Return uint4's words for [column, depth] integers, given the others as [column, span]."""
    count, form = len(levels), FORMS["uint4"]
    headers = scales.astype(np.float32).view(np.uint32) >> 4 << 4 | zeros.astype(np.uint32)
    headers = np.pad(headers, [(0, 0), (0, -headers.shape[1] % form.header_words)])
    integers = np.pad(levels.astype(np.int8), [(0, 0), (0, -levels.shape[1] % BLOCK)])
    weights = _joined(np.ascontiguousarray(integers), form).reshape(
        count, -1, BLOCK // form.per_word
    )
    return np.dstack([headers.reshape(count, -1, form.header_words), weights]).reshape(count, -1)


def decode(words: Array, form: Form, depth: int) -> Array:
    """Undo `encode`, in float32."""
    count, words = len(words), np.ascontiguousarray(words)
    if form.has_spans:
        headers, weights = np.hsplit(words.reshape(-1, form.block_words), [form.header_words])
        headers = headers.reshape(-1, 1)
        levels = _apart(weights, form).reshape(-1, SPAN) - (headers & 15).astype(np.int8)
        return np.asarray(levels * headers.view(np.float32)).reshape(count, -1)[:, :depth]
    if not form.peak:
        return np.asarray(words.view(form.dtype)[:, :depth], np.float32)
    scales, blocks = words[:, :1].view(np.float32), words[:, 1:].reshape(-1, form.block_words)
    if form.has_groups:
        multipliers = blocks[:, :1].view(np.int8).reshape(count, -1)
        integers = _apart(blocks[:, 1:], form).reshape(count, -1) - INT4_ZERO
        scales = np.repeat(scales * multipliers, GROUP, 1)
    else:
        integers = _apart(blocks, form).reshape(count, -1)
    return np.asarray(integers * scales)[:, :depth]


def _in_groups(steps: Array) -> tuple[Array, Array]:
    """Return the integers and each group's multiplier, of the few tried, that come closest.

    The multiplier's sign gives the largest weight the side that reaches 8, and not 7.
    """
    groups = np.ascontiguousarray(steps.reshape(-1, GROUP).T)
    low, high = groups.min(0), groups.max(0)
    largest = np.where(high > -low, high, low)

    def rounded(multipliers: Array) -> Array:
        return np.asarray(np.rint(groups / multipliers).clip(-INT4_ZERO, INT4_ZERO - 1))

    def tried(reach: float) -> Array:
        sizes = np.rint(np.abs(largest) / reach).clip(1, _MOST_MULTIPLIER)
        return np.asarray(np.copysign(sizes, -largest))

    candidates = np.array(list(map(tried, _REACHES)))
    errors = [np.square(rounded(each) * each - groups).sum(0) for each in candidates]
    best = np.choose(np.argmin(errors, 0), candidates)
    return rounded(best).T.astype(np.int8, order="C"), best.astype(np.int8)


def _joined(integers: Array, form: Form) -> Array:
    pairs = integers.view(np.uint8).astype(np.uint16).view(np.uint32)
    fields = pairs.reshape(-1, form.per_word // 2).T
    return np.asarray(sum(each << (form.bits * number) for number, each in enumerate(fields)))


def _apart(words: Array, form: Form) -> Array:
    mask = (2**form.bits - 1) * 0x10001
    pairs = np.stack([words >> shift & mask for shift in range(0, 16, form.bits)], -1)
    return pairs.view(np.uint16).astype(np.int8)

"""Takes weights out of the words of `fusetune.core.words`, as scalars or as vectors."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from fusetune.core.words import BLOCK, GROUP, INT4_ZERO, SPAN, Form
from fusetune.tir.statements import Expr, Index
from fusetune.tir.vectors import converted, lanes_of, splat


def bits_as(value: Expr, dtype: str) -> Expr:
    """Return the same bits in lanes of another scalar type."""
    lanes = lanes_of(value) * value.ty.dtype.bits // tirx.const(0, dtype).ty.dtype.bits
    return tirx.reinterpret(f"{dtype}x{lanes}" if lanes > 1 else dtype, value)


def like(number: Index, vector: Expr) -> Expr:
    """Return an integer in the type and the lanes of `vector`."""
    dtype = str(vector.ty.dtype).partition("x")[0]
    scalar = tirx.const(number, dtype) if isinstance(number, int) else number.astype(dtype)
    return splat(scalar, lanes_of(vector))


def _signed_byte(word: Expr, lowest_bit: Index) -> Expr:
    bits = bits_as(word, "uint32")
    raised = bits_as(bits << like(24 - lowest_bit, bits), "int32")
    return raised >> like(24, raised)


def multiplier(word: Expr, group: Index) -> Expr:
    """Return that of a block's `group`, in int32."""
    return _signed_byte(word, 8 * group)


def field(form: Form, word: Expr, number: Index) -> Expr:
    """Return a word's weight of that number in float32, without its multiplier and its scale."""
    if form.bits == 32:
        return word
    bits, lowest = bits_as(word, "uint32"), number % 2 * 16 + number // 2 * form.bits
    if form.name == "fp16":
        return converted(
            bits_as(converted(bits >> like(lowest, bits), "uint16"), "float16"), "float32"
        )
    if form.bits == 16:
        return bits_as(bits << like(16 - lowest, bits) & like(0xFFFF0000, bits), "float32")
    if form.bits == 8:
        return converted(_signed_byte(word, lowest), "float32")
    level = converted(bits >> like(lowest, bits) & like(15, bits), "float32")
    return level if form.has_spans else level - float(INT4_ZERO)


def span_word(form: Form, block: Index, depth: Index) -> Index:
    """Return where the scale is for the weight at some `depth` within a block."""
    return block_start(form, block) + depth // SPAN


def in_span(level: Expr, scale: Expr) -> Expr:
    """Return the weight that a `field` of uint4 stands for."""
    bits = bits_as(scale, "uint32")
    return (level - converted(bits & like(15, bits), "float32")) * scale


def block_start(form: Form, block: Index) -> Index:
    return form.first_block + block * form.block_words


def word_of(form: Form, block: Index, depth: Index) -> Index:
    """Return where the weight at some `depth` within a block is."""
    return block_start(form, block) + form.header_words + depth // form.per_word


def weight_at(form: Form, read: Callable[[Index], Expr], depth: Index) -> Expr:
    """Return one weight of the column whose words are so `read`."""
    block, within = depth // BLOCK, depth % BLOCK
    value = field(form, read(word_of(form, block, within)), within % form.per_word)
    if form.has_spans:
        return in_span(value, read(span_word(form, block, within)))
    if not form.peak:
        return value
    if not form.has_groups:
        return value * read(0)
    own = multiplier(read(block_start(form, block)), within // GROUP)
    return value * (read(0) * converted(own, "float32"))

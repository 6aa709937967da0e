"""Integers that order as values do, so that a sort needs no case for NaN, -0 or its direction."""

import numpy as np
from tvm import tirx

from fusetune.tir.vectors import Expr, lanes_of, scalar_type, splat


def ordering_key(value: Expr, largest: bool) -> Expr:
    """The wanted value has the least key. NaN is above all."""
    if "float" in (dtype := scalar_type(value)):
        limits, lanes = np.iinfo(signed := dtype.replace("float", "int")), lanes_of(value)
        top, last_bit = (splat(tirx.const(n, signed), lanes) for n in (limits.max, limits.bits - 1))
        bits = tirx.reinterpret(top.ty.dtype, value)
        # This negates by the sign with no branch, which a processor could not predict.
        sign = tirx.shift_right(bits, last_bit)
        ordered = tirx.bitwise_xor(tirx.bitwise_and(bits, top), sign) - sign
        value = tirx.Select(tirx.isnan(value), top, ordered)
    return tirx.bitwise_not(value) if largest else value

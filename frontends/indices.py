"""Finds the inputs that index tables, such as token ids, and the values that they may hold."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import tvm

from fusetune.core.manifest import TensorSpec

_KEEP_VALUES = {
    "relax.astype",
    "relax.expand_dims",
    "relax.flatten",
    "relax.permute_dims",
    "relax.reshape",
    "relax.squeeze",
}


def with_index_ranges(module: tvm.IRModule, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    main, specs = module["main"], list(inputs)
    source = {var: i for i, var in enumerate(main.params) if "int" in specs[i].dtype}
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        call = binding.value
        op = getattr(call.op, "name", None) if isinstance(call, tvm.ir.Call) else None
        if op in _KEEP_VALUES and call.args[0] in source:
            source[binding.var] = source[call.args[0]]
        elif op == "relax.take" and call.args[1] in source:
            shape = [int(size) for size in call.args[0].ty.shape]
            length = prod(shape) if call.attrs.axis is None else shape[call.attrs.axis]
            low, high = -length if call.attrs.mode == "wrap" else 0, length
            spec = specs[source[call.args[1]]]
            if spec.index_range is not None:
                low, high = max(low, spec.index_range[0]), min(high, spec.index_range[1])
            specs[source[call.args[1]]] = replace(spec, index_range=(low, high))
    return tuple(specs)

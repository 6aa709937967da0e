"""Random inputs for one fused function, and what its unfused operators make of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fusetune.core.arrays import BYTES, FLOAT_RANGES, Array, from_saved, is_float, random_array
from fusetune.core.signature import TensorSpec
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.frontends.unscheduled import run_unscheduled
from fusetune.fusion.ir.fused import Access, FusedFunction, Unfused
from fusetune.measure.compare import is_informative
from fusetune.measure.long_sums import DRIFT, has_long_sum, offset_floats
from fusetune.measure.plain_program import PlainProgram

_BYTE_RANGES = ((0, 256), (0, 32), (112, 144))
"""Where to draw quantised inputs from, in turn, counted from the least of their type."""
_LEAST_TELLING = 0.2

_Reference = Callable[[Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class Case:
    """Flat input buffers, with constants not yet packed, and what each of `writes` must show.

    `drifted`, if not empty, is what they show where the inputs are all a little larger, or where
    rounding has decided a comparison the other way.
    """

    inputs: list[Array]
    expected: list[Array]
    drifted: list[Array] = field(default_factory=list)


def save_cases(cases: Sequence[Case], path: Path) -> None:
    lists = [(each.inputs, each.expected, each.drifted) for each in cases]
    counts = np.array([list(map(len, each)) for each in lists])
    np.savez(path, counts, *(array for each in lists for arrays in each for array in arrays))


def load_cases(path: Path) -> list[Case]:
    with np.load(path) as file:
        arrays = map(from_saved, file.values())
        return [Case(*(list(islice(arrays, n)) for n in row)) for row in next(arrays).tolist()]


def writes_of(function: FusedFunction) -> list[Access]:
    """Return each output's number with a map of it, for every result that it must hold."""
    outputs = function.workload.outputs
    if not function.unfused:
        return [(number, each.view) for number, each in enumerate(outputs)]
    accesses = (access for part in function.unfused for each in part.writes for access in each)
    return [(number, view.shifted(outputs[number].view.offset)) for number, view in accesses]


def make_cases(function: FusedFunction) -> list[Case]:
    """Return the case to time, and for a long sum also one whose inputs' mean is not zero."""
    workload, reference, rng = function.workload, _reference(function), np.random.default_rng(1)
    first = _first_telling(function, reference)
    if isinstance(reference, PlainProgram):
        first = replace(first, drifted=reference.jumped(first.inputs, first.expected))
    if not has_long_sum(function) or first.drifted or any(part.given for part in function.unfused):
        return [first]
    inputs, larger = list(first.inputs), list(first.inputs)
    for position, values in enumerate(first.inputs):
        own = workload.family.trial_values(workload.operands, position, rng)
        if own is None and is_float(values):
            drawn = offset_floats(values.shape, rng)
            inputs[position] = drawn.astype(_exact_type(workload, position)).astype(values.dtype)
            larger[position] = inputs[position].astype(np.float64) * (1 + DRIFT)
    second = Case(inputs, reference(inputs), reference(larger))
    return [first, second] if is_informative([*second.expected, *second.drifted]) else [first]


def _reference(function: FusedFunction) -> _Reference:
    if not function.unfused:
        return PlainProgram(function.workload)
    modules = {id(part.module): part.module for part in function.unfused}
    mains = {key: run_unscheduled(each) for key, each in modules.items()}
    return lambda inputs: [
        each
        for part in function.unfused
        for each in _run(mains[id(part.module)], part, function.workload, inputs)
    ]


def _first_telling(function: FusedFunction, reference: _Reference) -> Case:
    workload, rng, cases = function.workload, np.random.default_rng(0), []
    for ranges in zip(FLOAT_RANGES, _BYTE_RANGES, strict=True):
        inputs = [_draw(workload, n, rng, *ranges) for n in range(len(workload.inputs))]
        for part in function.unfused:
            for position, values in part.given.items():
                number, view = part.reads[position]
                own = view.shifted(workload.inputs[number].view.offset)
                inputs[number][own.gather(np.arange(inputs[number].size))] = values
        expected = reference(inputs)
        cases.append(Case(inputs, expected))
        shares = [_telling(each) / each.size for each in expected if each.size]
        if is_informative(expected) and min(shares, default=1) > _LEAST_TELLING:
            return cases[-1]
    return max(cases, key=lambda case: sum(map(_telling, case.expected)))


def _telling(result: Array) -> int:
    """Count the elements that are neither infinite nor saturated."""
    if result.dtype.name not in BYTES:
        return int(np.isfinite(result).sum())
    limits = np.iinfo(result.dtype)
    return int(((limits.min < result) & (result < limits.max)).sum())


def _run(main: Any, part: Unfused, workload: Workload, inputs: Sequence[Array]) -> Iterator[Array]:
    """Where a buffer is only stored in a narrow type, the operators still take and give float32."""

    def logical(number: int, view: View) -> Array:
        return view.shifted(workload.inputs[number].view.offset).gather(inputs[number])

    pairs = zip(part.reads, part.module["main"].params, strict=True)
    arguments = [logical(*read).astype(str(param.ty.dtype), copy=False) for read, param in pairs]
    for position, scale in part.scales.items():
        arguments[position] = np.asarray(arguments[position] * logical(*scale))
    for result, accesses in zip(main(arguments), part.writes, strict=True):
        with np.errstate(over="ignore"):
            yield from [result.astype(workload.outputs[n].dtype) for n, _ in accesses]


def _draw(
    workload: Workload,
    position: int,
    rng: np.random.Generator,
    floats: tuple[float, float] | None,
    levels: tuple[int, int],
) -> Array:
    if (own := workload.family.trial_values(workload.operands, position, rng)) is not None:
        return own
    operand = workload.inputs[position]
    is_integer = "int" in operand.dtype
    drawn = workload.family.valid_integers(workload.operands, operand) if is_integer else None
    if operand.dtype in BYTES and not operand.constant and _is_quantized(workload):
        return (rng.integers(*levels, operand.size) + np.iinfo(operand.dtype).min).astype(
            operand.dtype
        )
    spec = TensorSpec("", (operand.size,), _exact_type(workload, position), example_range=drawn)
    return random_array(spec, rng, floats).astype(operand.dtype, copy=False)


def _exact_type(workload: Workload, position: int) -> str:
    """Draws are of what the precision holds exactly. Else a long sum would gather enough rounding
    error for a steep epilogue to make a right kernel look wrong.
    """
    dtype = workload.inputs[position].dtype
    return workload.precision.exact_type if dtype == "float32" else dtype


def _is_quantized(workload: Workload) -> bool:
    is_anchored = workload.family.is_integer or workload.family.takes_bytes()
    return is_anchored or workload.count_steps("dequantize") > 0

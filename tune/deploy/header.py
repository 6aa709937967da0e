"""A module's manifest as the C header that the example includes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from fusetune.core import c_text
from fusetune.core.arrays import stored_dtype
from fusetune.core.signature import TensorSpec
from fusetune.core.size import Range, Size
from fusetune.formats.manifest import Manifest, Variant
from fusetune.runtime.loaders import loader_for

# Of an instruction set's flags, those that both GCC and Clang can ask about, and by which names.
_ASKABLE = {
    **{
        name: name
        for name in ("avx2", "fma", "bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl")
    },
    "sse4_2": "sse4.2",
    "avx512_vnni": "avx512vnni",
    "avx_vnni": "avxvnni",
}
_TYPES = """typedef struct {
  const char* name;
  DLDataType dtype;
  int rank;
  int64_t shape[MOST_AXES];
  size_t bytes;
  int length_axis; /* If not -1, `shape` has only the most that this axis can hold. */
  int (*is_valid)(const void* elements); /* Kernels trust an input that indexes a table. */
} Tensor;

typedef struct {
  const char* subject;
  int64_t low, high;
} Check;

typedef struct {
  const char* name;
  const char* description;
  int64_t usual, low, high, step;
} Range;
"""


def _tensor(spec: TensorSpec, validator: str) -> str:
    dtype, shape = stored_dtype(spec.dtype), ", ".join(map(str, spec.shape)) or "0"
    nbytes = prod(spec.shape) * np.dtype(dtype).itemsize
    return (
        f"{c_text.literal(spec.name)}, {c_text.dtype(dtype)}, {len(spec.shape)}, {{{shape}}}, "
        f"{nbytes}, {-1 if spec.length_axis is None else spec.length_axis}, {validator}"
    )


def _validator(name: str, spec: TensorSpec, low: int, high: int) -> str:
    return (
        f"static int {name}(const void* elements) {{\n"
        f"  const {spec.dtype}_t* indices = (const {spec.dtype}_t*)elements;\n"
        f"  for (size_t i = 0; i < {prod(spec.shape)}; i++)\n"
        f"    if (indices[i] < {low} || indices[i] >= {high}) return 0;\n"
        "  return 1;\n}\n"
    )


def _fields(spec: TensorSpec) -> dict[str, int | Size]:
    return {
        "rank": len(spec.shape),
        **{f"shape[{axis}]": length for axis, length in enumerate(spec.shape)},
        "bytes": prod(spec.shape) * np.dtype(stored_dtype(spec.dtype)).itemsize,
        "length_axis": -1 if spec.length_axis is None else spec.length_axis,
    }


def _assignments(variant: Variant) -> Iterator[str]:
    """What is a number in one region may be another in the next."""
    for number, spec in enumerate((*variant.general.inputs, *variant.general.results)):
        for field, value in _fields(spec).items():
            if variant.part_of or isinstance(value, Size):
                yield f"tensors[{number}].{field} = {c_text.formula(value, variant.whole.ranges)};"


def _condition(region: Sequence[Range]) -> str:
    tests = []
    for position, each in enumerate(region):
        size = f"sizes[{position}]"
        tests += [f"{size} >= {each.low}", f"{size} <= {each.high}"]
        tests += [f"{size} % {each.step} == {each.low % each.step}"] * (each.step > 1)
    return " && ".join(tests)


def _resizer(regions: Sequence[Variant]) -> str:
    lines: list[str] = []
    for each in regions:
        own = list(_assignments(each))
        if each.part_of:
            own = [f"if ({_condition(each.region)}) {{", *(f"  {line}" for line in own), "}"]
        lines += (f"  {line}\n" for line in own)
    return (
        "/* Brings a copy of `inputs`, followed by `outputs`, to a size from each of `ranges`. */\n"
        f"static void resize(Tensor* tensors, const int64_t* sizes) {{\n{''.join(lines)}}}\n"
    )


def header(manifest: Manifest) -> str:
    """Describe the module's first set of sizes, with all the regions of its ranges."""
    loader, variant = loader_for(manifest.device), manifest.variants[0]
    whole, regions = variant.whole.ranges, variant.regions_among(manifest.variants)
    specs, needs = (*variant.inputs, *variant.outputs), loader.program_needs(manifest)
    flags = [name for flag, name in _ASKABLE.items() if flag in needs.processor_flags]
    tests = [f'__builtin_cpu_supports("{each}")' for each in flags]
    if "asimddp" in needs.processor_flags:
        tests.append("(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)")
    macros = {
        "FUNCTION": c_text.literal(variant.function),
        "INPUTS": len(variant.inputs),
        "OUTPUTS": len(variant.outputs),
        "RESULTS": len(variant.results),
        "CHECKS": len(variant.checks),
        "RANGES": len(whole),
        "HAS_STATE": int(bool(manifest.state)),
        "HAS_LAUNCHER": int(needs.has_launcher),
        "MOST_AXES": max(
            1, *(len(s.shape) for each in regions for s in (*each.inputs, *each.outputs))
        ),
        "THREADS": c_text.literal(str(loader.built_threads)),
        "CAN_RUN": f"({' && '.join(tests) or 1})",
        "USAGE": c_text.literal(
            ", ".join(["example", *(f"{each.name}=SIZE" for each in whole)])
            + f", and a file for each of {', '.join(s.name for s in specs)}"
        ),
    }
    validators, inputs = [], []
    for number, spec in enumerate(variant.inputs):
        name = "NULL"
        # A launcher checks the indices too, and knows how their limits follow the sizes.
        if spec.index_range and not whole:
            name = f"input{number}_is_valid"
            validators.append(_validator(name, spec, *spec.index_range))
        inputs.append(_tensor(spec, name))
    checks = (f"{c_text.literal(each.subject)}, {each.low}, {each.high}" for each in variant.checks)
    ranges = (
        f"{c_text.literal(each.name)}, {c_text.literal(str(each))}, {variant.sizes[each.name]}, "
        f"{each.low}, {each.high}, {each.step}"
        for each in whole
    )
    sections = [
        "/* The inputs and outputs of model.so, written by `fusetune bundle`. */\n#pragma once\n"
        "#include <dlpack/dlpack.h>\n#include <sys/auxv.h>\n",
        c_text.macros(macros),
        _TYPES,
        *validators,
        f"static const DLDevice device = {{{needs.dlpack_device}, 0}};\n",
        c_text.array("Tensor inputs", inputs),
        c_text.array("Tensor outputs", (_tensor(spec, "NULL") for spec in variant.results)),
        c_text.array("Check checks", checks),
        c_text.array("Range ranges", ranges),
        _resizer(regions),
    ]
    return "\n".join(sections)

"""Writes the launcher's sources for one module: its plans as C tables, beside the fixed code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

from fusetune.backends.cuda.launcher.arena import Arena, lay_out
from fusetune.backends.cuda.nvrtc import compile_cuda
from fusetune.backends.cuda.weights import UploadedWeights
from fusetune.codegen.plan import Buffer, Plan
from fusetune.core import c_text

_FIXED = ("launcher.c", "call.h", "driver.h", "plan.h", "session.h", "transfer.h")
_MOST_TRANSFERS = 64
"""So many fit into the 4 KiB of a kernel's parameters. More tensors take more launches."""
_IMAGE = r"""
__asm__(".pushsection .rodata\n.balign 16\n"
        "fusetune_transfer_image:\n.incbin \"transfer.bin\"\n.popsection");
extern const char fusetune_transfer_image[] __attribute__((visibility("hidden")));
"""


def write_launcher(plans: Sequence[Plan], weights: UploadedWeights, isa: str, folder: Path) -> Path:
    """Return the C file to link with."""
    for name in _FIXED:
        (folder / name).write_text(_source(name), "utf-8")
    # A launch copies all of its parameters, so they are no larger than this module needs.
    sides = (
        count
        for variant in (plan.variant for plan in plans)
        for count in (len(variant.inputs), len(variant.results) + len(variant.checks))
    )
    limit = f"#define MOST_TRANSFERS {min(max(1, *sides), _MOST_TRANSFERS)}\n"
    kernel = compile_cuda(limit + _source("transfer.h") + _source("transfer.cu"), isa)
    (folder / "transfer.bin").write_bytes(kernel.image)
    (folder / "tables.h").write_text(limit + _IMAGE + _tables(plans, weights))
    return folder / "launcher.c"


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _tables(plans: Sequence[Plan], weights: UploadedWeights) -> str:
    """The rows are of the types in plan.h."""
    arenas = list(map(lay_out, plans))
    variants, ports, calls = list[str](), list[str](), list[str]()
    for plan, arena in zip(plans, arenas, strict=True):
        variant = plan.variant
        variants.append(
            f"{len(ports)}, {len(variant.inputs)}, {len(variant.results)}, {len(variant.checks)}, "
            f"{len(calls)}, {len(plan.calls)}, {arena.nbytes}"
        )
        ports += _ports(plan, arena)
        for call in plan.calls:
            arguments = ", ".join(_buffer(each, arena) for each in call.arguments)
            calls.append(
                f"__tvm_ffi_{call.function}, {len(call.arguments)}, (const Buffer[]){{{arguments}}}"
            )
    macros = {
        "VARIANTS": len(variants),
        "PORTS": len(ports),
        "WEIGHTS": weights.count,
        "WEIGHTS_FUNCTION": c_text.literal(weights.FUNCTION),
        "ARENA_BYTES": max(arena.nbytes for arena in arenas),
    }
    functions = sorted({call.function for plan in plans for call in plan.calls})
    declared = "(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);\n"
    return "".join(
        [
            c_text.macros(macros),
            *(f"int __tvm_ffi_{name}{declared}" for name in functions),
            c_text.array("Variant variants", variants),
            c_text.array("Port ports", ports),
            c_text.array("Call calls", calls),
        ]
    )


def _ports(plan: Plan, arena: Arena) -> Iterator[str]:
    def port(name: str, buffer: str, subject: str, limits: tuple[int, int] | None) -> str:
        check = f", {c_text.literal(subject)}, {limits[0]}, {limits[1]}" if limits else ""
        return f"{c_text.literal(name)}, {buffer}{check}"

    for spec, buffer in zip(plan.variant.inputs, plan.inputs, strict=True):
        name = f"input {spec.name!r}"
        yield port(name, _buffer(buffer, arena), f"the indices in {name}", spec.index_range)
    for spec, buffer in zip(plan.variant.results, plan.results, strict=False):
        yield port(f"output {spec.name!r}", _buffer(buffer, arena), "", None)
    # The last result holds the least and the greatest value of each check.
    for number, check in enumerate(plan.variant.checks):
        pair = replace(plan.results[-1], shape=(2,))
        extremes = _buffer(pair, arena, number * pair.nbytes)
        yield port("", extremes, check.subject, (check.low, check.high))


def _buffer(buffer: Buffer, arena: Arena, skipped: int = 0) -> str:
    if buffer.is_weight:
        place = f"{buffer.number}, 0"
    else:
        place = f"IN_ARENA, {arena.offsets[buffer.number] + skipped}"
    form = f"{c_text.dtype(buffer.dtype)}, {len(buffer.shape)}, {c_text.integers(buffer.shape)}"
    return f"{{{place}, {buffer.nbytes}, {form}}}"

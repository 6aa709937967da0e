"""Writes a module's plans as the C tables of plan.h."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from itertools import starmap
from pathlib import Path

from fusetune.codegen.launcher.arena import lay_out
from fusetune.codegen.plan import Buffer, Call, Kept, Plan
from fusetune.core import c_text
from fusetune.core.entries import STEP
from fusetune.core.size import Range, Size, most
from fusetune.core.state import runs_of
from fusetune.formats.manifest import POSITION_MARK
from fusetune.fusion.ir.fused import Repeat

_KERNEL_PARAMETERS = "(void*, const TVMFFIAny*, int32_t, TVMFFIAny*)"


def copy_sources(package: str, names: Sequence[str], folder: Path) -> None:
    for name in names:
        (folder / name).write_bytes(resources.files(package).joinpath(name).read_bytes())


def write_tables(
    plans: Sequence[Plan], weights: int, folder: Path, extra: str = "", margin: int = 0
) -> None:
    """Write tables.h, which starts with `extra`, and the headers that go with it.

    In the arena, each input has `margin` free bytes on either side.
    """
    copy_sources(__package__, ("errors.h", "plan.h", "walk.h", "loops.h", "journal.h"), folder)
    variants, ports, calls, loops, journals, ranges = (list[str]() for _ in range(6))
    tables = [_Tables(plan, margin) for plan in plans]
    for number, (plan, own) in enumerate(zip(plans, tables, strict=True)):
        variant = plan.variant
        whole, region = (variant.whole.ranges, variant.region) if variant.part_of else ((), ())
        variants.append(
            f"{len(ports)}, {len(variant.inputs)}, {len(variant.results)}, {len(variant.checks)}, "
            f"{len(calls)}, {len(plan.calls)}, {len(loops)}, {len(plan.loops)}, "
            f"{len(journals)}, {len(plan.journals)}, {len(ranges)}, {len(variant.ranges)}, "
            f"{len(whole)}, {_next_region(plans, number)}, {variant.entry == STEP:d}, "
            f"{own.arena_bytes}, evaluate{number}"
        )
        ports += own.ports()
        calls += map(own.call, plan.calls)
        loops += map(own.loop, plan.loops)
        journals += starmap(own.journal, plan.journals)
        ranges += map(own.range, (*variant.ranges, *whole, *region))
    arguments = (each for plan in plans for call in plan.calls for each in call.arguments)
    state = plans[0].state.values()
    resets = [
        f"{each.offset}, {each.nbytes}, {'NONE' if each.initial is None else each.initial}"
        for each in state
        if each.is_reset
    ]
    marks = runs_of(range(x.offset, x.offset + x.nbytes) for x in state if x.is_marked)
    macros = {
        "STATE_BYTES": max((each.offset + each.nbytes for each in state), default=0),
        "RESETS": len(resets),
        "MARKS": len(marks),
        "MARKED_BYTES": sum(map(len, marks)),
        "VARIANTS": len(variants),
        "PORTS": len(ports),
        "WEIGHTS": weights,
        "MARGIN_BYTES": margin,
        "MOST_RANGES": max(1, *(len(plan.variant.ranges) for plan in plans)),
        "MOST_WINDOWS": max(1, *(len(plan.wholes) for plan in plans)),
        "MOST_AXES": max([1, *(len(each.shape) for each in arguments)]),
        "FORMULAS": max(len(own.formulas) for own in tables),
    }
    functions = sorted({call.function for plan in plans for call in plan.calls})
    sections = [
        extra,
        c_text.macros(macros),
        *(f"int __tvm_ffi_{name}{_KERNEL_PARAMETERS};\n" for name in functions),
        *(own.evaluator(f"evaluate{number}") for number, own in enumerate(tables)),
        c_text.array("Variant variants", variants),
        c_text.array("Port ports", ports),
        c_text.array("Call calls", calls),
        c_text.array("Loop loops", loops),
        c_text.array("Journal journals", journals),
        c_text.array("Mark marks", (f"{each.start}, {len(each)}" for each in marks)),
        c_text.array("Range ranges", ranges),
        c_text.array("Reset resets", resets),
    ]
    (folder / "tables.h").write_text("".join(sections))


def _next_region(plans: Sequence[Plan], number: int) -> int:
    """The regions of one whole form a ring."""
    later = ((number + n) % len(plans) for n in range(1, len(plans) + 1))
    return next(n for n in later if plans[n].variant.part_of == plans[number].variant.part_of)


@dataclass(frozen=True)
class _Number:
    fixed: int
    formula: int = 0

    def __str__(self) -> str:
        return f"{{{self.fixed}, {self.formula}}}"

    def plus(self, distance: int) -> _Number:
        return _Number(self.fixed + distance, self.formula)

    @property
    def expression(self) -> str:
        return f"({self.fixed} + formulas[{self.formula}])"


class _Tables:
    """One variant's rows. It numbers the `formulas` that they use, each of which is C."""

    def __init__(self, plan: Plan, margin: int) -> None:
        self._plan, self._variant = plan, plan.variant
        self.formulas = {"0": 0}
        outer = (*plan.inputs, *plan.results[: len(plan.variant.results)])
        self._ports = {buffer.number: port for port, buffer in enumerate(outer)}
        self._windows = {buffer: number for number, buffer in enumerate(plan.wholes)}
        self._offsets: dict[int, _Number] = {}
        ends: dict[int, _Number] = {}
        for number, place in lay_out(plan, margin).items():
            start = self._largest([ends[each] for each in place.below])
            self._offsets[number] = start.plus(place.margin)
            size = self._number(place.nbytes)
            ends[number] = (
                self._formula(f"{start.expression} + {size.expression}")
                if size.formula
                else start.plus(size.fixed)
            )
        # Nothing allocates a block of 0 bytes.
        self.arena_bytes = self._largest([*ends.values(), _Number(1)])

    def _formula(self, text: str) -> _Number:
        return _Number(0, self.formulas.setdefault(text, len(self.formulas)))

    def _number(self, value: int | Size) -> _Number:
        if isinstance(value, Size):
            return self._formula(c_text.formula(value, self._variant.ranges))
        return _Number(value)

    def _largest(self, numbers: Sequence[_Number]) -> _Number:
        by_formula: Mapping[int, _Number] = {
            each.formula: each for each in sorted(numbers, key=lambda each: each.fixed)
        }
        largest, *others = by_formula.values() or [_Number(0)]
        for each in others:
            largest = self._formula(f"larger({largest.expression}, {each.expression})")
        return largest

    def evaluator(self, name: str) -> str:
        lines = (f"  formulas[{number}] = {text};\n" for text, number in self.formulas.items())
        return (
            f"static void {name}(const int64_t* sizes, int64_t* formulas) {{\n{''.join(lines)}}}\n"
        )

    def range(self, each: Range) -> str:
        position, axis = self._variant.whole.axis_of(each.name)
        return (
            f"{c_text.literal(str(each))}, {position}, {axis}, {each.low}, {each.high}, {each.step}"
        )

    def call(self, call: Call) -> str:
        arguments = ", ".join(map(self._buffer, call.arguments))
        # Among loops, the order of the calls does not tell an observer which one it sees.
        name = (
            f"{call.function}{POSITION_MARK}{call.position}" if self._plan.loops else call.function
        )
        return (
            f"__tvm_ffi_{call.function}, {c_text.literal(name)}, {len(call.arguments)}, "
            f"{call.sizes}, (const Buffer[]){{{arguments}}}, {self._number(call.turn.measure)}, "
            f"{call.turn.low}, {call.turn.high}, {call.is_copy:d}"
        )

    def loop(self, loop: Repeat) -> str:
        def window_of(buffer: int | None) -> int | str:
            return "NONE" if buffer is None else self._windows[buffer]

        windows = ", ".join(
            f"{{{window_of(each.buffer)}, {window_of(each.swaps_with)}, "
            f"{self._buffer(self._plan.wholes[each.buffer])}, "
            f"{self._number(each.start)}, {self._number(each.step)}}}"
            for each in loop.windows
        )
        return (
            f"{loop.first}, {loop.end}, {loop.inner}, {window_of(loop.flag)}, {loop.is_branch:d}, "
            f"{len(loop.windows)}, (const Window[]){{{windows}}}, {self._number(loop.trips)}"
        )

    def journal(self, state: Kept, places: Buffer, values: Buffer) -> str:
        return f"{state.offset}, {self._buffer(places)}, {self._buffer(values)}"

    def ports(self) -> Iterator[str]:
        plan, variant = self._plan, self._variant.general
        for spec, buffer in zip(variant.inputs, plan.inputs, strict=True):
            name = f"input {spec.name!r}"
            yield self._port(name, self._buffer(buffer), f"the indices in {name}", spec.index_range)
        for spec, buffer in zip(variant.results, plan.results, strict=False):
            yield self._port(f"output {spec.name!r}", self._buffer(buffer), "", None)
        # The last result holds the least and the greatest value of each check.
        for number, check in enumerate(variant.checks):
            pair = replace(plan.results[-1], shape=(2,))
            extremes = self._buffer(pair, number * pair.nbytes)
            yield self._port("", extremes, check.subject, (check.low, check.high))

    def _port(self, name: str, buffer: str, subject: str, limits: tuple[int, int] | None) -> str:
        fields = [c_text.literal(name), buffer]
        if limits:
            low, high = map(self._number, limits)
            fields += [c_text.literal(subject), str(low), str(high), str(most(limits[0]))]
        return ", ".join(fields)

    def _buffer(self, buffer: Buffer, skipped: int = 0) -> str:
        if buffer.is_weight:
            place = f"{buffer.number}, NONE, {_Number(0)}"
        elif buffer.number in self._windows:
            place = f"NONE, IN_WINDOW, {_Number(self._windows[buffer.number])}"
        elif kept := self._plan.state.get(buffer.number):
            place = f"NONE, IN_STATE, {_Number(kept.offset)}"
        else:
            offset = self._offsets[buffer.number].plus(skipped)
            place = f"NONE, {self._ports.get(buffer.number, 'NONE')}, {offset}"
        shape = ", ".join(str(self._number(length)) for length in buffer.shape or [0])
        form = f"{c_text.dtype(buffer.dtype)}, {len(buffer.shape)}, (const Number[]){{{shape}}}"
        return f"{{{place}, {self._number(buffer.nbytes)}, {form}}}"

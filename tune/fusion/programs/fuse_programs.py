"""Joins kernels into programs, wherever that costs less.

From the last kernel to the first, each one moves into all of its readers if that costs less than
storing its result. Kernels that read the same large tensor then join too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations

from fusetune.core.families.matmul import Matmul
from fusetune.core.operand import Operand
from fusetune.core.precision import FULL, Precision
from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.axes import layout_of
from fusetune.core.programs.products import factors_of
from fusetune.core.programs.stages import Stages, points
from fusetune.core.size import most
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import FusedFunction, FusedGraph, KernelCall, Refusal
from fusetune.fusion.ir.reasons import Cause
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.programs.canonical import as_workload
from fusetune.fusion.programs.lift import lift
from fusetune.fusion.programs.literals import Formula, formula_of, with_literals
from fusetune.fusion.programs.units import Unit, joined
from fusetune.tir.read_stages import NotAProgram

_CACHED_BYTES = 1 << 20
"""Storing a smaller tensor never costs as much as a product loses without its own template."""
_SHARED_BYTES = 1 << 16
_MOST_STAGES, _MOST_VALUES, _MOST_READERS = 16, 600, 8
_DOUBT, _WORTH_DOUBTING = 1.3, 100_000
"""Estimates err by this factor. It matters from so many cycles on."""


def fuse_programs(graph: FusedGraph, options: FusionOptions) -> FusedGraph:
    fuser = _Fuser(graph, options)
    fuser.move_into_readers()
    if fuser.join_siblings():
        fuser.move_into_readers()
    return fuser.result(lambda gain: False)


def as_programs(graph: FusedGraph, options: FusionOptions) -> FusedGraph:
    """Make a program of each other kernel too, unless its own family's templates are faster.

    On a GPU they also win a tie, since only they have been timed on hardware.
    """
    return _Fuser(graph, options).result(lambda gain: gain < 1 if options.is_for_gpu else gain <= 1)


class _Fuser:
    """A kernel is known by its position among the calls. A program has that of one of its own."""

    def __init__(self, graph: FusedGraph, options: FusionOptions) -> None:
        self._graph, self._lifted, self._formulas = graph, cache(self._lift), cache(self._formula)
        self._daring, self._doubts = options.daring, set(graph.doubts)
        self._is_for_gpu = options.is_for_gpu
        self._precision = options.precision.of(Matmul.name) if options.rounding is None else None
        self._calls = dict(enumerate(graph.calls))
        self._units: dict[int, Unit] = {}
        """Those that have joined others."""
        self._reasons: dict[int, str] = {}
        self._operands: dict[int, Operand] = {}
        self._readers: dict[int, set[int]] = defaultdict(set)
        self._writers: dict[int, set[int]] = defaultdict(set)
        self._overwritten: dict[int, int] = {}
        """For the table of a small scatter, the position of that."""
        for position, call in self._calls.items():
            tensors = (*call.workload.inputs, *call.workload.outputs)
            self._operands |= zip((*call.inputs, *call.outputs), tensors, strict=True)
            self._enter(position, call)
            if (
                table := call.workload.family.writes_little_into(call.workload.operands)
            ) is not None:
                self._overwritten.setdefault(call.inputs[table], position)
        self._shown = {each.buffer for each in graph.results} | {t.buffer for t in graph.taps}

    def _enter(self, position: int, call: KernelCall) -> None:
        self._calls[position] = call
        for users, buffers in ((self._readers, call.inputs), (self._writers, call.outputs)):
            for each in buffers:
                users[each].add(position)

    def _remove(self, position: int) -> None:
        call = self._calls.pop(position)
        for users, buffers in ((self._readers, call.inputs), (self._writers, call.outputs)):
            for each in buffers:
                users[each].discard(position)
        self._units.pop(position, None)

    def _replace(self, position: int, unit: Unit) -> None:
        old = self._calls[position]
        self._remove(position)
        self._enter(position, replace(old, inputs=(*unit.inputs,), outputs=(*unit.outputs,)))
        self._units[position] = unit

    def _lift(self, workload: Workload) -> Stages | str:
        try:
            return lift(self._graph.functions[workload])
        except NotAProgram as error:
            return str(error)

    def _unit(self, position: int) -> Unit:
        if position in self._units:
            return self._units[position]
        call = self._calls[position]
        if isinstance(stages := self._lifted(call.workload), str):
            raise NotAProgram(f"{call.ops[-1]} is no part of a program, as {stages}")
        if len({*call.outputs} - {*call.inputs}) < len(call.outputs):
            raise NotAProgram(f"{call.ops[-1]} uses several parts of one concat")
        stages = with_literals(stages, tuple(map(self._formulas, call.inputs)))
        return joined([call], (stages, (*call.inputs, *call.outputs)))

    def _formula(self, buffer: int) -> Formula | None:
        """A weight's values stay out of the records."""
        graph = self._graph
        is_plain = buffer in graph.constants and not graph.provenance[buffer].is_weight
        return formula_of(graph.constants[buffer]) if is_plain else None

    def _gain(self, position: int) -> float:
        call = self._calls[position]
        if position in self._units:
            return 1
        own = call.workload
        if not self._is_for_gpu:
            return own.family.template_gain(own.operands, own.output.shape)
        # A program's tiles keep what a stencil reads again. A template sees unrelated operands.
        again = (each for each in call.inputs if call.inputs.count(each) > 1)
        rereads = any(most(self._operands[each].touched_bytes) >= _CACHED_BYTES for each in again)
        return own.family.gpu_gain(own.operands, own.extras, own.output) / (2 if rereads else 1)

    def _ratio(self, units: Iterable[Unit], positions: Iterable[int]) -> float:
        """Return the time of the `units`, over that of the kernels that they would replace."""
        apart = sum(self._unit(each).cycles / max(self._gain(each), 1) for each in positions)
        ratio = sum(each.cycles for each in units) / apart
        if apart > _WORTH_DOUBTING and 1 / _DOUBT < ratio < _DOUBT:
            self._doubts.add(1 / _DOUBT if ratio < 1 else _DOUBT)
        return ratio

    def _together(self, early: int, late: int) -> Unit:
        return _in_turn(self._unit(early), self._unit(late))

    def move_into_readers(self) -> None:
        for position in sorted(self._calls, reverse=True):
            outputs = self._calls[position].outputs
            readers = sorted({each for buffer in outputs for each in self._readers[buffer]})
            try:
                units = self._moved(position, readers) if readers else {}
            except NotAProgram as error:
                self._reasons[position] = error.args[0]
                continue
            for reader, unit in units.items():
                self._replace(reader, unit)
            if units:
                self._remove(position)

    def _moved(self, writer: int, readers: Sequence[int]) -> dict[int, Unit]:
        """Return the readers with the writer inside, or raise the reason against that."""
        outputs, everyone = self._calls[writer].outputs, [writer, *readers]
        nbytes = sum(most(self._operands[each].touched_bytes) for each in outputs)
        is_shown = not self._shown.isdisjoint(outputs)
        if is_shown and (nbytes < _CACHED_BYTES or readers[1:] or self._gain(writer) > 1):
            raise NotAProgram(Cause.IS_OUTPUT("the first one's result is an output of the model"))
        if any(len(self._writers[each]) > 1 for each in outputs):
            raise NotAProgram("several kernels write parts of the concat between them")
        if readers[1:] and any(self._operands[n].dtype == "bool" and nbytes == 1 for n in outputs):
            raise NotAProgram("a condition is computed only once, so that all its readers agree")
        scatters = (self._overwritten.get(each, writer) for each in self._calls[writer].inputs)
        if any(writer < each <= readers[-1] for each in scatters):
            raise NotAProgram("the first one reads a tensor that a scatter may then write in place")
        if len(readers) > _MOST_READERS:
            raise NotAProgram(f"more than {_MOST_READERS} kernels read the first one's result")
        if nbytes < _CACHED_BYTES and any(self._gain(each) > 1 for each in everyone):
            raise NotAProgram("the tensor between them stays in a cache, and a template is faster")
        for reader in readers:
            self._require_plain_reads(self._unit(writer), self._unit(reader))
        units = {reader: self._together(writer, reader) for reader in readers}
        if is_shown:
            # The reader computes it again, and the two then share that as siblings.
            units = {n: _in_turn(self._unit(writer), each) for n, each in units.items()}
        if not (ratio := self._ratio(units.values(), everyone)) < self._daring:
            cause = Cause.CLOSE_CALL if ratio < _DOUBT else Cause.OTHER
            raise NotAProgram(cause(f"together they would take about {ratio:.2f} times as long"))
        return units

    def _require_plain_reads(self, writer: Unit, reader: Unit) -> None:
        if not set(writer.outputs) <= set(reader.inputs):
            raise NotAProgram("different kernels read the first one's results")
        for buffer in writer.outputs:
            own, theirs = writer.buffers.index(buffer), reader.buffers.index(buffer)
            stage = next(each for each in writer.stages if own in each.written)
            if layout_of(stage, own) is None or points(stage.kept) != self._operands[buffer].size:
                raise NotAProgram("the first one writes only a part of the buffer between them")
            loads = (each for s in reader.stages for each in s.loads if each.detail == theirs)
            if any(each.condition is not TRUE for each in loads):
                raise NotAProgram("the second one reads the first one's result with a border")

    def join_siblings(self) -> bool:
        count = len(self._calls)
        for buffer in list(self._readers):
            is_large = most(self._operands[buffer].size) * 4 >= _SHARED_BYTES
            if is_large and len(self._readers[buffer]) <= 2 * _MOST_READERS:
                for pair in combinations(sorted(self._readers[buffer]), 2):
                    if all(each in self._calls and self._gain(each) <= 1 for each in pair):
                        self._join(*pair)
        return len(self._calls) < count

    def _join(self, early: int, late: int) -> None:
        """Either the first can wait for the second, or the second has all it needs by the first."""
        first, second = self._calls[early], self._calls[late]
        can_wait = all(n > late for each in first.outputs for n in self._readers[each])
        is_ready = all(n < early for each in second.inputs for n in self._writers[each])
        if not (can_wait or is_ready) or not set(first.outputs).isdisjoint(second.outputs):
            return
        try:
            unit = self._together(early, late)
        except NotAProgram:
            return
        scatters = any(each.scatters for each in unit.stages)
        if not scatters and self._ratio([unit], [early, late]) < self._daring:
            self._replace(late if can_wait else early, unit)
            self._remove(early if can_wait else late)

    def _program_of(self, position: int) -> Unit | None:
        try:
            return unit if (unit := self._unit(position)).program else None
        except NotAProgram:
            return None

    def result(self, converts: Callable[[float], bool]) -> FusedGraph:
        """`converts` decides for a kernel that has joined nothing, from its templates' gain."""
        functions, calls = {}, {}
        order = {id(call): position for position, call in enumerate(self._graph.calls)}
        for position, call in sorted(self._calls.items()):
            is_wanted = position in self._units or converts(self._gain(position))
            if is_wanted and (unit := self._program_of(position)):
                operands = dict(enumerate(self._operands[each] for each in unit.buffers))
                workload, *sides = as_workload(unit.program or (), operands)
                if any(map(factors_of, unit.program or ())):
                    workload = replace(workload, precision=self._precision_of(unit))
                parts = sorted({order[id(each)] for each in unit.calls})
                ops = tuple(op for each in parts for op in self._graph.calls[each].ops)
                inputs, outputs = (tuple(unit.buffers[n] for n in side) for side in sides)
                call = KernelCall(workload, ops, inputs, outputs)
                functions[workload] = FusedFunction(workload, ())
            else:
                functions[call.workload] = self._graph.functions[call.workload]
            calls[position] = call
        refusals = (*_still_true(self._graph.refusals, calls, self._units), *self._refusals(calls))
        graph = replace(self._graph, refusals=refusals, doubts=frozenset(self._doubts))
        return replace(graph, functions=functions, calls=(*calls.values(),))

    def _precision_of(self, unit: Unit) -> Precision:
        """Return the most exact of its products'."""
        if self._precision is None:
            return FULL
        own = (each.workload.precision for each in unit.calls if each.workload.family.is_product)
        return min(own, key=lambda each: each.model_tolerance, default=self._precision)

    def _refusals(self, calls: dict[int, KernelCall]) -> Iterator[Refusal]:
        for position, call in calls.items():
            readers = {each for buffer in call.outputs for each in self._readers[buffer]}
            if (reason := self._reasons.get(position)) and readers:
                yield Refusal("programs", (call.ops[-1], calls[min(readers)].ops[0]), reason)


def _in_turn(first: Unit, second: Unit) -> Unit:
    if not set(first.inputs).isdisjoint(second.outputs):
        raise NotAProgram("they use several parts of one concat")
    stages = (*first.stages, *second.stages)
    if len(stages) > _MOST_STAGES or sum(len(each.values) for each in stages) > _MOST_VALUES:
        raise NotAProgram(f"a program has up to {_MOST_STAGES} stages, {_MOST_VALUES} values")
    if any(each.scatters for each in first.stages):
        raise NotAProgram("a scatter's result is complete only when its kernel ends")
    parts = ((each.stages, each.buffers) for each in (first, second))
    unit = joined([*first.calls, *second.calls], *parts)
    if unit.program is None:
        raise NotAProgram(Cause.NO_MAP("no strides lead from the reader's loops to the writer's"))
    return unit


def _still_true(
    refusals: Iterable[Refusal], calls: dict[int, KernelCall], programs: Iterable[int]
) -> Iterator[Refusal]:
    """Leave out those whose very operators now share a program."""
    owners = {id(op): position for position in programs for op in calls[position].ops}
    for refusal in refusals:
        own = {owners.get(id(op)) for op in refusal.ops}
        if len(own) != 1 or None in own:
            yield refusal

"""Finds the record that is most like a task that has none of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, log2

from fusetune.core.device import Device
from fusetune.core.workload import Workload
from fusetune.records.index import RecordIndex, ScheduleKey
from fusetune.records.record import Record
from fusetune.search.task import Task
from fusetune.search.validity import IMPOSSIBLE

_FARTHEST = 12
"""In doublings of a size, summed."""
_OTHER_DEVICE, _OTHER_ARCHITECTURE, _OTHER_KIND_OF_WORK = 0.5, 2, 4


@dataclass(frozen=True)
class Donor:
    """A recorded winner. A twin does the same work on the same sort of device, so it is trusted."""

    key: ScheduleKey
    is_twin: bool


class Donors:
    """The shipped records give only twins: the cost model knows the rest of what they say."""

    def __init__(self, index: RecordIndex, shipped: Iterable[Record]) -> None:
        self._groups: dict[tuple[str, type], list[tuple[RecordIndex, Workload, Device]]] = (
            defaultdict(list)
        )
        self._own = index
        for each in (index, RecordIndex(shipped)):
            for workload, device in each.groups:
                self._groups[device.kind, type(workload.family)].append((each, workload, device))

    def nearest(self, task: Task) -> Donor | None:
        skeleton, found = task.workload.skeleton(), []
        for index, workload, device in self._groups[task.device.kind, type(task.workload.family)]:
            try:
                is_alike = device.likeness == task.device.likeness
                is_twin = is_alike and workload.skeleton() == skeleton
                distance = _distance(workload, task.workload) + _device_distance(
                    device, task.device
                )
            except IMPOSSIBLE:
                continue
            if distance <= _FARTHEST and (is_twin or index is self._own):
                records = index.groups[workload, device]
                order = (
                    not is_twin,
                    index is not self._own,
                    distance,
                    (workload, device) != (task.workload, task.device),
                    all(each.is_hint for each in records),
                    -len(records),
                    workload.key,
                    repr(device),
                )
                found.append((order, index, workload, device))
        names = {template.name for template in task.templates}
        for order, index, workload, device in sorted(found, key=lambda each: each[0]):
            newest = index.newest_revisions(workload, device)
            revisions = {name: newest[name] for name in names & newest.keys()}
            for winner in index.ranking(workload, device, revisions)[:1]:
                return Donor(winner.key, not order[0])
        return None


def _doublings(a: Iterable[float], b: Iterable[float]) -> float:
    return sum(abs(log2(x / y)) for x, y in zip(a, b, strict=True))


def _device_distance(a: Device, b: Device) -> float:
    other = _OTHER_DEVICE * (a != b) + _OTHER_ARCHITECTURE * (a.isa != b.isa)
    return other + _doublings(a.traits[:1], b.traits[:1])


def _sizes(workload: Workload) -> list[int]:
    return workload.family.sizes(workload.operands, workload.output.shape)


def _distance(a: Workload, b: Workload) -> float:
    if len(_sizes(a)) != len(_sizes(b)) or a.precision != b.precision:
        return inf
    if a.family.outline() != b.family.outline():
        return inf
    # The first size is the batch, the rows or the pixels, on which a schedule depends least.
    sizes = 0.5 * _doublings(_sizes(a)[:1], _sizes(b)[:1]) + _doublings(
        _sizes(a)[1:], _sizes(b)[1:]
    )
    return sizes + _OTHER_KIND_OF_WORK * (a.family != b.family)

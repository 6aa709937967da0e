"""What a log holds for each workload on each device, in words and numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusetune.core.device import Device
from fusetune.core.workload import Workload
from fusetune.records.index import RecordIndex
from fusetune.records.record import Failure, Record, Timing


@dataclass(frozen=True)
class Overview:
    """The best schedule is None where every trial failed. `curve` has each trial's ms, in order."""

    device: str
    workload: str
    trials: int
    failures: int
    time_ms: float | None
    template: str | None
    knobs: Mapping[str, int] | None
    curve: tuple[float, ...]
    layer: str
    flops: int
    traffic_bytes: int

    @property
    def best(self) -> tuple[str, str]:
        """The time and the schedule, as text."""
        knobs = " ".join(f"{name}={value}" for name, value in (self.knobs or {}).items())
        return (f"{self.time_ms:.4f}", f"{self.template} {knobs}") if self.time_ms else ("-", "-")


def describe(workload: Workload) -> str:
    if workload.parts:
        return f"group of {len(workload.parts)}: {describe(workload.parts[0])}, …"
    shapes = ("×".join(map(str, each.shape)) or "scalar" for each in workload.operands[:2])
    steps = "".join(f" + {step.op}" for step in workload.epilogue[:4])
    return workload.family.describe(", ".join(shapes)) + steps


def overviews(index: RecordIndex) -> list[Overview]:
    return [row for device in sorted(index.devices, key=str) for row in overviews_on(index, device)]


def overviews_on(index: RecordIndex, device: Device) -> list[Overview]:
    """Return them with the slowest first. Only each template's newest revision is ranked."""
    rows = []
    for workload in [work for work, own in index.groups if own == device]:
        records = index.groups[workload, device]
        layers = sorted((each.date, each.search.layer) for each in records if each.search)
        revisions = index.newest_revisions(workload, device)
        best = next(iter(index.ranking(workload, device, revisions)), None)
        failures, curve = sum(isinstance(r.outcome, Failure) for r in records), _curve(records)
        rows.append(
            Overview(
                device=str(device),
                workload=describe(workload),
                trials=len(curve) + failures,
                failures=failures,
                time_ms=None if best is None else 1e3 * best.seconds,
                template=None if best is None else best.key[0],
                knobs=None if best is None else dict(best.key[1]),
                curve=curve,
                layer=layers[-1][1] if layers else "",
                **_work(workload),
            )
        )
    return sorted(rows, key=lambda row: (-(row.time_ms or 0), row.workload))


def _work(workload: Workload) -> dict[str, int]:
    """A log may describe a workload that no model can have."""
    try:
        return {"flops": workload.flops, "traffic_bytes": workload.touched_bytes}
    except (LookupError, ValueError, TypeError, ArithmeticError):
        return {"flops": 0, "traffic_bytes": 0}


def search_histories(index: RecordIndex, device: Device) -> dict[str, list[tuple[float, float]]]:
    """Return the (seconds, model's ms) of each search, by its start. A search opens with a trial
    of each kernel, and until those are over the model's time is partly a guess.
    """
    trials = defaultdict(list)
    groups = (records for (_, own), records in index.groups.items() if own == device)
    for number, records in enumerate(groups):
        for each in filter(None, (record.search for record in records)):
            trials[each.started].append((each.seconds, each.model_ms, number))

    def after_opening(own: list[tuple[float, float, int]]) -> list[tuple[float, float]]:
        kernels = [kernel for *_, kernel in own]
        opening = next((n for n, each in enumerate(kernels) if each in kernels[:n]), len(own))
        points = [(seconds, ms) for seconds, ms, _ in own]
        return [each for each in points if each[0] > points[opening - 1][0]] or points[-1:]

    return {started: after_opening(sorted(trials[started])) for started in sorted(trials)}


def _curve(records: Sequence[Record]) -> tuple[float, ...]:
    """Hints are left out once there is a time of today's kind."""
    timed = [each for each in records if isinstance(each.outcome, Timing) and not each.is_verdict]
    comparable = [each for each in timed if not each.is_hint] or timed
    outcomes = (each.outcome for each in sorted(comparable, key=lambda record: record.date))
    return tuple(1e3 * e.seconds for e in outcomes if isinstance(e, Timing) and not e.confirmed)

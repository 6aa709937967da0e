"""What the search asks of whatever measures for it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from fusetune.fusion.ir.fused import FusedFunction
from fusetune.records.record import Failure, Timing
from fusetune.schedules.template import Schedule


@dataclass(frozen=True)
class Candidate:
    function: FusedFunction
    schedule: Schedule


@dataclass(frozen=True)
class Trial:
    """`outcome` is None if the unfused function would not run, so that nothing can be verified."""

    candidate: Candidate
    outcome: Timing | Failure | None
    detail: str = ""


class Evaluator(Protocol):
    """A `deadline` is a time of `time.monotonic`. What has not ended by then is given up."""

    @property
    def batch_size(self) -> int:
        """How many candidates keep it busy."""

    def measure(self, candidates: Sequence[Candidate], deadline: float) -> Iterable[Trial]:
        """Give each candidate's trial as soon as it ends."""

    def confirm(self, finalists: Sequence[Candidate], deadline: float) -> Iterable[Trial]:
        """Time again, in turn, verified candidates of one workload."""

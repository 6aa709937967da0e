"""One measurement of one schedule. docs/records.md specifies the stored form."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar, get_args

from fusetune.core.device import Device, device_from_json
from fusetune.core.workload import Workload
from fusetune.system.versions import versions

T = TypeVar("T")

FORMAT = 1
IN_MODEL = "model"
"""The method of a time that was taken inside a whole model, for the schedule that won there."""
_OPTIONAL = ("method", "added_bytes")
_MOST_KEPT = 1 << 14
_DEVICE_KINDS = tuple(each.kind for each in get_args(Device))


class NewerRecordError(ValueError):
    """A later release wrote the record."""


class ForeignRecordError(ValueError):
    """Another tuner wrote the record."""


@dataclass(frozen=True, slots=True)
class Timing:
    """The time of a verified schedule. `spread` is the interquartile range over the median.

    A `confirmed` time was taken in turn with the workload's other finalists. `added_bytes` are
    what the schedule's packing adds to the weights.
    """

    seconds: float
    spread: float
    runs: int
    confirmed: bool = False
    method: str = ""
    added_bytes: int = 0


@dataclass(frozen=True)
class Failure:
    """Why a schedule has no time: `build`, `spill`, `run`, `crash`, `timeout` or `wrong`."""

    failure: str


@dataclass(frozen=True, slots=True)
class Occasion:
    """Where a trial stood in the search that `started` then: after so many `seconds`, with the
    model's kernels at `model_ms` in all. `layer` is the source's first that has this workload.
    """

    started: str
    seconds: float
    model_ms: float
    layer: str


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True, slots=True)
class Record:
    workload: Workload
    device: Device
    template: str
    revision: int
    knobs: Mapping[str, int]
    outcome: Timing | Failure
    versions: Mapping[str, str] = field(default_factory=versions)
    date: str = field(default_factory=now)
    search: Occasion | None = None

    @property
    def is_verdict(self) -> bool:
        return isinstance(self.outcome, Timing) and self.outcome.method == IN_MODEL

    @property
    def is_hint(self) -> bool:
        """Whether it is a time that cannot be compared with today's, and so only guides.

        Releases once put events around single launches on a GPU, which adds about 3 µs to each.
        """
        today = self.device.timing_method
        return isinstance(self.outcome, Timing) and self.outcome.method != today

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "template": self.template,
            "revision": self.revision,
            "knobs": dict(self.knobs),
            "outcome": {k: v for k, v in asdict(self.outcome).items() if v or k not in _OPTIONAL},
            **({"search": asdict(self.search)} if self.search else {}),
            "date": self.date,
            "workload": self.workload.to_json(),
            "device": asdict(self.device),
            "versions": dict(self.versions),
        }

    @staticmethod
    def from_json(data: Any) -> Record:
        """Raise ValueError, with the reason, for anything but a record that we can read."""
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise _foreign(data)
        if data["format"] > FORMAT:
            raise NewerRecordError(
                f"it has record format {data['format']}; upgrade fusetune to read it"
            )
        try:
            return Record._read(data)
        except ValueError as error:
            kind = _member(data.get("device"), "kind")
            is_new_kind = isinstance(kind, str) and kind not in _DEVICE_KINDS
            if is_new_kind or is_later_release(data.get("versions")):
                raise NewerRecordError(f"{error}; upgrade fusetune to read it") from error
            raise

    @staticmethod
    def _read(data: Mapping[str, Any]) -> Record:
        try:
            if not {*map(type, data["knobs"].values())} <= {int}:
                raise ValueError("its knobs are not whole numbers")
            workload = _shared(data["workload"], Workload.from_json)
            device = _shared(data["device"], device_from_json)
            used = _shared(data["versions"], dict)
            template, revision = sys.intern(data["template"]), int(data["revision"])
            outcome = _outcome(data["outcome"])
            return Record(
                workload,
                device,
                template,
                revision,
                data["knobs"],
                outcome,
                used,
                str(data["date"]),
                _occasion(data["search"]) if "search" in data else None,
            )
        except KeyError as error:
            raise ValueError(f"it lacks the field {error}") from error
        except (TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError(f"a field has the wrong type ({error})") from error


def is_later_release(used: Any) -> bool:
    """Tell by a record's `versions`, which may be anything."""

    def numbers(text: object) -> list[int]:
        return [int(each) for each in re.findall(r"\d{1,9}", str(text))[:3]]

    return numbers(_member(used, "fusetune")) > numbers(versions()["fusetune"])


def _member(data: Any, name: str) -> object:
    return data.get(name) if isinstance(data, dict) else None


_built: dict[int, tuple[Any, Any]] = {}
"""By the identity of the JSON, which the lines of a log share. Holding that keeps it unique."""


def _shared(data: Any, build: Callable[[Any], T]) -> T:
    if not isinstance(data, dict):
        raise TypeError("it is not an object")
    if (known := _built.get(id(data))) is None:
        if len(_built) >= _MOST_KEPT:
            _built.clear()
        known = _built[id(data)] = data, build(data)
    value: T = known[1]
    return value


def _foreign(data: Any) -> ValueError:
    tuner = None
    if isinstance(data, dict) and (
        {"input", "config", "result"} <= {*data} or {"i", "r"} <= {*data}
    ):
        tuner = "AutoTVM or TVM's auto-scheduler"
    elif (
        isinstance(data, list)
        and len(data) == 2
        and isinstance(data[0], int | str)
        and isinstance(data[1], list | str)
    ):
        tuner = "MetaSchedule"
    if tuner is None:
        return ValueError("it is not a fusetune record")
    return ForeignRecordError(
        f"it is from {tuner}, whose schedules fusetune cannot use; tune the model again"
    )


def _outcome(data: Mapping[str, Any]) -> Timing | Failure:
    if "failure" in data:
        return Failure(str(data["failure"]))
    seconds = float(data["seconds"])
    if not 0 < seconds < math.inf:
        raise ValueError(f"its time is {seconds}")
    spread, runs, method = float(data["spread"]), int(data["runs"]), str(data.get("method", ""))
    added = max(0, int(data.get("added_bytes", 0)))
    return Timing(seconds, spread, runs, bool(data["confirmed"]), sys.intern(method), added)


def _occasion(data: Mapping[str, Any]) -> Occasion:
    started, layer = (sys.intern(data[key]) for key in ("started", "layer"))
    return Occasion(started, float(data["seconds"]), float(data["model_ms"]), layer)

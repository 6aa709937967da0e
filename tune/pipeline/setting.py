"""What a request needs besides its model: a device, the tools for it, and the records."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusetune.backends.backend import Backend
from fusetune.backends.registry import BACKENDS, backend_for
from fusetune.backends.targets import check_measurable, resolve_device
from fusetune.core.device import Device
from fusetune.core.errors import UsageError
from fusetune.core.precision import Precision
from fusetune.measure.remote import connect
from fusetune.measure.runners import Runners
from fusetune.pipeline.request import Request
from fusetune.records.index import RecordIndex
from fusetune.records.log import check_appendable, default_log, read_logs
from fusetune.system.files import check_writable


@dataclass(frozen=True)
class Setting:
    """The device's back end, the records at hand, and the runners of a device that is elsewhere."""

    backend: Backend[Any]
    log: Path
    index: RecordIndex
    remote: Runners | None
    cautions: tuple[str, ...] = ()

    @property
    def device(self) -> Device:
        device: Device = self.backend.device
        return device


def prepare(request: Request) -> Setting:
    """Refuse whatever can be refused without the model."""
    if request.output is not None:
        check_writable(request.output)
    log = request.log or default_log()
    if request.budget is not None and log.exists():
        check_appendable(log)
    # Only a log that the user named for `build` has to exist.
    own_log = [log] if log.exists() or (request.log and request.budget is None) else []
    index = RecordIndex(read_logs([*own_log, *request.records]))
    backend, remote = _backend(request, index)
    return Setting(backend, log, index, remote, _unused_records(request, index, backend.device))


def _unused_records(request: Request, index: RecordIndex, device: Device) -> tuple[str, ...]:
    """Return a caution if the user gave records to build from, and all are for another kind."""
    kinds = sorted({each.kind for each in index.devices})
    were_given = request.records or (request.log and not request.budget)
    if not (were_given and kinds) or device.kind in kinds:
        return ()
    return (f"the records are all for {' and '.join(kinds)}, so none serves {device}",)


def _backend(request: Request, index: RecordIndex) -> tuple[Backend[Any], Runners | None]:
    if request.rpc is None:
        device, remote = resolve_device(request.target, request.threads, index.devices), None
    else:
        device, remote = connect(request.rpc, request.target, request.threads)
    backend = in_precision(request.precision, backend_for(device, request.device_index))
    if request.budget is not None and remote is None:
        check_measurable(device, request.device_index)
    backend.check_tools()
    return backend, remote


def in_precision(precision: Precision, backend: Backend[Any]) -> Backend[Any]:
    if precision.back_ends is not None and backend.kind not in precision.back_ends:
        other = BACKENDS[precision.back_ends[0]]
        raise UsageError(
            f"--precision {precision.name} is for {other.title}s, and the target is the "
            f"{backend.title}; leave it out, or name a {other.title}, as in --target "
            f"{other.example_target}"
        )
    return backend.for_precision(precision)

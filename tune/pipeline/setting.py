"""What a request needs besides its model: a device, the tools for it, and the records."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fusetune.codegen.target import check_measurable, check_tools, resolve_device
from fusetune.core.device import Device, Gpu
from fusetune.core.errors import UsageError
from fusetune.core.files import check_writable
from fusetune.measure.remote import connect
from fusetune.measure.runners import Runners
from fusetune.pipeline.request import Request
from fusetune.records.index import RecordIndex
from fusetune.records.log import check_appendable, default_log, read_logs


@dataclass(frozen=True)
class Setting:
    """The device, the records at hand, and the runners of a device that is elsewhere."""

    device: Device
    log: Path
    index: RecordIndex
    remote: Runners | None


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
    device, remote = _device(request, index)
    return Setting(device, log, index, remote)


def _device(request: Request, index: RecordIndex) -> tuple[Device, Runners | None]:
    if request.rpc is None:
        device, remote = resolve_device(request.target, request.threads, index.devices), None
    else:
        device, remote = connect(request.rpc, request.target, request.threads)
    if not isinstance(device, Gpu) and request.fusion.precision != "fp32":
        raise UsageError(
            f"--precision {request.fusion.precision} is for GPUs, and the target is the CPU; "
            "leave it out, or name a GPU, as in --target cuda:sm_90"
        )
    if request.budget is not None and remote is None:
        check_measurable(device, request.gpu)
    check_tools(device)
    return device, remote

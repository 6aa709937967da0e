"""Every template, by the kind of device that it is for."""

from tvm.tirx import PrimFunc

from fusetune.core.device import Device
from fusetune.core.workload import Workload
from fusetune.schedules.cpu.conv import DirectConv
from fusetune.schedules.cpu.depthwise import Depthwise
from fusetune.schedules.cpu.elementwise import Elementwise
from fusetune.schedules.cpu.generic import Generic
from fusetune.schedules.cpu.matmul import Matmul
from fusetune.schedules.cpu.pool import Pool
from fusetune.schedules.cpu.winograd import Winograd
from fusetune.schedules.template import Template

TEMPLATES: dict[str, tuple[type[Template], ...]] = {
    "cpu": (Matmul, DirectConv, Winograd, Depthwise, Pool, Elementwise, Generic),
}


def templates_for(workload: Workload, device: Device, body: PrimFunc | None) -> list[Template]:
    """Return the templates that can compute `workload`. Each family has at least one."""
    return [
        each(workload, device, body) for each in TEMPLATES[device.kind] if each.accepts(workload)
    ]

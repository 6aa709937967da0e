"""Every back end, by the kind of its devices."""

from __future__ import annotations

from typing import Any

from fusetune.backends.backend import Backend
from fusetune.backends.cpu.backend import CpuBackend
from fusetune.backends.cuda.backend import CudaBackend
from fusetune.core.device import Device

# With no target, the last one that offers a device has its way.
BACKENDS: dict[str, type[Backend[Any]]] = {each.kind: each for each in (CpuBackend, CudaBackend)}


def backend_for(device: Device, index: int = 0) -> Backend[Any]:
    return BACKENDS[device.kind](device, index)

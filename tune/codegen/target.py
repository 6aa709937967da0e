"""From `--target` and `--threads` to a device, and the checks that code can be made for it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from math import prod

import tvm
from tvm.target import codegen

from fusetune.codegen.linker import find_linker
from fusetune.codegen.nvrtc import check_nvrtc
from fusetune.core import driver, host
from fusetune.core.device import GPU_ARCHITECTURES, INSTRUCTION_SETS, Cpu, Device, Gpu
from fusetune.core.driver import NoGpuError
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.core.workload import Workload

_LLVM_FEATURES = {"avx512": "avx512vl", "avx2": "avx2", "sse4": "sse4.2", "neon": "neon"}
_MOST_GPU_ELEMENTS = 2**31 - 2**24
"""Kernels count in 32 bits, and their last tiles reach past a tensor's end."""


def resolve_device(
    target: str | None, threads: int | None, recorded: Iterable[Device] = ()
) -> Device:
    """With no target, take the GPU if there is one, unless `threads` speaks of the CPU.

    A device that is not here is named by its instruction set, or as one that is `recorded`.
    """
    if target is None:
        return (_default_gpu() if threads is None else None) or _cpu(None, threads)
    if (index := driver.gpu_index(target)) is not None:
        try:
            return driver.local_gpu(index)
        except NoGpuError as error:
            raise FusetuneError(f"the target {target} cannot be used, since {error}") from error
    if named := _named(str(target), threads, recorded):
        return named
    kind, isa = _parse(str(target))
    if kind == "cpu":
        return _cpu(isa, threads)
    if isa is None:
        try:
            return driver.local_gpu()
        except NoGpuError as error:
            raise _unmeasurable("cuda:sm_90", str(error)) from error
    return here if (here := driver.gpu_here()) and here.isa == isa else GPU_ARCHITECTURES[isa]


def _named(target: str, threads: int | None, recorded: Iterable[Device]) -> Device | None:
    """Match a device as `records show` prints it, or else by its model alone."""
    here = [] if target.startswith("cpu") else [driver.gpu_here()]
    devices = [each for each in (*here, *recorded) if each is not None]
    name = target.removeprefix("cuda:").removeprefix("cpu:")
    found = [e for e in devices if str(e) == name] or [e for e in devices if e.model == name]
    if not found or isinstance(found[0], Gpu):
        return found[0] if found else None
    cpu = max((each for each in found if isinstance(each, Cpu)), key=lambda each: each.threads)
    return replace(cpu, threads=threads or cpu.threads)


def check_measurable(device: Device, gpu: int = 0) -> None:
    here: Device
    if isinstance(device, Cpu):
        available = host.instruction_sets()
        here = host.host_device(
            device.isa if device.isa in available else available[0], device.threads
        )
    else:
        try:
            here = driver.local_gpu(gpu)
        except NoGpuError as error:
            raise _unmeasurable(f"cuda:{device.isa}", str(error)) from error
    if here != device:
        kind = "GPU" if isinstance(device, Gpu) else "processor"
        raise _unmeasurable(
            f"{device.kind}:{device.isa}", f"this machine's {kind} is another ({here})"
        )


def _unmeasurable(target: str, reason: str) -> FusetuneError:
    return FusetuneError(
        f"nothing can be measured for this target, since {reason}; `fusetune build MODEL --target "
        f"{target}` builds for it without running anything, and `tune --rpc` measures on "
        "another machine's"
    )


def _default_gpu() -> Gpu | None:
    """A GPU that was not asked for is passed over, with a warning, if it cannot be built for."""
    try:
        gpu = driver.local_gpu()
        check_nvrtc(gpu.isa)
    except FusetuneError as error:
        if type(error) is not NoGpuError:
            warnings.warn(f"using the CPU and not the GPU: {error}", stacklevel=1)
        return None
    return gpu


def _cpu(isa: str | None, threads: int | None) -> Cpu:
    available = host.instruction_sets()
    if isa is not None and isa not in available:
        return Cpu("any processor", isa, host.check_threads(threads))
    if not available:
        raise FusetuneError(f"this processor has none of {', '.join(INSTRUCTION_SETS)}")
    return host.host_device(isa or available[0], host.check_threads(threads))


def _parse(target: str) -> tuple[str, str | None]:
    """Return the kind of device, and its instruction set if the target gives one."""
    here = driver.gpu_here()
    known = {
        "cpu": [*INSTRUCTION_SETS],
        "cuda": [*GPU_ARCHITECTURES, *([here.isa] if here else [])],
    }
    kind, colon, isa = ("cpu" if target == "llvm" else target).partition(":")
    if kind in known and (not colon or isa in known[kind]):
        return kind, isa or None
    unknown = UsageError(
        f"the target {target!r} is not supported; use cpu, cuda, cuda:1, cpu:ISA with one of "
        f"{', '.join(INSTRUCTION_SETS)}, cuda:ARCH with one of {', '.join(GPU_ARCHITECTURES)}, the "
        "name of a device in the records, or a TVM tag or target JSON of the kind llvm or cuda"
    )
    if kind in known:
        raise unknown
    try:
        parsed = tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise unknown from error
    if parsed.kind.name == "llvm":
        for name, feature in _LLVM_FEATURES.items():
            if codegen.target_has_features(feature, parsed):
                return "cpu", name
    if parsed.kind.name == "cuda" and (isa := parsed.attrs["arch"].rstrip("af")) in known["cuda"]:
        return "cuda", isa
    raise unknown


def check_tools(device: Device) -> None:
    find_linker(device)
    if isinstance(device, Gpu):
        check_nvrtc(device.isa)


def check_sizes(workloads: Iterable[Workload], device: Device) -> None:
    for operand in (each for w in workloads for each in (*w.inputs, *w.outputs)):
        if isinstance(device, Gpu) and max(operand.size, prod(operand.shape)) > _MOST_GPU_ELEMENTS:
            raise FusetuneError(
                f"a tensor of shape {operand.shape} is too large for GPU kernels, which take up to "
                f"{_MOST_GPU_ELEMENTS:,} elements; use a smaller batch, or --target cpu"
            )

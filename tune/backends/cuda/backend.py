"""Lowers to CUDA C for NVRTC, links in the launcher, and times kernels inside CUDA graphs."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import resources
from math import prod
from pathlib import Path
from typing import Any, Self

import tvm
from tvm import tirx

from fusetune.backends.backend import Backend, kernel_of, unmeasurable
from fusetune.backends.cuda.bfloat16 import bfloat16_as_bits
from fusetune.backends.cuda.dependent_launch import NEVER_OVERLAPS, launch_dependently
from fusetune.backends.cuda.imports import compile_imports, cuda_sources, pack_imports
from fusetune.backends.cuda.launcher.sources import write_launcher
from fusetune.backends.cuda.nvrtc import check_nvrtc
from fusetune.backends.cuda.own_launches import HAS_LAUNCHER, launch_through_launcher
from fusetune.backends.cuda.timing import CudaKernel
from fusetune.backends.cuda.toolchain import toolchain
from fusetune.backends.cuda.weights import UploadedWeights
from fusetune.backends.guarded import Guarded
from fusetune.codegen.link import link
from fusetune.codegen.linker import find_linker
from fusetune.codegen.lower import Lowering
from fusetune.codegen.plan import Plan, ScheduledFunction
from fusetune.codegen.weights import Weights
from fusetune.core.arrays import Array
from fusetune.core.device import GPU_ARCHITECTURES, WGMMA_CAPABILITY, Gpu
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.core.precision import HALF, TF32, Precision
from fusetune.core.size import most
from fusetune.core.workload import Workload
from fusetune.runtime.cuda_context import start_cuda, working_on
from fusetune.runtime.cuda_libraries import LINKED_MAJOR
from fusetune.runtime.loaders import CudaLoader
from fusetune.schedules.cuda import hopper
from fusetune.schedules.cuda.occupancy import PORTABLE_SHARED_BYTES
from fusetune.schedules.cuda.threads import MOST_COUNTED
from fusetune.schedules.template import Schedule
from fusetune.system import driver
from fusetune.system.driver import NoGpuError
from fusetune.system.environment import default_variable

_EXCLUSIVE = {
    f"{isa}a"
    for isa, gpu in GPU_ARCHITECTURES.items()
    if gpu.capability >= WGMMA_CAPABILITY and gpu.shared_bytes > 2 * PORTABLE_SHARED_BYTES
}
"""The targets whose blocks may take all of a large shared memory."""


def _capability(isa: str) -> int:
    return int(isa.removeprefix("sm_").removesuffix("a"))


class CudaBackend(CudaLoader, Backend[Gpu]):
    title, noun, example_target = "GPU", "GPU", "cuda:sm_90"
    is_gpu = True

    @classmethod
    def instruction_sets(cls) -> list[str]:
        known = {*GPU_ARCHITECTURES, *_EXCLUSIVE, *(gpu.isa for gpu in cls.nameable_devices())}
        oldest = min(each.capability for each in GPU_ARCHITECTURES.values())
        with suppress(FusetuneError):
            known |= {each for each in toolchain().architectures() if _capability(each) >= oldest}
        return sorted(known, key=lambda isa: (_capability(isa), isa))

    @classmethod
    def device_for(cls, isa: str | None, threads: int | None) -> Gpu:
        if isa is not None:
            here, wanted = driver.gpu_here(), _capability(isa)
            if here is None or here.capability != wanted:
                here = [gpu for gpu in GPU_ARCHITECTURES.values() if gpu.capability <= wanted][-1]
            return replace(here, isa=f"sm_{wanted}", is_exclusive=isa in _EXCLUSIVE)
        try:
            return driver.local_gpu()
        except NoGpuError as error:
            raise unmeasurable(cls.example_target, str(error)) from error

    @classmethod
    def default_device(cls, threads: int | None) -> Gpu | None:
        """`threads` speaks of the CPU. A GPU that cannot be built for gets a warning."""
        if threads is not None:
            return None
        try:
            gpu = driver.local_gpu()
            check_nvrtc(gpu.isa)
            if reason := cls(gpu).obstacle(toolchain().release):
                raise FusetuneError(f"a module for it {reason}")
            if toolchain().release // 1000 < LINKED_MAJOR:
                start_cuda()
        except FusetuneError as error:
            if type(error) is not NoGpuError:
                warnings.warn(f"using the CPU and not the GPU: {error}", stacklevel=1)
            return None
        return gpu

    @classmethod
    def isa_of(cls, target: tvm.target.Target) -> str | None:
        return str(target.attrs["arch"]).rstrip("af") if target.kind.name == "cuda" else None

    @classmethod
    def numbered_device(cls, target: str) -> Gpu | None:
        try:
            return None if (index := driver.gpu_index(target)) is None else driver.local_gpu(index)
        except NoGpuError as error:
            raise FusetuneError(f"the target {target} cannot be used, since {error}") from error

    @classmethod
    def nameable_devices(cls) -> list[Gpu]:
        return [here] if (here := driver.gpu_here()) else []

    @classmethod
    def among_namesakes(cls, devices: Sequence[Gpu], threads: int | None) -> Gpu:
        return replace(devices[0], is_exclusive=False)

    def device_here(self) -> Gpu:
        return driver.local_gpu(self.index)

    def check_tools(self) -> None:
        super().check_tools()
        check_nvrtc(self.device.isa)

    def for_precision(self, precision: Precision) -> Self:
        if self.device.capability < precision.oldest_capability:
            raise UsageError(
                f"--precision {precision.name} needs a GPU of sm_{precision.oldest_capability} or "
                f"later, and the target is {self.device.isa}; use --precision {HALF.name}"
            )
        return self

    @property
    def mixable(self) -> list[Precision]:
        """bfloat16 is no faster than float16, and TF32 has its range."""
        return [each for each in (HALF, TF32) if each.oldest_capability <= self.device.capability]

    def less_portable(self) -> tuple[Gpu, str] | None:
        if (isa := f"{self.device.isa}a") not in _EXCLUSIVE or self.device.is_exclusive:
            return None
        clause = f"--target cuda:{isa}, whose modules run on no newer GPU,"
        return replace(self.device, is_exclusive=True), clause

    def check_sizes(self, workloads: Iterable[Workload]) -> None:
        for operand in (each for w in workloads for each in (*w.inputs, *w.outputs)):
            if max(most(operand.size), most(prod(operand.shape))) > MOST_COUNTED:
                shape = tuple(map(most, operand.shape))
                raise FusetuneError(
                    f"a tensor of shape {shape} is too large for GPU kernels, which take "
                    f"up to {MOST_COUNTED:,} elements; use a smaller batch, or --target cpu"
                )

    def tvm_target(self, label: str = "") -> tvm.target.Target:
        return tvm.target.Target({"kind": "cuda", "arch": self.device.isa, "model": label}, "llvm")

    def passes(self, dependent_launch: bool) -> Lowering:
        overlapping = launch_dependently(all_kernels=dependent_launch)
        # The buffers are flat already, and FlattenBuffer would widen each index to 64 bits.
        return Lowering(
            direct=[tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()],
            after_split=[*[overlapping] * self.can_launch_dependently, launch_through_launcher()],
        )

    @contextmanager
    def lowering(self, dependent_launch: bool = False) -> Iterator[str]:
        """Where there is a driver, TVM would compile CUDA C at once, by its own options."""
        with default_variable("TVM_COMPILE_FORCE_FALLBACK", "1"):
            with super().lowering(dependent_launch) as name:
                yield name

    def compile_function(self, function: tirx.PrimFunc, name: str = "kernel") -> Any:
        return super().compile_function(bfloat16_as_bits(function), name)

    def compile_trial(self, function: tirx.PrimFunc) -> Any:
        return self.compile_function(function.with_attr(NEVER_OVERLAPS, True))

    def in_module(self, function: ScheduledFunction) -> tirx.PrimFunc:
        """TVM writes a source for each distinct target, and NVRTC compiles them side by side."""
        attributes = {"target": self.tvm_target(function.name), HAS_LAUNCHER: True}
        return bfloat16_as_bits(function.function).with_attrs(attributes)

    def source(self, function: tirx.PrimFunc, name: str) -> str:
        return "".join(cuda_sources(self.compile_function(function, name)))

    def spilled_bytes(self, module: Any) -> int:
        """This is the compiler's own report. Linking reuses its work."""
        compiled = compile_imports(module, self.device.isa).values()
        return max((each.spill_bytes for each in compiled), default=0)

    def spills(self, schedule: Schedule, name: str) -> bool:
        return self.spilled_bytes(self.compile_function(schedule.function, name)) > 0

    @property
    def ptx_release(self) -> int:
        return toolchain().release

    @property
    def can_launch_dependently(self) -> bool:
        return self.device.capability >= hopper.CAPABILITY

    @property
    def host_triple(self) -> str:
        return platform.machine()

    def new_weights(self, folder: Path) -> UploadedWeights:
        return UploadedWeights()

    def write_sources(self, plans: Sequence[Plan], weights: Weights, folder: Path) -> list[Path]:
        assert isinstance(weights, UploadedWeights)
        return [write_launcher(plans, weights, self.device.isa, folder)]

    def link(self, module: Any, path: Path, sources: Sequence[Path] = ()) -> None:
        # With no libc to link with, the launcher asks for no particular version of it.
        flags = ["-O2", f"-I{toolchain().headers}", "-nodefaultlibs", "-lgcc"]
        pack = partial(pack_imports, self.device)
        if any("CUtensorMap" in each for each in cuda_sources(module)):
            sources = [*sources, Path(__file__).with_name("launcher") / "tensor_maps.c"]
            flags.append(f"-I{resources.files('fusetune.codegen.launcher')}")
        link(module, find_linker(self.host_triple), path, sources, flags, pack)

    def load_kernel(
        self, library: Path, buffers: Sequence[Guarded], constants: Sequence[int]
    ) -> CudaKernel:
        start_cuda()
        return CudaKernel(kernel_of(library), buffers, constants)

    @contextmanager
    def resident(self, inputs: Sequence[Mapping[str, Array]]) -> Iterator[list[dict[str, Any]]]:
        device = start_cuda(self.index)
        with working_on(self.index):
            copies = [{n: tvm.runtime.tensor(a, device) for n, a in own.items()} for own in inputs]
        try:
            yield copies
        finally:
            with working_on(self.index):
                copies.clear()

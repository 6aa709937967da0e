"""The half of each back end that a deployment has: whether a module runs here, and starting it.

This file imports neither TVM nor its runtime until a module starts.
"""

from __future__ import annotations

import mmap
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Generic, Protocol, Self, TypeVar

from fusetune.core.device import BFLOAT16_PAIRS, Cpu, Device, Gpu
from fusetune.formats.manifest import Manifest, Variant, open_checked
from fusetune.system import driver, host
from fusetune.system.cuda_packages import EXTRAS, needed_major
from fusetune.system.driver import spelled

D = TypeVar("D", bound=Device)


class Executor(Protocol):
    def run(
        self, number: int, variant: Variant, values: Sequence[Any], into: Mapping[int, Any] = {}
    ) -> list[Any]:
        """Run the variant of that number, at the sizes of `variant`, and return its `results`.

        `into` has arrays that it may use for some of those, by their positions.
        """

    def synchronize(self) -> None: ...

    def read_margins(self) -> None:
        """From now on, each input is `with_margins`, and kernels must find those beside it."""

    def instrument(self, hook: Callable[..., None]) -> None:
        """From now on, call `hook` with each step's name and arguments, before and after it."""


class StatefulExecutor(Executor, Protocol):
    def instance(self) -> Self:
        """Return one that shares only the weights. It must be reset before it runs."""

    def reset(self) -> None: ...

    def mark(self) -> None:
        """Remember the state as it is before the next call."""

    def undo(self) -> None:
        """Go back to the mark, whether or not that call has run."""

    def fill(self, new: Self) -> None:
        """Give its state to another that has been reset, and has never run."""

    def setter(self, offset: int) -> Callable[[int], None] | None:
        """Return what writes an int64 at that byte of its state, unless its code is too old."""

    def state_address(self) -> int:
        """It is 0 before a reset. Only a module that has a step is sure to tell it."""


@dataclass(frozen=True)
class ProgramNeeds:
    """What a C program needs to run a module, beyond TVM's runtime itself."""

    dlpack_device: str
    libraries: tuple[str, ...] = ()
    processor_flags: frozenset[str] = frozenset()
    has_launcher: bool = False
    """Whether it calls the module's own launcher, and not TVM's machine."""
    advice: str = ""


class Loader(ABC, Generic[D]):
    """Runs what was built for `device`, on this machine's device of that kind with this `index`."""

    kind: ClassVar[str]
    measures_rates: ClassVar[bool] = False
    """Whether its back end can give other `rates` than the nominal ones."""

    def __init__(self, device: D, index: int = 0) -> None:
        self.device: D = device
        self.index = index

    @property
    def place(self) -> str:
        """Where it runs, as `load` takes it."""
        return self.kind

    @property
    def built_threads(self) -> int:
        """The threads of the host that the kernels were scheduled for."""
        return 1

    def threads(self, asked: int | None) -> int:
        """Return the threads of the host that a call uses."""
        return 1

    def completed(self, file: BinaryIO, manifest: Manifest) -> Manifest:
        """Fill in what an older format leaves out, where no default says it."""
        return manifest

    @abstractmethod
    def obstacle(self, ptx_release: int) -> str | None:
        """Complete "the module ..." with why it cannot run on this machine, if it cannot."""

    @abstractmethod
    def start(self, file: BinaryIO, manifest: Manifest, threads: int, defers: bool) -> Executor:
        """Open the module's code. With `defers`, a call need not wait to report a bad index."""

    @abstractmethod
    def program_needs(self, manifest: Manifest) -> ProgramNeeds: ...


class CpuLoader(Loader[Cpu]):
    kind, measures_rates = Cpu.kind, True

    @property
    def built_threads(self) -> int:
        return self.device.threads

    def threads(self, asked: int | None) -> int:
        wanted = asked or min(self.device.threads, host.physical_cores())
        return min(wanted, host.usable_cpus())

    def obstacle(self, ptx_release: int) -> str | None:
        needed = self.device.target_isa
        if needed in (available := host.instruction_sets()):
            if not self.device.has_bfloat16 or BFLOAT16_PAIRS.flag in host.flags():
                return None
            needed = BFLOAT16_PAIRS.name
        return (
            f"needs the {needed} instruction set, and this processor has "
            f"{', '.join(available) or 'none that fusetune knows'}; to run it here, build it here"
        )

    def start(self, file: BinaryIO, manifest: Manifest, threads: int, defers: bool) -> Executor:
        from fusetune.runtime.cpu import start_executor

        return start_executor(file, manifest, threads)

    def program_needs(self, manifest: Manifest) -> ProgramNeeds:
        return ProgramNeeds("kDLCPU", (), self.device.flags, manifest.has_cpu_launcher)


class CudaLoader(Loader[Gpu]):
    """A module of format 1 has no launcher, and does not state which CUDA wrote its PTX."""

    kind = Gpu.kind

    @property
    def place(self) -> str:
        return f"{self.kind}:{self.index}"

    def completed(self, file: BinaryIO, manifest: Manifest) -> Manifest:
        if manifest.format > 1:
            return manifest
        # The PTX lies in the file as text. CUDA 13.x writes PTX 9.x.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            found = re.search(rb"\.version 9\.(\d+)\n\.target sm_", contents)
            return replace(manifest, ptx_release=13000 + 10 * int(found[1]) if found else 0)

    def obstacle(self, ptx_release: int) -> str | None:
        isa, capability = self.device.isa, self.device.capability
        needed = self.device.target_isa if self.device.is_exclusive else f"{isa} or newer"
        try:
            here = driver.local_gpu(self.index)
        except driver.NoGpuError as error:
            return f"needs an NVIDIA GPU of {needed}, and {error}"
        if self.device.is_exclusive and here.capability != capability:
            return (
                f"was built for {needed}, which only {isa} GPUs run, and this is {here}; build it "
                f"again here, or with --target cuda:{isa} for {isa} and newer"
            )
        if here.capability < capability:
            return f"needs a GPU of {isa} or newer, and this is {here}; build it again here"
        if ptx_release // 1000 > (major := driver.usable_majors()[0]):
            return (
                f"has code of CUDA {spelled(ptx_release)}, which the driver (CUDA "
                f"{spelled(driver.release())}) cannot load; install NVIDIA's driver 580 or later, "
                f"or run pip install '.[{EXTRAS[major]}]' in fusetune's folder and build it here"
            )
        # A cubin runs throughout its major architecture. On a later one, the PTX is compiled.
        if here.capability // 10 > capability // 10 and ptx_release > driver.release():
            return (
                f"has PTX of CUDA {spelled(ptx_release)} for {isa}, which is too new for "
                f"the driver (CUDA {spelled(driver.release())}) to compile for {here}; update the "
                f"driver, or build it with --target cuda:{here.isa}"
            )
        return None

    def start(self, file: BinaryIO, manifest: Manifest, threads: int, defers: bool) -> Executor:
        from fusetune.runtime.cuda import CudaExecutor

        has_launcher = self.program_needs(manifest).has_launcher
        return CudaExecutor(file, manifest.variants, self.index, defers, has_launcher=has_launcher)

    def program_needs(self, manifest: Manifest) -> ProgramNeeds:
        major = needed_major(manifest.ptx_release)
        return ProgramNeeds(
            "kDLCUDA",
            ("tvm_runtime_cuda",),
            has_launcher=manifest.format > 1,
            advice=f"The program needs NVIDIA's driver, and `libcudart.so.{major}` on the loader's "
            "path.",
        )


LOADERS: dict[str, type[Loader[Any]]] = {each.kind: each for each in (CpuLoader, CudaLoader)}


def loader_for(device: Device, index: int = 0) -> Loader[Any]:
    return LOADERS[device.kind](device, index)


def read_module(path: Path) -> tuple[BinaryIO, Manifest]:
    """Like `open_checked`, with the manifest completed."""
    file, manifest = open_checked(path)
    return file, loader_for(manifest.device).completed(file, manifest)

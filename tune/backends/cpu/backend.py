"""Lowers through LLVM, maps the weights from the library, and times kernels on the host."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Self

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import codegen

from fusetune.backends.backend import Backend, kernel_of
from fusetune.backends.cpu.rates import measured_rates
from fusetune.backends.cpu.timing import CpuKernel
from fusetune.backends.cpu.weights import MappedWeights
from fusetune.backends.guarded import Guarded
from fusetune.codegen.launcher.tables import copy_sources, write_tables
from fusetune.codegen.link import link
from fusetune.codegen.linker import find_linker
from fusetune.codegen.lower import REVISION, Lowering
from fusetune.codegen.plan import Plan, ScheduledFunction
from fusetune.codegen.weights import Weights
from fusetune.core import c_text
from fusetune.core.arrays import ALIGNMENT
from fusetune.core.device import BFLOAT16_LEVEL, BFLOAT16_PAIRS, INSTRUCTION_SETS, Cpu, Rates
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.core.precision import AUTO, BRAIN_FLOAT, SHORTS, Precision
from fusetune.core.workload import Workload
from fusetune.runtime.loaders import CpuLoader
from fusetune.schedules.cpu import bfloat16, loops
from fusetune.system import host
from fusetune.system.cache import cached_code
from fusetune.tir.statements import integer

_LLVM_FEATURES = {"avx512": "avx512vl", "avx2": "avx2", "sse4": "sse4.2", "neon": "neon"}


class CpuBackend(CpuLoader, Backend[Cpu]):
    title, noun, example_target = "CPU", "processor", "cpu"
    times_on_the_host = True

    @classmethod
    def instruction_sets(cls) -> list[str]:
        return host.NAMES

    @classmethod
    def device_for(cls, isa: str | None, threads: int | None) -> Cpu:
        available = host.instruction_sets()
        if isa is not None and isa not in available:
            return host.any_processor(isa, host.check_threads(threads))
        if not available:
            raise FusetuneError(f"this processor has none of {', '.join(INSTRUCTION_SETS)}")
        return host.host_device(isa or available[0], host.check_threads(threads))

    @classmethod
    def default_device(cls, threads: int | None) -> Cpu:
        return cls.device_for(None, threads)

    @classmethod
    def isa_of(cls, target: tvm.target.Target) -> str | None:
        features = _LLVM_FEATURES.items() if target.kind.name == "llvm" else ()
        isa = next((isa for isa, f in features if codegen.target_has_features(f, target)), None)
        dots = INSTRUCTION_SETS[isa].dot_products if isa else None
        return dots.name if dots and codegen.target_has_features(dots.llvm_feature, target) else isa

    @classmethod
    def among_namesakes(cls, devices: Sequence[Cpu], threads: int | None) -> Cpu:
        cpu = max(devices, key=lambda each: (each.threads, len(each.extensions)))
        return replace(cpu, threads=threads or cpu.threads)

    def device_here(self) -> Cpu:
        isa = self.device.target_isa
        return self.device_for(isa if isa in host.instruction_sets() else None, self.device.threads)

    def rates(self, weight_bytes: float = inf) -> Rates:
        can_measure = self.is_here and self.device.threads <= host.physical_cores()
        return measured_rates(self, weight_bytes) if can_measure else super().rates()

    def held_to(self, workloads: Iterable[Workload]) -> Self:
        own, device = list(workloads), self.device
        if not any(w.family.gains_from_dot_products() or w.precision.allows_shorts for w in own):
            device = replace(device, has_dot_products=False)
        if not any(each.precision.is_narrow for each in own):
            device = replace(device, has_bfloat16=False)
        return type(self)(device, self.index)

    def for_precision(self, precision: Precision) -> Self:
        is_nominal = self.device.model == host.ANY_PROCESSOR and self.device.isa == BFLOAT16_LEVEL
        if precision.is_narrow and not (self.device.has_bfloat16 or is_nominal):
            raise UsageError(
                f"--precision {precision.name} needs a processor with {BFLOAT16_PAIRS.name}, such "
                f"as AMD's since Zen 4, and the target is {self.device}; that can do --precision "
                "int16, int8 or auto, or store its weights in 16 bits by --quantize bf16"
            )
        is_used = precision.is_narrow or (precision == AUTO and self.device.has_bfloat16)
        return type(self)(replace(self.device, has_bfloat16=is_used), self.index)

    @property
    def widens_halves(self) -> bool:
        return self.device.isa != "sse4"

    @property
    def mixable(self) -> list[Precision]:
        return [SHORTS, *[BRAIN_FLOAT] * self.device.has_bfloat16]

    def tvm_target(self) -> tvm.target.Target:
        isa = INSTRUCTION_SETS[self.device.isa]
        more = [f"+{each.llvm_feature}" for each in self.device.extensions]
        level = {"kind": "llvm", "mtriple": isa.triple, "mcpu": isa.llvm_cpu}
        return tvm.target.Target({**level, "mattr": more} if more else level)

    def compile_function(self, function: tirx.PrimFunc, name: str = "kernel") -> Any:
        if self.device.has_bfloat16:
            text = tvm.ir.StringImm(bfloat16.INSTRUCTIONS)
            body = tirx.AttrStmt(integer(0), "pragma_import_llvm", text, function.body)
            function = function.with_body(body)
        return super().compile_function(function, name)

    def target_for(self, function: tirx.PrimFunc) -> tvm.target.Target:
        """LLVM's higher levels gain nothing on such code, and sometimes break its shuffles."""
        target = self.tvm_target()
        is_final = loops.IS_FINAL in function.attrs
        return tvm.target.Target({**target.export(), "opt-level": 1}) if is_final else target

    def passes(self, dependent_launch: bool) -> Lowering:
        passes = tirx.transform
        return Lowering(
            direct=[
                passes.FlattenBuffer(),
                passes.prim_func_pass(_keep_vectors_whole, opt_level=0),
                passes.UnrollLoop(),
                passes.MakePackedAPI(),
            ],
            after_stock=[passes.prim_func_pass(_keep_variables_on_stack, opt_level=0)],
        )

    @property
    def host_triple(self) -> str:
        return INSTRUCTION_SETS[self.device.isa].triple

    def new_weights(self, folder: Path) -> MappedWeights:
        return MappedWeights(folder)

    def compile_module(
        self,
        plans: Sequence[Plan],
        functions: Iterable[ScheduledFunction],
        weights: Weights,
        dependent_launch: bool,
    ) -> Any:
        """Each kernel becomes an object of its own beside the weights, or comes from the cache."""
        assert isinstance(weights, MappedWeights)
        with ThreadPoolExecutor(host.physical_cores()) as pool:
            list(pool.map(partial(self._write_object, weights.folder), functions))
        return super().compile_module(plans, (), weights, dependent_launch)

    def _write_object(self, folder: Path, own: ScheduledFunction) -> None:
        path = folder / f"{own.name}.o"

        def compiled() -> bytes:
            self.compile_function(own.function, own.name).write_to_file(str(path))
            return path.read_bytes()

        sources = REVISION, own.name, str(self.tvm_target()), tvm.ir.save_json(own.function)
        path.write_bytes(cached_code(compiled, *sources))

    def write_sources(self, plans: Sequence[Plan], weights: Weights, folder: Path) -> list[Path]:
        assert isinstance(weights, MappedWeights)
        weights.write_source()
        copy_sources(__package__, ["launcher.c"], folder)
        write_tables(plans, weights.count, folder, c_text.macros({"ALIGNMENT": ALIGNMENT}))
        return [folder / "launcher.c", *sorted(folder.glob("*.o"))]

    def link(self, module: Any, path: Path, sources: Sequence[Path] = ()) -> None:
        link(module, find_linker(self.host_triple), path, sources, ["-O1"])

    def load_kernel(
        self, library: Path, buffers: Sequence[Guarded], constants: Sequence[int]
    ) -> CpuKernel:
        arrays = [buffer.array for buffer in buffers]
        return CpuKernel(kernel_of(library), arrays, constants, self.device.threads)


def _keep_vectors_whole(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """FlattenBuffer adds an offset of 0 to each index. In a loop whose length it cannot analyse,
    it leaves that there, and a vector at such an index is moved one lane at a time.
    """

    def folded(total: Any) -> Any:
        offset = total.a.value if isinstance(total.a, tirx.Broadcast) else None
        return total.b if isinstance(offset, tirx.IntImm) and offset.value == 0 else total

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Add, folded)))


def _keep_variables_on_stack(function: tirx.PrimFunc, *_: Any) -> tirx.PrimFunc:
    """TVM would ask its workspace pool for each local cell, which could then be in no register."""

    def marked(allocation: Any) -> Any:
        buffer = allocation.buffer
        if buffer.scope() != "local" or any(size != 1 for size in buffer.ty.shape):
            return allocation
        mark = {"disable_lower_builtin": tirx.IntImm("bool", 1)}
        return tirx.AllocBuffer(buffer, {**allocation.annotations, **mark})

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AllocBuffer, marked)))

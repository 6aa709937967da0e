"""Describes what the stages have chosen in a manifest, and has the module written and opened."""

from __future__ import annotations

from collections.abc import Sequence

from fusetune.codegen.library import write_library
from fusetune.codegen.nvrtc import nvrtc_release
from fusetune.codegen.plan import ScheduledFunction
from fusetune.core.device import Device, Gpu
from fusetune.core.manifest import Kernel, Manifest, TensorSpec, Variant
from fusetune.core.scratch import scratch_folder
from fusetune.core.versions import versions
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph, KernelCall
from fusetune.runtime.module import Module, open_module
from fusetune.search.choose import Choice


def function_name(variant: int) -> str:
    return f"main_{variant}" if variant else "main"


def ptx_release(device: Device) -> int:
    return nvrtc_release() if isinstance(device, Gpu) else 0


def make_module(
    models: Sequence[Model],
    graphs: Sequence[FusedGraph],
    choices: Sequence[Choice],
    device: Device,
    gpu: int,
    *,
    dependent_launch: bool = False,
) -> Module:
    """`gpu` is the number of the one that a GPU's module is opened on."""
    chosen = {choice.task.workload: choice for choice in choices}
    functions = {
        workload: ScheduledFunction(
            c.task.name, c.schedule, c.schedule.template.emit(c.schedule.knobs)
        )
        for workload, c in chosen.items()
    }

    def kernel(call: KernelCall) -> Kernel:
        choice = chosen[call.workload]
        return Kernel(
            name=choice.task.name,
            ops=call.ops,
            launches=functions[call.workload].program.launches,
            origin=choice.origin,
            template=choice.schedule.template.name,
            knobs=choice.schedule.knobs,
            time_ms=1e3 * choice.seconds,
            flops=call.workload.flops,
            traffic_bytes=call.workload.touched_bytes,
        )

    def variant(number: int, model: Model, graph: FusedGraph) -> Variant:
        results = zip(model.output_names, graph.results, model.traced.forms, strict=False)
        return Variant(
            function=function_name(number),
            sizes=model.sizing.sizes,
            inputs=model.inputs,
            outputs=tuple(
                TensorSpec(name, result.shape, form.dtype, length_axis=form.length_axis)
                for name, result, form in results
            ),
            kernels=tuple(map(kernel, graph.calls)),
            checks=model.traced.checks,
        )

    variants = tuple(map(variant, range(len(models)), models, graphs))
    manifest = Manifest(variants, device, versions(), ptx_release(device), dependent_launch)
    with scratch_folder() as folder:
        path = folder / "module.so"
        write_library(manifest, graphs, functions, path)
        if isinstance(device, Gpu):
            return open_module(path, None, f"cuda:{gpu}", must_run=False)
        return open_module(path, device.threads, None, must_run=False)

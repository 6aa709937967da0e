"""From the fused graphs and their chosen schedules to a module's file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import tvm
from tvm import relax

from fusetune.codegen.assemble import assemble
from fusetune.codegen.launcher.tables import write_launcher
from fusetune.codegen.link import link
from fusetune.codegen.lower import lowering, tvm_target
from fusetune.codegen.plan import ScheduledFunction, make_plan
from fusetune.codegen.weights import MappedWeights, UploadedWeights
from fusetune.core.device import Gpu
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.manifest import Manifest, append_manifest
from fusetune.core.scratch import scratch_folder
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import FusedGraph

# TVM's own pipeline, less the legalisation that would turn each free reshape into a copy.
_VM_PASSES = (
    "RemovePurityChecking",
    "StaticPlanBlockMemory",
    "LowerAllocTensor",
    "KillAfterLastUse",
    "LowerRuntimeBuiltin",
    "ComputePrimValue",
    "VMShapeLower",
    "AttachGlobalSymbol",
)


def write_library(
    manifest: Manifest,
    graphs: Sequence[FusedGraph],
    functions: Mapping[Workload, ScheduledFunction],
    path: Path,
) -> None:
    """`graphs` has one for each of the manifest's variants."""
    device = manifest.device
    passes = tvm.transform.Sequential([getattr(relax.transform, name)() for name in _VM_PASSES])
    with scratch_folder() as folder:
        weights = UploadedWeights() if isinstance(device, Gpu) else MappedWeights(folder)
        try:
            pairs = zip(manifest.variants, graphs, strict=True)
            plans = [make_plan(variant, graph, functions, weights) for variant, graph in pairs]
            module = assemble(plans, functions.values(), weights)
            with lowering(device, manifest.dependent_launch) as pipeline:
                executable = relax.build(
                    module, tvm_target(device), relax_pipeline=passes, tir_pipeline=pipeline
                )
            if isinstance(weights, MappedWeights):
                sources = weights.write_sources()
            else:
                sources = [write_launcher(plans, weights, device.isa, folder)]
            link(executable.mod, device, path, sources)
            append_manifest(path, manifest)
        except Exception as error:
            raise FusetuneError(f"compiling the module failed with {summarize(error)}") from error

"""`fusetune run`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fusetune.cli.profiles import Row, profile_rows, profile_tables, trace_events
from fusetune.cli.tables import duration
from fusetune.core.arrays import Array, random_array
from fusetune.core.entries import ENCODE
from fusetune.core.errors import UsageError
from fusetune.formats.npz import read_npz, write_npz
from fusetune.system.files import replacing

if TYPE_CHECKING:
    from fusetune.runtime.module import Module


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("module", metavar="MODULE", help="a file that tune or build wrote")
    add("--inputs", metavar="IN.npz", help="the inputs by name (default: random ones)")
    add("--threads", metavar="N", type=int, help="CPU threads (default: as it was built)")
    add("--device", metavar="cuda:N", help="the GPU to run on (default: cuda:0)")
    add("-o", "--output", metavar="OUT.npz", type=Path, help="where to save the outputs")
    add("--profile", action="store_true", help="time each kernel inside the model too")
    add("--trace", metavar="FILE.json", type=Path, help="write those times for Perfetto")
    parser.set_defaults(execute=_execute)


def _execute(options: Namespace) -> str:
    from fusetune.runtime.latency import median_latency_ms
    from fusetune.runtime.module_file import load
    from fusetune.runtime.rehearsal import Rehearsal

    read = [Path(path).resolve() for path in (options.module, options.inputs) if path]
    for what, path in (("outputs", options.output), ("trace", options.trace)):
        if path and path.resolve() in read:
            raise UsageError(f"writing the {what} to {path} would replace a file that is read")
    module = load(options.module, threads=options.threads, device=options.device)
    if options.inputs:
        inputs = read_npz(options.inputs)
        _require_source(module, inputs)
    else:
        rng = np.random.default_rng(0)
        inputs = {spec.name: random_array(spec, rng) for spec in module.inputs}
    outputs = Rehearsal(module).first_call(inputs)()
    if options.output:
        write_npz(options.output, outputs)
    latency = median_latency_ms(module, inputs)
    profile = _profile(module, inputs, options.trace) if options.profile or options.trace else []
    if options.json:
        specs = [{"name": n, "shape": a.shape, "dtype": a.dtype.name} for n, a in outputs.items()]
        return json.dumps(
            {"latency_ms": latency, "threads": module.threads, "outputs": specs}
            | ({"kernels": profile} if options.profile else {})
        )
    lines = [f"{name}: {each.dtype}{list(each.shape)}" for name, each in outputs.items()]
    source = options.inputs or "random inputs"
    return "\n".join(
        [
            *(profile_tables(profile) if options.profile and profile else ()),
            *lines,
            f"built for {module.device}",
            f"{duration(latency)} with {module.threads} CPU thread(s), on {source}",
        ]
    )


def _require_source(module: Module, inputs: Mapping[str, Array]) -> None:
    """A rehearsal would draw one at random."""
    for spec in module._picker.inputs.get(ENCODE, ()):
        if spec.name not in inputs:
            raise UsageError(f"got the inputs {list(inputs)}, and the encoder needs {spec.name!r}")


def _profile(module: Module, inputs: Mapping[str, Array], trace: Path | None) -> list[Row]:
    from fusetune.runtime.profile import Profiler, median_seconds

    profiler = Profiler(module)
    kernels, calls = profiler.kernels(inputs), profiler.calls(inputs, seconds=1)
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps(trace_events(kernels, calls)).encode())
    return profile_rows(kernels, *median_seconds(calls, len(kernels)), module._manifest.device)

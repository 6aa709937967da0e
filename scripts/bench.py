"""Times fusetune beside its peers, on the CPU or on a GPU.

    python scripts/bench.py resnet18 model.onnx hf:distilbert/distilgpt2 --threads 1 2 --budget 3m
    python scripts/bench.py --target cuda
    python scripts/bench.py resnet50 --target cuda --precision fp16,bf16 --batch 1,8,32
    python scripts/bench.py --families --budget 10s
    python scripts/bench.py scripts/models/architectures.py:wide_mlp --quantize int8
    python scripts/bench.py resnet50 --precision int8 --calibration samples.npz
    python scripts/bench.py model.onnx --precision auto --calibration some.npz --samples others.npz
    python scripts/bench.py resnet50 --dim batch=1..32 --at batch=1 --at batch=8 --fixed
    python scripts/bench.py hf:distilbert/distilbert-base-uncased --dim batch=1..32 \\
        --dim sequence=1..512 --traffic batch=1..16,sequence=3..256

On the CPU, the peers are ONNX Runtime and OpenVINO, with torch.compile beside them, and a call goes
from NumPy to NumPy. OpenVINO is timed in fp32 and as it comes, which counts once we round too.
On a GPU they are eager torch and torch.compile, each at the fastest of its
settings: CUDA graphs, frozen weights, max-autotune and channels last. There a call finds its inputs
on the GPU, and waits for its outputs. With --unfused or --families, the peer is fusetune with
--no-fuse all, and with --quantize or --precision int8 it is fusetune in fp32.

With no MODEL, a GPU gets the built-in models and a Llama of 1B parameters in prefill, each at batch
1 and 32, in fp16 and bf16. --list shows the runs. One that fails does not stop the others.

Where --dim gives ranges, the CPU's peers get a model with dynamic axes. It is timed --at some
sizes, with --fixed also beside a module for just those, or on the CPU on mixed --traffic.

--before shows what the search gained, and with --neighbour it has to gain it on a busy machine.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fusetune.core.errors import FusetuneError
from fusetune.core.precision import FULL, PRECISIONS
from fusetune.core.quantization import SCHEMES
from fusetune.core.size import Range
from fusetune.formats.manifest import open_checked
from fusetune.frontends import builtin
from fusetune.frontends.inputs import parse_dims
from fusetune.frontends.resolve import model_name
from harness.engines import ENGINES, PEERS, ROUNDING_PEER, Inputs, Subject, available_engines
from harness.samples import read_samples
from harness.traffic import compare_on_traffic, describe_classes, inputs_at
from harness.turns import busy_neighbour, compare

LANGUAGE_MODEL = f"{Path(__file__).parent / 'models' / 'architectures.py'}:llama_1b"


@dataclass(frozen=True)
class Run:
    """One row of the results. `inputs` and `dims` are values of --input and --dim."""

    model: str
    inputs: tuple[str, ...]
    dims: tuple[str, ...]
    precision: str

    @property
    def name(self) -> str:
        return " ".join([model_name(self.model), *self.dims])


def make_module(run: Run, subject: Subject, options: argparse.Namespace, *more: str) -> float:
    """Return the seconds that it took."""
    start = time.perf_counter()
    command = ["build"] if options.no_tune else ["tune", "--budget", options.budget]
    command += [subject.model, "--threads", str(subject.threads), *more]
    target = f"cpu:{options.isa}" if options.isa else subject.target
    command += ["--target", target, "--precision", subject.precision]
    command += [f"--input={shape}" for shape in run.inputs]
    command += [f"--dim={size}" for size in run.dims]
    command += [f"--log={options.log}"] if options.log else []
    if subprocess.run([sys.executable, "-m", "fusetune", *command], stdout=sys.stderr).returncode:
        raise FusetuneError("could not make a module")
    return time.perf_counter() - start


def bench(
    run: Run, threads: int, options: argparse.Namespace, folder: Path
) -> Iterator[dict[str, Any]]:
    """`folder` is this run's own, and keeps its ONNX file from one thread count to the next."""
    model = run.model
    onnx = Path(model) if model.lower().endswith(".onnx") else folder / "model.onnx"
    module, is_unfused = folder / "module.so", options.unfused or options.families
    is_rounded = options.quantize or PRECISIONS[run.precision].is_integer
    baseline = folder / "baseline.so" if is_unfused or is_rounded else None
    subject = Subject(model, onnx, module, baseline, options.target, threads, run.precision)
    quantize = [f"--quantize={options.quantize}"] if options.quantize else []
    quantize += [f"--calibration={options.calibration}"] if options.calibration else []
    quantize += [f"--tolerance={options.tolerance}"] if options.tolerance else []
    if options.before:
        subject = replace(subject, before=folder / "before.so")
        untuned = argparse.Namespace(**vars(options) | {"no_tune": True})
        make_module(run, subject, untuned, f"--output={subject.before}", *quantize)
    with busy_neighbour() if options.neighbour else nullcontext():
        seconds = make_module(run, subject, options, f"--output={module}", *quantize)
    if baseline:
        plain = replace(subject, precision=FULL.name) if is_rounded else subject
        make_module(run, plain, options, f"--output={baseline}", *["--no-fuse=all"] * is_unfused)
    file, manifest = open_checked(module)
    file.close()
    variant, rng = manifest.variants[0], np.random.default_rng(0)
    if subject.target == "cpu" and not baseline and not onnx.exists():
        from harness.torch_models import export_onnx

        export_onnx(model, inputs_at(manifest.variants, {}, rng), onnx, variant)
    engines = [each for each in available_engines(subject) if each not in options.without]
    engines += ["before"] * options.before
    common = {"device": str(manifest.device), "threads": threads, "precision": run.precision}
    common |= {"build_seconds": seconds, "size_ratio": None}
    common |= {
        "file_ratio": module.stat().st_size / onnx.stat().st_size if subject.is_onnx else None
    }
    if options.traffic:
        ranges = [each for each in parse_dims(options.traffic).values() if isinstance(each, Range)]
        engines = [each for each in engines if each in ("fusetune", *PEERS["cpu"])]
        mixed = compare_on_traffic(subject, engines, manifest.variants, ranges, options.requests)
        yield {"model": f"{run.name} on {','.join(options.traffic)}", **common, **mixed}
    for dims in options.at or ([] if options.traffic else [[]]):
        sizes = {name: int(size) for name, size in (each.split("=") for each in dims)}
        row = {"model": run.name + f" at {','.join(dims)}" * bool(dims), **common}
        inputs = options.samples or [inputs_at(manifest.variants, sizes, rng)]
        if len(engines) > 1 or not options.fixed:
            yield row | timed(subject, engines, inputs, options.rounds)
        if options.fixed:
            fixed = replace(subject, baseline=folder / "fixed.so")
            own = replace(
                run, dims=tuple(f"{n}={s}" for n, s in {**variant.sizes, **sizes}.items())
            )
            row["baseline_seconds"] = make_module(own, fixed, options, f"--output={fixed.baseline}")
            yield row | timed(fixed, available_engines(fixed), inputs, options.rounds)


def timed(
    subject: Subject, engines: Sequence[str], inputs: Sequence[Inputs], rounds: int
) -> dict[str, Any]:
    results, baseline = compare(subject, engines, inputs, rounds), subject.baseline
    ours = results["fusetune"].median_ms
    rivals = [
        *PEERS[subject.target],
        "baseline",
        *[ROUNDING_PEER] * (subject.precision != FULL.name),
    ]
    peers = [results[peer].median_ms / ours for peer in rivals if peer in results]
    return {
        "engines": {e: asdict(r) | {"ratio": r.median_ms / ours} for e, r in results.items()},
        "speedup": min(peers, default=None),
        "size_ratio": subject.module.stat().st_size / baseline.stat().st_size if baseline else None,
    }


def describe(row: Mapping[str, Any]) -> str:
    size = row["size_ratio"]
    peer = f"the baseline, at {size:.1%} of its size" if size else "the faster peer"
    verdict = f"{row['speedup']:.2f}x {peer}" if row["speedup"] else "no peer was run"
    # A file may be quantised already, and then computes in integers whatever is asked for.
    precision = "" if row["precision"] == FULL.name else f" in {row['precision']}"
    lines = [f"{row['model']}{precision} on {row['device']}: {verdict}"]
    if row["file_ratio"]:
        lines.append(f"  the module is {row['file_ratio']:.2f}x as large as the model's file")
    if "classes" in row:
        lines += describe_classes(row)
    if "baseline_seconds" in row:
        lines.append(
            f"  made in {row['build_seconds']:.0f} s, against {row['baseline_seconds']:.0f}"
        )
    if before := row.get("engines", {}).get("before"):
        lines.append(f"  the search made it {before['paired_ratio']:.3f}x as fast")
    for engine, r in row.get("engines", {}).items():
        lines.append(
            f"  {engine:16} {r['median_ms']:8.3f} ms  (quartiles {r['low_ms']:.3f} to "
            f"{r['high_ms']:.3f})  ratio {r['ratio']:5.2f}  error {r['relative_error']:.1e}"
            + f", at most {r['worst_error']:.1e}"
            * (r["worst_error"] > r["relative_error"])
        )
    return "\n".join(lines)


def runs_of(models: Sequence[str], options: argparse.Namespace) -> list[Run]:
    """The GPU's own set of models has defaults of its own."""
    is_gpu_set = options.target == "cuda" and not (options.models or options.families)
    has_batch = any(each.startswith("batch=") for each in options.dim)
    batches = options.batch or (["1", "32"] if is_gpu_set and not has_batch else [])
    sizings = [(*options.dim, f"batch={size}") for size in batches] or [tuple(options.dim)]
    precisions = options.precision or (["fp16", "bf16"] if is_gpu_set else ["fp32"])
    shapes = [(model, tuple(options.input)) for model in models]
    if is_gpu_set:
        shapes.append((LANGUAGE_MODEL, ("input_ids=batch,128",)))
    return [Run(*each, dims, name) for each in shapes for dims in sizings for name in precisions]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        help="FILE.onnx, or torch's (default: the built-in ones)",
    )
    add("--target", choices=list(PEERS), default="cpu", help="default: cpu")
    listed = partial(str.split, sep=",")
    add(
        "--precision",
        type=listed,
        metavar="NAMES",
        help=f"of {', '.join(PRECISIONS)} (default: fp32)",
    )
    add("--batch", type=listed, metavar="SIZES", help="a run for each size of the axis named batch")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="for the CPU: 1 2")
    add("--unfused", action="store_true", help="compare with --no-fuse all; takes any MODEL")
    add("--families", action="store_true", help="do so for a model of each family of fusions")
    add("--quantize", choices=SCHEMES, help="compare these weights with fp32; takes any MODEL")
    add("--calibration", metavar="FILE.npz", help="as for fusetune tune")
    add("--tolerance", metavar="E", help="as for fusetune tune")
    add("--samples", type=read_samples, metavar="FILE.npz", help="real inputs, for the CPU")
    add("--isa", help="hold fusetune to one of the CPU's instruction sets")
    add("--without", action="append", default=[], choices=list(ENGINES)[3:], help="leave one out")
    add("--budget", default="3m", help="for each model and thread count (default: 3m)")
    add("--no-tune", action="store_true", help="build from the log's records, with no search")
    add("--before", action="store_true", help="also time what build makes before the search")
    add("--neighbour", action="store_true", help="search beside a busy process")
    add("--log", help="the record log (default: fusetune's own)")
    add("--input", action="append", default=[], metavar="NAME=SHAPE", help="as for fusetune tune")
    add("--dim", action="append", default=[], metavar="NAME=SIZE", help="as for fusetune tune")
    add("--at", action="append", type=listed, metavar="SIZES", help="as in batch=8,sequence=128")
    add("--fixed", action="store_true", help="also compare with a module for each --at alone")
    add("--traffic", type=listed, metavar="RANGES", help="as in batch=1..16,sequence=3..256")
    add("--requests", type=int, default=200, help="of that traffic (default: 200)")
    add("--rounds", type=int, default=20, help="turns that each engine takes (default: 20)")
    add("--json", action="store_true", help="print the results as JSON")
    add("--list", action="store_true", help="print the runs, and make none")
    options = parser.parse_args()
    if unknown := set(options.precision or ()) - PRECISIONS.keys():
        parser.error(f"--precision takes {', '.join(PRECISIONS)}, not {unknown.pop()!r}")
    if not all(size.isdecimal() and int(size) for size in options.batch or ()):
        parser.error("--batch takes whole numbers above 0, as in 1,32")
    if min(options.rounds, options.requests) < 1:
        parser.error("--rounds and --requests must be at least 1")
    ranged = {each.partition("=")[0] for each in options.dim if ".." in each}
    for flag, given, form in (
        ("--at", chain.from_iterable(options.at or ()), r"\d+"),
        ("--traffic", options.traffic or (), r"\d+\.\.\d+(:\d+)?"),
    ):
        for name, _, size in (each.partition("=") for each in given):
            if name not in ranged or not re.fullmatch(form, size):
                parser.error(
                    f"{flag} cannot take {name}={size}; --dim has ranges for {sorted(ranged)}"
                )
    if options.traffic and options.target != "cpu":
        parser.error("--traffic is for the CPU; use --at")
    if (options.samples or options.isa) and options.target != "cpu":
        parser.error("--samples and --isa are for the CPU")
    # torch keeps the tensors that it was opened with.
    options.without += ["torch.compile"] * bool(options.samples)
    models, on_cpu = options.models or builtin.NAMES, options.target == "cpu"
    if options.families:
        from models import families

        models = [f"{families.__file__}:{each.__name__}" for each in families.FAMILIES]
    for model in [] if options.unfused or options.families or options.quantize else models:
        is_torch = model in builtin.NAMES or ":" in model
        if not is_torch and not (on_cpu and model.lower().endswith(".onnx")):
            parser.error(
                f"{model} is not one of {', '.join(builtin.NAMES)}, hf:ORG/NAME, FILE.py:NAME, or "
                "on the CPU FILE.onnx"
            )
        if on_cpu and is_torch and not importlib.util.find_spec("onnxscript"):
            parser.error("the peers need the model as ONNX: pip install '.[bench]'")

    runs, rows, failures = runs_of(models, options), [], []
    if options.list:
        print("\n".join(f"{run.name} in {run.precision}" for run in runs))
        return
    if options.log and not options.no_tune:
        Path(options.log).touch()  # --before builds from it, ahead of the search that starts it.
    for run in runs:
        try:
            with tempfile.TemporaryDirectory() as folder:
                for threads in options.threads if on_cpu else [1]:
                    for row in bench(run, threads, options, Path(folder)):
                        rows.append(row)
                        print(describe(row), file=sys.stderr if options.json else None, flush=True)
        except (FusetuneError, EOFError) as error:
            cause = str(error) or "an engine's process failed, as shown above"
            failures.append(f"error: {run.name} in {run.precision}: {cause}")
    if options.json:
        print(json.dumps(rows, indent=2))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()

"""The closing summary of `tune` and `build`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, astuple
from functools import cache
from typing import Any

from fusetune.backends.registry import backend_for
from fusetune.cli.tables import duration, layer_names, table
from fusetune.core.device import Device
from fusetune.core.size import spelled_ranges
from fusetune.formats.manifest import Kernel, Variant
from fusetune.measure.race import Race
from fusetune.mixing.report import Mix
from fusetune.pipeline.request import Request
from fusetune.pipeline.search_race import SearchRace
from fusetune.pipeline.stages import Outcome


def as_data(outcome: Outcome, request: Request) -> dict[str, Any]:
    return {
        "module": str(request.output),
        "log": str(outcome.log),
        "device": asdict(outcome.device),
        "records": outcome.records,
        "trials": outcome.search.trials,
        "search_seconds": outcome.search.seconds,
        "ranking_seconds": outcome.search.thinking,
        "search_speedup": outcome.search_race.speedup if outcome.search_race else None,
        "latency_ms": outcome.latencies_ms[0],
        "dependent_launch": bool(outcome.dependent_launch and outcome.dependent_launch.is_won),
        "verified": outcome.error is not None,
        "reference": outcome.reference,
        "relative_error": None if outcome.error == math.inf else outcome.error,
        "quantization_error": None
        if outcome.quantization_error == math.inf
        else outcome.quantization_error,
        "layers": [asdict(each) for each in outcome.mix.layers] if outcome.mix else None,
        "tolerances": [{"tolerance": t, "speedup": s} for t, s in outcome.mix.speedups]
        if outcome.mix
        else None,
        "notes": [*outcome.notes, *outcome.cautions],
        "kernels": [asdict(kernel) for kernel in outcome.module.kernels],
        "ranges": [asdict(each) for each in outcome.module.ranges],
        "variants": [
            {
                "entry": variant.entry,
                "sizes": variant.sizes,
                "region": [asdict(each) for each in variant.region],
                "inputs": {spec.name: spec.shape for spec in variant.inputs},
                "latency_ms": latency,
                "kernels": [asdict(kernel) for kernel in variant.kernels],
            }
            for variant, latency in zip(outcome.module.variants, outcome.latencies_ms, strict=True)
        ],
    }


def as_text(outcome: Outcome, request: Request) -> str:
    variants, latencies, verified = outcome.module.variants, ["not measured"], "no"
    labels = [_sizes(each, variants) for each in variants]
    if outcome.error is not None:
        pairs = zip(outcome.latencies_ms, labels, strict=True)
        latencies = [f"{duration(latency or 0)}{label}" for latency, label in pairs]
        verified = f"against {outcome.reference}, relative error {outcome.error:.1e}"
    if outcome.quantization_error is not None and request.conversion:
        verified += f", and {outcome.quantization_error:.1e} against the original model"
    elif outcome.quantization_error is not None:
        verified += f" with the same rounded weights, and {outcome.quantization_error:.1e} without"
    facts = [
        ("module", f"{request.output}, {len(outcome.module.kernels)} kernels{labels[0]}"),
        *(("range", str(each)) for each in outcome.module.ranges),
        *(("region", each) for each in _regions(variants)),
        ("device", str(outcome.device)),
        *(("latency", each) for each in latencies),
        *([("launches", _launches(outcome.dependent_launch))] if outcome.dependent_launch else []),
        *([("search", _gain(outcome.search_race))] if outcome.search_race else []),
        *([("records", outcome.records)] if outcome.records else []),
        ("verified", verified),
        *([("tolerance", _speedups(outcome.mix))] if outcome.mix else []),
        *(
            [("trials", f"{outcome.search.trials}, recorded in {outcome.log}")]
            if request.budget
            else []
        ),
        *(("note", note) for note in (*outcome.notes, *outcome.cautions)),
    ]
    lines = [f"{label:9} {text}" for label, text in facts]
    layers = [*_layers(outcome.mix), ""] if outcome.mix else []
    return "\n".join([*_table(outcome.module.kernels, outcome.device), "", *layers, *lines])


def _layers(mix: Mix) -> list[str]:
    rows = [
        (each.arithmetic, f"~{each.share:.1%}", f"{each.error:.1e}", ", ".join(each.layers))
        for each in mix.layers
    ]
    return table([("arithmetic", "share", "error alone", "layers"), *rows], "<>><")


def _speedups(mix: Mix) -> str:
    listed = ", ".join(f"{speedup:.1f}× at {tolerance:g}" for tolerance, speedup in mix.speedups)
    return f"over fp32, about {listed}"


def _regions(variants: Sequence[Variant]) -> list[str]:
    """From the lowest sizes up. Sets of listed sizes often have the same ones."""
    boxes = {each.region for each in variants if each.part_of}
    return list(map(spelled_ranges, sorted(boxes, key=lambda box: list(map(astuple, box)))))


def _gain(race: SearchRace) -> str:
    kept = f"{race.kept} of {race.changes} new schedule(s) won inside the model"
    return f"{kept}, and make it {race.speedup:.2f}× as fast" if race.kept else kept


def _launches(race: Race) -> str:
    verdict = "on" if race.is_won else "off"
    return f"dependent launch is {verdict}: with it, a call took {race.ratio:.2f}× as long"


def _sizes(variant: Variant, variants: Sequence[Variant]) -> str:
    """Say what sets a variant apart from the others, and where in its ranges the figures hold."""
    ranged = {each.name for each in variant.region}
    kin = [each for each in variants if each.entry == variant.entry]
    varied = [n for n in variant.sizes if n in ranged or len({v.sizes[n] for v in kin}) > 1]
    sizes = ", ".join(f"{name}={variant.sizes[name]}" for name in varied)
    return f" to {variant.entry}" * bool(variant.entry) + f" at {sizes}" * bool(sizes)


def _table(kernels: Sequence[Kernel], device: Device) -> list[str]:
    """One row for each distinct kernel, the costliest first. `~` marks an estimate."""
    calls = sum((Counter({each.name: each.repeats}) for each in kernels), Counter[str]())
    rates = cache(lambda: backend_for(device).rates(sum(each.cold_bytes for each in kernels)))
    total = sum(kernel.time_ms * kernel.repeats for kernel in kernels)
    distinct = {kernel.name: kernel for kernel in kernels}.values()
    rows = [
        ("kernel", "template", "origin", "calls", "each", "share", "GFLOP/s", "of limit", "layers")
    ]
    for kernel in sorted(distinct, key=lambda k: -calls[k.name] * k.time_ms):
        mark = "" if kernel.origin == "measured" else "~"
        rows.append(
            (
                kernel.name,
                kernel.template,
                kernel.origin,
                str(calls[kernel.name]),
                f"{mark}{duration(kernel.time_ms)}",
                f"{mark}{calls[kernel.name] * kernel.time_ms / total:.1%}",
                f"{mark}{kernel.flops / kernel.time_ms / 1e6:.1f}" if kernel.flops else "-",
                "-" if mark else f"{kernel.limit_ms(device, rates()) / kernel.time_ms:.0%}",
                layer_names([n for k in kernels if k.name == kernel.name for n in k.layers]),
            )
        )
    return table(rows, "<<<>>>>><")

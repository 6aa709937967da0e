"""Seeded requests of mixed sizes, each of which every engine answers once."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusetune.core.arrays import Array, random_array
from fusetune.core.size import Range
from fusetune.formats.manifest import Variant
from fusetune.runtime.picker import specs_at
from harness.engines import PEERS, Call, Inputs, Subject
from harness.turns import outputs_of, relative_error, taking_turns

CLASSES = ("short", "middle", "long")
"""The thirds of the last range."""
_REQUESTS_IN_A_TURN = 4


def inputs_at(
    variants: Sequence[Variant], sizes: Mapping[str, int], rng: np.random.Generator
) -> Inputs:
    return {spec.name: random_array(spec, rng) for spec in specs_at(variants, sizes)}


def _answer(
    requests: Sequence[Inputs], call: Call, inputs: dict[str, Array]
) -> tuple[list[float], list[Array]]:
    """Return each request's time in ms, and the last one's outputs."""
    times = []
    for request in requests:
        inputs.update(request)
        start = time.perf_counter()
        outputs = call()
        times.append(1e3 * (time.perf_counter() - start))
    return times, outputs_of(lambda: outputs, inputs)


def compare_on_traffic(
    subject: Subject,
    engines: Sequence[str],
    variants: Sequence[Variant],
    ranges: Sequence[Range],
    count: int,
) -> dict[str, Any]:
    """Sizes are drawn evenly from `ranges`. Each engine warms up once, at their largest.

    The error is the worst against the first peer, on the last request of each turn.
    """
    rng, last = np.random.default_rng(0), ranges[-1]
    sizes = [{each.name: int(rng.choice(each.sizes)) for each in ranges} for _ in range(count)]
    peers = [each for each in PEERS[subject.target] if each in engines]
    times: dict[str, list[float]] = {engine: [] for engine in engines}
    errors, largest = [], inputs_at(variants, {each.name: each.high for each in ranges}, rng)
    with taking_turns(subject, engines, largest) as in_turn:
        in_turn(partial(_answer, [largest]))
        for first in range(0, count, _REQUESTS_IN_A_TURN):
            own = sizes[first : first + _REQUESTS_IN_A_TURN]
            answers = in_turn(partial(_answer, [inputs_at(variants, each, rng) for each in own]))
            for engine, (milliseconds, _) in answers.items():
                times[engine] += milliseconds
            errors += [relative_error(answers["fusetune"][1], answers[p][1]) for p in peers[:1]]
    thirds = np.array([3 * last.sizes.index(each[last.name]) // len(last.sizes) for each in sizes])
    chosen = {"all": thirds >= 0, **{name: thirds == i for i, name in enumerate(CLASSES)}}

    def totals(mask: Any) -> dict[str, Any]:
        total = {engine: float(np.sum(own, where=mask)) for engine, own in times.items()}
        speedup = min((total[peer] / total["fusetune"] for peer in peers), default=None)
        return {"requests": int(mask.sum()), "total_ms": total, "speedup": speedup}

    classes = {name: totals(mask) for name, mask in chosen.items() if mask.any()}
    return {
        "classes": classes,
        "speedup": classes["all"]["speedup"],
        "relative_error": max(errors, default=None),
    }


def describe_classes(row: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, own in row["classes"].items():
        totals = "  ".join(f"{engine} {ms:,.0f} ms" for engine, ms in own["total_ms"].items())
        speedup = f"  {own['speedup']:.2f}x" if own["speedup"] else ""
        lines.append(f"  {name:7}{own['requests']:4} requests  {totals}{speedup}")
    return lines + [
        f"  error {error:.1e}" for error in [row["relative_error"]] if error is not None
    ]

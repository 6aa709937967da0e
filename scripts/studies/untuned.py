"""Times a model that was built with no search beside the same one tuned.

    python scripts/study.py untuned MODEL --log tuned.jsonl [--records OTHER.jsonl]

The first module has only the shipped records, or with --records only those.
"""

from __future__ import annotations

import argparse
import tempfile

import numpy as np

import fusetune
from fusetune.core.arrays import random_array
from fusetune.runtime.latency import median_latency_ms

_TURNS, _TURN_SECONDS = 9, 0.25


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--log", required=True, help="for the tuned module")
    add("--budget", default="1m", help="default: 1m")
    add("--input", action="append", default=[], metavar="NAME=SHAPE", help="as for fusetune tune")
    add("--records", action="append", default=[], metavar="LOG", help="for the untuned module")
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile() as empty:
        untuned = fusetune.build(
            options.model,
            input=options.input,
            log=empty.name,
            records=options.records,
            shipped_records=not options.records,
        )
    tuned = fusetune.tune(
        options.model, input=options.input, log=options.log, budget=options.budget
    )
    inputs = {spec.name: random_array(spec, np.random.default_rng(0)) for spec in tuned.inputs}
    turns = [
        [median_latency_ms(m, inputs, _TURN_SECONDS) for m in (untuned, tuned)]
        for _ in range(_TURNS)
    ]
    slow, fast = np.median(turns, axis=0)
    print(f"untuned {slow:.3g} ms, tuned {fast:.3g} ms: {fast / slow:.0%} of the speed")

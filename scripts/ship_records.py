"""Measures the built-in models on this machine, and merges the trials into the shipped records.

    python scripts/ship_records.py --threads 1 2 --budget 35s

The search starts from nothing, so that slow schedules are recorded too: a cost model needs both.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import fusetune
from fusetune.frontends import builtin
from fusetune.records.merge import merge

_SHIPPED = Path(__file__).parents[1] / "records" / "data" / "builtin.jsonl.gz"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=builtin.NAMES, metavar="MODEL", help="default: all built-in")
    add("--target", default="cpu", help="default: cpu")
    add("--precision", default="fp32", help="default: fp32")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("--budget", default="35s", help="for each model and thread count (default: 35s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "new.jsonl")
        for threads in options.threads:
            for model in options.models:
                fusetune.tune(
                    model,
                    target=options.target,
                    precision=options.precision,
                    threads=threads,
                    budget=options.budget,
                    log=log,
                    shipped_records=False,
                )
                print(f"{model}, {threads} thread(s): {merge([log], _SHIPPED)} records", flush=True)


if __name__ == "__main__":
    main()

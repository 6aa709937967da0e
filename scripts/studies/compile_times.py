"""Times what a builder does for random GPU candidates: emit, lower, NVRTC and link.

    python scripts/study.py compile_times resnet50 bert_mini --target cuda:sm_90

It needs no GPU.
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from fusetune.backends.targets import resolve_device
from fusetune.core.precision import PRECISIONS
from fusetune.frontends import builtin
from fusetune.frontends.resolve import import_model
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.passes import fuse
from fusetune.measure.jobs import build
from fusetune.measure.worker import JobError
from fusetune.search.task import make_tasks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", choices=builtin.NAMES, metavar="MODEL", help="a built-in name")
    add("--target", default="cuda:sm_90", help="default: cuda:sm_90")
    add("--precision", choices=PRECISIONS, default="fp32", help="default: fp32")
    add("--candidates", type=int, default=2, help="for each distinct kernel (default: 2)")
    options = parser.parse_args()
    device, rng = resolve_device(options.target, None), random.Random(0)
    times: dict[str, list[float]] = defaultdict(list)
    spilled: dict[str, int] = defaultdict(int)
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            for task in make_tasks(
                [
                    fuse(
                        import_model(model)[0].module,
                        FusionOptions(precision=PRECISIONS[options.precision]),
                    )
                ],
                device,
            ):
                for schedule in rng.sample(
                    task.schedules, min(options.candidates, len(task.schedules))
                ):
                    start = time.perf_counter()
                    try:
                        build(schedule, Path(folder, "kernel.so"))
                    except JobError:
                        spilled[schedule.template.name] += 1
                    times[schedule.template.name].append(time.perf_counter() - start)
    print(f"{'template':18} candidates  spilled  median  90%     most")
    for name, seconds in sorted(times.items()):
        figures = "  ".join(f"{each:.2f} s" for each in np.quantile(seconds, [0.5, 0.9, 1]))
        print(f"{name:18} {len(seconds):10}  {spilled[name]:7}  {figures}")

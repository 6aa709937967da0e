"""Runs a ragged matmul with one fault put into its template, and exits with 0 if it is right."""

import sys
from pathlib import Path

sys.modules["torch"] = None
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np  # noqa: E402
from cuda_kernels import run_on_gpu  # noqa: E402

from fusetune.core.families import Matmul  # noqa: E402
from fusetune.core.operand import Operand  # noqa: E402
from fusetune.core.view import View  # noqa: E402
from fusetune.core.workload import Workload  # noqa: E402
from fusetune.schedules.cuda import instructions, product, threads  # noqa: E402
from fusetune.schedules.cuda.templates import matmul  # noqa: E402
from fusetune.system.driver import local_gpu  # noqa: E402

ROWS, DEPTH, COLUMNS = 37, 72, 44
KNOBS = {"thread_rows": 4, "thread_columns": 4, "lanes_across": 8, "depth": 8}
KNOBS |= {"warps_down": 2, "warps_across": 2, "stages": 2, "split": 1}
FAULTS = {
    "none": (threads, "WARP", threads.WARP),
    "barrier": (threads, "barrier", lambda: None),
    "wait": (instructions, "wait_for_async_groups", lambda pending: None),
    # Only the loads lose their guard: the rows past the end are read, and then not used.
    "read": (instructions, "all_of", lambda conditions: threads.all_of([])),
    "alignment": (product, "run_length", lambda view, axis, dtype: 4),
}


def main(fault):
    setattr(*FAULTS[fault])
    depth = DEPTH + (fault == "alignment")
    shapes = (ROWS, depth), (depth, COLUMNS), (ROWS, COLUMNS)
    left, right, output = (Operand("float32", m * n, View.dense([m, n])) for m, n in shapes)
    template = matmul.CoreGemm(Workload(Matmul(), (left, right), (output,)), local_gpu())
    a, b = (np.random.default_rng(0).standard_normal(shape) for shape in shapes[:2])
    if not np.allclose(run_on_gpu(template, KNOBS, [a, b]), (a @ b).ravel(), atol=1e-4):
        sys.exit("the result is wrong")


if __name__ == "__main__":
    main(sys.argv[1])

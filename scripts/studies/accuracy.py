"""Gives a classifier's accuracy in lower precisions, on samples that no build has seen.

    python scripts/study.py accuracy model.onnx calibration.npz test.npz labels.npy

The model's first output has a score for each class. `--quantized` adds a file that
scripts/models/quantize_onnx.py made of the same calibration data, as ONNX Runtime runs it.
"""

from __future__ import annotations

import argparse

import numpy as np
import onnxruntime

import fusetune
from fusetune.core.arrays import Array
from harness.samples import read_samples


def main(parser: argparse.ArgumentParser) -> None:
    for name in ("model", "calibration", "test", "labels"):
        parser.add_argument(name)
    parser.add_argument("--quantized", metavar="FILE.onnx")
    options = parser.parse_args()
    samples, labels = read_samples(options.test), np.load(options.labels)

    def in_onnx_runtime(path: str) -> Array:
        session = onnxruntime.InferenceSession(path)
        return np.concatenate([session.run(None, each)[0] for each in samples])

    def report(name: str, scores: Array) -> None:
        error = np.linalg.norm(scores - exact) / np.linalg.norm(exact)
        right, same = (np.mean(scores.argmax(-1) == each) for each in (labels, exact.argmax(-1)))
        print(f"{name:20} right {right:.1%}, as in floats {same:.1%}, relative error {error:.1e}")

    report("floats", exact := in_onnx_runtime(options.model))
    if options.quantized:
        report("ONNX Runtime's int8", in_onnx_runtime(options.quantized))
    for precision in ("auto", "int8"):
        module = fusetune.build(options.model, precision=precision, calibration=options.calibration)
        outputs = (next(iter(module.run(each).values())) for each in samples)
        report(precision, np.concatenate(list(outputs)))

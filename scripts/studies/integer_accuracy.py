"""Compares `--precision int8` with ONNX Runtime's own quantiser, on samples that neither has seen.

    python scripts/study.py integer_accuracy model.onnx quantized.onnx calibration.npz test.npz

quantized.onnx is what scripts/models/quantize_onnx.py made of the same calibration data. Both are
held against the first output of model.onnx in floats.
"""

from __future__ import annotations

import argparse

import numpy as np
import onnxruntime

import fusetune
from fusetune.formats.npz import read_npz


def main(parser: argparse.ArgumentParser) -> None:
    for name in ("model", "quantized", "calibration", "test"):
        parser.add_argument(name)
    options = parser.parse_args()
    arrays = read_npz(options.test)
    samples = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    module = fusetune.build(options.model, precision="int8", calibration=options.calibration)
    ours = np.stack([next(iter(module.run(each).values())) for each in samples])
    exact, theirs = (
        np.stack([session.run(None, each)[0] for each in samples])
        for session in map(onnxruntime.InferenceSession, (options.model, options.quantized))
    )
    for name, outputs in (("fusetune", ours), ("ONNX Runtime", theirs)):
        error = np.linalg.norm(outputs - exact) / np.linalg.norm(exact)
        same = np.mean(outputs.argmax(-1) == exact.argmax(-1))
        print(f"{name:13} relative error {error:.4f}, the same largest element in {same:.0%}")

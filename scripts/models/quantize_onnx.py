"""Quantises a model with ONNX Runtime's own tool, as people do, to have files to benchmark.

    python scripts/models/quantize_onnx.py resnet50 resnet50_qdq.onnx
    python scripts/models/quantize_onnx.py model.onnx small.onnx --calibration samples.npz

MODEL is FILE.onnx, or a built-in name. The form is QDQ, with activations in uint8, and weights in
int8 with a scale for each channel. Without --calibration, the samples are random.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from fusetune.core.arrays import Array, random_array
from fusetune.formats.npz import read_npz
from fusetune.frontends.inputs import Given
from fusetune.frontends.resolve import import_model

sys.path.insert(0, str(Path(__file__).parents[1]))

_RANDOM_SAMPLES = 8


class _Samples:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        rows = zip(*arrays.values(), strict=True)
        self._left = (dict(zip(arrays, row, strict=True)) for row in rows)

    def get_next(self) -> Any:
        return next(self._left, None)


def random_samples(model: str) -> dict[str, Array]:
    (imported,), rng = import_model(model, Given()), np.random.default_rng(0)
    draws = range(_RANDOM_SAMPLES)
    return {
        spec.name: np.stack([random_array(spec, rng) for _ in draws]) for spec in imported.inputs
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("output", metavar="FILE.onnx")
    parser.add_argument("--calibration", metavar="FILE.npz", help="as for fusetune tune")
    options = parser.parse_args()
    samples = (
        read_npz(options.calibration) if options.calibration else random_samples(options.model)
    )
    with tempfile.TemporaryDirectory() as folder:
        source, prepared = Path(options.model), Path(folder, "prepared.onnx")
        if source.suffix != ".onnx":
            from harness.torch_models import export_onnx

            source = Path(folder, "float.onnx")
            export_onnx(options.model, {name: each[0] for name, each in samples.items()}, source)
        # Its first step cannot take weights that lie in a file of their own.
        onnx.save(onnx.load(source), whole := Path(folder, "whole.onnx"))
        quantization.quant_pre_process(whole, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            options.output,
            _Samples(samples),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )


if __name__ == "__main__":
    main()

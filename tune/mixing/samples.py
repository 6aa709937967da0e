"""The inputs on which a plan is chosen and judged: from `--calibration`, or else drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusetune.core.arrays import Array, is_float
from fusetune.core.errors import FusetuneError
from fusetune.core.signature import TensorSpec
from fusetune.frontends.model import Model

Inputs = Mapping[str, Array]

_MOST_HELD_BACK, _MOST_JUDGING, _FEWEST_FITTING = 4, 4, 4
_FOR_EACH_HELD_BACK = 8
_MOST_FOR_A_MIX = 32


@dataclass(frozen=True)
class Samples:
    """Ranges cover `all`. The weights' rounding is fitted to some, the plan is chosen by others,
    and its error is reported on those that are `held_back`.
    """

    all: Sequence[Inputs]
    held_back: Sequence[Inputs]
    judging: Sequence[Inputs]
    fitting: Sequence[Inputs] = ()
    are_real: bool = False

    def for_a_mix(self) -> Samples:
        """It spends all of the tolerance, and one input's error can be twice another's."""
        others = self.all[len(self.held_back) :][:_MOST_FOR_A_MIX]
        return replace(self, judging=others) if others else self

    @staticmethod
    def real(samples: Sequence[Inputs]) -> Samples:
        count = min(max(len(samples) // _FOR_EACH_HELD_BACK, 1), _MOST_HELD_BACK)
        others = samples[count:] or samples
        step = -(-len(others) // _MOST_JUDGING)
        fitting = [each for number, each in enumerate(others) if number % step]
        fitting *= len(fitting) >= _FEWEST_FITTING
        return Samples(samples, samples[:count], others[::step], fitting, are_real=True)


def calibration_samples(model: Model, arrays: Mapping[str, Array]) -> tuple[Model, list[Inputs]]:
    """Return the model at the samples' sizes, and the inputs of each sample."""
    names = [spec.name for spec in model.inputs]
    if len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if arrays.keys() != set(names):
        raise FusetuneError(
            f"the calibration data has the arrays {list(arrays)}, but the model takes {names}"
        )
    sizes = {
        name: length
        for each in model.sizing.declared
        if arrays[each.name].ndim == 1 + len(each.shape or ())
        for name, length in zip(each.shape or (), arrays[each.name].shape[1:], strict=True)
        if isinstance(name, str) and length
    }
    for spec in model.sizing.at(sizes).inputs:
        _check(spec, arrays[spec.name])
    if len(counts := {len(each) for each in arrays.values()}) > 1 or 0 in counts:
        listed = ", ".join(f"{len(each)} of {name!r}" for name, each in arrays.items())
        raise FusetuneError(
            f"the calibration data needs as many samples of each input, and has {listed}"
        )
    ranges, own = {each.name: each.sizes for each in model.sizing.ranges}, model.sizing.sizes
    if any(size not in ranges.get(name, [own[name]]) for name, size in sizes.items()):
        assert model.resized is not None
        model = model.resized(model.sizing.fixed_at(sizes))
    model = model.at(sizes)
    typed = {spec.name: _typed(spec, arrays[spec.name]) for spec in model.inputs}
    return model, [{n: np.asarray(x[i]) for n, x in typed.items()} for i in range(counts.pop())]


def _check(spec: TensorSpec, samples: Array) -> None:
    if not samples.ndim or samples.shape[1:] != spec.shape:
        wanted = ", ".join(map(str, ("samples", *spec.shape)))
        raise FusetuneError(
            f"the calibration data of {spec.name!r} has the shape {samples.shape}, and needs "
            f"({wanted}): the input's own, after an axis that counts the samples"
        )


def _typed(spec: TensorSpec, samples: Array) -> Array:
    about = f"the calibration data of {spec.name!r}"
    if samples.dtype.kind not in "biu" and not (is_float(samples) and "float" in spec.dtype):
        raise FusetuneError(f"{about} is {samples.dtype}, but that input is {spec.dtype}")
    low, high = spec.index_range or (-np.inf, np.inf)
    if np.isnan(samples).any() or (
        spec.index_range and not low <= samples.min() <= samples.max() < high
    ):
        fault = f"indices outside {low} to {high - 1}" if spec.index_range else "NaN"
        raise FusetuneError(f"{about} holds {fault}")
    return samples.astype(spec.dtype, copy=False)

"""`--quantize`: rounds each layer's weights, and states in the graph how they are to be stored.

The source model gets the same values in float32, and is imported again. It is then the module's
reference, and whatever else reads those weights, such as a tied embedding, agrees with it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.core.matrix import Matrix, Rounded
from fusetune.core.provenance import Provenance
from fusetune.core.quantization import NothingToQuantizeError, Quantization, Quantized
from fusetune.core.view import Shape
from fusetune.core.words import FORMS
from fusetune.frontends.algebra.trace import Layer
from fusetune.frontends.model import Model
from fusetune.frontends.sizes import Sizing


@dataclass(frozen=True)
class _Stored:
    """How one layer's weights are to be stored: as one of the two."""

    quantized: Quantized | None = None
    matrix: Matrix | None = None

    @property
    def values(self) -> Array:
        own = self.quantized.values if self.quantized else self.matrix and self.matrix.values()
        return np.asarray(own)


_Kind = tuple[str, Shape, int | None, bool]
"""The name of a layer's weights, and the layer's shape, channels and whether it is a table."""
_Stated = Mapping[_Kind, Mapping[object, _Stored]]
"""By kind, and then by the place within those weights. It holds for every size and region."""


def quantize(models: Sequence[Model], how: Quantization) -> list[Model]:
    """Return one model's sizes and regions again, with quantised weights."""
    if models[0].stored_as:
        return models[0].stored_as(how)
    if models[0].traced.widened:
        raise FusetuneError("--quantize needs a model in float32; convert this one from float16")
    changed: dict[str, Array] = {}
    stated: dict[_Kind, dict[object, _Stored]] = defaultdict(dict)
    for model in models:
        for layer, name in _layers_with_own_weights(model, how):
            source, known = model.traced.weights[name], stated[_kind(layer, name)]
            place = layer.array.ctypes.data - source.ctypes.data, layer.array.strides
            if place not in known:
                known[place] = _stored(layer, name, how)
                if name not in changed:
                    changed[name] = source.copy("K")
                _same_view(layer.array, source, changed[name])[...] = known[place].values
    if not changed or models[0].reweighted is None:
        kinds = "convolution" if how.stored == "int8" else "embedding"
        raise NothingToQuantizeError(
            f"--quantize found no linear or {kinds} layer with float32 weights of its own in "
            "the model; leave it out"
        )
    notes, layers = models[0].notes, models[0].traced.layers
    if how.stored != "int8" and (count := sum(each.array.ndim > 2 for each in layers)):
        notes += (f"{count} convolution(s) keep float32 weights; only int8 is for those",)
    rounded = models[0].reweighted(changed)
    return [replace(_with_integers(each, how, stated), notes=notes) for each in rounded]


def _kind(layer: Layer, name: str) -> _Kind:
    return name, layer.array.shape, layer.channels, layer.is_table


def _stored(layer: Layer, name: str, how: Quantization) -> _Stored:
    if how.stored == "int8":
        return _Stored(Quantized.of(layer.array, layer.channels if how.per_channel else None))
    rounded = Rounded(name, layer.array if layer.is_table else layer.array.T, FORMS[how.stored])
    return _Stored(matrix=Matrix.of(rounded, is_table=layer.is_table))


def _layers_with_own_weights(model: Model, how: Quantization) -> Iterator[tuple[Layer, str]]:
    for layer in model.traced.layers:
        if how.stored == "int8":
            is_wanted = not layer.is_table and (how.biases or layer.channels is not None)
        else:
            is_wanted = layer.channels is not None and layer.array.ndim == 2
        if is_wanted and (name := _owner(layer.array, model.traced.weights)) is not None:
            yield layer, name


def _same_view(view: Array, source: Array, copy: Array) -> Array:
    """Return what `view` shows of `source`, in its copy."""
    start = view.ctypes.data - source.ctypes.data
    return np.ndarray(view.shape, view.dtype, copy.ravel("K").data, start, view.strides)


def _with_integers(model: Model, how: Quantization, stated: _Stated) -> Model:
    """Of layers that share weights but not their channels, only one has its way."""
    provenance = dict(model.traced.provenance)
    for layer, name in _layers_with_own_weights(model, how):
        for each in stated.get(_kind(layer, name), {}).values():
            if np.array_equal(each.values, layer.array):
                known = provenance.get(layer.constant, Provenance())
                provenance[layer.constant] = replace(known, **vars(each))
                break

    def resized(sizing: Sizing) -> Model:
        assert model.resized is not None
        return _with_integers(model.resized(sizing), how, stated)

    traced = replace(model.traced, provenance=provenance)
    return replace(model, traced=traced, resized=resized)


def _owner(view: Array, weights: Mapping[str, Array]) -> str | None:
    """A layer may see its weights transposed or sliced. One that computes them has no owner."""
    if view.dtype != np.float32 or not view.size or not np.isfinite(view).all():
        return None
    for name, array in weights.items():
        if np.may_share_memory(view, array) and np.may_share_memory(array.ravel("K"), array):
            start = view.ctypes.data - array.ctypes.data
            low, high = (
                start
                + sum(side(0, (n - 1) * s) for n, s in zip(view.shape, view.strides, strict=True))
                for side in (min, max)
            )
            if low >= 0 and high < array.nbytes:
                return name
    return None

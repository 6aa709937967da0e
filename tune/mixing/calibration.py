"""Decides how each layer would be quantised, from what it is given on some samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.provenance import Provenance
from fusetune.core.quantization import Quantized
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.layers import Layer
from fusetune.mixing.compensation import Moments
from fusetune.mixing.encodings import ByImage, ByRow, Encoding, Static
from fusetune.mixing.samples import Samples
from fusetune.mixing.simulation import Simulation, product_of
from fusetune.mixing.sites import siblings
from fusetune.mixing.ways import Integers, Plan
from fusetune.operators.calls import Var, op_name
from fusetune.operators.views import is_view

MOST_LOSS = 0.06
"""A layer stays in float if integers alone would change its result by this share of its spread."""
_FEW_ROWS = 8
_WORTH_EVENING = 0.85
"""Evening the channels out costs a multiplication, so it must cut the loss to this share."""
_ROWS_TO_EVEN = 128
"""Fewer do not show how loud a channel gets, and a static range would clip one that was raised."""
_QUIETEST = 0.25
"""A channel that the samples hardly reach is taken to be this loud, beside the median."""


class _Channels:
    """What each channel of a layer's input has held."""

    def __init__(self) -> None:
        self.low = self.high = self.squares = np.zeros(())
        self.rows = 0

    def note(self, rows: Array) -> None:
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.rows += len(rows)
        self.squares = self.squares + np.square(rows, dtype=float).sum(0)


def _is_signed(graph: Graph, x: Var) -> bool:
    call = graph.producer(x)
    while is_view(call) or "pool" in (op_name(call) or ""):
        call = graph.producer(call.args[0])
    is_clipped = op_name(call) == "clip" and float(call.args[1].value) >= 0
    return op_name(call) != "relu" and not is_clipped


@dataclass(frozen=True)
class Calibrator:
    """If it `scales_rows`, a matmul's input gets its ranges at run time even with real samples."""

    simulation: Simulation
    samples: Samples
    scales_rows: bool

    @property
    def _layers(self) -> dict[Hashable, Layer]:
        return {key: site.layer for key, site in self.simulation.sites.items() if site.layer}

    def offers(self, earlier: Plan) -> dict[Hashable, Integers]:
        """Matmuls that share an input share their choice for it too, and so can still be merged.

        A layer that has integers in the `earlier` plan, of another region, keeps its weights.
        """
        layers, (channels, moments) = self._layers, self._watch()
        known = {key: way for key, way in earlier.items() if isinstance(way, Integers)}
        # Reading and writing floats, a depthwise convolution gains nothing.
        wanted = {key for key, x in layers.items() if self.samples.are_real or not x.is_depthwise}
        groups = [
            [key for key in each if key in wanted] for each in siblings(self.simulation.sites)
        ]
        offers: dict[Hashable, list[Integers]] = defaultdict(list)
        for keys in filter(None, groups):
            seen, own = channels[keys[0]], [layers[key] for key in keys]
            given = [known[key].factors for key in keys if key in known]
            is_few = seen.rows < min(_ROWS_TO_EVEN, _FEW_ROWS * len(self.samples.all))
            is_risky = is_few and self._is_static(own[0])
            for factors in given[:1] or [None, *(() if is_risky else _evening(seen, own))]:
                encoding = self._encoding(own[0], seen, factors)
                for key, layer in zip(keys, own, strict=True):
                    offers[key].append(Integers(self._weights(layer, factors), encoding, factors))
        judged, chosen = self._judged(offers), dict[Hashable, Integers]()
        for keys in filter(None, groups):
            plain, evened = (np.mean([judged[key][i].loss for key in keys]) for i in (0, -1))
            pick = -1 if evened < _WORTH_EVENING * plain else 0
            chosen |= {key: judged[key][pick] for key in keys}
        for key, way in chosen.items():
            if key in known:
                chosen[key] = replace(way, weights=known[key].weights, loss=known[key].loss)
            elif way.weights is not self._stated(layers[key]):
                chosen[key] = replace(way, weights=moments[key].rounded(way.weights, way.factors))
        return chosen

    def _watch(self) -> tuple[Mapping[Hashable, _Channels], Mapping[Hashable, Moments]]:
        layers = self._layers
        channels = {key: _Channels() for key in layers}
        moments = {key: Moments(layer) for key, layer in layers.items()}
        for inputs in self.samples.all:
            is_fitted = any(inputs is each for each in self.samples.fitting)

            def note(key: Hashable, x: Array, _: Array, is_fitted: bool = is_fitted) -> None:
                channels[key].note(_rows(layers[key], x))
                if is_fitted:
                    moments[key].note(x)

            self.simulation.watch(inputs, note)
        return channels, moments

    def _is_static(self, layer: Layer) -> bool:
        return self.samples.are_real and (layer.family.takes_images or not self.scales_rows)

    def _encoding(self, layer: Layer, seen: _Channels, factors: Array | None) -> Encoding:
        if self._is_static(layer):
            scales = 1 if factors is None else factors
            return Static.covering(
                float((seen.low * scales).min()), float((seen.high * scales).max())
            )
        if layer.family.takes_images:
            return ByImage(_is_signed(self.simulation.graph, layer.call.args[0]))
        return ByRow()

    def _stated(self, layer: Layer) -> Quantized | None:
        return self.simulation.graph.provenance.get(layer.call.args[1], Provenance()).quantized

    def _weights(self, layer: Layer, factors: Array | None) -> Quantized:
        stated = self._stated(layer)
        if factors is None and stated and stated.varies_only_along(layer.axis):
            return stated
        with np.errstate(invalid="ignore"):
            own = layer.weights if factors is None else layer.weights / factors[:, None]
            return Quantized.of(own, layer.axis)

    def _judged(
        self, offers: Mapping[Hashable, Sequence[Integers]]
    ) -> dict[Hashable, list[Integers]]:
        """Return the offers with their losses, each from the input that the floats give."""
        sites, layers, samples = self.simulation.sites, self._layers, self.samples
        errors = {key: np.zeros(len(each)) for key, each in offers.items()}
        spreads = dict.fromkeys(layers, 0.0)

        def judge(key: Hashable, x: Array, exact: Array) -> None:
            spreads[key] += _spread(_rows(layers[key], exact))
            for number, way in enumerate(offers.get(key, ())):
                result = product_of(sites[key], [way.rounded(0, x), way.weights.values])
                errors[key][number] += np.square(result - exact, dtype=float).sum()

        for inputs in samples.judging if samples.are_real else samples.all:
            self.simulation.watch(inputs, judge)
        with np.errstate(all="ignore"):
            losses = {k: np.sqrt(np.where(own, own / spreads[k], 0)) for k, own in errors.items()}
        return {
            key: [replace(way, loss=float(losses[key][n])) for n, way in enumerate(own)]
            for key, own in offers.items()
        }


def _evening(seen: _Channels, layers: Sequence[Layer]) -> Iterator[Array]:
    """Give the factors that make each channel as loud in a matmul's input as in its weights.

    A transformer has a few channels that are always far louder than the rest, and that would leave
    those only a few steps. This is SmoothQuant's idea, with root mean squares.
    """
    if layers[0].family.takes_images:
        return
    weights = sum(np.square(each.weights, dtype=float).sum(1) for each in layers)
    ours, theirs = (np.maximum(x, _QUIETEST**2 * np.median(x)) for x in (seen.squares, weights))
    with np.errstate(all="ignore"):
        factors = (theirs / ours) ** 0.25
    if np.isfinite(factors).all() and factors.all():
        yield (factors / np.median(factors)).astype(np.float32)


def _rows(layer: Layer, x: Array) -> Array:
    """Return a layer's input or result as [row, channel]."""
    x = np.moveaxis(x, 1, -1) if layer.family.takes_images else x
    return x.reshape(-1, x.shape[-1])


def _spread(rows: Array) -> float:
    """Sum the squares, less what each channel has in common, as a bias would add."""
    return float(
        np.square(rows - rows.mean(0) if len(rows) > _FEW_ROWS else rows, dtype=float).sum()
    )

"""Picks the next token from a decoder's logits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.formats.generation import Generation

_ENTROPY_TOKENS = 100
"""`top_h` looks at so many."""


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 is greedy. Otherwise a token is drawn from the `top_k` likeliest (0 is
    all), and of those from the fewest that have `top_p` of the probability. The other fields
    narrow that as in transformers.
    """

    temperature: float
    top_p: float = 1
    top_k: int = 0
    top_h: float | None = None
    min_p: float = 0
    typical_p: float = 1
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0

    @staticmethod
    def chosen(given: Mapping[str, Any], model: Generation, usual: Mapping[str, Any]) -> Sampling:
        """The user's settings come first, then the model's, and then the `usual` ones.

        A model that asks for sampling was tried with the defaults of transformers for the rest.
        """
        own = {each.name: getattr(model, each.name) for each in fields(Sampling)}
        stated = {name: each for name, each in own.items() if each is not None}
        if model.do_sample is False and not given:
            return Sampling(0)
        rest = {"temperature": 1, "top_k": 50} if model.do_sample else usual
        return Sampling(**{**rest, **stated, **given})

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        if self.top_k < 0:
            raise UsageError(f"--top-k must be 0 or more, not {self.top_k}")

    def pick(self, logits: Array, rng: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise FusetuneError("the model's logits are not finite, so no token can be picked")
        if not self.temperature:
            return best
        tokens, chances = self.distribution(logits)
        totals = chances.cumsum()
        return int(tokens[totals.searchsorted(rng.random() * totals[-1], "right")])

    def distribution(self, logits: Array) -> tuple[Array, Array]:
        """Return the tokens that may be drawn, and their chances."""
        tokens = np.arange(len(logits))
        if self.top_h is not None:
            tokens = _likeliest(logits, _ENTROPY_TOKENS)
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
            totals = _entropies(self._chances(logits[tokens])).cumsum()
            tokens = tokens[: max(1, np.count_nonzero(totals <= self.top_h * totals[-1]))]
        if self.top_k:
            tokens = tokens[_likeliest(logits[tokens], self.top_k)]
        chances = self._chances(logits[tokens])
        for is_on, keep in (
            (self.top_p < 1, self._nucleus),
            (self.min_p > 0, lambda own: _at_least(own, self.min_p * own.max())),
            (self.typical_p < 1, self._typical),
            (0 < self.epsilon_cutoff < 1, lambda own: _at_least(own, self.epsilon_cutoff)),
            (0 < self.eta_cutoff < 1, self._above_eta),
        ):
            if is_on:
                kept = keep(chances)
                tokens, chances = tokens[kept], chances[kept] / chances[kept].sum()
        return tokens, chances

    def _chances(self, logits: Array) -> Array:
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()).astype(float) / self.temperature)
        return np.asarray(weights / weights.sum())

    def _nucleus(self, chances: Array) -> Array:
        """Those below the floor have less than 1 - top_p between them, and need no sorting."""
        likely = np.flatnonzero(chances >= (1 - self.top_p) / len(chances))
        return _enough(chances, likely[np.argsort(-chances[likely], kind="stable")], self.top_p)

    def _typical(self, chances: Array) -> Array:
        """Those whose surprise is nearest to the expected one come first."""
        with np.errstate(divide="ignore"):
            distances = np.abs(np.log(chances) + _entropies(chances).sum())
        last = _enough(chances, np.argsort(distances), self.typical_p)[-1]
        return np.flatnonzero(distances <= distances[last])

    def _above_eta(self, chances: Array) -> Array:
        floor = math.sqrt(self.eta_cutoff) * math.exp(-_entropies(chances).sum())
        return _at_least(chances, min(self.eta_cutoff, floor))


def _likeliest(logits: Array, count: int) -> Array:
    return (
        np.argpartition(logits, -count)[-count:] if count < len(logits) else np.arange(len(logits))
    )


def _enough(chances: Array, order: Array, share: float) -> Array:
    return order[: chances[order].cumsum().searchsorted(share) + 1]


def _at_least(chances: Array, floor: float) -> Array:
    """The likeliest token always stays."""
    return np.flatnonzero(chances >= min(floor, chances.max()))


def _entropies(chances: Array) -> Array:
    return np.asarray(-chances * np.log(np.where(chances > 0, chances, 1)))

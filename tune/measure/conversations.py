"""Checks a module with state on several calls in a row, since only a later one shows the state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np

from fusetune.core.arrays import Array, random_array
from fusetune.core.entries import IDS
from fusetune.frontends.model import Model, NamedReference
from fusetune.measure.verify_module import Sample

Inputs = Mapping[str, Array]
Turn = tuple[Model, Sample]
"""One call, with a model whose reference has had the calls before it."""

_LONGEST_PROMPT = 1024


def converse(model: Model, first: Inputs, usual: Model, seed: int) -> list[Turn]:
    """Return some calls in a row. `first` is for `model`, and the others alternate between the
    `usual` sizes and its own.
    """
    rng = np.random.default_rng([seed, 1])
    return _answered([(model, first), *(_drawn(each, rng) for each in (usual, model, usual))])


def decodings(
    token: Model, prompts: Iterable[Model], sources: Sequence[Model], seed: int
) -> list[list[Turn]]:
    """Return runs of a decoder: prompts of these sizes one after another, with a token after each.
    Each size of the `sources` comes with the first call of some run.

    The reference could take minutes over one that fills a long context, so that is left out.
    """
    assert token.decoder is not None
    rng, context = np.random.default_rng([seed, 1]), token.decoder.context
    runs, room = [[token, token]], context - 2
    for model in (each for prompt in prompts for each in (prompt, token)):
        if (length := model.inputs[0].shape[-1]) <= max(_LONGEST_PROMPT, context - 1):
            if length > room:
                runs, room = [*runs, []], context
            runs[-1].append(model)
            room -= length
    runs += [[token]] * (len(sources) - len(runs))
    drawn = [[_drawn(each, rng) for each in run] for run in runs]
    for ((_, first), *_), source in zip(drawn, cycle(sources)):
        first |= _drawn(source, rng)[1]
    return list(map(_answered, drawn))


def as_a_step(step: Model, turns: Sequence[Turn]) -> tuple[Turn, list[int]]:
    """Return the step that makes some of the turns of one token again, and their numbers.

    Those have different lengths and sources. The last is the very first turn.
    """
    single = (n for n, (_, sample) in enumerate(turns) if sample.inputs[IDS].size == 1)
    rows = list(islice(cycle(single), step.inputs[0].shape[0]))[::-1]
    samples = [turns[number][1] for number in rows]
    ids = np.vstack([each.inputs[IDS] for each in samples])
    logits = [np.vstack([each.expected[0] for each in samples])]
    reference = NamedReference(step.reference.name, lambda _: logits)
    return (replace(step, reference=reference), Sample({IDS: ids}, logits)), rows


def _drawn(model: Model, rng: np.random.Generator) -> tuple[Model, dict[str, Array]]:
    inputs = {spec.name: random_array(spec, rng) for spec in model.inputs}
    return model, inputs | dict(model.sizing.integers)


def _answered(calls: Sequence[tuple[Model, Inputs]]) -> list[Turn]:
    model = calls[0][0]
    assert model.start is not None
    reference, turns = model.start(), []
    for number, (own, inputs) in enumerate(calls):
        again = partial(_after, model, [each for _, each in calls[:number]])
        later = replace(own, reference=NamedReference(model.reference.name, again), unrounded=None)
        turns.append((later, Sample(inputs, reference(inputs))))
    return turns


def _after(model: Model, earlier: Sequence[Inputs], inputs: Inputs) -> Sequence[Array]:
    assert model.start is not None
    reference = model.start()
    for each in earlier:
        reference(each)
    return reference(inputs)

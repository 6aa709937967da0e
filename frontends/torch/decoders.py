"""`--context`: a language model of transformers as a module that keeps its tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from fusetune.core.arrays import Array, from_torch
from fusetune.core.entries import CALL, ENCODE, IDS, SOURCE, SOURCE_IDS, STEP, STEP_INPUTS
from fusetune.core.errors import UsageError
from fusetune.core.matrix import Matrix, Rounded, exact_form
from fusetune.core.quantization import Quantization
from fusetune.core.size import Range
from fusetune.core.words import FORMS, Form
from fusetune.formats.generation import Generation
from fusetune.formats.manifest import Decoder
from fusetune.formats.tokenizer import closes_up, pack_tokenizer
from fusetune.frontends.algebra.graph import trace_graph
from fusetune.frontends.inputs import Given
from fusetune.frontends.model import Model, NamedReference
from fusetune.frontends.regions import over_regions
from fusetune.frontends.sizes import Declared, Sizing, fix_sizes
from fusetune.frontends.torch.converters.caches import CachedLayer
from fusetune.frontends.torch.decoder_calls import (
    as_defined,
    encoded,
    has_encoder,
    logits_of,
    new_cache,
    vocabulary,
)
from fusetune.frontends.torch.decoder_entries import Entries
from fusetune.frontends.torch.decoder_export import export_decoder, export_encoder, require_guards
from fusetune.frontends.torch.decoder_layers import check_decoder, find_layers
from fusetune.frontends.torch.hollow import Hollow
from fusetune.frontends.torch.hugging_face import load_tokenizer, quietly, usual_inputs
from fusetune.frontends.torch.steady_context import check_steady
from fusetune.frontends.torch.translate import results_of

_TOKENS, _CONVERSATIONS = "tokens", "conversations"
_USUAL_SOURCE = 1024
"""In tokens, for a model whose positions have no end."""


@dataclass(frozen=True)
class _Entry:
    name: str
    sizings: Sequence[Sizing]
    program: ExportedProgram
    graph: Callable[..., Any]
    """The method of `Entries` that translates it."""


def import_decoder(source: Any, given: Given, notes: Sequence[str] = ()) -> list[Model]:
    """Return it for one token, for any number of them, and then for its other entry points."""
    assert given.context is not None
    check_decoder(source, context := given.context)
    sizing = _source_sizing(source, given)
    with quietly():
        hollow = Hollow(source)
        tokenizer = load_tokenizer(source.name_or_path) if source.name_or_path else None
        is_closed = tokenizer is not None and closes_up(tokenizer)
        forms = {n: exact_form(x, given.allows_halves) for n, x in hollow.columns.items()}
        with hollow.filled(_matrices(hollow, forms, None)):
            layers = find_layers(hollow.model, context)
            check_steady(hollow.model, context)
        entries = _entries(hollow.model, context, given.batch, sizing)
    packed = pack_tokenizer(tokenizer) if tokenizer else ""
    ends, room = _end_tokens(source, tokenizer), _source_room(entries[-1]) if sizing else 0
    decoder = Decoder(context, ends, packed, _generation(source), given.batch, room, is_closed)
    return _Import(hollow, forms, layers, entries, decoder, tuple(notes)).models(None)


def _source_sizing(model: Any, given: Given) -> Sizing | None:
    """Tokens may be any number up to a limit. Any other source has one shape."""
    name = model.main_input_name if has_encoder(model) else None
    if name == IDS:
        return _text_sizing(model, given)
    if given.dims or (given.hints and not name):
        raise UsageError("with --context, the inputs' sizes are the model's; describe no other")
    if not name:
        return None
    hints, usual = usual_inputs(model, model.config)
    own = replace(given, hints=(*(x for x in hints.values() if x.name == name), *given.hints))
    return fix_sizes([Declared(name)], own, usual)[0]


def _text_sizing(model: Any, given: Given) -> Sizing:
    limit = getattr(model.get_encoder().config, "max_position_embeddings", None)
    usual_end = limit or max(_USUAL_SOURCE, given.context or 0)
    lengths = given.dims.get(SOURCE, Range(SOURCE, 1, usual_end))
    if (
        given.hints
        or given.dims.keys() - {SOURCE}
        or not isinstance(lengths, Range)
        or not lengths.low
    ):
        raise UsageError(f"with --context, describe no other input than by --dim {SOURCE}=1..N")
    if limit and lengths.high > limit:
        raise UsageError(
            f"the model has positions for {limit} tokens; give --dim {SOURCE}=1..{limit}"
        )
    declared = Declared(SOURCE_IDS, (1, SOURCE), "int64")
    return Sizing({SOURCE: lengths.high}, (declared,), {}, (lengths,))


def _entries(model: Any, context: int, batch: int, source: Sizing | None) -> list[_Entry]:
    def from_two(name: str, most: int, *declared: Declared) -> Sizing:
        return Sizing({name: most}, declared, {}, (Range(name, 2, most),) if most > 2 else ())

    many = from_two(_TOKENS, context, Declared(IDS, (1, _TOKENS), "int64"))
    sizings = replace(many, sizes={_TOKENS: 1}, ranges=()), many
    entries = [_Entry(CALL, sizings, export_decoder(model, of_each=False), Entries.tokens)]
    if batch > 1:
        names = STEP_INPUTS if source else STEP_INPUTS[:-1]
        vectors = (Declared(name, (_CONVERSATIONS,), "int64") for name in names)
        rows = from_two(
            _CONVERSATIONS, batch, Declared(IDS, (_CONVERSATIONS, 1), "int64"), *vectors
        )
        entries.append(_Entry(STEP, [rows], export_decoder(model, of_each=True), Entries.step))
    if source:
        entries.append(_Entry(ENCODE, [source], export_encoder(model, source), Entries.source))
    return entries


def _source_room(encoder: _Entry) -> int:
    """Count the keys of the longest source."""
    (sizing,), keys = encoder.sizings, results_of(encoder.program)[0].meta["val"]
    return sizing.sizes[SOURCE] if sizing.ranges else int(keys.shape[1])


def _generation(model: Any) -> Generation:
    """A configuration may spell out a language's name, where a module knows only its code."""
    stated = Generation.of(model.generation_config, model.config)
    name = stated.language.lower() if isinstance(stated.language, str) else None
    return replace(stated, language=TO_LANGUAGE_CODE.get(name or "", name))


def _end_tokens(model: Any, tokenizer: Any) -> tuple[int, ...]:
    known = (getattr(each, "eos_token_id", None) for each in (model.generation_config, tokenizer))
    return tuple(sorted({int(n) for each in known if each is not None for n in np.ravel(each)}))


def _matrices(
    hollow: Hollow, exact: Mapping[str, Form], how: Quantization | None
) -> dict[str, Matrix]:
    """Return each layer's. The one that gives the logits has at least 8 bits, and a table of
    attention's biases is not rounded.
    """
    model, layers = hollow.model, hollow.layers.items()
    last = {own for n, own in layers if model.get_submodule(n) is model.get_output_embeddings()}
    heads = getattr(model.config, "num_attention_heads", None)
    parts = {}
    for name, columns in hollow.columns.items():
        own = FORMS[how.stored] if how and columns.shape[1] != heads else exact[name]
        own = FORMS["int8"] if name in last and own.has_groups else own
        parts[name] = Rounded(name, columns, own, bool(how and not how.per_channel))
    return {n: Matrix.of(parts[own], is_table=hollow.is_table(n)) for n, own in layers}


@dataclass(frozen=True)
class _Import:
    hollow: Hollow
    exact_forms: Mapping[str, Form]
    layers: Sequence[CachedLayer]
    entries: Sequence[_Entry]
    decoder: Decoder
    notes: tuple[str, ...]

    def models(self, how: Quantization | None) -> list[Model]:
        matrices = _matrices(self.hollow, self.exact_forms, how)
        graphs = Entries(self.decoder, self.layers, matrices, vocabulary(self.hollow.model))
        has_others = how and any(each.ndim > 2 for each in self.hollow.model.parameters())
        notes = self.notes + ("convolutions and experts keep float32 weights",) * bool(has_others)
        start = partial(_Conversation, self.hollow, matrices)

        def model(entry: _Entry, sizing: Sizing) -> Model:
            if sizing.ranges:
                require_guards(entry.program, sizing, 1 if entry.name == ENCODE else 2)
            return Model(
                trace_graph(sizing, partial(entry.graph, graphs, entry.program)),
                () if entry.name == ENCODE else ("logits",),
                sizing,
                NamedReference("transformers", lambda inputs: start()(inputs)),
                notes,
                start=start,
                decoder=self.decoder,
                stored_as=self.models,
                entry=entry.name,
            )

        return [
            each
            for entry in self.entries
            for each in over_regions(entry.sizings, partial(model, entry), has_steps=False)
        ]


class _Conversation:
    """The reference. A source may come with its first tokens."""

    def __init__(self, hollow: Hollow, matrices: Mapping[str, Matrix]) -> None:
        self._hollow, self._matrices, self._cache = hollow, matrices, new_cache(hollow.model)
        self._states: torch.Tensor | None = None

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        model, tensors = self._hollow.model, {name: torch.tensor(x) for name, x in inputs.items()}
        ids = tensors.pop(IDS)
        with torch.no_grad(), quietly(), self._hollow.filled(self._matrices), as_defined(model):
            for source in tensors.values():
                self._states = encoded(model, source)
            logits = logits_of(model, ids, self._states, self._cache, of_each=False)
        return [from_torch(logits).copy()]

"""`--context`: a language model of transformers as a module that keeps its tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.export import ExportedProgram
from tvm import relax, te, tirx

from fusetune.core.arrays import Array, from_torch
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.core.matrix import Matrix, Rounded
from fusetune.core.provenance import Provenance
from fusetune.core.quantization import Quantization
from fusetune.core.region import Region
from fusetune.core.signature import TensorSpec
from fusetune.core.size import Range
from fusetune.core.state import POSITION, State
from fusetune.core.words import FORMS
from fusetune.formats.generation import Generation
from fusetune.formats.manifest import Decoder
from fusetune.formats.tokenizer import pack_tokenizer
from fusetune.frontends.algebra.graph import new_state, set_state, trace_graph
from fusetune.frontends.algebra.indexing import require
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.frontends.algebra.trace import CURRENT, translating
from fusetune.frontends.inputs import Given
from fusetune.frontends.model import Compute, Model, NamedReference
from fusetune.frontends.regions import over_regions
from fusetune.frontends.sizes import Declared, Sizing
from fusetune.frontends.torch.alike import Outlined
from fusetune.frontends.torch.decoder_export import (
    as_defined,
    cache_argument,
    check_decoder,
    export_decoder,
    last_logits,
)
from fusetune.frontends.torch.hollow import Hollow
from fusetune.frontends.torch.hugging_face import load_tokenizer, quietly
from fusetune.frontends.torch.steady_context import check_steady
from fusetune.frontends.torch.traces import Trace
from fusetune.frontends.torch.translate import WRAPPED, translate
from fusetune.tir.sizes import variable

_IDS, _TOKENS = "input_ids", "tokens"


def import_decoder(source: Any, given: Given, notes: Sequence[str] = ()) -> list[Model]:
    """Return it for one token, and for any number of them up to the context."""
    if given.hints or given.dims:
        raise UsageError("with --context, the input is any number of token ids; describe no other")
    assert given.context is not None
    check_decoder(source, given.context)
    with quietly():
        hollow = Hollow(source)
        tokenizer = load_tokenizer(source.name_or_path) if source.name_or_path else None
        program = export_decoder(hollow.model, given.context)
    packed = pack_tokenizer(tokenizer) if tokenizer else ""
    generation = Generation.of(source.generation_config)
    decoder = Decoder(given.context, _end_tokens(source, tokenizer), packed, generation)
    imported = _Import(hollow, program, decoder, tuple(notes))
    with quietly(), hollow.filled(imported.matrices(None)):
        check_steady(hollow.model, given.context)
    return imported.models(None)


def _end_tokens(model: Any, tokenizer: Any) -> tuple[int, ...]:
    known = (getattr(each, "eos_token_id", None) for each in (model.generation_config, tokenizer))
    return tuple(sorted({int(n) for each in known if each is not None for n in np.ravel(each)}))


@dataclass(frozen=True)
class _Import:
    hollow: Hollow
    program: ExportedProgram
    decoder: Decoder
    notes: tuple[str, ...]

    def models(self, how: Quantization | None) -> list[Model]:
        matrices, context = self.matrices(how), self.decoder.context
        notes = self.notes
        if not how and all(each.dtype.name == "bfloat16" for each in self.hollow.columns.values()):
            notes += ("the weights are bfloat16, so --quantize bf16 halves the module at no loss",)

        def start() -> Compute:
            cache = transformers.DynamicCache(config=self.hollow.model.config)
            return partial(self._reference, matrices, cache)

        def model(sizing: Sizing) -> Model:
            if sizing.ranges:
                _require_guards(self.program, sizing)
            return Model(
                trace_graph(sizing, partial(self._translate, matrices)),
                ("logits",),
                sizing,
                NamedReference("transformers", lambda inputs: start()(inputs)),
                notes,
                start=start,
                decoder=self.decoder,
                stored_as=self.models,
            )

        one = Sizing({_TOKENS: 1}, (Declared(_IDS, (1, _TOKENS), "int64"),), {})
        ranges = (Range(_TOKENS, 2, context),) if context > 2 else ()
        many = replace(one, sizes={_TOKENS: context}, ranges=ranges)
        return over_regions([one, many], model, has_steps=False)

    def matrices(self, how: Quantization | None) -> dict[str, Matrix]:
        """Return each layer's. The one that gives the logits has at least 8 bits."""
        hollow, head = self.hollow, self.hollow.model.get_output_embeddings()
        last = {own for n, own in hollow.layers.items() if hollow.model.get_submodule(n) is head}
        form, parts = FORMS[how.stored if how else "float32"], {}
        for name, columns in hollow.columns.items():
            own = FORMS["int8"] if name in last and form.has_groups else form
            parts[name] = Rounded(name, columns, own, bool(how and not how.per_channel))
        layers = hollow.layers.items()
        return {n: Matrix.of(parts[own], is_table=hollow.is_table(n)) for n, own in layers}

    def _reference(
        self, matrices: Mapping[str, Matrix], cache: Any, inputs: Mapping[str, Array]
    ) -> list[Array]:
        model, name = self.hollow.model, cache_argument(self.hollow.model)
        with torch.no_grad(), quietly(), self.hollow.filled(matrices), as_defined(model):
            ids, options = torch.tensor(inputs[_IDS]), {name: cache, **last_logits(model)}
            return [from_torch(model(ids, use_cache=True, **options).logits[:, -1]).copy()]

    def _translate(self, matrices: Mapping[str, Matrix], inputs: list[Tensor]) -> list[Tensor]:
        (ids,), context = inputs, self.decoder.context
        vocabulary = self.hollow.model.get_input_embeddings().weight.shape[0]
        with translating("the decoder"):
            start = new_state(State(TensorSpec(POSITION, (), "int64"), np.array(0, np.int64)))
            require(start + ids.size, 0, context + 1, "the counts of all tokens")
            positions = emit_kernel("positions", _positions, start, count=ids.size, context=context)
            positions.below = context
            end = emit_kernel(
                "advance", _advance, start, ids, context=context, ids_below=vocabulary
            )
            set_state(start, end)
        weights = {f"{WRAPPED}.{name}.weight": _deferred(m) for name, m in matrices.items()}
        return translate(self.program, [ids, positions, start], weights)


def _require_guards(program: ExportedProgram, sizing: Sizing) -> None:
    """It was exported for a few tokens, and takes their positions and the first of those too."""
    ids, region = sizing.declared[0], Region(sizing.box)
    given = replace(sizing, declared=(ids, ids, Declared("start", ())))
    if not (truths := Trace(program, Outlined.of, given).truths(region)).all():
        raise FusetuneError(
            f"the model computes something else at {region.first(~truths)} than for a few tokens, "
            "which --context cannot follow; give a shorter one"
        )


def _deferred(matrix: Matrix) -> Tensor:
    var = relax.Var("weights", relax.TensorType(list(matrix.shape), "float32"))
    CURRENT.get().provenance[var] = Provenance((matrix.parts[0].name,), matrix=matrix)
    return Tensor(var)


def _positions(start: Any, count: int, context: int) -> Any:
    shape = [variable(1), variable(count)]
    return te.compute(shape, lambda _, token: tirx.min(start() + token, context - 1), "positions")


def _advance(start: Any, ids: Any, context: int, ids_below: int) -> Any:
    """A call that is refused leaves the position as it was, and so the state."""
    token, end = te.reduce_axis((0, ids.shape[1])), start() + ids.shape[1]
    is_valid = tirx.all(end <= context, ids[0, token] >= 0, ids[0, token] < ids_below)
    return te.compute((), lambda: te.min(tirx.Select(is_valid, end, start()), token), "advance")

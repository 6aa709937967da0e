"""Has a look-up and a product that read one matrix share one packed copy of it.

A language model's last layer often multiplies by its own embedding. Each would otherwise store the
largest of the weights in a layout of its own.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.matrix import Matrix, Rounded, exact_form
from fusetune.core.precision import FULL
from fusetune.core.provenance import Provenance
from fusetune.core.words import FORMS
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.rewrites.defer_weights import defer_weights, place_of_weights
from fusetune.operators.calls import Expr, dtype_of, is_constant, op_name, value_of


def tie_weights(graph: Graph, options: FusionOptions) -> Graph:
    """Nothing is tied in a precision in which packed weights cannot be multiplied."""
    if options.precision != FULL and not options.precision.is_narrow:
        return graph
    tied = {}
    for table, weights in product(_read(graph, is_table=True), _read(graph, is_table=False)):
        known = graph.provenance.get(weights, Provenance())
        if not np.array_equal(columns := value_of(table), value_of(weights).T):
            continue
        matrix = Matrix.of(_rounded(columns, known, options))
        if prod(matrix.panels_shape) < 2 * columns.size:
            tied[weights] = replace(known, matrix=matrix, quantized=None)
            of_table = graph.provenance.get(table, Provenance())
            tied[table] = replace(of_table, matrix=matrix.transposed())
    return defer_weights(replace(graph, provenance={**graph.provenance, **tied})) if tied else graph


def _read(graph: Graph, *, is_table: bool) -> list[Expr]:
    """Return the plain matrices that look-ups read, or else those of products."""
    places = (
        (c, place_of_weights(c, is_table=is_table)) for c in graph.bindings.values() if op_name(c)
    )
    read = (call.args[position] for call, position in places if position is not None)
    return [x for x in read if is_constant(x) and graph.is_weights(x) and dtype_of(x) == "float32"]


def _rounded(columns: Array, known: Provenance, options: FusionOptions) -> Rounded:
    """Weights that `--quantize` has rounded to int8 get their integers back."""
    name = ", ".join(known.names)
    for has_one_scale in (False, True) if known.quantized else ():
        integers = Rounded(name, columns, FORMS["int8"], has_one_scale)
        if np.allclose(integers.values(), columns, 1e-6, 0):
            return integers
    if options.precision.is_narrow:
        return Rounded(name, columns, FORMS[options.precision.name])
    return Rounded(name, columns, exact_form(columns, options.allows_halves))

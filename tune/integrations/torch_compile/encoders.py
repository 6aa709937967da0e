"""The fast path of torch's own attention layers, which Dynamo leaves as two opaque operators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fusetune.frontends.torch.evaluation import with_padding_zeroed

_KEY_PADDING = 1
"""The kind of mask that has a row for each sequence."""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """On this path, any value but zero in a mask of floats hides its key."""
    layers = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (
        torch.unflatten(functional.linear(*each), 2, (heads, -1)).transpose(1, 2) for each in layers
    )
    scores = (q @ k.transpose(2, 3)) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    shares = scores.softmax(-1)
    result = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (shares.mean(1) if average_attn_weights else shares) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norm_first, epsilon) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[i : i + 2] for i in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        arguments: Any = (*projections, mask, False, False, mask_type)
        return _attention(x, x, x, width, heads, *arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x


RULES = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}


def zero_padding(graph: fx.Graph, arguments: Mapping[Any, Any], seen: Iterable[object]) -> None:
    """Eager TransformerEncoder drops padding that is all at the ends of the rows, and gives zeros
    there. Under Dynamo it does not, so this adds the zeros after its last layer.

    `arguments` are the values of the placeholders, and `seen` the objects that Dynamo has met.
    """
    last_weights = {
        id(each.layers[-1].self_attn.in_proj_weight)
        for each in seen
        if isinstance(each, nn.TransformerEncoder) and getattr(each, "use_nested_tensor", False)
    }
    for node in graph.find_nodes(op="call_function", target=torch._transformer_encoder_layer_fwd):
        callers = (kind for _, kind in node.meta.get("nn_module_stack", {}).values())
        if (
            id(arguments.get(node.args[3])) in last_weights
            and node.args[-1] == _KEY_PADDING
            and any(nn.TransformerEncoder in getattr(kind, "__mro__", ()) for kind in callers)
        ):
            readers = list(node.users)
            with graph.inserting_after(node):
                zeroed = graph.call_function(with_padding_zeroed, (node, node.args[-2]))
            zeroed.meta.update(node.meta)
            for reader in readers:
                reader.replace_input_with(node, zeroed)

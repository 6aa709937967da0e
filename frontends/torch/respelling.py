"""Other spellings of the functions that would turn a symbolic length into a plain integer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _is_global(rank: int, x: torch.Tensor, window: Any, rest: Any, options: Any) -> bool:
    """Tell whether a pool has one window, which follows the sizes, and no padding."""
    taps = list(window) if isinstance(window, list | tuple) else [window] * rank
    given = dict(zip(("stride", "padding"), rest, strict=False)) | options
    is_plain = len(rest) < 3 and not given.get("padding") and not given.get("divisor_override")
    is_symbolic = any(isinstance(each, torch.SymInt) for each in taps)
    return is_plain and is_symbolic and given.get("dilation", 1) == 1 and taps == [*x.shape[-rank:]]


def _pool(
    kind: str, rank: int, pool: Any, input: Any, kernel_size: Any, *rest: Any, **options: Any
) -> Any:
    if _is_global(rank, input, kernel_size, rest, options):
        return (input.mean if kind == "avg" else input.amax)(list(range(-rank, 0)), keepdim=True)
    if (kind, rank) == ("max", 1):
        options.pop("return_indices", None)
        return torch.nn.functional.max_pool1d_with_indices(input, kernel_size, *rest, **options)[0]
    return pool(input, kernel_size, *rest, **options)


def _adaptive_max_pool(rank: int, pool: Any, input: Any, output_size: Any, **options: Any) -> Any:
    counts = output_size if isinstance(output_size, list | tuple) else [output_size]
    if all(isinstance(each, int) and each == 1 for each in counts):
        return input.amax(list(range(-rank, 0)), keepdim=True)
    if any(isinstance(each, torch.SymInt) for each in counts):
        counts = [*counts] * (rank // len(counts))
        pairs = zip(counts, input.shape[-rank:], strict=True)
        return torch.ops.fusetune.adaptive_max_pool(
            input, [n if c is None else c for c, n in pairs]
        )
    return pool(input, output_size, **options)


def _adaptive_avg_pool1d(_own: Any, input: torch.Tensor, output_size: Any) -> Any:
    (count,) = output_size if isinstance(output_size, list | tuple) else [output_size]
    return torch.nn.functional.adaptive_avg_pool2d(input.unsqueeze(-2), (1, count)).squeeze(-2)


def _take_along_dim(
    _own: Any, input: torch.Tensor, indices: torch.Tensor, dim: int | None = None
) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    x, places = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = torch.broadcast_shapes(x.shape[:-1], places.shape[:-1])  # type: ignore[no-untyped-call]
    places = torch.where(places < 0, places + x.shape[-1], places)
    return x.expand(*rows, -1).gather(-1, places.expand(*rows, -1)).movedim(-1, dim)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    **{f"{k}_pool{n}d": partial(_pool, k, n) for k in ("avg", "max") for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": partial(_adaptive_max_pool, n) for n in (1, 2, 3)},
    "adaptive_avg_pool1d": _adaptive_avg_pool1d,
    "take_along_dim": _take_along_dim,
}
"""Each takes torch's own function first."""


class KeepingSymbols(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_operator = isinstance(func, torch._ops.OpOverloadPacket)
        spelling = None if is_operator else _SPELLINGS.get(getattr(func, "__name__", ""))
        return (partial(spelling, func) if spelling else func)(*args, **kwargs or {})

"""What recording and lowering both need of torch's dispatcher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fusetune.frontends.torch.converters.operators import CONVERTERS

_Mode: Any = TorchDispatchMode


class QuietMode(_Mode):  # type: ignore[misc]
    """While an ordinary mode is on in any thread, Dynamo compiles in none."""

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def is_custom(target: Any) -> bool:
    """Tell whether it is another library's operator with no converter. One may do anything."""
    if not isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return False
    library, name = str(target).split(".")[:2]
    return library not in ("aten", "prim", "prims") and f"{library}::{name}" not in CONVERTERS


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the tensors that a call writes into."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    names = {each.name for each in declared if each.alias_info and each.alias_info.is_write}
    # The schemas of the norms and of quantisation's observer do not admit to these writes.
    if given.get("training") or given.get("use_input_stats"):
        names |= {"running_mean", "running_var"}
    if "observer_on" in given:
        names |= {"running_min", "running_max", "scale", "zero_point"}
    leaves = pytree.tree_leaves([each for name, each in given.items() if name in names])
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def out_of_place(op: Any) -> Any:
    """Return `add` for `add_` or `add.out`, and `__and__` for `__iand__`, or else None."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return getattr(torch.ops.aten, name, None)

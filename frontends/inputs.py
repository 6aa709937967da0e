"""What a user says about a model's inputs: shapes by `--input`, or example values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.core.view import Shape

DTYPES = ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class InputHint:
    """One input as the user described it. `name` is None for an example given by position."""

    name: str | None
    shape: Shape
    dtype: str | None = None
    example: Array | None = None


def parse_input(text: str) -> InputHint:
    """Read NAME=SHAPE[:DTYPE]. A name may itself hold `=` or `:`."""

    def malformed(reason: str) -> UsageError:
        return UsageError(
            f"--input {text!r}: {reason}; write NAME=SHAPE[:DTYPE], as in x=1,3,224,224 or "
            "ids=1x128:int64"
        )

    name, equals, rest = text.rpartition("=")
    if not equals or not name:
        raise malformed("it has no name" if equals else "it has no '='")
    shape, colon, dtype = (part.strip() for part in rest.partition(":"))
    if colon and dtype not in DTYPES:
        raise malformed(f"the dtype {dtype!r} is not one of {', '.join(DTYPES)}")
    sizes = [size.strip() for size in re.split("[,x×]", shape)] if shape else []
    for size in sizes:
        if not re.fullmatch("0*[1-9][0-9]{0,17}", size):
            raise malformed(f"the size {size!r} is not a whole number above 0")
    return InputHint(name, tuple(map(int, sizes)), dtype or None)


def collect_hints(examples: Any, shapes: Iterable[str]) -> list[InputHint]:
    """Combine example inputs (an array, a tuple or a dict) with `--input` options."""
    if isinstance(examples, Mapping):
        hints = [_example(str(name), value) for name, value in examples.items()]
    elif isinstance(examples, tuple | list):
        hints = [_example(None, value) for value in examples]
    else:
        hints = [] if examples is None else [_example(None, examples)]
    return hints + [parse_input(text) for text in shapes]


def _example(name: str | None, value: Any) -> InputHint:
    label = f"example input {name!r}" if name else "an example input"
    if hasattr(value, "detach"):
        if str(value.dtype).removeprefix("torch.") not in DTYPES:
            raise UsageError(f"{label} has dtype {value.dtype}; use one of {', '.join(DTYPES)}")
        value = value.detach().cpu().numpy()
    if not isinstance(value, np.ndarray | np.generic):
        raise UsageError(f"{label} is a {type(value).__name__}, not a NumPy array or torch tensor")
    if value.dtype.name not in DTYPES:
        raise UsageError(f"{label} has dtype {value.dtype}; use one of {', '.join(DTYPES)}")
    return InputHint(name, value.shape, value.dtype.name, np.array(value, value.dtype.name))


def match_hints(hints: Sequence[InputHint], names: Sequence[str]) -> dict[str, InputHint]:
    """Return the hints by input name, in the order of `names`."""
    matched: dict[str, InputHint] = {}
    for position, hint in enumerate(hints):
        if hint.name is None and position >= len(names):
            raise FusetuneError(f"got {len(hints)} example inputs, but the model takes {names}")
        name = names[position] if hint.name is None else hint.name
        if name not in names:
            raise FusetuneError(f"the model has no input {name!r}; its inputs are {names}")
        earlier = matched.setdefault(name, hint)
        if earlier.shape != hint.shape or hint.dtype not in (None, earlier.dtype):
            raise UsageError(f"input {name!r} is described twice, in different ways")
    return {name: matched[name] for name in names if name in matched}


def check_hint(name: str, hint: InputHint, shape: Sequence[int | str] | None, dtype: str) -> None:
    """Fail unless `hint` fits what the model declares. A named axis can have any size."""
    if hint.dtype not in (None, dtype):
        raise FusetuneError(
            f"input {name!r} is {dtype} in the model, but was given as {hint.dtype}"
        )
    if shape is not None and (
        len(shape) != len(hint.shape)
        or any(isinstance(a, int) and a != b for a, b in zip(shape, hint.shape, strict=True))
    ):
        raise FusetuneError(
            f"input {name!r} has shape {tuple(shape)} in the model, but was given as {hint.shape}; "
            "export the model again with that shape, or with dynamic axes"
        )


def examples_of(hints: Mapping[str, InputHint]) -> dict[str, Array]:
    return {name: hint.example for name, hint in hints.items() if hint.example is not None}

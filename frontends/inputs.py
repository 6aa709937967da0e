"""What a user says about a model's inputs: `--input`, `--dim`, or example values."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fusetune.core.arrays import CODES, DTYPES, Array, from_torch
from fusetune.core.errors import UsageError
from fusetune.core.limits import MOST_TRIPS
from fusetune.core.nested import is_nested
from fusetune.core.size import Range

_SIZE = "0*[1-9][0-9]{0,17}"

_RANGE = re.compile(rf"(0|{_SIZE}) *\.\. *({_SIZE})(?: *: *({_SIZE}))?")
LONGEST_RANGE = 2**24
"""The most that a range can reach. Positions in float32 would not be exact beyond it."""

Dims = Mapping[str, tuple[int, ...] | Range]
DimOption = str | Iterable[str] | Mapping[str, int | str | Iterable[int]]


@dataclass(frozen=True)
class InputHint:
    """One input as the user described it. `name` is None for an example given by position.

    A size may be the name of an axis. With no `shape`, the input is the plain Python `value`,
    which may be a list, tuple or dict with arrays in it.
    One that `is_default` comes with the model, and yields to what the user says.
    """

    name: str | None
    shape: tuple[int | str, ...] | None
    dtype: str | None = None
    example: Array | None = None
    value: Any = None
    is_default: bool = False


@dataclass(frozen=True)
class Given:
    """All that the user says about a model, besides where it is."""

    hints: tuple[InputHint, ...] = ()
    dims: Dims = field(default_factory=dict)
    weights: Path | None = None
    random_weights: bool = False
    seed: int = 0
    context: int | None = None
    most_trips: int = MOST_TRIPS
    batch: int = 1
    allows_halves: bool = True
    """Whether the target gains from weights that are stored in float16."""

    def with_examples(self, examples: Any) -> Given:
        """Take a model's own `examples`, unless the user gave some.

        Where `--input` describes an input, its example still tells its type.
        """
        if any(hint.example is not None for hint in self.hints):
            return self
        own = (replace(hint, is_default=True) for hint in collect_hints(examples))
        return replace(self, hints=(*own, *self.hints))


def parse_dims(given: DimOption) -> Dims:
    """Read NAME=SIZES and NAME=LOW..HIGH[:STEP] options, or the same as a dict."""
    if isinstance(given, Mapping):
        lists = {
            n: s if isinstance(s, Iterable) and not isinstance(s, str) else [s]
            for n, s in given.items()
        }
        given = [f"{name}={','.join(map(str, sizes))}" for name, sizes in lists.items()]
    dims: dict[str, tuple[int, ...] | Range] = {}
    for text in [given] if isinstance(given, str) else given:
        name, _, rest = (part.strip() for part in str(text).rpartition("="))
        earlier, bounds = dims.get(name, ()), _RANGE.fullmatch(rest)
        is_list = all(re.fullmatch(_SIZE, size.strip()) for size in rest.split(","))
        if not name or not (bounds or is_list):
            raise UsageError(
                f"--dim {text!r}: write NAME=SIZES, with whole numbers above 0, as in batch=1,8, "
                "or a range, as in batch=1..32"
            )
        if isinstance(earlier, Range) or (earlier and bounds):
            raise UsageError(f"--dim {name} is given twice, and a range must be its only value")
        if bounds:
            dims[name] = _range(Range(name, *map(int, bounds.groups("1"))))
        else:
            dims[name] = tuple(dict.fromkeys([*earlier, *map(int, rest.split(","))]))
    return dims


def _range(given: Range) -> tuple[int, ...] | Range:
    """One or two sizes are built as a list."""
    if given.low > given.high:
        raise UsageError(f"--dim {given}: write the smaller size first")
    if given.high > LONGEST_RANGE:
        raise UsageError(f"--dim {given}: a range can reach {LONGEST_RANGE:,} at most")
    if given.sizes[-1] != given.high:
        raise UsageError(f"--dim {given}: the steps end at {given.sizes[-1]}, and not there")
    return given if len(given.sizes) > 2 else tuple(given.sizes)


def parse_input(text: str, axes: Collection[str] = ()) -> InputHint:
    """Read NAME=SHAPE[:DTYPE]. A name may itself hold `=` or `:`, and one of `axes` an `x`."""

    def malformed(reason: str) -> UsageError:
        return UsageError(
            f"--input {text!r}: {reason}; write NAME=SHAPE[:DTYPE], as in x=1,3,224,224 or "
            "ids=batch,128:int64"
        )

    name, equals, rest = text.rpartition("=")
    if not equals or not name:
        raise malformed("it has no name" if equals else "it has no '='")
    shape, colon, dtype = (part.strip() for part in rest.partition(":"))
    if colon and dtype not in DTYPES:
        raise malformed(f"the dtype {dtype!r} is not one of {', '.join(DTYPES)}")
    size = "|".join([*map(re.escape, sorted(axes, key=len, reverse=True)), _SIZE])
    sizes: list[str] = []
    for part in (each.strip() for each in shape.split(",")) if shape else ():
        if re.fullmatch(rf"({size})(\s*[x×]\s*({size}))*", part):
            sizes += re.findall(rf"\s*({size})\s*(?:[x×]|$)", part)
        elif re.fullmatch(r"[A-Za-z_]\w*", part):
            sizes.append(part)
        else:
            raise malformed(f"the size {part!r} is neither a whole number above 0 nor a name")
    return InputHint(name, tuple(int(n) if n.isdigit() else n for n in sizes), dtype or None)


def collect_hints(examples: Any) -> tuple[InputHint, ...]:
    """Read example inputs: an array, a tuple or a dict."""
    if isinstance(examples, Mapping):
        return tuple(example_hint(str(name), value) for name, value in examples.items())
    if isinstance(examples, tuple | list):
        return tuple(example_hint(None, value) for value in examples)
    return () if examples is None else (example_hint(None, examples),)


def example_hint(name: str | None, value: Any) -> InputHint:
    label = f"example input {name!r}" if name else "an example input"
    if value is None or type(value) in (bool, int, float, str) or is_nested(value):
        return InputHint(name, None, value=value)
    is_torch = hasattr(value, "detach")
    if not is_torch and not isinstance(value, np.ndarray | np.generic):
        raise UsageError(f"{label} is a {type(value).__name__}, not a NumPy array or torch tensor")
    dtype = str(value.dtype).removeprefix("torch.") if is_torch else value.dtype.name
    if dtype not in DTYPES and (is_torch or dtype not in CODES):
        raise UsageError(f"{label} has dtype {value.dtype}; use one of {', '.join(DTYPES)}")
    array = np.array(from_torch(value.cpu()) if is_torch else value, dtype)
    return InputHint(name, array.shape, dtype, array)

"""Arguments that are lists, tuples or dicts of tensors, to any depth."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

Keys = tuple[str | int, ...]
"""The way to a leaf: an argument's name, and then keys and positions."""


def is_nested(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def mapped(function: Callable[[Keys, Any], Any], value: Any, path: Keys) -> Any:
    """Return a copy of `value` with `function(path, leaf)` in the place of each leaf."""
    if isinstance(value, Mapping):
        return {key: mapped(function, item, (*path, _key(key))) for key, item in value.items()}
    if not is_nested(value):
        return function(path, value)
    items = [mapped(function, item, (*path, i)) for i, item in enumerate(value)]
    return getattr(value, "_make", type(value))(items)


def _key(key: Any) -> str | int:
    """A manifest is JSON, which keeps only these two types apart."""
    return key if type(key) is int else str(key)


def leaves(value: Any, path: Keys) -> dict[Keys, Any]:
    found: dict[Keys, Any] = {}
    mapped(found.__setitem__, value, path)
    return found


def spelled(path: Keys) -> str:
    """Write a path as Python would: `maps[0]`."""
    return f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}"

"""What a torch module carries from one call to the next, besides what it writes into buffers.

torch.export sees none of it. A tensor of a fixed shape is given a buffer, and so becomes state.
Anything else is refused, unless the module only writes it, or it settles with no effect on outputs.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fusetune.core.errors import FusetuneError
from fusetune.frontends.torch.attributes import (
    Place,
    Snapshot,
    is_registered,
    left_as_it_was,
    put,
    storage_of,
)

Outputs = dict[str, torch.Tensor]
Call = Callable[[], Outputs]
"""Calls the module itself, on inputs of its own."""

_REMEDY = (
    "keep it in a buffer that has its full shape from the start, pass it in and out, or use "
    "torch.compile(backend='fusetune')"
)


class Carried:
    """The buffers that it makes go into `wrapper`, under names like those of their places."""

    def __init__(self, module: nn.Module, wrapper: nn.Module) -> None:
        self._module, self._wrapper = module, wrapper
        self._buffers: dict[Place, str] = {}
        self._noticed: dict[Place, str] = {}
        self._studied: set[Place] = set()

    @property
    def unexplained(self) -> list[str]:
        """The names of what calls have changed, where no `study` has looked into that."""
        return [name for place, name in self._noticed.items() if place not in self._studied]

    @property
    def has_state(self) -> bool:
        return bool(self._buffers)

    def run(self, call: Call) -> Outputs:
        """Make the call so that it changes only the elements of buffers and parameters."""
        with Snapshot(self._module) as before:
            for place, name in self._buffers.items():
                put(self._module, place, self._wrapper.get_buffer(name))
            before = Snapshot(self._module) if self._buffers else before
            outputs = call()
            copies = self._assignments(before, Snapshot(self._module))
        # An output may be a buffer's old values, which are about to be overwritten.
        held = set(map(id, self._wrapper.buffers()))
        overwritten = [storage_of(old) for old, _ in copies]
        for name, x in outputs.items():
            outputs[name] = x.clone() if id(x) in held or storage_of(x) in overwritten else x
        for old, new in copies:
            old.copy_(new)
        return outputs

    def _assignments(self, before: Snapshot, after: Snapshot) -> list[tuple[Any, Any]]:
        """Return each buffer that was assigned, with its new values. Note all other changes."""
        copies = []
        for place in before.changes(after):
            old, new = before.values.get(place), after.values.get(place)
            is_buffer = place in self._buffers or is_registered(place, "_buffers")
            if before.has_new_data(after, place):
                raise FusetuneError(
                    f"the module assigns to {before.name(place) + '.data'!r} as it runs, which "
                    "torch.export cannot follow; use copy_, or torch.compile(backend='fusetune')"
                )
            if old is new and (is_buffer or is_registered(place, "_parameters")):
                continue
            if is_buffer and _is_alike(old, new):
                copies.append((old, new.clone()))  # type: ignore[union-attr]
            elif place in self._buffers:
                _refuse(place, [before, after])
            else:
                self._noticed[place] = (after if place in after.values else before).name(place)
        return copies

    def study(self, calls: Sequence[Call]) -> bool:
        """Make these calls in a row, and refuse what the module carries or give it buffers.

        Return whether there are new buffers. If the module itself fails, that error is raised.
        """
        with left_as_it_was(self._module, with_parameters=True) as first:
            snapshots, expected, carried = [first], [], dict[Place, None]()
            for call in calls:
                with _Reads() as reads:
                    expected.append(_repeatable(call))
                snapshots.append(Snapshot(self._module))
                if not (changed := first.changes(snapshots[1])):
                    self._studied |= self._noticed.keys()
                    return False
                if len(snapshots) > 2:
                    carried |= dict.fromkeys(_carried(snapshots[-2], snapshots[-1], reads.seen))
            tensors = [place for place in carried if _is_steady(place, snapshots)]
            self._check_unread([each for each in carried if each not in tensors], snapshots, calls)
        own = [each for each in tensors if not _has_state(each, snapshots)]
        own = [each for each in own if each not in self._buffers]
        for place in own:
            self._buffers[place] = _add_buffer(
                self._wrapper, first.name(place), first.values[place]
            )
        with left_as_it_was(self._wrapper, with_parameters=True):
            actual = [_repeatable(partial(self.run, call)) for call in calls]
        if not all(map(_agree, actual, expected)):
            suspects = [place for place in changed if place not in tensors] or changed
            _refuse(next((p for p in suspects if p in first.values), suspects[0]), snapshots)
        self._studied |= self._noticed.keys()
        return bool(own)

    def _check_unread(
        self, places: Sequence[Place], snapshots: Sequence[Snapshot], calls: Sequence[Call]
    ) -> None:
        """A counter or a list may matter only after many calls, unless nothing reads it."""

        def needs(sealed: Iterable[Place]) -> bool:
            with Snapshot(self._module):
                for place in sealed:
                    put(self._module, place, _WriteOnly())
                try:
                    _repeatable(calls[0])
                except Exception:
                    return True
            return False

        present = {place for place in places if place in snapshots[-1].values}
        outer = [p for p in places if p in present and not present & {p[:n] for n in range(len(p))}]
        if outer and needs(outer):
            _refuse(next((place for place in outer if needs([place])), outer[0]), snapshots)


def _repeatable(call: Call) -> Outputs:
    with torch.random.fork_rng(devices=[]):
        return {name: x.clone() for name, x in call().items()}


def _agree(ours: Outputs, theirs: Outputs) -> bool:
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    except AssertionError:
        return False
    return True


def _is_alike(old: Any, new: Any) -> bool:
    are_tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return are_tensors and (new.shape, new.dtype) == (old.shape, old.dtype)


def _is_steady(place: Place, snapshots: Sequence[Snapshot]) -> bool:
    values = [each.values.get(place) for each in snapshots]
    return all(_is_alike(values[0], each) for each in values)


def _has_state(place: Place, snapshots: Sequence[Snapshot]) -> bool:
    """Tell whether the exported program has this change by itself."""
    stays = all(a.values[place] is b.values[place] for a, b in pairwise(snapshots))
    return is_registered(place, "_buffers") or (stays and is_registered(place, "_parameters"))


def _carried(before: Snapshot, after: Snapshot, read: set[int]) -> list[Place]:
    """Leave out the tensors that a call has replaced, and has neither read nor moved."""
    used = read | set(map(id, after.values.values()))
    olds = {place: before.values.get(place) for place in before.changes(after)}
    return [p for p, old in olds.items() if not isinstance(old, torch.Tensor) or id(old) in used]


def _refuse(place: Place, snapshots: Sequence[Snapshot]) -> NoReturn:
    def told(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"a {str(value.dtype).removeprefix('torch.')} tensor of {tuple(value.shape)}"
        return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"

    name = next(each for each in snapshots if place in each.values).name(place)
    first, last = (told(each.values.get(place)) for each in (snapshots[0], snapshots[-1]))
    raise FusetuneError(
        f"the module changes {name!r} as it runs{f', from {first} to {last}' * (first != last)}, "
        f"and later calls depend on it, but state is a tensor of one shape and type; {_REMEDY}"
    )


def _add_buffer(owner: nn.Module, name: str, values: torch.Tensor) -> str:
    """Register `cell.states[0]` as `cell.states_0`, and return that name."""
    *parents, last = (re.sub(r"\W+", "_", part).rstrip("_") or "_" for part in name.split("."))
    path: list[str] = []
    for part in parents:
        while type(getattr(owner, part, nn.Module())) is not nn.Module:
            part += "_"
        if not hasattr(owner, part):
            owner.add_module(part, nn.Module())
        owner, path = getattr(owner, part), [*path, part]
    while hasattr(owner, last):
        last += "_"
    owner.register_buffer(last, values.detach().clone(memory_format=torch.contiguous_format))
    return ".".join([*path, last])


class _Reads(TorchFunctionMode):
    """Collects the identities of the tensors that torch is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, pytree.tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})


class _WriteOnly:
    """Stands for a tally or a log. It can be added to and printed, and any other use raises."""

    def _written(self, *_: Any, **__: Any) -> _WriteOnly:
        return self

    def _read(self, *_: Any) -> Any:
        raise TypeError("it is read")

    def __format__(self, _: str) -> str:
        return ""

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _written
    __setitem__ = append = appendleft = extend = add = update = clear = _written
    __bool__ = __eq__ = __hash__ = _read

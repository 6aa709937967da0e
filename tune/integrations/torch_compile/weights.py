"""Keeps a module in step with the weights that are built into it.

Memory can be written without torch's knowledge, through NumPy for one. So nothing but reading all
of it shows that it is unchanged: each call compares the weights with a copy, byte for byte.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from typing import Any, Generic, TypeVar

import torch

from fusetune.integrations.torch_compile.forms import CPU, borrowed
from fusetune.integrations.torch_compile.steps import Value, Values

MOST_MODELS = 32
MOST_REBUILDS = 4
_SMALL_BYTES = 1 << 13
_BYTES_FOR_A_THREAD = 1 << 22
_BYTES_FOR_A_GPU = 1 << 26

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

_copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
"""The latest copy of each weight, by its id, so that the modules for several shapes share it."""

Built = TypeVar("Built")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="fusetune-weights")


os.register_at_fork(after_in_child=_pool.cache_clear)


def _bytes(tensor: torch.Tensor, span: int) -> torch.Tensor:
    start = tensor.storage_offset() * tensor.element_size()
    nothing = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return nothing.set_(tensor.untyped_storage(), start, [span], [1])


def _copy(tensor: torch.Tensor, span: int) -> torch.Tensor:
    now, known = _bytes(tensor, span), _copies.get(id(tensor))
    if known is None or known.device != now.device or not torch.equal(known, now):
        known = _copies[id(tensor)] = now.clone()
    return known


class HostComparison:
    """Compares large weights by memcmp, which leaves the GIL, so that threads can share the work.

    A call through ctypes takes longer than reading a small weight, so those are joined first.
    """

    def __init__(self, copies: Sequence[torch.Tensor], threads: int) -> None:
        self._copies, self._threads = copies, threads
        self._small = [i for i, each in enumerate(copies) if len(each) <= _SMALL_BYTES]
        self._joined = b"".join(self._windows([each.data_ptr() for each in copies]))
        self._aimed: tuple[list[int], list[Any], list[Any]] = [], [], []

    def differs(self, tensors: Sequence[torch.Tensor]) -> bool:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        known, windows, shares = self._aimed
        if addresses != known:
            if 0 in addresses:
                return True
            windows, shares = self._windows(addresses), self._shares(addresses)
            self._aimed = addresses, windows, shares
        others = [_pool().submit(_any_differs, share) for share in shares[1:]]
        differs = b"".join(windows) != self._joined or any(map(_any_differs, shares[:1]))
        return any([differs, *(each.result() for each in others)])

    def _windows(self, addresses: Sequence[int]) -> list[Any]:
        sizes = ((len(self._copies[i]), addresses[i]) for i in self._small)
        return [(ctypes.c_char * size).from_address(address) for size, address in sizes]

    def _shares(self, addresses: Sequence[int]) -> list[list[tuple[int, int, int]]]:
        """Return memcmp's arguments for each thread."""
        large = [
            (a, c) for a, c in zip(addresses, self._copies, strict=True) if len(c) > _SMALL_BYTES
        ]
        size = max(_BYTES_FOR_A_THREAD, -(-sum(len(c) for _, c in large) // self._threads))
        shares, done = defaultdict[int, list[tuple[int, int, int]]](list), 0
        for address, copy in large:
            start = 0
            while start < len(copy):
                length = min(len(copy) - start, size - done % size)
                shares[done // size].append((address + start, copy.data_ptr() + start, length))
                start, done = start + length, done + length
        return list(shares.values())


def _any_differs(pieces: Iterable[tuple[int, int, int]]) -> bool:
    return any(starmap(_memcmp, pieces))


class DeviceComparison:
    """Compares many weights in a few kernels, and waits for the device once."""

    def __init__(self, copies: Sequence[torch.Tensor]) -> None:
        self._copies, self._batches, size = copies, [list[int]()], 0
        for number, copy in enumerate(copies):
            if size > _BYTES_FOR_A_GPU:
                self._batches, size = [*self._batches, []], 0
            self._batches[-1].append(number)
            size += len(copy)

    def differs(self, tensors: Sequence[torch.Tensor]) -> bool:
        found = []
        for batch in self._batches:
            copies = [self._copies[number] for number in batch]
            now = [_bytes(tensors[number], len(self._copies[number])) for number in batch]
            found.append((torch.cat(now) != torch.cat(copies)).any())
        return bool(torch.stack(found).any())


class Snapshot:
    """The weights as they were at a build. If `frozen`, it trusts that no parameter changes, and
    that a buffer changes only through torch.
    """

    def __init__(self, weights: Sequence[Value], values: Values, frozen: bool) -> None:
        self._weights, tensors = weights, [values[each] for each in weights]
        self._is_orphaned = False
        this = weakref.ref(self)

        def orphan(_: object) -> None:
            """The id of a tensor that is gone may come to mean another."""
            if snapshot := this():
                snapshot._is_orphaned = True

        self._owners = [weakref.ref(each, orphan) for each in tensors]
        self._versions = {
            number: each._version
            for number, each in enumerate(tensors)
            if frozen and not (isinstance(each, torch.nn.Parameter) or each.is_inference())
        }
        spans = [each.form.span for each in weights]
        self._copies = [] if frozen else list(map(_copy, tensors, spans))
        self._comparisons: list[tuple[list[int], HostComparison | DeviceComparison]] = []
        for device in {each.device for each in self._copies}:
            numbers = [i for i, each in enumerate(self._copies) if each.device == device]
            own, threads = [self._copies[i] for i in numbers], torch.get_num_threads()
            comparison = HostComparison(own, threads) if device == CPU else DeviceComparison(own)
            self._comparisons.append((numbers, comparison))

    @property
    def owners(self) -> list[torch.Tensor | None]:
        return [each() for each in self._owners]

    def tensors(self) -> Values:
        """Return the weights on the CPU."""
        spans = (each.form.span for each in self._weights)
        memories = self._copies or map(_bytes, self.owners, spans)  # type: ignore[arg-type]
        return {
            v: borrowed(memory.cpu()).view(v.form.dtype).as_strided(v.form.shape, v.form.strides)
            for v, memory in zip(self._weights, memories, strict=True)
        }

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        if self._is_orphaned:
            return False
        for numbers, comparison in self._comparisons:
            if comparison.differs(list(map(tensors.__getitem__, numbers))):
                return False
        return all(tensors[number]._version == then for number, then in self._versions.items())

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[Value]:
        """Return the weights that have been replaced, or have other values."""

        def is_same(number: int, tensor: torch.Tensor) -> bool:
            if self._copies:
                copy = self._copies[number]
                return tensor is owners[number] and torch.equal(copy, _bytes(tensor, len(copy)))
            return tensor is owners[number] and (
                number not in self._versions or tensor._version == self._versions[number]
            )

        owners = self.owners
        return {self._weights[i] for i, each in enumerate(tensors) if not is_same(i, each)}


@dataclass(frozen=True)
class _Entry(Generic[Built]):
    """`changed` are the weights that caused the `rebuilds` so far."""

    built: Built
    snapshot: Snapshot
    changed: frozenset[Value]
    rebuilds: int


class Builds(Generic[Built]):
    """A part's modules: one for each model that shares its graph, as the layers of a stack do.

    A weight that changes a second time becomes an input, and its position leaves `positions`.
    """

    def __init__(self, weights: Sequence[Value], positions: set[int], frozen: bool) -> None:
        self._positions, self._frozen = positions, frozen
        # One attribute, so that another thread never sees the two out of step.
        self._state = list(weights), dict[tuple[int, ...], _Entry[Built]]()

    def find(self, values: Values) -> Built | None:
        weights, entries = self._state
        tensors = list(map(values.__getitem__, weights))
        entry = entries.get(tuple(map(id, tensors)))
        return entry.built if entry and entry.snapshot.holds(tensors) else None

    def add(self, values: Values, build: Callable[[Snapshot], Built | None]) -> Built | None:
        weights, entries = self._state
        tensors = [values[each] for each in weights]
        changed, rebuilds, restless = frozenset[Value](), 0, set[Value]()
        key = next((k for k, each in entries.items() if _gives_way(each.snapshot, tensors)), None)
        if key is not None:
            old = entries[key]
            now = old.snapshot.changed(tensors)
            changed, rebuilds, restless = old.changed | now, old.rebuilds + 1, now & old.changed
            entries = {k: each for k, each in entries.items() if k != key}
        if rebuilds > MOST_REBUILDS or len(entries) >= MOST_MODELS:
            restless = set(weights)
        self._positions.difference_update(each.position for each in restless)
        if (calm := [each for each in weights if each.position in self._positions]) != weights:
            weights, entries = calm, {}
        snapshot = Snapshot(weights, values, self._frozen)
        if (built := build(snapshot)) is not None:
            entry = _Entry(built, snapshot, changed, rebuilds)
            self._state = weights, entries | {tuple(id(values[each]) for each in weights): entry}
        return built


def _gives_way(snapshot: Snapshot, tensors: Sequence[torch.Tensor]) -> bool:
    """Tell whether `tensors` succeed the snapshot's. Another model has parameters, all its own."""
    owners = snapshot.owners
    parameters = [i for i, each in enumerate(tensors) if isinstance(each, torch.nn.Parameter)]
    is_same_model = not parameters or any(owners[i] is tensors[i] for i in parameters)
    return is_same_model or any(each is None for each in owners)

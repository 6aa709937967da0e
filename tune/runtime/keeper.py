"""Keeps an instance's state whole, whatever refuses or interrupts its calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fusetune.core.arrays import Array, stored_dtype
from fusetune.core.errors import FusetuneError
from fusetune.core.state import CACHES, POSITION, SOURCE_LENGTH, lay_out_state
from fusetune.formats.manifest import Manifest
from fusetune.runtime.barrier import barrier
from fusetune.runtime.inputs import shape_of
from fusetune.runtime.loaders import StatefulExecutor

T = TypeVar("T")


class Progress(NamedTuple):
    """A decoder's counts of tokens and of a source's keys, and what must still be done to the state
    to make it agree: something `pending`, or a move of its position.

    A signal can stop any step, so this is replaced as a whole and before the state changes.
    """

    tokens: int = 0
    source: int = 0
    pending: Callable[[], None] | None = None
    must_move: bool = False


class Keeper:
    """`known` are the tokens that it begins with, and `known_source` is its source, as far as
    `generate` has given those.
    """

    def __init__(self, executor: StatefulExecutor, manifest: Manifest) -> None:
        self.executor, self._manifest, self._decoder = executor, manifest, manifest.decoder
        self._lock: Any = threading.RLock()
        self.progress = Progress()
        self.known: Array = np.zeros(0, np.int64)
        self.known_source: Array | None = None

    def refuse_reentry(self) -> None:
        if self._lock._is_owned():
            raise FusetuneError(
                "this instance is in the middle of a call that a signal's handler has interrupted; "
                "raise from the handler, and use the instance where that is caught"
            )

    def turn(self) -> Any:
        """Return its lock, which this thread must not have."""
        self.refuse_reentry()
        return self._lock

    def _settle(self) -> Progress:
        """Return the progress, once the state has just that."""
        tokens, source, pending, must_move = self.progress
        if pending:
            pending()
        if must_move:
            assert self._mover is not None
            self._mover(tokens)
        self.progress = Progress(tokens, source)
        return self.progress

    @cached_property
    def _mover(self) -> Callable[[int], None] | None:
        """What sets a decoder's position, if that is all that has to go back."""
        places = zip(self._manifest.state, lay_out_state(self._manifest.state), strict=True)
        others = {spec.name: place for spec, place in places if not spec.name.startswith(CACHES)}
        is_alone = others.keys() - {SOURCE_LENGTH} == {POSITION}
        return self.executor.setter(others[POSITION].start) if is_alone else None

    def reset(self) -> None:
        with barrier(), self.turn():
            self._begin_to_forget()
            self._settle()

    def start_over(self) -> None:
        """Have a decoder that no one else uses forget all that it knows, but keep its memory."""
        self.known_source = None
        self.keep_start_of(self.known[:0])

    def _begin_to_forget(self) -> None:
        self.known, self.known_source = self.known[:0], None
        self.progress = Progress(pending=self.executor.reset)

    def rewind(self, count: int) -> None:
        with barrier(), self.turn():
            tokens = self.progress.tokens
            if not (isinstance(count, int | np.integer) and 0 <= count <= tokens):
                raise FusetuneError(f"it holds {tokens} token(s), so it cannot rewind by {count!r}")
            if self._mover is None:
                raise FusetuneError(
                    "this decoder keeps other state than its cache, or was built for a GPU by an "
                    "earlier fusetune, so it cannot rewind; reset it, or build it again"
                )
            self._go_back(tokens - int(count))

    def _go_back(self, tokens: int) -> None:
        self.known = self.known[:tokens]
        self.progress = self.progress._replace(tokens=tokens, must_move=True)

    def keep_start_of(self, tokens: Array) -> int:
        """Forget all but what it knows to share with these, and count that. Its lock is held."""
        count = min(len(self.known), len(tokens), self.progress.tokens)
        shared = int(np.append(self.known[:count] == tokens[:count], False).argmin())
        if shared < self.progress.tokens and self._mover:
            self._go_back(shared)
        elif shared < self.progress.tokens:
            self._begin_to_forget()
        return self.progress.tokens

    def fill(self, new: Keeper) -> None:
        with barrier(), self.turn():
            new.progress = self._settle()
            self.executor.fill(new.executor)
            new.known, new.known_source = self.known, self.known_source

    def call(self, ids: Any, run: Callable[[], T]) -> T:
        """`run` makes the call, which for a decoder adds these `ids`."""
        begun = ended = None
        try:
            with barrier(), self._lock:
                tokens, source, *_ = self._settle()
                added = self._count(ids) if self._decoder else 0
                self.executor.mark()
                self.progress = begun = Progress(tokens, source, self.executor.undo)
                outputs = run()
                self.progress = ended = Progress(tokens + added, source)
            return outputs
        except BaseException:
            # Whatever stops this too, the next call takes it up.
            with suppress(FusetuneError), barrier(), self._lock:
                if begun and self.progress is ended:
                    self.progress = begun
                self._settle()
            raise

    def encode(self, length: int, run: Callable[[], object]) -> None:
        """The old source is overwritten, so a call that fails leaves the state of a reset."""
        with barrier(), self._lock:
            self._settle()
            self._begin_to_forget()
            run()
            self.executor.synchronize()
            self.progress = Progress(0, length)

    def _count(self, ids: Any) -> int:
        if len(shape := shape_of(ids)) != 2 or shape[0] != 1 or not shape[1]:
            raise FusetuneError(f"a decoder takes token ids of the shape (1, n), and got {shape}")
        self._require_room(shape[1])
        return int(shape[1])

    def _require_room(self, count: int) -> None:
        """Refuse tokens before anything is written."""
        assert self._decoder is not None
        context, (earlier, source, *_) = self._decoder.context, self.progress
        if self._decoder.source and not source:
            raise FusetuneError("this instance has no source yet; call its encode(source) first")
        if earlier + count > context:
            raise FusetuneError(
                f"{count} more token(s) after {earlier} would go past the context of "
                f"{context}, so none was added; call reset(), or build with a larger --context"
            )

    @cached_property
    def _item_bytes(self) -> int:
        cache = next(each for each in self._manifest.state if each.name.startswith(CACHES))
        return np.dtype(stored_dtype(cache.dtype)).itemsize

    def _join_a_step(self, origin: int) -> tuple[int, ...]:
        """Return its part of the step's inputs. Its own position may go on lagging."""
        if self.progress.pending:
            self._settle()
        self._require_room(1)
        self.executor.synchronize()
        tokens, source, *_ = self.progress
        place = (self.executor.state_address() - origin) // self._item_bytes
        return (tokens, place, source) if source else (tokens, place)


def step_all(
    keepers: Sequence[Keeper], host: StatefulExecutor, run: Callable[[Sequence[Array]], T]
) -> T:
    """`run` makes a step in the session of `host`, given its inputs after the ids. The places count
    from that one's state, which is otherwise unused.

    That writes only past the end of each cache, so nothing has changed until the counts go up.
    """
    if len(set(keepers)) < len(keepers):
        raise FusetuneError("a step takes each instance only once; fork one to go on in two ways")
    # Steps of other threads take the locks in the same order.
    locks = [each.turn() for each in sorted(keepers, key=id)]
    moves: list[tuple[Keeper, Progress, Progress]] = []
    try:
        with barrier():
            for lock in locks:
                lock.acquire()
            if not host.state_address():
                host.reset()
            origin = host.state_address()
            logits = run(list(np.array([each._join_a_step(origin) for each in keepers]).T.copy()))
            for each in keepers:
                old = each.progress
                moves.append((each, old, Progress(old.tokens + 1, old.source, must_move=True)))
                each.progress = moves[-1][2]
            _release(locks)
        return logits
    except BaseException:
        for each, old, new in moves:
            each.progress = old if each.progress is new else each.progress
        _release(locks)
        raise


def _release(locks: Sequence[Any]) -> None:
    for each in locks:
        if each._is_owned():
            each.release()

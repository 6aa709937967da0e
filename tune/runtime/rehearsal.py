"""Makes first calls of any of a module's entry points, for whatever checks or times them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fusetune.core.arrays import random_array
from fusetune.core.entries import ENCODE, IDS, STEP
from fusetune.runtime.module import Instance, Module, as_instance


class Rehearsal:
    """The inputs' names tell the entry point. A decoder's source may come with its tokens, and is
    otherwise the last one, or a random one.
    """

    def __init__(self, module: Module) -> None:
        self.instance, self._picker = as_instance(module), module._picker
        self._forks: list[Instance] = []
        self._source: Any = None

    def first_call(self, inputs: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
        """Get ready, and return what makes the call itself."""
        instance, entry, others = self.instance, self._picker.entry_for(inputs), dict(inputs)
        if ENCODE in self._picker.inputs:
            (spec,) = self._picker.inputs[ENCODE]
            source = others.pop(spec.name, self._source)
            if entry == ENCODE and not others:
                return partial(self._encode, source)
            if source is None or source is not self._source:
                self._encode(
                    random_array(spec, np.random.default_rng(0)) if source is None else source
                )
            instance.rewind(instance.length)
        else:
            instance.reset()
        if entry != STEP:
            return partial(instance.run, others)
        count = inputs[IDS].shape[0]
        self._forks += [instance.fork() for _ in range(count - len(self._forks))]
        for each in self._forks:
            each.rewind(each.length)
        return lambda: {"logits": instance.step(self._forks[:count], inputs[IDS])}

    def _encode(self, source: Any) -> dict[str, Any]:
        self.instance.encode(source)
        self._source = source
        return {}

"""Runs a function eagerly and through torch.compile, and compares all that a caller can see."""

import copy
import warnings
from itertools import combinations

import pytest
import torch
from torch.utils import _pytree as pytree

from fusetune import api


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The modules that the test has built. Each test starts with a fresh Dynamo, under no_grad."""
    modules = []

    def noting(make):
        def wrapped(*args, **options):
            modules.append(make(*args, **{"threads": 1} | options))
            return modules[-1]

        return wrapped

    torch.compiler.reset()
    monkeypatch.setattr(api, "build", noting(api.build))
    with torch.no_grad():
        yield modules


def compiled(function, **settings):
    return torch.compile(function, backend="fusetune", **settings)


def _memory(tensor):
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _seen(function, args, seed):
    """Return the results, the arguments and the state after a call, and what it warned of."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = function(*args)
    state = list(function.buffers()) if isinstance(function, torch.nn.Module) else []
    leaves = pytree.tree_leaves((results, args, state, torch.rand(1)))
    return leaves, [str(each.message) for each in caught if "in torch:" in str(each.message)]


class Twins:
    """A function and its compiled copy. `warnings` are those about what runs in torch."""

    def __init__(self, function, tolerance=1e-4, **settings):
        self.eager, self.source = function, copy.deepcopy(function)
        self.compiled, self.warnings = compiled(self.source, **settings), []
        self._tolerance, self._calls = tolerance, 0

    def check(self, *args, make=None):
        """Copies of `args` keep their shared memory. `make` returns those that cannot be copied."""
        make, self._calls = make or (lambda: copy.deepcopy(args)), self._calls + 1
        expected, _ = _seen(self.eager, make(), self._calls)
        actual, said = _seen(self.compiled, make(), self._calls)
        self.warnings += said
        tensors = []
        for ours, theirs in zip(actual, expected, strict=True):
            assert type(ours) is type(theirs)
            if not isinstance(theirs, torch.Tensor):
                assert ours == (pytest.approx(theirs) if isinstance(theirs, float) else theirs)
                continue
            limits = {"rtol": self._tolerance, "atol": self._tolerance}
            torch.testing.assert_close(ours, theirs, **limits, equal_nan=True, check_stride=True)
            tensors += [(ours, theirs)] * bool(theirs.numel())
        for (a, eager_a), (b, eager_b) in combinations(tensors, 2):
            assert (a is b) == (eager_a is eager_b)
            assert (_memory(a) == _memory(b)) == (_memory(eager_a) == _memory(eager_b))
        return self

    def change(self, how):
        how(self.eager)
        how(self.source)

import random

import pytest
import torch
from networks import Function, assert_close, in_float64
from torch import nn

from fusetune.core.families import conv as conv_family
from fusetune.frontends.inputs import Given, collect_hints
from fusetune.frontends.resolve import import_model
from fusetune.frontends.unscheduled import run_unscheduled
from fusetune.operators.family_references import with_family_references


@pytest.mark.parametrize("seed", range(9))
def test_the_reference_convolution_matches_torch(monkeypatch, seed):
    rng, rank, groups = random.Random(seed), 1 + seed % 3, 1 + seed // 3
    taps, strides, padding, dilation = ([rng.randint(1, 3) for _ in range(rank)] for _ in range(4))
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1]
    conv = kind(2 * groups, 3 * groups, taps, strides, padding, dilation, groups)
    network = Function(lambda conv, x: conv(nn.functional.pad(x, [0, 1])), conv)
    x = torch.randn(2, 2 * groups, *[rng.randint(7, 9) for _ in range(rank)])
    (model,) = import_model(network, Given(collect_hints([x])))
    assert "R.nn.conv" in model.module.script()
    assert "R.nn.conv" not in with_family_references(model.module).script()
    monkeypatch.setattr(conv_family, "_MOST_PATCH_ELEMENTS", rng.choice([1, 200, 1 << 22]))
    (actual,) = run_unscheduled(model.module)([x.numpy()])
    assert_close(actual, in_float64(network, [x])[0])

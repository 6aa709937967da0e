import itertools
import random

import pytest

from fusetune.backends.cuda.launcher.arena import lay_out
from fusetune.codegen.plan import Buffer, Call, Plan


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_at_once_do_not_overlap(seed):
    rng = random.Random(seed)
    buffers = [Buffer(n, (rng.choice([0, 1, 64, 65, 1000]),), "float32") for n in range(30)]
    steps = [buffers[:2], *([*rng.sample(buffers[:n], 2), buffers[n]] for n in range(2, 30))]
    steps.append(rng.sample(buffers, 3))
    arena = lay_out(Plan(None, steps[0], [Call("f", each) for each in steps[1:-1]], steps[-1]))
    for now in range(len(steps)):
        live = {*itertools.chain(*steps[: now + 1])} & {*itertools.chain(*steps[now:])}
        spans = sorted((arena.offsets[b.number], b.nbytes) for b in live if b.nbytes)
        ends = [*(start for start, _ in spans[1:]), arena.nbytes]
        assert all(s % 256 == 0 and s + n <= end for (s, n), end in zip(spans, ends, strict=False))


def test_a_chain_needs_only_two_buffers_and_no_room_for_weights():
    buffers = [Buffer(n, (256,), "float32") for n in range(50)]
    weights = Buffer(0, (1 << 20,), "float32", is_weight=True)
    calls = [Call("f", (a, weights, b)) for a, b in itertools.pairwise(buffers)]
    assert lay_out(Plan(None, buffers[:1], calls, buffers[-1:])).nbytes == 2 * 1024

"""Random programs under random schedules, against NumPy in float64."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fusetune.backends.cpu.backend import CpuBackend
from fusetune.backends.registry import backend_for
from fusetune.backends.targets import resolve_device
from fusetune.core.families import Matmul, Rows
from fusetune.core.families.family import Family
from fusetune.core.margins import with_margins
from fusetune.core.size import Range
from fusetune.pipeline.make_module import make_module
from fusetune.pipeline.options import BuildOptions
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import make_request
from fusetune.pipeline.stages import import_and_fuse
from fusetune.schedules.template import Schedule
from fusetune.search.choose import Choice
from fusetune.search.task import make_tasks
from fusetune.system import host
from models.random_programs import RandomProgram


def pytest_generate_tests(metafunc):
    first, count = metafunc.config.getoption("seed"), metafunc.config.getoption("graphs")
    is_on_gpu = metafunc.definition.get_closest_marker("gpu")
    metafunc.parametrize("seed", range(first, first + (count // 2 if is_on_gpu else count)))


def any_schedule(task, rng):
    template, knobs = (first := rng.choice(task.schedules)).template, first.knobs
    for _, space in task.open_spaces:
        drawn = (Schedule(template, space.draw(rng)) for _ in range(9))
        knobs = next((each.knobs for each in drawn if task.schedule(each.key)), knobs)
    print(task.name, template.name, knobs)
    return Choice(task, Schedule(template, knobs), "predicted", 1e-6)


def test_a_random_program_agrees_with_numpy_under_random_schedules(seed, tmp_path):
    rng = random.Random(seed)
    device = CpuBackend.device_for(rng.choice(host.instruction_sets()), rng.choice([1, 2]))
    backend = CpuBackend(replace(device, l1_bytes=rng.choice([1 << 10, 32 << 10])), 0)
    check_a_random_program(seed, backend, tmp_path)


@pytest.mark.gpu
def test_a_random_program_agrees_with_numpy_on_a_gpu(seed, tmp_path, monkeypatch):
    """Here products, rows and maps become programs too, as they do beside other operators."""
    for family in (Family, Matmul, Rows):
        monkeypatch.setattr(family, "gpu_gain", lambda *_: 0.9)
    monkeypatch.setenv("EMULATOR_REVERSES", str(seed % 2))
    check_a_random_program(seed, backend_for(resolve_device("cuda", None)), tmp_path)


def check_a_random_program(seed, backend, tmp_path):
    rng, arrays = random.Random(seed), np.random.default_rng(seed)
    low = rng.choice([1, 4, 9])
    ranged = Range("n", low, low + rng.choice([20, 70])) if seed % 3 == 0 else None
    program = RandomProgram(seed, rng.choice([3_000, 60_000, 400_000]), ranged)
    options = BuildOptions(program.model, dim=str(ranged) if ranged else ())
    converted, graphs, _ = import_and_fuse(make_request(options), backend, Reporter(False))
    models = converted.models
    choices = [any_schedule(task, rng) for task in make_tasks(graphs, backend.device)]
    module = make_module(models, graphs, backend, tmp_path, choices).open(backend)

    sizes = [ranged.low, ranged.high, *rng.sample(ranged.sizes, 3)] if ranged else [0, 0]
    for number, size in enumerate(sizes):
        inputs = program.draw(arrays, size)
        if number == 1:
            inputs["x0"].reshape(-1)[arrays.integers(inputs["x0"].size)] = np.nan
        results = module.run({name: with_margins(each) for name, each in inputs.items()})
        for actual, expected in zip(results.values(), program.reference(inputs), strict=True):
            # Terms are near 1, so a result that is far smaller has lost digits in float32 too.
            size = np.abs(np.nan_to_num(expected)).max(initial=0.01)
            tolerance = 1e-4 if actual.dtype == np.float32 else 1e-10
            np.testing.assert_allclose(actual, expected, tolerance, tolerance * size)

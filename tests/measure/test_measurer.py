import psutil
import pytest
import torch
from faulty import FAULTS, GPU_FAULTS, FaultyGpuNegate, FaultyNegate
from networks import Function, tasks_of

from fusetune.backends.guarded import Guarded
from fusetune.core.view import View
from fusetune.measure.measurer import Measurer
from fusetune.measure.trials import Candidate
from fusetune.records.record import Failure, Timing
from fusetune.schedules.template import Schedule
from fusetune.system import driver


def test_each_fault_costs_one_trial_and_is_named():
    (task,) = tasks_of(Function(torch.neg), torch.randn(100_003))
    template = FaultyNegate(task.workload, task.device)
    faults = [*FAULTS[1:], "none"]
    candidates = [
        Candidate(task.function, Schedule(template, {"fault": FAULTS.index(fault)}))
        for fault in faults
    ]
    before = set(psutil.Process().children())
    with Measurer(run_timeout=3) as measurer:
        trials = {
            FAULTS[t.candidate.schedule.knobs["fault"]]: t for t in measurer.measure(candidates)
        }

    assert isinstance(trials.pop("none").outcome, Timing)
    assert {fault: trial.outcome for fault, trial in trials.items()} == {
        "raises": Failure("build"),
        "segfaults": Failure("crash"),
        "hangs": Failure("timeout"),
        "one_wrong": Failure("wrong"),
        "one_unwritten": Failure("wrong"),
        "overruns": Failure("wrong"),
    }
    assert "no such tile" in trials["raises"].detail
    assert "outside its buffers" in trials["overruns"].detail
    assert set(psutil.Process().children()) <= before


@pytest.mark.gpu
def test_the_trial_after_a_device_fault_gets_a_fresh_worker():
    (task,) = tasks_of(Function(torch.neg), torch.randn(1003))
    template = FaultyGpuNegate(task.workload, driver.local_gpu())
    faults = ["strays", "none", "one_unwritten", "overruns"]
    candidates = [
        Candidate(task.function, Schedule(template, {"fault": GPU_FAULTS.index(fault)}))
        for fault in faults
    ]
    with Measurer() as measurer:
        strays, sound, *wrong = (next(measurer.measure([each])) for each in candidates)
    assert strays.outcome == Failure("run") and "illegal" in strays.detail.lower()
    assert isinstance(sound.outcome, Timing)
    assert [trial.outcome for trial in wrong] == [Failure("wrong")] * 2


@pytest.mark.gpu
@pytest.mark.slow
def test_a_kernel_that_spins_for_ever_is_stopped_and_the_next_trial_runs():
    (task,) = tasks_of(Function(torch.neg), torch.randn(1003))
    template = FaultyGpuNegate(task.workload, driver.local_gpu())
    schedules = (Schedule(template, {"fault": GPU_FAULTS.index(f)}) for f in ("spins", "none"))
    before = set(psutil.Process().children())
    with Measurer() as measurer:
        spins, sound = (next(measurer.measure([Candidate(task.function, s)])) for s in schedules)
    assert spins.outcome == Failure("timeout") and isinstance(sound.outcome, Timing)
    assert set(psutil.Process().children()) <= before


def test_batches_and_groups_are_verified_against_each_of_their_parts():
    def towers(a, b, c, x, y):
        return torch.cat([a(x[:, :8]), b(x[:, 8:]), c(y), y.softmax(0), x.softmax(1)], 1)

    layers = (torch.nn.Linear(8, 5), torch.nn.Linear(8, 5), torch.nn.Linear(3, 7))
    tasks = tasks_of(Function(towers, *layers), torch.randn(9, 16), torch.randn(9, 3))
    assert [len(task.function.unfused) for task in tasks] == [3, 2]
    candidates = [Candidate(task.function, task.schedules[0]) for task in tasks]
    with Measurer() as measurer:
        assert all(isinstance(trial.outcome, Timing) for trial in measurer.measure(candidates))


def test_a_write_into_another_kernels_part_of_a_buffer_is_noticed():
    buffer, own = Guarded((12,), "float32"), View.dense([3, 4]).slice(1, 1, 2)
    buffer.array.reshape(3, 4)[:, 1:3] = 1
    assert not buffer.has_strays(own)
    buffer.array[3] = 1
    assert buffer.has_strays(own)

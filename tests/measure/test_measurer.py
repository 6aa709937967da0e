import psutil
import torch
from faulty import FAULTS, FaultyNegate
from networks import Function, tasks_of

from fusetune.measure.measurer import Candidate, Measurer
from fusetune.records.record import Failure, Timing
from fusetune.schedules.template import Schedule


def test_each_fault_costs_one_trial_and_is_named():
    (task,) = tasks_of(Function(torch.neg), torch.randn(100_003))
    template = FaultyNegate(task.workload, task.device)
    faults = [*FAULTS[1:], "none"]
    candidates = [
        Candidate(task.function, Schedule(template, {"fault": FAULTS.index(fault)}))
        for fault in faults
    ]
    before = set(psutil.Process().children())
    with Measurer(run_timeout=5) as measurer:
        trials = dict(zip(faults, measurer.measure(candidates), strict=True))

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

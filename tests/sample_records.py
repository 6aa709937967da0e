"""Records of one small workload."""

from fusetune.core.device import Cpu
from fusetune.core.families import Elementwise
from fusetune.core.operand import Operand
from fusetune.core.view import View
from fusetune.core.workload import Step, Workload
from fusetune.records.record import Record, Timing

OPERAND = Operand("float32", 6, View.dense([2, 3]))
WORKLOAD = Workload(Elementwise(), (OPERAND,), (OPERAND,), (), (Step("add", ("y", "-inf")),))
DEVICE = Cpu("Some processor", "avx2", 2)


def record(span, outcome):
    return Record(WORKLOAD, DEVICE, "cpu.elementwise", 1, {"span": span}, outcome)


def timed(span, seconds, confirmed=False):
    return record(span, Timing(seconds, 0.01, 9, confirmed))

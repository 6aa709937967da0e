"""A template with faults on demand. Workers import this, so it must not import torch."""

from contextlib import contextmanager

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script import builder as tir

from fusetune.core.families import Elementwise, Generic, Rows
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.templates.matmul import Matmul
from fusetune.schedules.cuda import threads
from fusetune.schedules.template import Estimate, Launch, Space, Template
from fusetune.tir.statements import define, parameter, serial

FAULTS = ("none", "raises", "segfaults", "hangs", "one_wrong", "one_unwritten", "overruns")


class FaultyNegate(Template):
    name = "test.negate"
    revision = 1
    computes = (Elementwise,)

    def define_space(self):
        return Space({"fault": range(len(FAULTS))})

    def estimate(self, knobs):
        return Estimate(1e-6, {})

    def launches(self, knobs):
        return [Launch((1,))]

    def emit(self, knobs):
        fault, size = FAULTS[knobs["fault"]], self.workload.output.size
        if fault == "raises":
            raise ValueError("no such tile")

        def body():
            source, target = parameter(size), parameter(size)
            with serial(size - (fault == "one_unwritten")) as i:
                loops.store(target, i, -loops.load(source, i))
            if fault == "one_wrong":
                loops.store(target, size - 1, loops.load(source, 0) + 1.0)
            if fault == "segfaults":
                tir.evaluate(tirx.call_extern("int32", "raise", 11))
            if fault == "hangs":
                tir.evaluate(tirx.call_extern("int32", "sleep", 600))
            if fault == "overruns":
                loops.store(target, size, loops.load(source, 0))

        return define(body)


GPU_FAULTS = ("none", "strays", "one_unwritten", "overruns", "spins")
_SPIN = """
__device__ void spin(const volatile float* number) {
  while (*number == *number) {}
}
"""


class FaultyGpuNegate(FaultyNegate):
    def emit(self, knobs):
        fault, size = GPU_FAULTS[knobs["fault"]], self.workload.output.size
        count = size + {"one_unwritten": -1, "overruns": 1}.get(fault, 0)
        far = tirx.IntImm("int64", (fault == "strays") << 44)

        def body():
            source, target = parameter(size), parameter(size)
            with threads.one_thread_each([count], 64) as (i,):
                if fault == "spins":
                    tir.evaluate(
                        cuda_func_call("spin", tirx.address_of(source[0]), source_code=_SPIN)
                    )
                threads.store(target, i, -source[far + i % size])

        return define(body)


class Preferred:
    """Its estimate makes a build with no records choose it."""

    def estimate(self, knobs):
        return Estimate(1e-12, {})


class OneFault(Preferred):
    def define_space(self):
        return Space({name: [value] for name, value in self.knobs.items()})


def _knobs(faults, fault):
    return {"fault": faults.index(fault)}


class Sound(OneFault, FaultyNegate):
    knobs = _knobs(FAULTS, "none")


class Wrong(OneFault, FaultyNegate):
    knobs = _knobs(FAULTS, "one_wrong")


class Crashing(OneFault, FaultyNegate):
    knobs = _knobs(FAULTS, "segfaults")


class Hanging(OneFault, FaultyNegate):
    knobs = _knobs(FAULTS, "hangs")


class Straying(OneFault, FaultyGpuNegate):
    knobs = _knobs(GPU_FAULTS, "strays")


class Spinning(OneFault, FaultyGpuNegate):
    knobs = _knobs(GPU_FAULTS, "spins")


class Peeking(Preferred, FaultyNegate):
    """It reads the element on one `side` of its input, and is right unless that is poison."""

    computes, side = (Elementwise, Generic), 1

    def define_space(self):
        return Space({})

    def emit(self, knobs):
        size, dtype = self.workload.output.size, self.workload.output.dtype
        each = serial if self.device.kind == "cpu" else self._threads

        def body():
            source, target = parameter(size, dtype), parameter(size, dtype)
            with each(size) as i:
                beside = source[i + self.side]
                is_usual = tirx.all(beside > -1000, beside < 1000)
                tir.buffer_store(target, tirx.Select(is_usual, -source[i], source[i] + 1), [i])

        return define(body)

    @contextmanager
    def _threads(self, size):
        with threads.one_thread_each([size], 64) as (i,):
            yield i


class SoundMatmul(Preferred, Matmul):
    name = "test.matmul"


class NaiveSum(FaultyNegate):
    """Adds up each row term by term, in a float of so many bits."""

    computes = (Rows,)

    def define_space(self):
        return Space({"bits": [32, 64]})

    def emit(self, knobs):
        (rows, length), dtype = self.workload.operands[0].shape, f"float{knobs['bits']}"

        def body():
            source, target = parameter(rows * length), parameter(rows)
            total = tir.alloc_buffer([1], dtype, scope="local", layout=None)
            with serial(rows) as row:
                tir.buffer_store(total, tirx.const(0, dtype), [0])
                with serial(length) as i:
                    term = loops.load(source, row * length + i).astype(dtype)
                    tir.buffer_store(total, total[0] + term, [0])
                loops.store(target, row, total[0].astype("float32"))

        return define(body)

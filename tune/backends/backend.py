"""What fusetune needs of a kind of device: to name one, and to lower, link, measure and load."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import inf
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import tvm
import tvm_ffi
from tvm import relax, tirx

from fusetune.backends.guarded import Guarded
from fusetune.codegen.assemble import assemble, machine_passes
from fusetune.codegen.linker import find_linker
from fusetune.codegen.lower import Lowering
from fusetune.codegen.plan import Plan, ScheduledFunction
from fusetune.codegen.weights import Weights
from fusetune.core.arrays import Array
from fusetune.core.device import Rates
from fusetune.core.errors import FusetuneError
from fusetune.core.precision import Precision
from fusetune.core.workload import Workload
from fusetune.runtime.loaders import D, Loader
from fusetune.schedules.template import Schedule


class LoadedKernel(Protocol):
    """A function with its arguments, which lie inside the host buffers that it was made from."""

    @property
    def method(self) -> str:
        """How it is timed, as its records will say."""

    def run(self) -> None:
        """Run once, and leave in those buffers all that was written."""

    def take_turn(self) -> list[float]:
        """Run for a few milliseconds, and return each run's seconds."""


class Backend(Loader[D]):
    """Builds for `device`, and measures on this machine's device of that kind with this `index`.

    A back end also extends its kind's `Loader`, which is all of it that a deployment imports.
    """

    title: ClassVar[str]
    """What messages call such a device: "GPU"."""
    noun: ClassVar[str]
    """What they call this machine's own."""
    example_target: ClassVar[str]
    is_gpu: ClassVar[bool] = False
    """Whether fusion is to ask each family for its `gpu_gain`."""
    times_on_the_host: ClassVar[bool] = False
    """Whether compiling beside a measurement would disturb it."""

    # Targets

    @classmethod
    @abstractmethod
    def instruction_sets(cls) -> list[str]:
        """Return what may follow the colon of `--target KIND:ISA`."""

    @classmethod
    @abstractmethod
    def device_for(cls, isa: str | None, threads: int | None) -> D:
        """Return this machine's device if it fits `isa`, and else a nominal one that does."""

    @classmethod
    @abstractmethod
    def default_device(cls, threads: int | None) -> D | None:
        """Return the device to build for when no target is given, or None to leave it to others."""

    @classmethod
    @abstractmethod
    def isa_of(cls, target: tvm.target.Target) -> str | None:
        """Return the instruction set of one of TVM's targets, if it is of this kind."""

    @classmethod
    def numbered_device(cls, target: str) -> D | None:
        """Return the device of a target such as `cuda:1`."""
        return None

    @classmethod
    def nameable_devices(cls) -> list[D]:
        """Return this machine's devices that a target can name by their model."""
        return []

    @classmethod
    def among_namesakes(cls, devices: Sequence[D], threads: int | None) -> D:
        """Choose among the recorded devices that a target names."""
        return devices[0]

    @abstractmethod
    def device_here(self) -> D:
        """Describe what would run the kernels here. Raise FusetuneError, with a clause, if none."""

    @property
    def is_here(self) -> bool:
        """Whether a time that is taken on this machine is the device's."""
        return bool(self.device == self.device_here())

    def check_tools(self) -> None:
        find_linker(self.host_triple)

    @abstractmethod
    def for_precision(self, precision: Precision) -> Self:
        """Refuse a precision of this back end that this very device lacks. Otherwise return it
        without the instructions that only other precisions use.
        """

    @property
    @abstractmethod
    def mixable(self) -> list[Precision]:
        """Those of floats, besides float32, among which `--precision auto` chooses."""

    @property
    def widens_halves(self) -> bool:
        """Whether one instruction turns float16 into float32."""
        return True

    def less_portable(self) -> tuple[D, str] | None:
        """Return the device with limits that later ones lack, and a clause that asks for it."""
        return None

    def check_sizes(self, workloads: Iterable[Workload]) -> None:
        """Refuse tensors that its kernels cannot index."""

    def rates(self, weight_bytes: float = inf) -> Rates:
        """What a kernel's time is held against, by reports and by a search that may stop."""
        return Rates.nominal(self.device)

    def held_to(self, workloads: Iterable[Workload]) -> Self:
        """Return it without the instructions that these do not use, for a more portable module."""
        return self

    # Lowering

    @abstractmethod
    def tvm_target(self) -> tvm.target.Target: ...

    @abstractmethod
    def passes(self, dependent_launch: bool) -> Lowering: ...

    @contextmanager
    def lowering(self, dependent_launch: bool = False) -> Iterator[str]:
        """Give the name of the TIR pipeline to build with."""
        name = f"fusetune.{self.kind}{'.dependent' * dependent_launch}"
        tirx.register_tir_pipeline(name, lambda: self.passes(dependent_launch).pipeline())
        yield name

    def compile_function(self, function: tirx.PrimFunc, name: str = "kernel") -> Any:
        """Compile one function to a TVM module. A GPU's runs only once it is linked."""
        with self.lowering() as pipeline:
            named = function.with_attr("global_symbol", name)
            return tirx.build(named, self.target_for(function), pipeline)

    def compile_trial(self, function: tirx.PrimFunc) -> Any:
        """Compile a candidate, to be timed beside its rivals."""
        return self.compile_function(function)

    def target_for(self, function: tirx.PrimFunc) -> tvm.target.Target:
        return self.tvm_target()

    def compile_module(
        self,
        plans: Sequence[Plan],
        functions: Iterable[ScheduledFunction],
        weights: Weights,
        dependent_launch: bool,
    ) -> Any:
        """Compile a whole model to a TVM module."""
        module = assemble(plans, {each.name: self.in_module(each) for each in functions}, weights)
        with self.lowering(dependent_launch) as pipeline:
            target, passes = self.tvm_target(), machine_passes()
            return relax.build(module, target, relax_pipeline=passes, tir_pipeline=pipeline).mod

    def in_module(self, function: ScheduledFunction) -> tirx.PrimFunc:
        return function.function

    def source(self, function: tirx.PrimFunc, name: str) -> str:
        """Return a function's code for people to read."""
        return str(function.script(name=name))

    def spilled_bytes(self, module: Any) -> int:
        """Return what the worst thread of a compiled module cannot keep in its registers."""
        return 0

    def spills(self, schedule: Schedule, name: str) -> bool:
        return False

    @property
    def ptx_release(self) -> int:
        """As in the manifest."""
        return 0

    @property
    def can_launch_dependently(self) -> bool:
        return False

    # Linking

    @property
    @abstractmethod
    def host_triple(self) -> str:
        """The processor that the module's library is for."""

    @abstractmethod
    def new_weights(self, folder: Path) -> Weights: ...

    @abstractmethod
    def write_sources(self, plans: Sequence[Plan], weights: Weights, folder: Path) -> list[Path]:
        """Return the C files that a whole model is linked with."""

    @abstractmethod
    def link(self, module: Any, path: Path, sources: Sequence[Path] = ()) -> None: ...

    # Measuring

    @abstractmethod
    def load_kernel(
        self, library: Path, buffers: Sequence[Guarded], constants: Sequence[int]
    ) -> LoadedKernel:
        """`constants` are the positions of the buffers that hold weights."""

    def resident(
        self, inputs: Sequence[Mapping[str, Array]]
    ) -> AbstractContextManager[Sequence[Mapping[str, Any]]]:
        """Give sets of a module's inputs where a call reads them with no transfer."""
        return nullcontext(inputs)


def kernel_of(library: Path) -> Callable[..., Any]:
    """Load a library that holds one `compile_function`, until nothing refers to it."""
    kernel: Callable[..., Any] = tvm_ffi.load_module(library, keep_module_alive=False)["kernel"]
    return kernel


def unmeasurable(target: str, reason: str) -> FusetuneError:
    return FusetuneError(
        f"nothing can be measured for this target, since {reason}; `fusetune build MODEL --target "
        f"{target}` builds for it without running anything, and `tune --rpc` measures on "
        "another machine's"
    )

"""What came with sm_90, and every later GPU has: mbarriers, bulk copies, clusters, and launches
that overlap. A barrier is a place in shared memory of `BARRIER_BYTES`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from fusetune.schedules.cuda.device_functions import call, shared_address
from fusetune.schedules.cuda.threads import Place
from fusetune.tir.statements import Expr, Index

CAPABILITY = 90
BARRIER_BYTES = 8
AWAITS_PREVIOUS_KERNEL = "await_previous_kernel"
"""A kernel that calls this function is always launched dependently."""

_BARRIER = f'"r"({shared_address("barrier")})'
_TARGET = f'"r"({shared_address("target")})'
_COMPLETES = "mbarrier::complete_tx::bytes"
_TENSOR_MAP = """
#ifndef CUDA_VERSION
struct __align__(64) CUtensorMap { char bytes[128]; };
#endif"""


def _plain(name: str, *instructions: str) -> None:
    call(name, "", [f'asm volatile("{each};" ::: "memory");' for each in instructions])


def _on_barrier(name: str, instruction: str, barrier: Place, *counts: int) -> None:
    parameters = "void* barrier" + ", int count" * len(counts)
    operands = _BARRIER + ', "r"(count)' * len(counts)
    body = f'asm volatile("{instruction};" :: {operands} : "memory");'
    call(name, parameters, [body], barrier, *counts)


def let_next_kernel_start() -> None:
    _plain("let_next_kernel_start", "griddepcontrol.launch_dependents")


def await_previous_kernel() -> None:
    """Until this, a thread may read nothing but weights, and write nothing to global memory."""
    _plain(AWAITS_PREVIOUS_KERNEL, "griddepcontrol.wait")


def fence_for_tensor_cores() -> None:
    """wgmma reads shared memory by another path than the one that stores and cp.async take."""
    _plain("fence_for_tensor_cores", "fence.proxy.async.shared::cta")


def start_barrier(barrier: Place, arrivals: int) -> None:
    _on_barrier("start_barrier", "mbarrier.init.shared::cta.b64 [%0], %1", barrier, arrivals)


def publish_barriers() -> None:
    _plain("publish_barriers", "fence.mbarrier_init.release.cluster")


def arrive(barrier: Place) -> None:
    _on_barrier("arrive", "mbarrier.arrive.shared::cta.b64 _, [%0]", barrier)


def arrive_expecting(barrier: Place, size: int) -> None:
    """Arrive, and have the phase also wait for that many bytes of bulk copies."""
    instruction = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1"
    _on_barrier("arrive_expecting", instruction, barrier, size)


def arrive_after_copies(barrier: Place) -> None:
    """Arrive once all the cp.async that this thread has started have landed."""
    instruction = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0]"
    _on_barrier("arrive_after_copies", instruction, barrier)


def await_phase(barrier: Place, parity: Expr) -> None:
    """Wait for the end of the phase of this parity. A new barrier's phase 1 has ended."""
    body = [
        "unsigned done;",
        "do {",
        '  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "',
        f'    "selp.u32 %0, 1, 0, p;}}" : "=r"(done) : {_BARRIER}, "r"(parity) : "memory");',
        "} while (!done);",
    ]
    call("await_phase", "void* barrier, int parity", body, barrier, parity)


def copy_bulk(target: Place, source: Place, size: int, barrier: Place) -> None:
    body = [
        f'asm volatile("cp.async.bulk.shared::cluster.global.{_COMPLETES} [%0], [%1], %2, [%3];"',
        f'  :: {_TARGET}, "l"(source), "r"(size), {_BARRIER} : "memory");',
    ]
    parameters = "void* target, const void* source, int size, void* barrier"
    call("copy_bulk", parameters, body, target, source, size, barrier)


def prefetch_map(tensor_map: Expr) -> None:
    """This also declares the map's type, since cuda.h is too slow to include."""
    body = ['asm volatile("prefetch.tensormap [%0];" :: "l"(map));']
    address = tirx.address_of(tensor_map)
    call("prefetch_map", "unsigned long long map", body, address, preamble=_TENSOR_MAP)


def copy_mapped(
    target: Place, tensor_map: Expr, corner: Sequence[Index], tap: Sequence[Index], barrier: Place
) -> None:
    """Copy the box at `corner`, innermost axis first. With a `tap`, the map is one of patches, and
    the box holds what that tap sees from each pixel.
    """
    names = [f"at{i}" for i in range(len(corner) + len(tap))]
    operands = [f'"r"({each})' for each in names[: len(corner)]]
    operands += [f'"h"((unsigned short){each})' for each in names[len(corner) :]]
    numbers = [f"%{3 + i}" for i in range(len(names))]
    mode, offsets = (".im2col", f", {{{', '.join(numbers[len(corner) :])}}}") if tap else ("", "")
    body = [
        f'asm volatile("cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global{mode}"',
        f'  ".{_COMPLETES} [%0], [%1, {{{", ".join(numbers[: len(corner)])}}}], [%2]{offsets};"',
        f'  :: {_TARGET}, "l"(map), {_BARRIER}, {", ".join(operands)} : "memory");',
    ]
    parameters = "void* target, unsigned long long map, void* barrier"
    parameters += "".join(f", int {each}" for each in names)
    arguments = target, tirx.address_of(tensor_map), barrier, *corner, *tap
    call(f"copy_mapped_{len(corner)}d", parameters, body, *arguments)


def announce_block() -> None:
    """Say that this block has started, for `await_cluster`. No memory is ordered by it."""
    _plain("announce_block", "barrier.cluster.arrive.relaxed")


def await_cluster() -> None:
    _plain("await_cluster", "barrier.cluster.wait")


def cluster_barrier() -> None:
    _plain("cluster_barrier", "barrier.cluster.arrive", "barrier.cluster.wait")


def rejoin_warp() -> None:
    call("rejoin_warp", "", ["__syncwarp();"])


def send(rank: Index, target: Place, values: Place, count: int) -> None:
    """Store 2 or 4 floats into the shared memory of the cluster's block of that rank."""
    numbers = ", ".join(f"%{i + 1}" for i in range(count))
    operands = ", ".join(f'"f"(values[{i}])' for i in range(count))
    body = [
        "unsigned far;",
        f'asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(far) : {_TARGET}, "r"(rank));',
        f'asm volatile("st.shared::cluster.v{count}.f32 [%0], {{{numbers}}};"',
        f'  :: "r"(far), {operands} : "memory");',
    ]
    call(f"send_{count}", "int rank, void* target, const float* values", body, rank, target, values)


def receive(values: Place, source: Place, count: int) -> None:
    """Load what `send` has stored into this block."""
    numbers = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"=f"(values[{i}])' for i in range(count))
    body = [
        f'asm volatile("ld.shared.v{count}.f32 {{{numbers}}}, [%{count}];"',
        f'  : {operands} : "r"({shared_address("source")}) : "memory");',
    ]
    call(f"receive_{count}", "float* values, const void* source", body, values, source)

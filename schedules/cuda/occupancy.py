"""What a launch costs, from the limits of a multiprocessor and the bytes moved at each level."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.core.device import Gpu
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.template import Estimate
from fusetune.tir.statements import ceil_div

# Rough figures. They give the first ranking, which measurements then correct.
LAUNCH_SECONDS = 2.5e-6
OVERLAPPED_SECONDS = 1.6e-6
"""What a launch saves by starting while the one before it runs."""
MEMORY_CYCLES = 500
"""The latency of a load from global memory."""
SCHEDULERS = 4
"""Each issues one warp's instruction in a cycle."""
SECTOR_BYTES = 32
"""The least that global memory moves."""
_SHARED_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE = 128, 32
_BLOCK_CYCLES = 60
"""Starting a block and retiring it."""
_FEWEST_CHARGED_THREADS = 3 * WARP
"""A multiprocessor holds only so many blocks, however small. This stands for that limit."""
LONE_WARP_CYCLES = 1.5
"""For each instruction of a warp that is alone on its scheduler, and waits for its own results."""
DEPENDENT_CYCLES = 3
"""The same in a formula, most of whose instructions need the result of the one before."""
LOADS_IN_FLIGHT = 4
"""NVRTC unrolls a loop of loads about so many times."""

MOST_REGISTERS = 255
_REGISTER_FILE = 1 << 16
PORTABLE_SHARED_BYTES = 99 << 10
"""What a block may have on every GPU since sm_80, so that a module's PTX runs on newer ones."""


def _reserved_bytes(gpu: Gpu) -> int:
    return 1024 if gpu.capability >= 80 else 0


def most_registers(threads: int, resident: int) -> int:
    """Return what each thread may have, if a multiprocessor is to hold so many blocks.

    Each scheduler has a quarter of the registers, for its own warps.
    """
    warps = ceil_div(resident * ceil_div(threads, WARP), SCHEDULERS)
    return min(MOST_REGISTERS, _REGISTER_FILE // (SCHEDULERS * WARP * warps) // 8 * 8)


def fits(gpu: Gpu, threads: int, registers: int, shared_bytes: int, resident: int = 1) -> bool:
    """Tell whether a multiprocessor holds `resident` such blocks. `registers` are one thread's."""
    most_shared = gpu.shared_bytes // resident - _reserved_bytes(gpu)
    if not gpu.is_exclusive:
        most_shared = min(most_shared, PORTABLE_SHARED_BYTES)
    return registers <= most_registers(threads, resident) and shared_bytes <= most_shared


@dataclass(frozen=True)
class LaunchCost:
    """`busy_cycles` is how long one block keeps a multiprocessor's arithmetic busy, and
    `serial_cycles` how long it would take there alone. `useful` is the share of the work that is
    not padding. The traffic is in bytes, for the whole launch.
    """

    blocks: int
    threads: int
    registers: int
    busy_cycles: float
    serial_cycles: float
    dram_traffic: float
    l2_traffic: float
    shared_traffic: float = 0
    shared_bytes: int = 0
    useful: float = 1
    overlap: int = 3
    """The limits add up by this power: the slowest dominates, and the others still count."""

    def estimate(self, gpu: Gpu, extra_seconds: float = 0, **features: float) -> Estimate:
        """Join five limits: arithmetic, shared memory, L2, the latency of the waves, and DRAM.

        All but the last are those of the multiprocessor that gets the longest queue of blocks.
        """
        resident = max(
            1,
            min(
                gpu.resident_threads // max(self.threads, _FEWEST_CHARGED_THREADS),
                _REGISTER_FILE // (self.registers * self.threads),
                gpu.shared_bytes // (self.shared_bytes + _reserved_bytes(gpu) or 1),
            ),
        )
        queue = ceil_div(self.blocks, gpu.multiprocessors)
        hertz = 1e6 * gpu.megahertz
        limits = (
            queue * (self.busy_cycles + _BLOCK_CYCLES),
            queue * self.shared_traffic / self.blocks / _SHARED_BYTES_PER_CYCLE,
            queue * self.l2_traffic / self.blocks / L2_BYTES_PER_CYCLE,
            ceil_div(queue, resident) * self.serial_cycles,
            self.dram_traffic / (1e9 * gpu.gigabytes_per_second) * hertz,
        )
        cycles = sum(limit**self.overlap for limit in limits) ** (1 / self.overlap)
        return Estimate(
            LAUNCH_SECONDS + cycles / hertz + extra_seconds,
            {
                "occupancy": min(resident, queue) * self.threads / gpu.resident_threads,
                "waves": self.blocks / (resident * gpu.multiprocessors),
                "balance": self.blocks / (queue * gpu.multiprocessors),
                "threads": self.threads,
                "registers": self.registers,
                "shared_bytes": self.shared_bytes,
                "dram_traffic": self.dram_traffic,
                "l2_traffic": self.l2_traffic,
                "shared_traffic": self.shared_traffic,
                "padding": 1 - self.useful,
                **{f"limit{i}": limit / cycles for i, limit in enumerate(limits)},
                **features,
            },
        )

"""What the CPU's estimates count in. The figures are those of a nominal x86 server's core.

Estimates rank schedules, also across templates, until the cost model has learnt their true scale.
"""

from __future__ import annotations

from fusetune.core.device import Cpu
from fusetune.tir.statements import ceil_div

SECONDS_PER_CYCLE = 1 / 3e9
LAUNCH_CYCLES = 3000
"""Waking the threads for a parallel loop, and waiting for the last."""
DRAM_BYTES_PER_CYCLE, L3_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE = 8, 20, 40
FMA_UNITS = LOAD_UNITS = 2
FMA_LATENCY = 4
"""With fewer independent sums than this times the units, each waits for its last step."""

_ISSUE_WIDTH = 4
_LOOP_INSTRUCTIONS = 3
"""A step's increment, comparison and branch."""
_ISSUE_SHARE = 0.15
"""Issuing mostly hides behind the units. This much of it decides between tiles that tie."""
_TILE_CYCLES = 12
"""Finding a tile's rows and entering its loop."""
_BEST_UNROLL, _UNROLL_LOSS = 2, 0.01


def seconds(cycles: float, device: Cpu, launch_cycles: float = LAUNCH_CYCLES) -> float:
    """Return the time of a parallel loop whose threads share `cycles` evenly."""
    return (cycles / device.threads + launch_cycles) * SECONDS_PER_CYCLE


def unrolling(unroll: int) -> float:
    """Return a factor near 1, which only makes the middle of 1, 2 and 4 the first to be tried."""
    return 1 + _UNROLL_LOSS * abs(unroll - _BEST_UNROLL)


def _step_cycles(rows: int, vectors: int, panel_cycles: float) -> float:
    """One step of depth takes as long as its busiest unit, or as the panel takes to arrive."""
    products, loads = rows * vectors, rows + vectors
    issue = (products + loads + _LOOP_INSTRUCTIONS) / _ISSUE_WIDTH
    busiest = max(products / FMA_UNITS, loads / LOAD_UNITS, FMA_LATENCY, panel_cycles)
    return busiest + _ISSUE_SHARE * issue


def product_cycles(
    size: tuple[int, int, int], rows: int, vectors: int, chunk: int, device: Cpu
) -> float:
    """Estimate an (M, K, N) product whose tiles go `chunk` steps deep before they store."""
    all_rows, depth, columns = size
    chunk_bytes = 4 * chunk * vectors * device.lanes
    # The next chunk arrives while this one is read, so two must fit.
    if 2 * chunk_bytes <= device.l1_bytes:
        bandwidth = float("inf")
    else:
        bandwidth = L2_BYTES_PER_CYCLE if 2 * chunk_bytes <= device.l2_bytes else L3_BYTES_PER_CYCLE
    cycles = 0.0
    for height, down in _counts(all_rows, rows):
        for width, across in _counts(ceil_div(columns, device.lanes), vectors):
            step = _step_cycles(height, width, 4 * width * device.lanes / bandwidth)
            cycles += (
                down * across * (depth * step + depth / chunk * (height * width + _TILE_CYCLES))
            )
    return cycles


def _counts(length: int, tile: int) -> list[tuple[int, int]]:
    whole, rest = divmod(length, tile)
    return [(tile, whole), (rest, 1)] if rest else [(tile, whole)]


def imbalance(tasks: int, threads: int) -> float:
    """Return the busiest thread's share of equal tasks, over a perfect share."""
    return ceil_div(tasks, threads) * threads / tasks


def balance(blocks: int, tasks_per_block: int, tiles: int, threads: int) -> float:
    """Like `imbalance`, for blocks that are each a whole number of tiles."""
    return imbalance(blocks * tasks_per_block, threads) * imbalance(tiles, min(blocks, threads))

"""Describes a plan to the cost model, in terms that mean the same for any program."""

from __future__ import annotations

from math import prod

from fusetune.core.device import Cpu
from fusetune.core.programs.values import REDUCED
from fusetune.schedules.cpu.programs.costs import Tally
from fusetune.schedules.cpu.programs.instructions import accesses_of, mix_of, step_counts
from fusetune.schedules.cpu.programs.memory import Way
from fusetune.schedules.cpu.programs.plan import Plan
from fusetune.tir.statements import ceil_div


def features(plan: Plan, tally: Tally, device: Cpu) -> dict[str, float]:
    """Most are shares of the estimate, or are of the stage that takes longest."""
    step, cycles = plan.steps[tally.longest], tally.cycles * device.threads + 1
    stage, shape, lengths = step.stage, step.shape, step.lengths
    accesses = accesses_of(plan, step, shape.along, shape.across)
    mix = mix_of(stage, shape.along, shape.across, accesses, step.lanes, 4 * device.lanes)
    arithmetic, loads, stores, turned = step_counts(
        mix, bool(stage.inner), shape.vectors, shape.rows
    )
    along, across = (lengths[each] if each else 1 for each in (shape.along, shape.across))
    is_unrolled, work = shape.across in stage.inner, arithmetic + loads + stores + turned + 1
    shares = {
        "compute": tally.compute,
        "near_bytes": tally.near_bytes,
        "far_bytes": tally.far_bytes,
        "far_cycles": tally.far_cycles,
        "far_stores": tally.far_stores,
        "longest_stage": tally.longest_cycles,
        "stage_runs": sum(each.runs for each in plan.steps),
    }
    return {
        **{name: amount / cycles for name, amount in shares.items()},
        **{name: getattr(tally, name) for name in ("code", "workspace", "balance", "launches")},
        **{name: getattr(tally, name) for name in ("tile_bytes", "all_bytes", "shortest_run")},
        "stages": len(plan.steps),
        "tiles": plan.tiles,
        "is_swept": plan.tiling.swept is not None,
        "lanes": step.lanes if shape.along else 1,
        "lanes_used": along / ceil_div(along, step.lanes) / step.lanes,
        "vectors": shape.vectors,
        "rows": shape.rows,
        "vector_tiles": along / shape.vectors / step.lanes,
        "row_tiles": across / shape.rows,
        "is_split": shape.along is not None and shape.along.op == REDUCED,
        "is_unrolled": is_unrolled,
        "inner_steps": prod(lengths[each] for each in stage.inner),
        "totals": mix.totals
        * shape.vectors
        * (1 if is_unrolled else shape.rows)
        / device.registers,
        "waiting": mix.latency * (shape.rows if is_unrolled else 1) / work,
        "step_size": work,
        "arithmetic": arithmetic / work,
        "loads": loads / work,
        "stores": stores / work,
        "formulas": mix.formulas,
        "unaligned": sum(way is Way.PLAIN and not is_aligned for _, way, _, is_aligned in accesses),
        **{way.name.lower(): sum(each[1] is way for each in accesses) for way in Way},
    }

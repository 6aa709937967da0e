"""Independent kernels of one family that share a launch."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.core.families.family import Family


@dataclass(frozen=True)
class Group(Family):
    """The kernels are the workload's `parts`."""

    name = "group"

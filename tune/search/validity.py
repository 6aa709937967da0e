"""Checks records against the templates. A log comes from anywhere, and may describe anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusetune.core.families import Unknown
from fusetune.records.record import Record, is_later_release
from fusetune.schedules.registry import TEMPLATES
from fusetune.schedules.template import Schedule, Template

Kinds = Sequence[type[Template[Any]]]

ALL_KINDS: Kinds = [kind for kinds in TEMPLATES.values() for kind in kinds]
IMPOSSIBLE = (LookupError, ValueError, TypeError, ArithmeticError, AttributeError, AssertionError)
"""What a template may raise for a workload that no model can have."""
_DELETED = ("cpu.extremum",)
"""Stored logs name these templates. Their records are sound, and serve nothing."""


class Validator:
    def __init__(self, kinds: Kinds = ALL_KINDS) -> None:
        self.kinds = {kind.name: kind for kind in kinds}
        self._templates: dict[object, Template[Any]] = {}
        """A template keeps its space, which can take long to work out."""

    def schedule(self, record: Record) -> Schedule | None:
        """Return the record's knobs as a schedule, if they are valid in today's space."""
        if (kind := self.kinds.get(record.template)) is None:
            return None
        # Equal devices may still differ in the limits that bound a space.
        key = kind.name, record.workload, repr(record.device)
        if (template := self._templates.get(key)) is None:
            template = self._templates[key] = kind(record.workload, record.device)
        try:
            is_valid = (
                kind.applies(record.workload, record.device) and record.knobs in template.space
            )
        except IMPOSSIBLE:
            return None
        return Schedule(template, record.knobs) if is_valid else None

    def is_beyond(self, record: Record) -> bool:
        """Tell whether only a later release can judge it. That may have widened a space, too."""
        parts = record.workload.parts or [record.workload]
        return (
            record.template not in (*self.kinds, *_DELETED)
            or any(isinstance(each.family, Unknown) for each in parts)
            or (is_later_release(record.versions) and self.schedule(record) is None)
        )

    def problem(self, record: Record) -> str | None:
        """Another revision's record is sound: it only no longer counts as measured."""
        if (kind := self.kinds.get(record.template)) is None:
            is_known = record.template in _DELETED
            return None if is_known else f"its template {record.template!r} is not known"
        if record.revision == kind.revision and self.schedule(record) is None:
            return f"its knobs are not valid for {record.template} on its workload"
        return None

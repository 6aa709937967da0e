"""Judges alternative builds of one model, whatever they differ in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from fusetune.measure.race import Race, race_modules
from fusetune.measure.verify_module import Verdict
from fusetune.pipeline.make_module import Draft
from fusetune.pipeline.verifier import Verifier


class Verified(NamedTuple):
    draft: Draft
    verdict: Verdict

    def noting(self, *notes: str) -> Verified:
        merged = tuple(dict.fromkeys([*self.verdict.notes, *notes]))
        return Verified(self.draft, replace(self.verdict, notes=merged))


@dataclass(frozen=True)
class Tournament:
    """Builds are timed in this process, so only verified ones can enter."""

    verifier: Verifier

    def enter(self, draft: Draft) -> Verified:
        """Raise FusetuneError if it is wrong."""
        return Verified(draft, self.verifier.verify(draft))

    def match(
        self, holder: Verified, rival: Verified, seconds: float = 0, *, needs_margin: bool = True
    ) -> tuple[Verified, Race]:
        """Return the winner. Unless it `needs_margin`, any lead will do for the rival."""
        backend = self.verifier.backend
        modules = holder.draft.open(backend), rival.draft.open(backend)
        race = race_modules(*modules, self.verifier.typical_inputs, backend, seconds)
        if race.is_won or (race.ratio < 1 and not needs_margin):
            return rival.noting(*holder.verdict.notes), replace(race, is_won=True)
        return holder, race

"""From the records to the module that is handed over: built, verified, and raced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fusetune.core.errors import FusetuneError
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.measure.race import Race
from fusetune.mixing.convert import Converted
from fusetune.pipeline.fallback import Fallback
from fusetune.pipeline.make_module import Draft, make_module
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.search_race import Racer, SearchRace, differ
from fusetune.pipeline.setting import Setting
from fusetune.pipeline.tournament import Tournament, Verified
from fusetune.pipeline.verifier import Verifier, cause_of
from fusetune.records.log import append_records
from fusetune.search.choose import Choice, choose
from fusetune.search.cost_model import CostModel
from fusetune.search.task import Task

_RACING_SHARE = 0.06
"""Of the search's time, for each of the two races of its schedules."""


@dataclass(frozen=True)
class Candidates:
    """The model at each size or region, the same fused, and their distinct kernels."""

    models: Sequence[Model]
    graphs: Sequence[FusedGraph]
    tasks: Sequence[Task]
    original: Model
    """The first model as it was imported, before any quantisation."""
    verifier: Verifier | None
    """There is none if the module cannot run on this machine."""
    converted: Converted


@dataclass
class Selection:
    """Makes drafts in `folder`, and keeps how the races went."""

    candidates: Candidates
    setting: Setting
    shipped: bool
    cost_model: CostModel | None
    folder: Path
    reporter: Reporter
    notes: list[str] = field(default_factory=list)
    search_race: SearchRace | None = None
    launch_race: Race | None = None

    def build(self, tasks: Sequence[Task]) -> Draft:
        """A schedule that was never measured seldom spills. So kernels are compiled one by one, to
        find those that do, only once the whole module has shown that there is one.
        """
        draft = self._make(self._choose(tasks))
        if draft.spills and (careful := self._choose(tasks, careful=True)) != draft.choices:
            return self._make(careful)
        return draft

    def verified(self, draft: Draft, verifier: Verifier) -> Verified:
        self.reporter.stage(f"verifying against {self.candidates.models[0].reference.name}")
        backend, tasks = self.setting.backend, self.candidates.tasks
        log, gpu = self.setting.log if backend.is_here else None, backend.index
        return Fallback(tasks, self.build, verifier.verify, log, gpu, self.reporter).verified(draft)

    def against_the_start(
        self, searched: Verified, verifier: Verifier, start: Sequence[Choice], seconds: float
    ) -> Verified:
        """Keep only those changes to the `start` that win in the model, and record the winners."""
        if not start or not differ(start, searched.draft.choices):
            return searched
        self.reporter.stage("racing the new schedules against the starting ones, in the model")
        own = self.candidates
        racer = Racer(own.models, own.graphs, self._make, verifier, _RACING_SHARE * seconds)
        winner = searched
        try:
            winner, race = racer.settle(start, searched)
            append_records(self.setting.log, race.records)
            for record in race.records:
                self.setting.index.add(record)
            racer.retime(winner.draft, self._choose(own.tasks))
            self.search_race = race
        except FusetuneError as error:
            self.notes.append(f"the search's schedules were not raced, as {cause_of(error)}")
        return winner

    def against_dependent_launch(self, holder: Verified, verifier: Verifier) -> Verified:
        """The second build is worth its time only to a user who has tuned."""
        choices, variants = holder.draft.choices, holder.draft.manifest.variants
        if not (
            self.setting.backend.can_launch_dependently
            and any(sum(each.launches for each in variant.kernels) > 1 for variant in variants)
            and any(choice.origin == "measured" for choice in choices)
        ):
            return holder
        self.reporter.stage("timing the module with and without dependent launch")
        tournament, draft = Tournament(verifier), self._make(choices, dependent_launch=True)
        try:
            rival = tournament.enter(draft)
        except FusetuneError as error:
            cause = cause_of(error)
            return holder.noting(f"dependent launch is off, as with it {cause}; please report this")
        winner, self.launch_race = tournament.match(holder, rival)
        return winner

    def _choose(self, tasks: Sequence[Task], careful: bool = False) -> list[Choice]:
        """Only a `careful` choice compiles what was never measured, to see whether it spills."""
        spills = self.setting.backend.spills if careful else lambda schedule, name: False
        return choose(
            tasks, self.setting.index, spills, shipped=self.shipped, model=self.cost_model
        )

    def _make(self, choices: Sequence[Choice], dependent_launch: bool = False) -> Draft:
        own, backend = self.candidates, self.setting.backend
        return make_module(
            own.models, own.graphs, backend, self.folder, choices, dependent_launch=dependent_launch
        )

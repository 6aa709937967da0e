"""Rebuilds a module that fails verification, without the template that is at fault.

A template may first meet a kind of device on a user's machine. It is a suspect only if each of its
kernels has another template to go to.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fusetune.core.errors import FusetuneError
from fusetune.measure.measurer import Measurer
from fusetune.measure.trials import Candidate
from fusetune.measure.verify_module import Verdict
from fusetune.pipeline.make_module import Draft
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.tournament import Verified
from fusetune.pipeline.verifier import cause_of
from fusetune.records.log import append_records
from fusetune.records.record import Failure, Record
from fusetune.schedules.registry import TEMPLATES
from fusetune.search.task import Task

_AT_RUN_TIME = tuple(map(Failure, ("wrong", "run", "crash", "timeout")))


@dataclass(frozen=True)
class Fallback:
    """A schedule that also fails alone, on this machine's `gpu`, is recorded in `log`."""

    tasks: Sequence[Task]
    build: Callable[[Sequence[Task]], Draft]
    verify: Callable[[Draft], Verdict]
    log: Path | None
    gpu: int
    reporter: Reporter

    def verified(self, draft: Draft) -> Verified:
        """Return `draft` if it passes, or else a rebuild that does, or else raise its error."""
        try:
            return Verified(draft, self.verify(draft))
        except FusetuneError as error:
            remedy = None
            # A rebuild that cannot even be made says less than the first failure does.
            with suppress(FusetuneError):
                remedy = self._remedy(draft)
            if remedy is None:
                raise
            dropped, rebuilt, verdict = remedy
            warning = (
                f"the module was rebuilt without {' and '.join(dropped)}, and may be slower; "
                f"please report this. It had failed verification, as {cause_of(error)}"
            )
            return Verified(rebuilt, replace(verdict, notes=(warning, *verdict.notes)))

    def _remedy(self, draft: Draft) -> tuple[list[str], Draft, Verdict] | None:
        """Drop the templates whose schedules fail as candidates. Where none does, one rebuild
        without the other suspects shows whether any is to blame, before each is tried alone.
        """
        dropped: list[str] = []
        while suspects := self._suspects(draft, dropped):
            culprits = self._droppable(self._failing_alone(draft, suspects), dropped)
            guessed = [] if culprits else self._droppable(suspects, dropped)
            draft, verdict = self._rebuilt(names := [*dropped, *culprits, *guessed])
            if verdict:
                for name in guessed if len(guessed) > 1 else ():
                    narrower, own = self._rebuilt([*dropped, name])
                    if own:
                        return [*dropped, name], narrower, own
                return names, draft, verdict
            if guessed:
                break
            dropped = names
        return None

    def _rebuilt(self, dropped: Sequence[str]) -> tuple[Draft, Verdict | None]:
        self.reporter.stage(f"verification failed; rebuilding without {' and '.join(dropped)}")
        draft = self.build([_without(task, dropped) for task in self.tasks])
        with suppress(FusetuneError):
            return draft, self.verify(draft)
        return draft, None

    def _suspects(self, draft: Draft, dropped: Sequence[str]) -> list[str]:
        """Return the most specialised first."""
        used = {choice.schedule.template.name for choice in draft.choices}
        kinds = (kind for kinds in TEMPLATES.values() for kind in reversed(kinds))
        names = (kind.name for kind in kinds if kind.name in used)
        return [name for name in names if self._droppable([name], dropped)]

    def _droppable(self, names: Sequence[str], dropped: Sequence[str]) -> list[str]:
        """Take each of `names` in turn that leaves every task a template."""
        taken: list[str] = []
        for name in names:
            if all(_without(task, [*dropped, *taken, name]).templates for task in self.tasks):
                taken.append(name)
        return taken

    def _failing_alone(self, draft: Draft, suspects: Sequence[str]) -> list[str]:
        self.reporter.stage(f"verification failed; trying the kernels of {', '.join(suspects)}")
        failing: list[str] = []
        with Measurer(gpu=self.gpu) as measurer:
            for choice in draft.choices:
                task, template = choice.task, choice.schedule.template
                # One failure is enough, and each hang would take its time-out.
                if template.name not in suspects or template.name in failing:
                    continue
                (trial,) = measurer.measure([Candidate(task.function, choice.schedule)])
                if trial.outcome and trial.outcome in _AT_RUN_TIME:
                    failing.append(template.name)
                    about = task.workload, task.device, template.name, template.revision
                    self._record(Record(*about, choice.schedule.knobs, trial.outcome))
        return sorted(failing, key=suspects.index)

    def _record(self, record: Record) -> None:
        """`build` may be given a log that it cannot write to."""
        if self.log:
            with suppress(FusetuneError):
                append_records(self.log, [record])


def _without(task: Task, names: Collection[str]) -> Task:
    kept = tuple(each for each in task.templates if each.name not in names)
    return task if len(kept) == len(task.templates) else replace(task, templates=kept)

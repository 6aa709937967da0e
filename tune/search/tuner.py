"""The search: it spends a budget where the latency can fall most, and records each trial."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from random import Random

import numpy as np

from fusetune.core.device import Rates
from fusetune.core.workload import Workload
from fusetune.measure.trials import Candidate, Evaluator, Trial
from fusetune.records.index import RecordIndex
from fusetune.records.record import Failure, Occasion, Record, Timing, now
from fusetune.schedules.template import Schedule
from fusetune.search.budget import Budget
from fusetune.search.choose import Choice, choose
from fusetune.search.cost_model import CostModel, Floats
from fusetune.search.propose import FIRST_TRIALS, propose
from fusetune.search.task import Task

_FINALISTS = 5
_SHARED_FINALISTS = 3
"""How many of a skeleton's best schedules its other tasks try."""
_GAIN = 0.01
"""A smaller gain does not count as progress."""
_LEAST_HOPE, _MOST_HOPE = 0.03, 0.2
_AT_THE_LIMIT = 0.05
_OPEN_PATIENCE = 48
_NEGLIGIBLE = 1e-4
"""A task whose hoped-for gain is below this share of the model's latency rests."""
_FEWEST_STALLED, _STALLED_FOR_EACH = 120, 12
_DESCENT_FROM = 0.8
"""Of the budget, or of a task's patience."""
_FREE_PACKING = 0.4
"""After this share of the budget, tasks that are kin try only the packing that suits them all."""
_CONFIRM_SECONDS = 0.3
"""About what one task's finalists take, apart from their runs."""
_CONFIRM_RUNS = 100


@dataclass(frozen=True)
class Progress:
    """`latency` is the sum of the best kernel times so far, with predictions for the unmeasured."""

    spent: float
    """The share of the budget that is used. The last trial can take it past 1."""
    trials: int
    latency: float


@dataclass
class _Search:
    """The state of one skeleton's search. `stale` counts the trials since the last progress."""

    followers: Sequence[Task]
    trials: int
    stale: int = 0
    record: float = np.inf
    hope: float = _MOST_HOPE
    predicted: Floats | None = None
    pool: Task | None = None
    """The task with what has been seen of its open spaces."""


class Tuner:
    """Measures every task once, searches one task of each skeleton, and confirms the finalists.

    `rates` are the device's, by default its nominal ones. `thinking` is the seconds that went into
    training and ranking.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        index: RecordIndex,
        model: CostModel,
        evaluator: Evaluator,
        budget: Budget,
        seed: int,
        save: Callable[[Record], None],
        report: Callable[[Progress], None],
        rates: Rates | None = None,
    ) -> None:
        self._rates, self._draws = rates, Random(seed)
        self._index, self._model, self._evaluator = index, model, evaluator
        self._budget, self._save, self._report = budget, save, report
        self._start, self._started = time.monotonic(), now()
        self._latencies: list[float] = []
        self._rng = np.random.default_rng(seed)
        self._unverifiable: set[Workload] = set()
        self._changed: set[Workload] = set()
        self._adopt(tasks)
        self.trials, self.thinking = 0, 0.0
        self.notes: dict[Workload, str] = {}

    def run(self) -> None:
        tasks = list(self._tasks.values())
        if any(task.kin is not None for task in tasks):
            self._explore(_FREE_PACKING)
            if self._room(0, 0):
                self._adopt(list(map(_pinned, choose(tasks, self._index, model=self._model))))
        self._explore(1)
        self._share_winners()
        self._confirm_finalists()

    def _adopt(self, tasks: Sequence[Task]) -> None:
        self._tasks = {task.workload: task for task in tasks}
        families: dict[Hashable, list[Task]] = defaultdict(list)
        for task in sorted(tasks, key=lambda task: -task.weight):
            families[task.workload.skeleton(), task.packing].append(task)
        self._searches = {
            leader: _Search(others, len(leader.outcomes(self._index)))
            for leader, *others in families.values()
        }
        self._seconds: dict[Task, float] = {}

    def _explore(self, share: float) -> None:
        """Search until this share of the budget is spent."""
        start = self._elapsed
        for leader in self._searches:
            if self._elapsed < self._budget.seconds:
                self._update_seconds(leader)
        self.thinking += self._elapsed - start
        unmeasured = [t for t in self._searches if t in self._seconds and not t.best(self._index)]
        pending = iter(sorted(unmeasured, key=self._weight, reverse=True))
        while batch := list(islice(pending, self._room(0, 0))):
            self._measure([(task, each) for task in batch for each in self._propose(task, 1)])
        followers = len(self._tasks) - len(self._searches)
        while (
            self._spent < share
            and not self._has_stalled
            and (room := self._room(self._closing_seconds, followers))
            and (task := self._most_promising())
        ):
            self._measure([(task, schedule) for schedule in self._propose(task, room)])

    @property
    def _spent(self) -> float:
        return max(self._elapsed / self._budget.seconds, self.trials / self._budget.trials)

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def _deadline(self) -> float:
        return self._start + self._budget.seconds

    @property
    def _latency(self) -> float:
        return sum(t.weight * seconds for t, seconds in self._seconds.items() if not t.is_rival)

    @property
    def _has_stalled(self) -> bool:
        """Tell whether many trials have gained the whole model next to nothing."""
        window = max(_FEWEST_STALLED, _STALLED_FOR_EACH * len(self._searches))
        recent = self._latencies[-window - 1 :]
        return len(recent) > window and recent[-1] > (1 - _GAIN / 2) * max(recent)

    @property
    def _closing_seconds(self) -> float:
        """What sharing the winners and confirming the finalists will take."""
        followers = len(self._tasks) - len(self._searches)
        # The first trials also pay for starting the workers and running the references.
        pace = (self._elapsed + 2) / (self.trials + 10)
        confirming = sum(_CONFIRM_SECONDS + _CONFIRM_RUNS * each for each in self._seconds.values())
        return min(followers * _SHARED_FINALISTS * pace + confirming, 0.3 * self._budget.seconds)

    def _room(self, kept_seconds: float, kept_trials: int) -> int:
        """Return the next batch's size."""
        if self._elapsed >= self._budget.seconds - kept_seconds:
            return 0
        trials = self._budget.trials - self.trials - kept_trials
        return int(max(0, min(self._evaluator.batch_size, trials)))

    def _update_seconds(self, task: Task) -> None:
        """Note a task's best time. Until they are measured, its followers are taken to match it."""
        if best := task.best(self._index):
            self._seconds[task] = best[0][1].seconds
        elif task not in self._seconds:
            self._seconds[task] = float(self._model.predict(task.features).min())
        for follower in self._searches[task].followers if task in self._searches else ():
            self._seconds[follower] = self._seconds[task]
            self._update_seconds(follower)

    def _weight(self, leader: Task) -> float:
        calls = sum(task.weight for task in (leader, *self._searches[leader].followers))
        return self._seconds[leader] * calls

    def _staleness(self, task: Task) -> float:
        """At 1, a task rests. A larger space hides its best for longer."""
        patience = _OPEN_PATIENCE if task.open_spaces else max(16, 2 * len(task.schedules) ** 0.5)
        return float(self._searches[task].stale / patience)

    def _headroom(self, task: Task) -> float:
        """Return the share of a task's time that lies above its limit, if that is worth a trial."""
        nominal = Rates.nominal(task.device)
        room = 1 - task.least_seconds(self._rates or nominal) / self._seconds[task]
        if self._rates in (None, nominal) or room < -_AT_THE_LIMIT:
            # Such a limit may be wrong, so a task that seems to have reached it keeps some hope.
            return max(_LEAST_HOPE, room)
        return room if room > _AT_THE_LIMIT or not task.best(self._index) else 0

    def _most_promising(self) -> Task | None:
        """A batch gains about what the task may still save, over the trials that it has had."""
        promises, least = {}, _NEGLIGIBLE * self._latency
        for task, search in self._searches.items():
            gain = self._weight(task) * min(search.hope, self._headroom(task))
            is_open = self._staleness(task) < 1 and task.workload not in self._unverifiable
            if gain > least and is_open:
                promises[task] = gain / (8 + search.trials + search.stale)
        return max(promises, key=promises.__getitem__, default=None)

    def _propose(self, task: Task, count: int) -> list[Schedule]:
        start, search, budget = time.monotonic(), self._searches[task], self._budget
        searching = max(budget.seconds - self._closing_seconds, 1e-9)
        spent = max(self._elapsed / searching, self.trials / budget.trials, self._staleness(task))
        if is_widened := bool(task.open_spaces and search.trials >= FIRST_TRIALS):
            task = search.pool = (search.pool or task).around_the_best(self._index, self._draws)
        # A cost model that has learnt a task's own trials would leave its surrogate no doubt.
        if search.predicted is None or search.trials < FIRST_TRIALS or is_widened:
            search.predicted = self._model.predict(task.features)
        predicted, seconds = (
            search.predicted + task.charges,
            task.seconds(self._index) + task.charges,
        )
        proposal = propose(
            task, predicted, seconds, count, self._rng, descend=spent >= _DESCENT_FROM
        )
        search.hope = min(_LEAST_HOPE + proposal.hope, _MOST_HOPE) if proposal.schedules else 0
        self.thinking += time.monotonic() - start
        return proposal.schedules

    def _share_winners(self) -> None:
        """Try each skeleton's best schedules on its other tasks: all the winners, then the rest."""
        shared = []
        for leader, search in self._searches.items():
            for place, (winner, _) in enumerate(leader.best(self._index, _SHARED_FINALISTS)):
                for task in search.followers:
                    schedule = task.schedule(winner.key)
                    if schedule and schedule.key not in task.outcomes(self._index):
                        shared.append((place, task, schedule))
        pending = ((task, schedule) for _, task, schedule in sorted(shared, key=lambda s: s[0]))
        while batch := list(islice(pending, self._room(0, 0))):
            self._measure(batch)

    def _confirm_finalists(self) -> None:
        changed = (task for task in self._seconds if task.workload in self._changed)
        for task in sorted(changed, key=lambda t: (-t.weight * self._seconds[t], t.name)):
            finalists = [Candidate(task.function, s) for s, _ in task.best(self._index, _FINALISTS)]
            if len(finalists) > 1 and time.monotonic() < self._deadline:
                for trial in self._evaluator.confirm(finalists, self._deadline):
                    self._record(task, trial)

    def _measure(self, batch: Sequence[tuple[Task, Schedule]]) -> None:
        candidates = [Candidate(task.function, schedule) for task, schedule in batch]
        for trial in self._evaluator.measure(candidates, self._deadline):
            task = self._tasks[trial.candidate.function.workload]
            if trial.outcome is None:
                self._unverifiable.add(task.workload)
                self.notes[task.workload] = (
                    f"{task.name} was not tuned: its reference failed ({trial.detail})"
                )
                continue
            if isinstance(trial.outcome, Failure) and trial.outcome.failure != "spill":
                self.notes[task.workload] = (
                    f"a candidate for {task.name} was rejected as {trial.outcome.failure!r}: "
                    f"{trial.detail}"
                )
            self.trials += 1
            self._changed.add(task.workload)
            self._record(task, trial)
            if search := self._searches.get(task):
                search.trials, search.stale = search.trials + 1, search.stale + 1
                if self._seconds[task] < (1 - _GAIN) * search.record:
                    search.stale, search.record = 0, self._seconds[task]

    def _record(self, task: Task, trial: Trial) -> None:
        assert trial.outcome is not None
        schedule = trial.candidate.schedule
        name, revision = schedule.template.name, schedule.template.revision
        if isinstance(outcome := trial.outcome, Timing):
            outcome = replace(outcome, added_bytes=schedule.template.added_bytes(schedule.knobs))
        record = Record(task.workload, task.device, name, revision, schedule.knobs, outcome)
        self._index.add(record)
        self._update_seconds(task)
        standing = round(self._elapsed, 1), float(f"{1e3 * self._latency:.4g}")
        self._save(replace(record, search=Occasion(self._started, *standing, task.layer)))
        self._model.learn(record)
        self._latencies.append(self._latency)
        self._report(Progress(self._spent, self.trials, self._latency))


def _pinned(choice: Choice) -> Task:
    task = choice.task
    return task if task.kin is None else task.narrowed(packing=choice.schedule.packing)

"""XGBoost models, one for each template, that learn across workloads how its estimates err."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, zip_longest

import numpy as np
import xgboost
from numpy.typing import NDArray

from fusetune.core.device import Device
from fusetune.core.workload import Workload
from fusetune.records.log import SHIPPED, shipped_records
from fusetune.records.record import Record, Timing
from fusetune.schedules.template import OpenSpace, Schedule
from fusetune.search.validity import ALL_KINDS, IMPOSSIBLE, Kinds, Validator

Floats = NDArray[np.float64]

_FEWEST_SAMPLES = 6
_MOST_SAMPLES = 5000
_MOST_WORKLOADS = 200
_GROWTH = 1.3
"""A model is trained again once it has this many times the records."""
_FOREIGN_WEIGHT = 0.3
TREES = 60
# One thread: it is as fast at this size, and leaves none spinning while a kernel is timed.
QUIET = {"nthread": 1, "verbosity": 0}
# Small leaves are damped: times are noisy, and a prior that has learnt the noise misleads a search.
SETTINGS = {"max_depth": 7, "eta": 0.15, "max_bin": 64, "reg_lambda": 30, "min_child_weight": 20}


@dataclass(frozen=True)
class Features:
    """Some schedules of one template: a row for each, which starts with its estimate."""

    template: str
    rows: Floats


def featurize(schedules: Sequence[Schedule]) -> Features:
    rows = []
    for schedule in schedules:
        template, knobs = schedule.template, schedule.knobs
        estimate, device = template.estimate(knobs), template.device
        rows.append(
            [
                estimate.seconds,
                # An open space's knobs differ from one workload to the next.
                *(
                    knobs[name]
                    for name in sorted(knobs)
                    if not isinstance(template.space, OpenSpace)
                ),
                *estimate.features.values(),
                len(template.workload.extras),
                len(template.workload.epilogue),
                *device.traits,
            ]
        )
    return Features(schedules[0].template.name, np.array(rows, np.float64))


class CostModel:
    """Predicts times on `device`, by correcting those of `base`, or else the templates' estimates.

    The same records give the same predictions, whatever their order.
    """

    def __init__(
        self,
        device: Device | None,
        records: Iterable[Record] = (),
        base: CostModel | None = None,
        kinds: Kinds = ALL_KINDS,
    ) -> None:
        self._device, self._base, self._validator = device, base, Validator(kinds)
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._boosters: dict[str, tuple[int, xgboost.Booster | None]] = {}
        for record in records:
            self.learn(record)

    def learn(self, record: Record) -> None:
        """Take a record of any workload, device or revision as a hint."""
        if isinstance(record.outcome, Timing):
            self._records[record.template].append(record)

    def adopt(self, template: str, booster: xgboost.Booster) -> None:
        """Take a trained model, whose records would be too slow to read in each build."""
        self._boosters[template] = len(self._records[template]), booster

    def catch_up(self) -> None:
        """From now on, predict what a new model would from the same records."""
        current = self._boosters.items()
        self._boosters = {name: own for name, own in current if own[0] == len(self._records[name])}

    def predict(self, tables: Sequence[Features]) -> Floats:
        """Return seconds for the rows of all the tables, which are rivals for one workload.

        A template that nothing has been learnt of takes the others' scale. It would otherwise lose
        to them all on a fast machine, and beat them all on a slow one.
        """
        estimates = [np.log(table.rows[:, 0]) for table in tables]
        corrections = [self._log_seconds(t) - own for t, own in zip(tables, estimates, strict=True)]
        levels = [np.median(each) for each in corrections if each.any()]
        usual = np.mean(levels) if levels else 0
        pairs = zip(estimates, corrections, strict=True)
        return np.asarray(
            np.exp(np.concatenate([x + (by if by.any() else usual) for x, by in pairs]))
        )

    def _uncorrected(self, table: Features) -> Floats:
        return np.log(table.rows[:, 0]) if self._base is None else self._base._log_seconds(table)

    def _log_seconds(self, table: Features) -> Floats:
        records = self._records[table.template]
        count, booster = self._boosters.get(table.template, (0, None))
        if len(records) > _GROWTH * count:
            booster = self._train(records)
            self._boosters[table.template] = len(records), booster
        correction = 0.0 if booster is None else booster.inplace_predict(table.rows)
        return np.asarray(self._uncorrected(table) + correction, np.float64)

    def _train(self, records: Sequence[Record]) -> xgboost.Booster | None:
        rows, seconds, sources, models = [], [], [], []
        for record in self._sample(records):
            assert isinstance(record.outcome, Timing)
            if schedule := self._validator.schedule(record):
                try:
                    row = featurize([schedule]).rows[0]
                except IMPOSSIBLE:
                    continue
                if row[0] > 0 and np.abs(row).max() < np.finfo(np.float32).max:
                    is_own = (
                        record.device == self._device
                        and record.revision == schedule.template.revision
                        and not record.is_hint
                    )
                    rows.append(row)
                    seconds.append(record.outcome.seconds)
                    source = f"{record.device}, {record.revision}, {record.outcome.method}"
                    sources.append("" if is_own else source)
                    models.append(record.device.model)
        if len(rows) < _FEWEST_SAMPLES:
            return None
        table, origins = Features(records[0].template, np.array(rows)), np.array(sources)
        errors = np.log(seconds) - self._uncorrected(table)
        # Other devices' times are on other scales, and only their ranking carries over.
        # Templates compete, so all take their scale from one device, as far as it has their times.
        counts = Counter(each.device.model for own in self._records.values() for each in own)
        is_usual = np.array(models) == max(sorted(set(models)), key=counts.__getitem__)
        level = float(np.median(errors[origins == "" if "" in sources else is_usual]))
        for source in set(sources) - {""}:
            errors[origins == source] += level - np.median(errors[origins == source])
        weights = np.where((origins == "") | ("" not in sources), 1, _FOREIGN_WEIGHT)
        data = xgboost.DMatrix(table.rows, errors, weight=weights, nthread=1)
        return xgboost.train(SETTINGS | QUIET | {"base_score": level}, data, TREES)

    def _sample(self, records: Sequence[Record]) -> list[Record]:
        """Take turns among the workloads, those of this device first.

        Hints about a workload give way to its first time of today's kind.
        """
        groups: dict[tuple[Device, Workload], list[Record]] = defaultdict(list)
        for record in records:
            groups[record.device, record.workload].append(record)
        groups = {g: [r for r in own if not r.is_hint] or own for g, own in groups.items()}
        order = sorted(groups, key=lambda g: (g[0] != self._device, repr(g[0]), g[1].key))
        own = [
            _spread(groups[each], 2 * _MOST_SAMPLES // min(len(groups), _MOST_WORKLOADS))
            for each in order[:_MOST_WORKLOADS]
        ]
        turns = (record for turn in zip_longest(*own) for record in turn if record)
        return list(islice(turns, _MOST_SAMPLES))


def _spread(records: Sequence[Record], most: int) -> list[Record]:
    """Order up to about `most` of a workload's records, so that any first part has all speeds."""
    times = [getattr(record.outcome, "seconds", 0) for record in records]
    kept = set(sorted(times)[:: 1 + len(times) // most])
    keyed = {
        (t, *sorted(r.knobs.items())): r for t, r in zip(times, records, strict=True) if t in kept
    }
    ordered = [keyed[key] for key in sorted(keyed)]
    golden = np.arange(len(ordered)) * (5**0.5 - 1) / 2 % 1
    return [ordered[i] for i in np.argsort(golden)]


@cache
def shipped_model() -> CostModel:
    """Return what the records that come with fusetune teach."""
    model = CostModel(None, shipped_records())
    for path in SHIPPED.glob("*.ubj"):
        model.adopt(path.stem, xgboost.Booster(QUIET, model_file=path))
    return model

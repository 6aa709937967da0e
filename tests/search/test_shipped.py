import numpy as np

from fusetune.records.log import read_logs, shipped_records
from fusetune.search.cost_model import CostModel, featurize, shipped_model
from fusetune.search.validity import Validator
from studies import programs


def test_shipped_records_fit_the_templates_of_today():
    """After a template's revision, `python scripts/ship_records.py` mends this."""
    validator, records = Validator(), shipped_records()
    assert len(records) > 1000
    assert not {r.template for r in records if r.revision != validator.kinds[r.template].revision}
    assert not [problem for r in records[::50] if (problem := validator.problem(r))]


def test_the_shipped_model_knows_the_programs_of_today():
    """After a change to their estimates, `scripts/study.py programs train` mends this."""
    validator, records = Validator(), read_logs([programs.LOG])[::90]
    assert {each.revision for each in records} == {programs.Program.revision}
    tables = [featurize([validator.schedule(each)]) for each in records]
    seconds = [each.outcome.seconds for each in records]
    learnt, plain = (
        np.abs(np.log(model.predict(tables) / seconds)).mean()
        for model in (shipped_model(), CostModel(None))
    )
    assert learnt < min(0.4, plain / 2)

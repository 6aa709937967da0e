import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "written"), [("README.md", "model.so"), ("docs/usage.md", "mlp.so")]
)
def test_the_python_examples_run(page, written):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert Path(written).exists()
    assert abs(names["y"]).max() > 0

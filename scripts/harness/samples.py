"""Real inputs for a benchmark or a study."""

from fusetune.core.arrays import Array
from fusetune.formats.npz import read_npz


def read_samples(path: str) -> list[dict[str, Array]]:
    """The file is like one for `--calibration`."""
    arrays = read_npz(path)
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]

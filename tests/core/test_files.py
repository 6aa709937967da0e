import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from networks import randn

from fusetune import FusetuneError
from fusetune.formats.npz import read_npz, write_npz
from fusetune.system.files import replacing
from fusetune.system.scratch import scratch_folder

KILLED = """
import os, pathlib, tempfile
from fusetune.system.files import replacing
from fusetune.system.scratch import scratch_folder
tempfile.tempdir = "."
with scratch_folder() as folder, replacing(pathlib.Path("model.so")):
    (folder / "kernel.o").touch()
    os.kill(os.getpid(), 9)
"""


def test_what_a_killed_process_left_is_removed_and_nothing_else(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", ".")
    Path(".fusetune-notes").touch()
    with scratch_folder() as ours:
        subprocess.run([sys.executable, "-c", KILLED])
        assert len(list(Path().iterdir())) == 4
        with replacing(Path("model.so")) as file:
            file.write(b"whole")
        assert {each.name for each in Path().iterdir()} == {
            ".fusetune-notes",
            ours.name,
            "model.so",
        }
    assert not ours.exists()


def test_an_archive_with_no_arrays_is_refused():
    np.savez("empty.npz")
    with zipfile.ZipFile("other.npz", "w") as archive:
        archive.writestr("notes.txt", "text")
    for name, message in (("empty.npz", "holds no arrays"), ("other.npz", "is not an array")):
        with pytest.raises(FusetuneError, match=message):
            read_npz(name)


def test_bfloat16_survives_an_archive():
    write_npz(Path("x.npz"), {"x": (x := randn(5).astype(ml_dtypes.bfloat16))})
    np.testing.assert_array_equal(read_npz("x.npz")["x"], x, strict=True)

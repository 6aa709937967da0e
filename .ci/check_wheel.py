"""Fails unless a wheel holds every source and data file: packages are listed by hand."""

import sys
import tomllib
import zipfile
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
expected = {
    str(Path(*package.split("."), file.relative_to(folder)))
    for package, folder in settings["tool"]["setuptools"]["package-dir"].items()
    for file in Path(folder).rglob("*")
    if file.is_file() and "__pycache__" not in file.parts
}
with zipfile.ZipFile(sys.argv[1]) as wheel:
    missing = sorted(expected - set(wheel.namelist()))
if missing:
    sys.exit(f"the wheel lacks {missing}; add their packages or data to pyproject.toml")
print(f"the wheel holds all {len(expected)} files")

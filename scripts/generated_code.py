"""Shows whether a change alters the generated code, the record keys or the estimates.

    python scripts/generated_code.py compare main         # with the files as they are now
    python scripts/generated_code.py compare HEAD~3 HEAD --only 'attentions-*'
    python scripts/generated_code.py record FOLDER

`compare` has each side's own copy of this script record it, and prints the differences. It exits
with 1 if there are any. A commit's recording is kept in the folder `--keep`, and used again.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

_ROOT = Path(__file__).resolve().parents[1]


def _git(*arguments: str) -> bytes:
    finished = subprocess.run(["git", "-C", _ROOT, *arguments], stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(f"error: git {' '.join(arguments)} failed")
    return finished.stdout


def record(folder: Path, pattern: str) -> None:
    from harness import recorder

    cases = recorder.cases()
    if not (names := [name for name in cases if fnmatchcase(name, pattern)]):
        sys.exit(f"error: no case matches {pattern!r}; they are {', '.join(cases)}")
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"error: {folder} is not empty")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(name, file=sys.stderr, flush=True)
        recorder.record(name, cases[name], folder)


def _record_tree(tree: Path, pattern: str, scratch: Path) -> Path:
    """Lay a source tree out as the package, ahead of the installed one, and have it record."""
    script, packages = tree / "scripts" / Path(__file__).name, scratch / "packages"
    if not script.exists():
        sys.exit(f"error: that commit is older than {script.name}")
    settings = tomllib.loads((tree / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    for package, folder in sorted(settings["package-dir"].items()):
        shutil.copytree(tree / folder, packages.joinpath(*package.split(".")))
    command = [sys.executable, str(script), "record", str(scratch / "recording"), "--only", pattern]
    if subprocess.run(command, env=os.environ | {"PYTHONPATH": str(packages)}).returncode:
        sys.exit("error: the recording failed")
    return scratch / "recording"


def _recording(revision: str | None, pattern: str, kept: Path, scratch: Path) -> Path:
    """None stands for the files as they are now."""
    scratch.mkdir()
    if revision is None:
        return _record_tree(_ROOT, pattern, scratch)
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    name = commit.decode().strip()
    if not (folder := kept / f"{name}-{quote(pattern, safe='')}").exists():
        (scratch / "tree.tar").write_bytes(_git("archive", name))
        shutil.unpack_archive(scratch / "tree.tar", scratch / "tree")
        kept.mkdir(parents=True, exist_ok=True)
        shutil.move(_record_tree(scratch / "tree", pattern, scratch), folder)
    return folder


def compare(old: str, new: str | None, pattern: str, kept: Path | None) -> int:
    with tempfile.TemporaryDirectory() as name:
        before, after = (
            _recording(revision, pattern, kept or Path(name), Path(name, side))
            for side, revision in (("old", old), ("new", new))
        )
        status = subprocess.run(["diff", "--recursive", "--unified", before, after]).returncode
        if not status:
            print(f"the same, in all {len(list(after.iterdir()))} files")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("folder", type=Path, metavar="FOLDER")
    comparing.add_argument("old", metavar="COMMIT")
    comparing.add_argument("new", metavar="COMMIT", nargs="?")
    comparing.add_argument("--keep", type=Path, metavar="FOLDER")
    for each in (recording, comparing):
        each.add_argument("--only", default="*", metavar="PATTERN", help="of the cases' names")
    options = parser.parse_args()
    if options.command == "compare":
        return compare(options.old, options.new, options.only, options.keep)
    record(options.folder, options.only)
    return 0


if __name__ == "__main__":
    sys.exit(main())

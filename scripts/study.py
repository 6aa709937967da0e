"""Runs one of the measurements behind the tables of docs/performance.md.

python scripts/study.py roofline --help
"""

import argparse
import importlib
import pkgutil
import sys

import studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name", choices=[each.name for each in pkgutil.iter_modules(studies.__path__)]
    )
    name = parser.parse_args(sys.argv[1:2]).name
    sys.argv[:2] = [f"{sys.argv[0]} {name}"]
    study, style = importlib.import_module(f"studies.{name}"), argparse.RawDescriptionHelpFormatter
    study.main(argparse.ArgumentParser(description=study.__doc__, formatter_class=style))


if __name__ == "__main__":
    main()

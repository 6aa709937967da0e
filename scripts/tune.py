"""`python scripts/tune.py ARGS` is `fusetune tune ARGS`."""

import sys

try:
    from fusetune.cli.main import main
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}; run `pip install .` in the project's folder first")

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]]))

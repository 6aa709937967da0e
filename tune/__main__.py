"""`python -m fusetune`."""

import sys

from fusetune.cli.main import main

sys.exit(main())

"""Measures what a module costs beside its arithmetic: calls, loading and memory."""

from studies.footprint import main

if __name__ == "__main__":
    main()

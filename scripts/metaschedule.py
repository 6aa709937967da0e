"""Gives stock MetaSchedule some time, and fusetune a twentieth of it with no records at all."""

from studies.metaschedule import main

if __name__ == "__main__":
    main()

"""Measures one core's FMA peak, and square matrix products beside it."""

from studies.roofline import main

if __name__ == "__main__":
    main()

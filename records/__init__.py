"""Tuning records: their format, the log that holds them, and look-up. Needs no TVM."""

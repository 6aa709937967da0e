"""Operators that take an algorithm of their own: sorts, scans, solvers and series."""

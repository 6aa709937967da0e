"""Schedules any program for a CPU. `templates/program.py` sketches the loops."""

"""From a request to a saved module. `stages.py` runs the stages in order."""

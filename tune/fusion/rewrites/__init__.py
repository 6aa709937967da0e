"""The first stage: rewrites from Relax to Relax, one a file. `passes.py` has their order."""

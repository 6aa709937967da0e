"""Passes that turn a Relax graph into fused primitive functions. `passes.py` orders them."""

"""Templates: small spaces of schedules, shaped to the hardware. `registry.py` lists them."""

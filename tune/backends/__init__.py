"""One object for each kind of device. `backend.py` is their base, and `registry.py` lists them."""

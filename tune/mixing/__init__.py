"""Chooses each layer's arithmetic, for `--precision int8` and `--precision auto`."""

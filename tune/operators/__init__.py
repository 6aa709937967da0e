"""Calls of Relax, as both the frontends and fusion read and write them."""

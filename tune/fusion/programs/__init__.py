"""Turns kernels into programs, and fuses those wherever that costs less."""

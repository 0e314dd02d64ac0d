"""Fuses the torch ops of a hook into a few kernels, for `compile=True`."""

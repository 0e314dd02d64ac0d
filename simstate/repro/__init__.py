"""Tools for repeating a run."""

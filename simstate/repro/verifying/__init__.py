"""Runs a task against itself, and finds the line that keeps it from repeating."""

"""Tests whether a task or a model repeats bit for bit."""

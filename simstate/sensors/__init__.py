"""Sensors, with one file for each kind. `base.py` describes the life cycle that they share."""

"""Draws pictures and videos of a scene."""

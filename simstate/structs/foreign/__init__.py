"""Actors and articulations over the buffers of another simulator."""

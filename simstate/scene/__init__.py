"""Describing a scene, and the built scene."""

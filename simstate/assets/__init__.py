"""Reads URDF, MJCF and mesh files, and describes primitive shapes."""

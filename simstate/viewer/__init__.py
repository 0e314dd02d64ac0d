"""The viewer in a browser. It needs the extra "viewer", and none of its names is public."""

from simstate.compute.installation import needs_extra

with needs_extra("the viewer", "viewer"):
    import viser  # noqa: F401

"""The `simstate` command."""

from simstate.compute.installation import require_mujoco

require_mujoco()

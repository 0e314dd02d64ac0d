"""All that touches MuJoCo Warp. Only `private` names parts of it that are not public."""

"""The `simstate` command."""

"""Counter-based random draws."""

"""Records episodes, and replays one alone."""

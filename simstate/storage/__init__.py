"""Writes files whole or not at all, and knows their formats and versions."""

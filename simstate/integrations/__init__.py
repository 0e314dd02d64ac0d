"""Modules that put these setters under another simulator. Each needs the extra of its name."""

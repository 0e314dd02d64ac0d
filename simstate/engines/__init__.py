"""The physics engines. No other package touches their data."""

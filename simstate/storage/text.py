"""Formats text for a terminal, in columns and without control characters."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the cells in columns, with one line for each row whatever the cells hold."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Show line breaks and other control characters as the escapes of a Python string."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)

"""Turns a failed import of an optional library into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(user: str, extra: str) -> Iterator[None]:
    """Reraise an `ImportError` in the block with the command that installs `user`'s extra."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{user} needs the extra {extra!r} ({error}); install it with: "
            f"pip install 'simstate[{extra}]'",
            name=error.name,
        ) from error

"""Errors that say how to mend an installation: a missing extra, or a mix of two MuJoCos."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata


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


@cache
def mujoco_clash() -> str | None:
    """Return how to mend a `mujoco` 2 or 3 that lies beside `mujoco-core`, or else `None`."""
    versions = (each.version for each in metadata.distributions(name="mujoco"))
    old = [version for version in versions if version.startswith(("2.", "3."))]
    if not old or not any(metadata.distributions(name="mujoco-core")):
        return None
    return (
        f"mujoco {old[0]} is installed beside mujoco-core, which simstate needs. Both own the "
        "folder `mujoco`, and have overwritten each other's files. To mend it, run:\n"
        "  pip uninstall -y mujoco\n"
        "  pip install --force-reinstall --no-deps mujoco-core~=4.2.0"
    )


def require_mujoco() -> None:
    """Raise an `ImportError` if two releases of MuJoCo clash.

    Call it before importing MuJoCo, whose own error would not name the cause.
    """
    if clash := mujoco_clash():
        raise ImportError(clash)

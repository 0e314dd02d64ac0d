"""The levels of how exactly the physics repeats."""

from enum import Enum
from functools import total_ordering


@total_ordering
class Guarantee(Enum):
    """A promise of how exactly a scene's physics repeats.

    Each level holds for one engine, device model and set of versions. Levels compare by strength,
    as in `scene.guarantee >= Guarantee.REPEATABLE`. Wherever one is asked for, its string value
    will do.
    """

    NONE = "none"
    """Two runs may differ."""
    REPEATABLE = "repeatable"
    """Two runs with the same `num_envs` and inputs give the same bits."""
    BATCH_INVARIANT = "batch_invariant"
    """An env gives the same bits in any batch, at any position, or alone."""

    def __lt__(self, other: object) -> bool:
        if not isinstance(other, Guarantee):
            return NotImplemented
        return list(Guarantee).index(self) < list(Guarantee).index(other)


def resolve_guarantee(guarantee: Guarantee | str | None) -> Guarantee | None:
    """Return the `Guarantee` that a level or its string names, and leave `None` as it is."""
    try:
        return None if guarantee is None else Guarantee(guarantee)
    except ValueError:
        choices = ", ".join(repr(level.value) for level in Guarantee)
        raise ValueError(
            f"guarantee must be a simstate.Guarantee or one of {choices}, got {guarantee!r}"
        ) from None

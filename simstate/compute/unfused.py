"""Marks the functions that a compiled hook calls as they are, because they launch Warp kernels."""

from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Access(Enum):
    """What a function touches besides its arguments, which says how far a call of it may move."""

    NOTHING = auto()
    """It reads nothing that a hook can write."""
    READS = auto()
    """It may read any state."""
    WRITES_VIEW = auto()
    """It is a method of a `View`, and writes its `matrix` within its context's scope."""
    ANYTHING = auto()
    """It may read and write any state, and its arguments."""


UNFUSED: dict[CodeType, tuple[Callable[..., Any], Access]] = {}
TRACING = ContextVar("whether a hook is being traced", default=False)


def is_being_fused() -> bool:
    """Tell whether a hook is being traced for `compile=True`, which sees torch's ops alone."""
    return TRACING.get()


def unfused(access: Access) -> Callable[[F], F]:
    """Mark a function that takes neither `*args` nor `**kwargs`. Calling it costs no more."""

    def mark(function: F) -> F:
        UNFUSED[function.__code__] = (function, access)
        return function

    return mark

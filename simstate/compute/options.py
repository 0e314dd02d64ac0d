"""Checks of the plain arguments that every layer takes."""

import math
import numbers
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch

DeviceLike = torch.device | str | None
ShapeLike = int | Sequence[int]
BACKENDS = ("warp", "torch")


def resolve_device(device: DeviceLike) -> torch.device:
    """Return the CPU or one numbered GPU. `None` means CUDA where there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"device {str(resolved)!r} was asked for, but torch finds no CUDA GPU; "
            "use device='cpu', or install a CUDA build of torch on a machine with an NVIDIA GPU"
        )
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"there is no device 'cuda:{index}'; use an index below {torch.cuda.device_count()}"
        )
    return torch.device("cuda", index)


def resolve_backend(backend: str | None) -> str:
    """Return the checked name of a backend. `None` means "warp"."""
    return "warp" if backend is None else one_of("backend", backend, BACKENDS)


def one_of(what: str, value: Any, choices: Sequence[str]) -> str:
    """Return `value`, or raise if it is not one of `choices`. `what` names it in the error."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_keys(owner: str, options: Iterable[str], known: Collection[str]) -> None:
    """Raise a `TypeError` that lists the `known` options, if `owner` was given another."""
    if unknown := [key for key in options if key not in known]:
        raise TypeError(
            f"{owner} has no option {unknown[0]!r}; its options are: {', '.join(known)}"
        )


def flag(what: str, value: Any) -> bool:
    """Return `value` as a bool, or raise if it equals neither `True` nor `False`."""
    if not isinstance(value, Hashable) or value not in (True, False):
        raise TypeError(f"{what} must be True or False, got {value!r}")
    return bool(value)


def whole_number(what: str, value: Any, *, least: int = 1, below: int | None = None) -> int:
    """Return `value` as an int, or raise unless it is an integer in `[least, below)`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an int, got {value!r}")
    number = int(value)
    if number < least:
        raise ValueError(f"{what} must be at least {least}, got {number}")
    if below is not None and number >= below:
        raise ValueError(f"{what} must be below {below}, got {number}")
    return number


def positive_number(what: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a float, or raise unless it is finite and positive, or an allowed zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, got {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        wanted = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{what} must be finite and {wanted}, got {number}")
    return number


def resolve_shape(shape: ShapeLike) -> tuple[int, ...]:
    """Return one size or a sequence of sizes as a checked tuple."""
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(whole_number("each size in shape", size, least=0) for size in sizes)

"""Finds parts by name or pattern, and says what there is when that fails."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NoReturn, TypeVar

from simstate.buffers.view import View

T = TypeVar("T")
Selection = str | Sequence[str] | None


def unknown_name(owner: str, kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `owner` has no such part, and list those that it has."""
    return f"{owner} has no {kind} {name!r}; its {kind}s are: {', '.join(known) or 'none'}"


def list_briefly(names: Sequence[str], most: int = 4, are_phrases: bool = False) -> str:
    """Join the first `most` names with commas, and say how many more there are.

    If they `are_phrases`, which may hold commas, semicolons set them apart.
    """
    between, before_more = ("; ", "; ") if are_phrases else (", ", " ")
    more = f"{before_more}and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + more


class Names(dict[str, T]):
    """A dict whose `KeyError` lists what it does hold."""

    def __init__(self, owner: str, kind: str, items: Mapping[str, T]) -> None:
        super().__init__(items)
        self._owner = owner
        self._kind = kind

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(unknown_name(self._owner, self._kind, name, self))


def as_patterns(kind: str, selection: str | Iterable[str]) -> tuple[str, ...]:
    """Return one name or several as a tuple, and refuse a set."""
    if isinstance(selection, set | frozenset):
        raise TypeError(f"{kind}s must be a list of names; a set's order changes between runs")
    return (selection,) if isinstance(selection, str) else tuple(selection)


def find(owner: str, kind: str, selection: Selection, known: Collection[str]) -> list[str]:
    """Return the names among `known` that a selection picks, or all of them for `None`.

    Each item is a name, or else a regular expression for whole names. The result is in the order of
    the items, and a pattern's matches are in the order of `known`.
    """
    if selection is None:
        return list(known)
    patterns = as_patterns(kind, selection)
    names = [name for pattern in patterns for name in _matches(owner, kind, pattern, known)]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{kind} {name!r} is repeated in {kind}s=; name each once")
    return names


def by_pattern(
    owner: str, kind: str, values: Mapping[str, T], known: Collection[str]
) -> dict[str, T]:
    """Return the value of each name that a pattern matches. The narrowest pattern counts."""
    matches = [(find(owner, kind, [pattern], known), x) for pattern, x in values.items()]
    found: dict[str, T] = {}
    for names, value in sorted(matches, key=lambda match: len(match[0])):
        found = dict.fromkeys(names, value) | found
    return found


def _matches(owner: str, kind: str, pattern: str, known: Collection[str]) -> list[str]:
    if pattern in known:
        return [pattern]
    try:
        found = [name for name in known if re.fullmatch(pattern, name)]
    except (re.error, TypeError):
        found = []
    if found:
        return found
    message = unknown_name(owner, kind, pattern, known)
    if isinstance(pattern, str) and set(pattern) & set("*+?[(|"):
        message += ". As a pattern it matches none: write a regular expression for the whole name"
        message += ", such as '.*_knee'"
    raise ValueError(message)


class Columns:
    """Named spans of a view's columns, side by side."""

    def __init__(self, owner: str, kind: str, widths: Mapping[str, int]) -> None:
        self._owner = owner
        self._kind = kind
        self.widths = dict(widths)
        self._subsets: dict[tuple[View, tuple[str, ...]], View] = {}

    @property
    def width(self) -> int:
        """The number of columns in all."""
        return sum(self.widths.values())

    def find(self, selection: Selection) -> list[str]:
        """Return the names that a selection picks, in its order."""
        return find(self._owner, self._kind, selection, self.widths)

    def select(self, view: View, selection: Selection) -> View:
        """Return the view of the selected spans alone, which is made once for each selection."""
        if selection is None:
            return view
        key = (view, as_patterns(self._kind, selection))
        if key not in self._subsets:
            edges = itertools.pairwise(itertools.accumulate(self.widths.values(), initial=0))
            spans = dict(zip(self.widths, edges, strict=True))
            columns = [i for name in self.find(key[1]) for i in range(*spans[name])]
            self._subsets[key] = view.subset(columns)
        return self._subsets[key]

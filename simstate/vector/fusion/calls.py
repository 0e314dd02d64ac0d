"""The calls that a hook makes, and the tensors that pass between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from simstate.compute.torch_private import tree_leaves
from simstate.compute.unfused import Access


@dataclass(eq=False)
class Value:
    """A tensor that a hook computes. A tensor that outlives the hook stands for itself instead.

    Attributes:
        example: The tensor as it was traced.
        view: The call that makes it, if it is a view of another value. Views are made again
            wherever they are needed, so that only tensors with memory of their own are passed on.
    """

    example: Tensor
    view: Call | None = None

    @property
    def base(self) -> Value:
        """The value that owns this one's memory."""
        return self if self.view is None else self.view.arguments[0].base


@dataclass(eq=False)
class Call:
    """A call of a torch op or of an `unfused` function, with a `Value` for each computed tensor.

    Attributes:
        access: What it touches besides its arguments, or `None` if it can be fused.
        changed: The values that it changes in place.
        written: The memory of the view that it writes, if it does.
        results: A value for each leaf of its result, or `None` where that is no new tensor.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    access: Access | None = None
    changed: list[Value] = field(default_factory=list)
    written: int | None = None
    results: list[Value | None] = field(default_factory=list)

    @property
    def inputs(self) -> list[Any]:
        """The leaves of its arguments."""
        return tree_leaves((self.arguments, self.keywords))

    @property
    def made(self) -> list[Value]:
        """The new values among its results."""
        return [value for value in self.results if value is not None]

    def run(self, tensors: dict[Value, Tensor]) -> None:
        """Make the call on `tensors`, and add its results to them."""
        result = self.function(*fill(self.arguments, tensors), **fill(self.keywords, tensors))
        leaves = result if isinstance(result, list | tuple) else [result]
        for value, tensor in zip(self.results, leaves, strict=True):
            if value is not None:
                tensors[value] = tensor


def fill(tree: Any, tensors: dict[Value, Tensor]) -> Any:
    """Return `tree` with each value's tensor in its place. A view is made on its first use."""
    if isinstance(tree, Value):
        if tree not in tensors and tree.view is not None:
            tree.view.run(tensors)
        return tensors[tree]
    if type(tree) in (list, tuple):
        return type(tree)([fill(item, tensors) for item in tree])
    return {key: fill(x, tensors) for key, x in tree.items()} if type(tree) is dict else tree


def bases_in(leaves: list[Any]) -> list[Value]:
    """Return the values whose memory the leaves use, once each and in order."""
    return list(dict.fromkeys(x.base for x in leaves if isinstance(x, Value)))

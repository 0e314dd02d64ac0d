"""Plots the reward and the values of `info` of one env, step by step."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
import viser
from torch import Tensor

from simstate.storage.text import printable
from simstate.vector.results import Transition, named_leaves, without_masks

REWARD = "reward"
_INFO = "info/"
_COUNTS = "counts"  # names the mask of the envs whose step did more than reset them
_WIDEST = 12  # numbers in an env's row of an entry, each of which gets a plot
_KEPT = 300  # steps
_HEIGHT = 110  # pixels
# Series without a line or a legend. One sets the y axis, and one shades the steps up to a mark.
_RANGE = {"class": "unlisted", "width": 0, "points": {"show": False}}
_MARK = _RANGE | {"scale": "mark", "fill": "#8884"}
_STYLE = "<style>.uplot .unlisted { display: none !important }</style>"


def plotted(transition: Transition) -> dict[str, Tensor]:
    """Name the tensors of a step that have a few numbers for each env. It copies nothing."""
    _, reward, _, _, info = transition
    counts = {} if "final_info" in info else {_COUNTS: info["_fault"]}
    info = without_masks(info.get("final_info", info))  # which is whole where an episode ends
    leaves = named_leaves(info, _INFO)
    narrow = {k: x for k, x in leaves.items() if 0 < math.prod(x.shape[1:]) <= _WIDEST}
    return {REWARD: reward, **counts, **narrow}


def rows_of(steps: Sequence[Mapping[str, Tensor]], env: int) -> dict[str, Tensor]:
    """Gather one env's rows of what `plotted` gave, on the device, with the steps first."""
    names = [name for name in steps[-1] if all(name in step for step in steps)]
    if len(steps) == 1:
        return {name: steps[0][name][env, None] for name in names}
    return {name: torch.stack([step[name] for step in steps])[:, env] for name in names}


class Plot:
    """A plot of one value against the step, where the panel now adds things.

    Args:
        gui: The panel.
        label: The value's name.
        color: That of its line.
        has_mark: Whether it shades the steps up to the `mark` that `show` gets.

    Attributes:
        handle: The plot in viser.
    """

    def __init__(
        self, gui: viser.GuiApi, label: str, color: str = "#1c7ed6", has_mark: bool = False
    ) -> None:
        line = {"label": printable(label), "stroke": color, "width": 1.5, "points": {"show": False}}
        series: Any = ({"label": "step"}, line | {"auto": False}, _RANGE, *[_MARK] * has_mark)
        axes: Any = ({"size": 30}, {"size": 58, "space": 18})
        gui.add_html(_STYLE)
        self.handle = gui.add_uplot(
            _series_of(np.zeros(0), np.zeros(0), 0 if has_mark else None),
            series,
            scales={"x": {"time": False}, "mark": {"range": (0, 1)}},
            axes=axes,
            height=_HEIGHT,
            padding=(10, 12, 0, 0),
        )

    def show(self, steps: np.ndarray, values: np.ndarray, mark: int | None = None) -> None:
        """Replace the line. `steps` must rise, and values that are not finite are left out."""
        self.handle.data = _series_of(steps, values, mark)


class Plots:
    """A plot of the reward, and one of an entry of `info` that a list chooses.

    They go where the panel now adds things. It works on the host alone.

    Attributes:
        choice: That list.
        history: The number of each of the latest steps, with its values by name.
    """

    def __init__(self, gui: viser.GuiApi) -> None:
        self.history: deque[tuple[int, dict[str, float]]] = deque(maxlen=_KEPT)
        self._reward = Plot(gui, REWARD)
        self.choice = gui.add_dropdown("Info", [""], visible=False)
        self._info = Plot(gui, "value", "#e8590c")
        self._info.handle.visible = False
        self.choice.on_update(lambda _: self.draw())

    def add(self, numbers: Sequence[int], rows: Mapping[str, np.ndarray]) -> None:
        """Add the steps that have these `numbers`, from what `rows_of` gave.

        A step that only reset the env is left out, since its zeros are no results.
        """
        rows = dict(rows)
        counts = rows.pop(_COUNTS, np.ones(len(numbers), bool))
        columns = {}
        for name, values in rows.items():
            label = printable(name)
            for index, column in enumerate(values.reshape(len(values), -1).T.astype(float)):
                columns[label if values.ndim == 1 else f"{label}[{index}]"] = column.tolist()
        steps = (dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True))
        self.history.extend(compress(zip(numbers, steps, strict=True), counts))
        names = tuple(name.removeprefix(_INFO) for name in columns if name != REWARD)
        if names and names != self.choice.options:
            self.choice.options = names
            self.choice.visible = self._info.handle.visible = True

    def draw(self) -> None:
        """Send both plots."""
        history = list(self.history)
        steps = np.array([number for number, _ in history], float)
        for plot, name in ((self._reward, REWARD), (self._info, _INFO + self.choice.value)):
            values = np.array([each.get(name, math.nan) for _, each in history], float)
            plot.show(steps, values)


def _series_of(steps: np.ndarray, values: np.ndarray, mark: int | None) -> tuple[np.ndarray, ...]:
    """Return the steps, the line, the values that the y axis spans, and any mark's shade."""
    is_finite = np.isfinite(values)
    x, y = steps[is_finite].astype(float), values[is_finite].astype(float)
    if len(x) < 2:  # with fewer points, viser's plot loses its x axis for good
        x, y = x.sum() + np.arange(2.0), np.full(2, y[0] if len(y) else np.nan)
    spanned = y if np.nan_to_num(y).any() else np.linspace(0, 1, len(y))  # or it would reach 100
    if mark is None:
        return x, y, spanned
    shaded = int(np.searchsorted(x, mark, side="right"))
    points = np.insert(np.arange(len(x)), shaded, max(shaded - 1, 0))  # for an upright edge
    return x[points], y[points], spanned[points], (np.arange(len(points)) < shaded).astype(float)

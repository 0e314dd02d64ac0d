"""The list from which a user picks an episode of a recording."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from simstate.recording.listing import ORDERS, describe_end, find_rows, sort_rows
from simstate.recording.reader import Key, Reader, key_of
from simstate.vector.faults import Fault
from simstate.viewer.server import Server, as_html

_PAGE = 100  # episodes in the list at once
_NONE = "none"


class EpisodeList:
    """The folder "Episodes": a page of them in some order, of one env or of all.

    Args:
        server: The page.
        recording: The recording.

    Attributes:
        recording: The recording, as it was last read.
        inputs: The folder's inputs, by name.
    """

    def __init__(self, server: Server, recording: Reader) -> None:
        self.recording = recording
        self._table = recording.trajectories()
        self._rows: dict[str, int] = {}  # of the table, by their labels in the list
        self._listed: tuple[Any, ...] = ()  # the env, order and page of the list
        self._wants_reading = False
        self._listener: Callable[[], None] = lambda: None
        gui = server.viser.gui
        with gui.add_folder("Episodes"):
            self._summary = gui.add_html("")
            self.inputs: dict[str, Any] = {
                "env": gui.add_text("Of env", "", hint="A position in the batch, or a global id"),
                "order": gui.add_dropdown("Order", list(ORDERS)),
                "page": gui.add_number("Page", 1, min=1, step=1),
                "episode": gui.add_dropdown("Episode", [_NONE]),
            }
            self._read_again = gui.add_button("Look for new episodes")
        self._read_again.on_click(lambda _: self.ask_to_read_again())
        for each in self.inputs.values():
            each.on_update(lambda _: self._listener())

    def on_change(self, listener: Callable[[], None]) -> None:
        """Have the server's threads call a function whenever `update` is due."""
        self._listener = listener

    def ask_to_read_again(self) -> None:
        """Have the next `update` list what has been written since."""
        self._wants_reading = True
        self._listener()

    def pick(self, env: int, episode: int | None) -> None:
        """List the episodes of one env, and choose one by its number. Raise if there is none."""
        wanted = find_rows(self.recording, self._table, env, episode)
        self.inputs["env"].value = str(env)
        self.update()
        if episode is not None:
            place = int(np.flatnonzero(self._matching() == wanted[-1])[0])
            self.inputs["page"].value = place // _PAGE + 1
            self.update()
            self.inputs["episode"].value = list(self._rows)[place % _PAGE]

    def update(self) -> tuple[Key, int] | None:
        """Bring the list up to date, and return the chosen trajectory's key and length, if any."""
        if self._wants_reading:
            self._wants_reading = False
            self._read()
        inputs = self.inputs
        selection = (inputs["env"].value, inputs["order"].value)
        if selection != self._listed[:2]:
            inputs["page"].value = 1
        if (listed := (*selection, inputs["page"].value)) != self._listed:
            self._listed = listed
            self._list()
        row = self._rows.get(inputs["episode"].value)
        return None if row is None else (key_of(self._table, row), int(self._table["length"][row]))

    def describe(self) -> str:
        """Say which episode was chosen at the last `update`, and how it ended."""
        if (row := self._rows.get(self.inputs["episode"].value)) is None:
            return ""
        env, global_id, episode = (self._table[x][row] for x in ("env", "global_id", "episode"))
        other = "" if global_id == env else f" (global id {global_id})"
        end = f"{describe_end(self._table, row)}, return {self._table['reward'][row]:.6g}"
        return f"Env {env}{other}, episode {episode}: {end}"

    def _read(self) -> None:
        """Read the recording again, and keep the chosen episode if it stays on the page."""
        recording = Reader(self.recording.path)
        if recording.manifest.token != self.recording.manifest.token:
            raise ValueError(f"{recording.path} now holds another recording; view it anew")
        row = self._rows.get(self.inputs["episode"].value)
        chosen = None if row is None else key_of(self._table, row)
        self.recording = recording
        self._table = recording.trajectories()
        self._list()
        for label, row in self._rows.items():
            if key_of(self._table, row) == chosen:
                self.inputs["episode"].value = label

    def _matching(self) -> np.ndarray:
        """Return the rows that the inputs ask for, in their order."""
        text = self.inputs["env"].value.strip()
        if text and not text.isdecimal():
            raise ValueError(f"an env is a whole number, got {text!r}")
        rows = find_rows(self.recording, self._table, int(text) if text else None, None)
        return sort_rows(self._table, rows, self.inputs["order"].value)

    def _list(self) -> None:
        """Fill the list, and say what it is a page of."""
        try:
            rows = self._matching()
            faults = np.count_nonzero(self._table["fault"][rows]) if len(rows) else 0
            summary = f"{len(rows):,} episode{'s' * (len(rows) != 1)}, {faults:,} with a fault"
        except ValueError as error:
            rows, summary = np.zeros(0, int), str(error)
        pages = max(math.ceil(len(rows) / _PAGE), 1)
        first = (min(max(int(self.inputs["page"].value), 1), pages) - 1) * _PAGE
        places = enumerate(rows[first : first + _PAGE].tolist(), first + 1)
        self._rows = {f"{place}. {self._label(row)}": row for place, row in places}
        self.inputs["episode"].options = list(self._rows) or [_NONE]
        self.inputs["page"].max = pages
        self.inputs["page"].visible = pages > 1
        is_open = self.recording.manifest.chunks is None
        self._read_again.visible = is_open
        summary += f", on {pages:,} pages" * (pages > 1)
        notes = ["It was not closed, and may still grow."] * is_open + self.recording.losses
        self._summary.content = as_html(summary, *notes)

    def _label(self, row: int) -> str:
        table = self._table
        fault = Fault(int(table["fault"][row]))
        end = f"fault {fault.name}" if fault else f"return {table['reward'][row]:.4g}"
        steps = f"{table['length'][row]} step{'s' * bool(table['length'][row] != 1)}"
        return f"env {table['env'][row]}, episode {table['episode'][row]}: {end}, {steps}"

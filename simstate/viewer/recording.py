"""Shows the episodes of a recording, with a slider through the one that is chosen."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from simstate.recording.reader import Reader
from simstate.recording.timeline import ReplayEnv, Timeline, TimelineFrame
from simstate.storage.text import printable
from simstate.viewer.episodes import EpisodeList
from simstate.viewer.frames import read_frame
from simstate.viewer.pace import Pace
from simstate.viewer.plots import REWARD, Plot
from simstate.viewer.server import Server, as_html
from simstate.viewer.stage import Stage

_FRAME = 1 / 40  # the fewest seconds between two frames while it plays
_SLICE = 0.1  # s of a replay, after which the page is answered
_PLOT = 1.0  # s between two updates of the plots during a replay


class RecordingViewer:
    """The page of a recording. The thread that calls `run` does all its work.

    Args:
        recording: The recording.
        alone: The env in which its episodes are shown.
        server: The page.

    Attributes:
        episodes: The list of episodes.
        timeline: The chosen episode, if any.
        slider: The slider, whose value is the number of steps that the episode has taken.
        pace: Play, single step and speed.
        stage: What draws the env.
    """

    def __init__(self, recording: Reader, alone: ReplayEnv, server: Server) -> None:
        self.timeline: Timeline | None = None
        self._alone = alone
        self._server = server
        self._chosen: object = None  # what the list last gave
        self._drawn: object = None  # all that the last frame depended on
        self._series: dict[str, np.ndarray] = {}
        self._error = ""
        self._next_frame = self._next_plot = -math.inf

        gui = server.viser.gui
        server.set_title(recording.manifest.provenance.task_id or "recording")
        self.episodes = EpisodeList(server, recording)
        self.slider: Any = gui.add_slider("At step", 0, 1, 1, 0)
        jumps = gui.add_button_group("Go to", ["Start", "Back", "End"])
        self.pace = Pace(server, alone.env.task.dt, "real time", needs_a_tab=False)
        self.pace.set_paused(True)
        self._status = gui.add_html("")
        with gui.add_folder("Plots"):
            self._reward_plot = Plot(gui, REWARD, has_mark=True)
            self._plotted = gui.add_dropdown("Plot", [""])
            self._other_plot = Plot(gui, "value", "#e8590c", has_mark=True)
        with gui.add_folder("Values"):
            self._values = gui.add_html("")
        self.stage = Stage(server, alone.env.scene.simulation, self.pace.wake)
        self.episodes.on_change(self.pace.wake)
        self.slider.on_update(self._slid)
        jumps.on_click(lambda _: self._jump(jumps.value))
        self._plotted.on_update(lambda _: self.pace.wake())

    def run(self) -> None:
        """Answer the page until its server is closed."""
        while True:
            self.pace.wait(self.serve)
            if self._server.is_closed:
                return
            if self.timeline is None:
                self.pace.set_paused(True)
            elif self.slider.value < self.timeline.steps[-1]:
                self.slider.value += 1
                if self.slider.value == self.timeline.steps[-1]:
                    self.pace.set_paused(True)
            elif not self.pace.is_paused:  # "Play" at the end
                self.slider.value = self.timeline.steps[0]

    def serve(self) -> bool:
        """Do what the page's inputs ask for, and some of the replay. It returns false."""
        try:
            if (chosen := self.episodes.update()) != self._chosen:
                self._chosen = chosen
                self._open(None if chosen is None else chosen[0])
        except (ValueError, OSError) as error:  # the files have changed since they were listed
            self._error = str(error)
        if (timeline := self.timeline) is None:
            self._status.content = as_html(self._error or "No episode is chosen.")
            return False
        if not timeline.is_complete:
            self._replay(timeline)
        step = min(max(int(self.slider.value), timeline.steps[0]), timeline.steps[-1])
        known = (min(timeline.replayed, step), timeline.is_complete)
        inputs = (timeline, step, known, self.stage.wanted, self._plotted.value, self._error)
        is_due = self.pace.is_paused or time.monotonic() >= self._next_frame
        if inputs != self._drawn and is_due:
            self._drawn = inputs
            self._next_frame = time.monotonic() + _FRAME
            self._draw(timeline, timeline.seek(step))
        return False

    def _slid(self, event: Any) -> None:
        if event.client is not None:  # and not the loop that plays
            self.pace.set_paused(True)
        self.pace.wake()

    def _jump(self, button: str) -> None:
        slider = self.slider
        back = max(slider.value - 1, slider.min)
        self.pace.set_paused(True)
        slider.value = {"Start": slider.min, "Back": back, "End": slider.max}[button]

    def _open(self, key: Any) -> None:
        """Put a trajectory, or none, in the place of the present one."""
        if self.timeline is not None:
            self.timeline.close()
        self.timeline = None
        self._error = self._values.content = ""
        self.pace.set_paused(True)
        if key is not None:
            self.timeline = Timeline(self._alone, *self.episodes.recording.read([key]))
            steps = self.timeline.steps
            with self._server.viser.atomic():
                self.slider.min, self.slider.max = steps[0], steps[-1]
                self.slider.value = steps[0]
        self._plot()

    def _replay(self, timeline: Timeline) -> None:
        """Go on with the replay for a moment, and have the loop come back for more."""
        end = time.monotonic() + _SLICE
        while not timeline.is_complete and time.monotonic() < end:
            timeline.advance(8)
        if timeline.is_complete or end >= self._next_plot:
            self._plot()
        self.pace.wake()

    def _draw(self, timeline: Timeline, at: TimelineFrame) -> None:
        """Show the state that the env is in, and what is known of the step."""
        wanted = self.stage.wanted
        contacts = timeline.contacts(at.shown)
        wanted = replace(wanted, contacts=wanted.contacts and contacts is None)
        frame = read_frame(self._alone.env.scene.simulation, range(1), wanted)
        self.stage.show(frame if contacts is None else replace(frame, contacts=contacts[None]))
        self._status.content = as_html(self.episodes.describe(), *self._describe(timeline, at))
        values = (at.results | at.action).items()
        self._values.content = as_html(*(f"{name}: {_format(x)}" for name, x in values))
        self._show_plots()

    def _describe(self, timeline: Timeline, at: TimelineFrame) -> list[str]:
        """Return the lines that say where the slider is, and how far the picture can be trusted."""
        lines = [f"Step {at.step} of {timeline.steps[-1]}"]
        if at.fault:
            lines.append(f"Fault {at.fault.name}: {'; '.join(at.causes)}")
        if at.why_not_shown:
            shown = "a new env" if at.shown is None else f"step {at.shown}"
            lines.append(f"The picture is of {shown}, because {at.why_not_shown}.")
        lines += self.stage.describe_contacts()
        if not timeline.is_complete:
            lines.append("Replaying the episode.")
        elif timeline.problem:
            lines.append(f"The info of some steps is unknown, because {timeline.problem}.")
            if not self._alone.manifest.states:
                lines.append("Record with states=True to see every step on any machine.")
        return [*lines, self._error] if self._error else lines

    def _plot(self) -> None:
        """Plot the whole episode, as far as it is known."""
        self._next_plot = time.monotonic() + _PLOT
        series = {} if self.timeline is None else self.timeline.series()
        self._series = {
            printable(name if len(values.T) == 1 else f"{name}[{i}]"): column
            for name, values in series.items()
            for i, column in enumerate(values.T)
        }
        self._plotted.options = [name for name in self._series if name != REWARD] or [""]
        self._show_plots()

    def _show_plots(self) -> None:
        for plot, name in ((self._reward_plot, REWARD), (self._other_plot, self._plotted.value)):
            values = self._series.get(name, np.zeros(0))
            plot.show(self.slider.min + 1 + np.arange(len(values)), values, self.slider.value)


def _format(values: np.ndarray) -> str:
    return " ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in values.ravel().tolist())

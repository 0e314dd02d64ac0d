"""Shows a running env, as `render_mode="human"`, `train.py --view` and `simstate view` do."""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from simstate.compute.locking import LOCK
from simstate.compute.streams import is_capturing
from simstate.vector.faults import CAUSE_SHIFT, EPISODE_SHIFT, Fault
from simstate.vector.results import Transition
from simstate.viewer.frames import Frame, PendingFrame, start_frame
from simstate.viewer.pace import Pace
from simstate.viewer.plots import REWARD, Plots, plotted, rows_of
from simstate.viewer.server import Server, as_html
from simstate.viewer.stage import Stage

if TYPE_CHECKING:
    from simstate.vector.env import TaskVectorEnv

_GRIDS = (1, 4, 9, 16, 25, 36, 64)
_SHORTEST, _LONGEST = 1 / 60, 0.5  # s between two frames
_PLOT = 0.1  # s between two updates of the plots
# The time between two frames as a multiple of what one takes the loop: at full speed, after a
# replay, which keeps the GPU busy meanwhile, and where the loop has time to spare.
_AT_FULL_SPEED, _AFTER_REPLAY, _WHEN_PACED = 50, 20, 2
_KEPT = 128  # steps whose results wait on the device for the next frame
_IDLE = 0.3  # s without a step, after which a thread of the viewer shows an env on a CPU


class LiveViewer:
    """The viewer of a running env, which is the `Watcher` of its runner until either is closed.

    The thread that steps the env does the viewer's work too, between steps and on its own stream.
    The page's callbacks only leave notes for it. With no tab open there is no such work.

    Args:
        env: The env, without its wrappers.
        server: The page, which closes with the viewer. By default it starts one.
        speed: The speed at first, as `pace.SPEEDS` names it.
        owns_loop: Whether the caller's loop exists for the viewer, and calls `wait` before each
            step. Only then is there a button that resets. Otherwise `env.step` itself waits.

    Attributes:
        server: The page.
        stage: What draws the envs.
        pace: Pause, single step and speed.
        plots: The plots.
        env_id: The box with the id of the env in focus, which is its position plus `env_offset`.
        grid: The list of how many envs show.
    """

    def __init__(
        self,
        env: "TaskVectorEnv",
        server: Server | None = None,
        *,
        speed: str = "real time",
        owns_loop: bool = False,
    ) -> None:
        self._runner = runner = env.runner
        self._simulation = simulation = runner.simulation
        if runner.watcher is not None:
            raise ValueError("the env has a viewer already; leave out render_mode='human'")
        simulation.renderer.prepare()  # which may fail, and then leaves no server behind
        self.server = server = server or Server()
        self._owns_loop = owns_loop
        self._counters = runner.episodes.counters
        self._offset = offset = self._counters.env_offset
        self._steps = 0  # that the env has taken since the viewer came
        self._unplotted: deque[tuple[int, dict[str, Tensor]]] = deque(maxlen=_KEPT)
        self._rewards: Tensor | None = None  # of the last step
        self._plotted_env = 0
        self._pending: tuple[PendingFrame, list[int], bool] | None = None
        self._has_state = bool((env.episode >= 0).all())  # whether it has been reset
        self._has_stepped = False  # since the last restore, so that the contacts are the state's
        self._is_stale = True  # whether the page lacks something
        self._wants_lowest = self._wants_reset = False
        self._next_frame = self._next_plot = self._last_visit = -math.inf
        self._note = ""

        gui = server.viser.gui
        server.set_title(runner.spec.id or runner.spec.task_class.__name__)
        self._status = gui.add_html(as_html("Waiting for the env's next step."))
        self.pace = Pace(server, env.task.dt, speed, needs_a_tab=not owns_loop)
        if owns_loop:
            gui.add_button("Reset").on_click(lambda _: self.ask_for_reset())
        count = simulation.num_envs
        with gui.add_folder("Envs", visible=count > 1):
            self.env_id: Any = gui.add_number(
                "Env", offset, min=offset, max=offset + count - 1, step=1
            )
            sizes = sorted({min(size, count) for size in _GRIDS})
            self.grid = gui.add_dropdown("Envs shown", [str(size) for size in sizes])
            jumps = {"Lowest reward": self.jump_to_lowest, "Fault": self.jump_to_fault}
            buttons = gui.add_button_group("Jump to", list(jumps))
        with gui.add_folder("Plots"):
            self.plots = Plots(gui)
        self.stage = Stage(server, simulation, self._ask_for_frame, offset)
        buttons.on_click(lambda _: jumps[buttons.value]())
        self.env_id.on_update(lambda _: self._ask_for_frame())
        self.grid.on_update(lambda _: self._ask_for_frame())
        server.on_tabs(self._ask_for_frame)
        runner.watcher = self
        # The server would keep the memory of an env that is dropped. The collector may run in one
        # of the server's own threads, which `close` waits for.
        weakref.finalize(env, threading.Thread(target=server.close).start).atexit = False
        if simulation.device.type == "cpu":
            server.repeat(self._serve_if_idle, _IDLE / 2)

    @property
    def wants_every_step(self) -> bool:
        """Whether a rollout should now run step by step, and not as its graph."""
        return not self.pace.is_free

    def wait(self) -> bool:
        """Keep the page up to date until the next step is due, or "Reset" is pressed.

        Returns:
            Whether the caller should reset the env, and then call this again.
        """
        resets = self.pace.wait(self._meanwhile)
        if resets:
            self._wants_reset = False
        return resets

    def before_step(self) -> None:
        if not self._owns_loop and not self.pace.is_free:
            self.wait()

    def select(self, transition: Transition) -> dict[str, Tensor]:
        is_plotted = self.server.has_tabs or self._runner.is_capturing_rollout
        return plotted(transition) if is_plotted else {REWARD: transition[1]}

    def after_steps(self, results: Sequence[dict[str, Tensor]], is_replay: bool) -> None:
        self._unplotted.extend(enumerate(results, self._steps + 1))
        self._steps += len(results)
        if results:  # which a graph lacks if it is older than the viewer
            self._rewards = results[-1][REWARD]
        self._has_state = self._has_stepped = self._is_stale = True
        self._serve(_AFTER_REPLAY if is_replay else _AT_FULL_SPEED)
        if is_replay or not self.server.has_tabs:  # the next replay overwrites them
            self._unplotted.clear()

    def show(self, was_written: bool) -> None:
        self._has_state |= was_written
        self._has_stepped &= not was_written
        self._is_stale = True
        self._serve(is_urgent=not was_written)

    def ask_for_reset(self) -> None:
        """Have `wait` return true."""
        self._wants_reset = True
        self.pace.wake()

    def jump_to_lowest(self) -> None:
        """Show the env whose reward was the lowest in the last step."""
        self._wants_lowest = True
        self._ask_for_frame()

    def jump_to_fault(self) -> None:
        """Show the next env after the one in focus that has had a fault."""
        envs = np.flatnonzero(self._runner.reporter.latest())
        if not len(envs):
            self._note = "No env has had a fault."
            self._ask_for_frame()
            return
        env = int(envs[np.searchsorted(envs, self._focus(), side="right") % len(envs)])
        self._note = ""
        self.env_id.value = self._offset + env
        self._ask_for_frame()

    def close(self) -> None:
        """Stop the server, and let the env run on without a viewer."""
        with LOCK:
            if self._runner.watcher is self:
                self._runner.watcher = None
            self._unplotted.clear()
            self._pending = self._rewards = None
            self.server.close()
        self.pace.wake()

    def _ask_for_frame(self) -> None:
        self._is_stale = True
        self.pace.wake()

    def _focus(self) -> int:
        """Return the position of the env in the box, whatever was typed there."""
        return min(max(int(self.env_id.value) - self._offset, 0), self._simulation.num_envs - 1)

    def _meanwhile(self) -> bool:
        self._serve(is_urgent=self.pace.is_paused)
        return self._wants_reset

    def _serve_if_idle(self) -> None:
        """Answer the page while the owner of an env on a CPU does something else."""
        is_due = self._is_stale and time.monotonic() - self._last_visit > _IDLE
        if is_due and self.server.has_tabs and LOCK.acquire(blocking=False):
            try:
                self._serve(is_urgent=True)
            finally:
                LOCK.release()

    def _serve(self, rarity: int = _AT_FULL_SPEED, is_urgent: bool = False) -> None:
        """Draw the frame that has arrived, and start the next if that is due.

        At full speed it never waits for a GPU, so a frame is drawn one call after it was started.

        Args:
            rarity: The time until the next frame at full speed, as a multiple of what this takes.
            is_urgent: Whether no step may follow, so that the page must get all that it lacks.
        """
        if not self.server.has_tabs:
            self._pending = None
            return
        self._last_visit = start = time.monotonic()
        is_due = self._is_stale and self._has_state and (is_urgent or start >= self._next_frame)
        if not (is_due or self._pending):
            return
        may_wait = is_urgent or not self.pace.is_free
        with self._simulation.context.lock:
            if self._simulation.stepper.is_closed or is_capturing(self._simulation.device):
                return
            self._finish(may_wait, is_urgent)
            if is_due and self._pending is None:
                self._start()
                self._next_frame = start + _SHORTEST
                self._finish(may_wait, is_urgent)
            gap = (time.monotonic() - start) * (_WHEN_PACED if may_wait else rarity)
            self._next_frame = max(self._next_frame, start + min(gap, _LONGEST))

    def _start(self) -> None:
        """Start to copy the envs that show, and the results that are not yet plotted."""
        self._is_stale = False
        if self._wants_lowest:
            self._wants_lowest = False
            self._find_lowest()
        env = self._focus()
        count = int(self.grid.value)
        first = min(env, self._simulation.num_envs - count)
        envs = range(first, first + count)
        if env != self._plotted_env:
            self._plotted_env = env
            self.plots.history.clear()
        counters = self._counters
        names = (counters.global_id, counters.episode, counters.step)
        more: dict[str, Any] = {"counters": torch.stack([x[first : envs.stop] for x in names])}
        numbers = [number for number, _ in self._unplotted]
        if numbers:
            more["rows"] = rows_of([results for _, results in self._unplotted], env)
            self._unplotted.clear()
        pending = start_frame(self._simulation, envs, self.stage.wanted, env - first, more)
        self._pending = pending, numbers, self._has_stepped

    def _find_lowest(self) -> None:
        """Put the env with the lowest reward into the box, of those whose episode is under way."""
        is_under_way = self._counters.step > 0
        if self._rewards is None or not is_under_way.any():
            self._note = "No env has a reward yet."
            return
        self._note = ""
        lowest = torch.where(is_under_way, self._rewards, math.inf).argmin()
        self.env_id.value = self._offset + int(lowest)

    def _finish(self, may_wait: bool, is_urgent: bool) -> None:
        """Draw the frame that was started, if there is one and it has arrived or one `may_wait`."""
        if self._pending is None or not (may_wait or self._pending[0].is_ready):
            return
        pending, numbers, has_stepped = self._pending
        self._pending = None
        frame = pending.result()
        if self._simulation.engine.lists_last_step:
            is_current = has_stepped & (frame.more["counters"][2] > 0)
            frame = replace(
                frame, contacts=np.where(is_current[:, None, None], frame.contacts, np.nan)
            )
        self.stage.show(frame)
        if numbers:
            self.plots.add(numbers, frame.more["rows"])
        if is_urgent or time.monotonic() >= self._next_plot:
            self._next_plot = time.monotonic() + _PLOT
            self.plots.draw()
        else:
            self._is_stale = True
        self._status.content = as_html(*self._describe(frame))

    def _describe(self, frame: Frame) -> list[str]:
        """Return the lines that say where the env in focus is, and what has happened to it."""
        env = frame.envs[frame.focus]
        global_id, episode, step = frame.more["counters"][:, frame.focus].tolist()
        other = "" if global_id == self._offset + env else f" (global id {global_id})"
        lines = [f"Env {self._offset + env}{other}, episode {episode}, step {step}"]
        if report := int(self._runner.reporter.latest()[env]):
            fault, failed = Fault(report % 2**CAUSE_SHIFT).name, report >> EPISODE_SHIFT
            lines += [
                f"Its last fault was {fault}, in episode {failed}. That episode is over, "
                "so only a Recorder's files can show it:",
                f"simstate view RECORDING --env {env} --episode {failed}",
            ]
        lines += self.stage.describe_contacts()
        return [*lines, self._note] if self._note else lines

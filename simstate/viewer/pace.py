"""Pause, single step and speed: the controls that decide when a loop may take its next step."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from simstate.viewer.server import Server

# Simulated seconds in each real one, by their names in the panel.
SPEEDS = {
    **{f"{x:g}x": x for x in (0.05, 0.1, 0.25, 0.5)},
    "real time": 1.0,
    **{f"{x:g}x": x for x in (2.0, 4.0)},
    "full speed": math.inf,
}
_CATCH_UP = 0.1  # the seconds of a delay that later steps make up for
_NAP = 0.25  # s, after which a wait looks again whether the server has closed


class Pace:
    """The buttons "Pause" and "Step" and the list "Speed", where the panel now adds things.

    Args:
        server: The page.
        period: The simulated seconds in a step.
        speed: One of `SPEEDS`.
        needs_a_tab: Whether the pause ends and the speed returns when the last tab closes, so that
            nobody's program is left hanging.

    Attributes:
        is_paused: Whether steps wait for a button.
        speed: The list of speeds.
    """

    def __init__(self, server: Server, period: float, speed: str, needs_a_tab: bool) -> None:
        gui = server.viser.gui
        self.is_paused = False
        self._server = server
        self._period = period
        self._first_speed = speed
        self._steps = 0  # that "Step" has granted
        self._last = -math.inf  # when the last step was due
        self._changed = threading.Event()
        self._lock = threading.Lock()
        self._pause = gui.add_button("Pause")
        self._pause.on_click(lambda _: self.set_paused(not self.is_paused))
        gui.add_button("Step").on_click(lambda _: self.grant_step())
        self.speed: Any = gui.add_dropdown("Speed", list(SPEEDS), initial_value=speed)
        self.speed.on_update(lambda _: self.wake())
        if needs_a_tab:
            server.on_tabs(self._let_go)

    @property
    def is_free(self) -> bool:
        """Whether steps never wait."""
        return not self.is_paused and SPEEDS[self.speed.value] == math.inf

    def set_paused(self, is_paused: bool) -> None:
        """Pause or go on."""
        with self._lock:
            self.is_paused = is_paused
            self._steps = 0
            self._pause.label = "Play" if is_paused else "Pause"
        self.wake()

    def grant_step(self) -> None:
        """Allow one more step, or pause if the loop is running."""
        if not self.is_paused:
            self.set_paused(True)
            return
        with self._lock:
            self._steps += 1
        self.wake()

    def wake(self) -> None:
        """Have a `wait` run its `meanwhile` now. Any thread may call it."""
        self._changed.set()

    def wait(self, meanwhile: Callable[[], bool]) -> bool:
        """Wait until the next step is due, or the server has closed.

        Args:
            meanwhile: A function that is called before each sleep, and so after each `wake`. It
                returns whether to give up waiting.

        Returns:
            Whether `meanwhile` ended the wait.
        """
        while not self._server.is_closed:
            self._changed.clear()
            if meanwhile():
                return True
            left = self._claim()
            if left <= 0:
                break
            self._changed.wait(min(left, _NAP))
        return False

    def _claim(self) -> float:
        """Take the next step if it is due, and return the seconds that are left until then."""
        now = time.monotonic()
        with self._lock:
            if self.is_paused and not self._steps:
                return math.inf
            due = now if self.is_paused else self._last + self._period / SPEEDS[self.speed.value]
            if due <= now:
                self._steps -= self.is_paused
                self._last = due if now - due < _CATCH_UP else now
            return due - now

    def _let_go(self) -> None:
        if not self._server.has_tabs:
            self.speed.value = self._first_speed
            self.set_paused(False)

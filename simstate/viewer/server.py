"""The web server of a viewer: its address, and the tabs that are open."""

import atexit
import errno
import html
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich
import viser

from simstate.compute.options import whole_number
from simstate.storage.text import printable
from simstate.viewer.connections import guarding

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080
HOST_VARIABLE = "SIMSTATE_VIEWER_HOST"
PORT_VARIABLE = "SIMSTATE_VIEWER_PORT"
_PORTS = 2**16
_TRIED = 100  # ports, from the one that was asked for


class _Unshared(viser.ViserServer):
    """A server that opens no tunnel. Without this any client could ask for one, button or not."""

    def request_share_url(self, verbose: bool = True) -> None:
        return None

    def disconnect_share_url(self) -> None:
        return None

    def stop(self) -> None:
        with _quiet():
            super().stop()


class Server:
    """Serves one page, which looks the same in all its tabs, and prints its address.

    It is a context manager. Callbacks of the page run in the server's own threads, so they must not
    use a GPU.

    Args:
        host: The address to listen on. By default it is `SIMSTATE_VIEWER_HOST`, or else 127.0.0.1.
        port: The first port to try, or 0 for any. By default it is `SIMSTATE_VIEWER_PORT`, or else
            8080. If it is in use, the next free one is taken.

    Attributes:
        url: The page's address.
        viser: The server of the library, whose `gui` and `scene` are the page's.
    """

    def __init__(self, host: str | None = None, port: int | None = None) -> None:
        if host is None:
            host = os.environ.get(HOST_VARIABLE) or DEFAULT_HOST
        port = _resolve_port(port)
        free = _free_port(host, port)
        with _quiet(), guarding(host):
            self.viser = _Unshared(host, free, verbose=False)
        self.viser.gui.configure_theme(show_logo=False, show_share_button=False)
        self.viser.gui.main_panel.dock_right()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        atexit.register(self.close)  # before viser's own stop, after which a listener's work fails
        self._tabs: set[int] = set()
        self._listeners: list[Callable[[], None]] = []
        self.viser.on_client_connect(self._opened)
        self.viser.on_client_disconnect(self._left)
        taken = self.viser.get_port()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{taken}"
        note = f" (port {port} is in use)" if port not in (0, taken) else ""
        print(f"viewer: {self.url}{note}", flush=True)

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._closed.is_set()

    @property
    def has_tabs(self) -> bool:
        """Whether any browser has the page open."""
        return bool(self._tabs) and not self.is_closed

    def on_tabs(self, listener: Callable[[], None]) -> None:
        """Have a function called whenever a tab has opened or closed. It must return at once."""
        self._listeners.append(listener)

    def repeat(self, work: Callable[[], None], period: float) -> None:
        """Have a thread call a function every `period` seconds, until the server closes.

        Closing waits for a call that is under way, since Python crashes if it exits while a thread
        is inside torch or Warp. So the function must not wait for a lock that the closer may hold.
        """

        def loop() -> None:
            while not self._closed.wait(period):
                work()

        thread = threading.Thread(target=loop, name="viewer", daemon=True)
        thread.start()
        self._threads.append(thread)

    def set_title(self, title: str) -> None:
        """Name the page's panel. The title stays text."""
        self.viser.gui.set_panel_label(printable(title))

    def close(self) -> None:
        """Disconnect the tabs and free the port. It may be called again."""
        was_open = not self.is_closed
        self._closed.set()
        for thread in self._threads:  # also if another thread has begun to close
            thread.join()
        if was_open:
            atexit.unregister(self.close)
            self.viser.stop()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # These are coroutines, which viser runs in the order of the events.
    async def _opened(self, client: viser.ClientHandle) -> None:
        self._tabs.add(client.client_id)
        self._tell()

    async def _left(self, client: viser.ClientHandle) -> None:
        self._tabs.discard(client.client_id)
        self._tell()

    def _tell(self) -> None:
        for listener in () if self.is_closed else self._listeners:
            listener()


def as_html(*lines: str) -> str:
    """Return the content for `gui.add_html` that shows some lines as text, whatever they hold."""
    text = "<br>".join(html.escape(printable(line)) for line in lines)
    style = "padding: 0 0.75em 0.5em; font-size: 0.8em; overflow-wrap: anywhere"
    return f'<div style="{style}">{text}</div>'


def _resolve_port(port: int | None) -> int:
    if port is not None:
        return whole_number("the viewer's port", port, least=0, below=_PORTS)
    text = os.environ.get(PORT_VARIABLE) or str(DEFAULT_PORT)
    if not text.isdecimal():
        raise ValueError(f"{PORT_VARIABLE} must be a whole number, got {text!r}")
    return whole_number(PORT_VARIABLE, int(text), least=0, below=_PORTS)


def _free_port(host: str, first: int) -> int:
    """Return the first port from `first` that can be bound. Where none can, viser would hang."""
    if not host:
        raise ValueError("the viewer's host is empty; give an address such as 127.0.0.1")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = range(first, min(first + _TRIED, _PORTS))
    for port in ports:
        try:
            with socket.create_server((host, port), family=family):
                return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                problem = f"the viewer cannot listen on {host!r}, port {port}: {error.strerror}"
                raise OSError(problem) from None
    raise OSError(f"the viewer found the ports from {first} to {ports[-1]} in use; give another")


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep viser's banner and farewell off the terminal, which `verbose=False` does not."""
    console = rich.get_console()
    before = console.quiet
    console.quiet = True
    try:
        yield
    finally:
        console.quiet = before

"""Decides which connections a viewer keeps: none from another site, and none that has stalled.

A browser lets any page open a websocket to any address, and viser accepts them all.
"""

import asyncio
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from unittest import mock
from urllib.parse import parse_qs

import websockets.asyncio.server
from websockets.asyncio.server import ServerConnection
from websockets.http11 import Request

from simstate.storage.text import printable

ORIGIN_VARIABLE = "SIMSTATE_VIEWER_ORIGIN"
_ADVICE = f"For a proxy of your own, set {ORIGIN_VARIABLE} to the address in the browser."
# With these in its address, viser's page takes messages from elsewhere, scripts among them.
_SOURCES = ("websocket", "playbackPath")
_LOCAL = ("127.0.0.1", "::1", "localhost")
_NUMBERS_OR_LOCALHOST = re.compile(r"([\d.]+|\[.*\]|(.*\.)?localhost)(:\d+)?")
_STALLED = 30.0  # s in which a tab takes none of what waits for it
_starting = threading.Lock()
# Browsers and port forwarders open connections that bring no request. Each would print a traceback.
_log = logging.getLogger(__name__)
_log.addFilter(lambda record: record.msg != "opening handshake failed")


@contextmanager
def guarding(host: str) -> Iterator[None]:
    """Have a server of viser that starts in the block refuse other sites, and drop stalled tabs.

    viser has no options for that, so this wraps the hooks that it gives to `websockets`.

    Args:
        host: The address on which the server listens.
    """
    serve = websockets.asyncio.server.serve
    proxy = _host_of(os.environ.get(ORIGIN_VARIABLE, ""))
    has_warned = False

    def guarded_serve(handler: Any, *address: Any, process_request: Any, **options: Any) -> Any:
        def answer(connection: ServerConnection, request: Request) -> Any:
            nonlocal has_warned
            if not (problem := _problem_of(request, host, proxy)):
                return process_request(connection, request)
            text = f"viewer: refused {printable(problem)}"
            if not has_warned:
                has_warned = True
                print(text, file=sys.stderr, flush=True)
            return connection.respond(HTTPStatus.FORBIDDEN, text)

        async def handle(connection: ServerConnection) -> None:
            watch = asyncio.create_task(_drop_if_stalled(connection.transport))
            try:
                await handler(connection)
            finally:
                watch.cancel()

        return serve(handle, *address, process_request=answer, logger=_log, **options)

    with _starting, mock.patch.object(websockets.asyncio.server, "serve", guarded_serve):
        yield


async def _drop_if_stalled(transport: asyncio.Transport) -> None:
    """End a connection that takes no more bytes, as that of a laptop which has gone to sleep.

    The library's own ping would wait behind those bytes for ever, and the run would stay slowed.
    """
    before = 0
    while not (waiting := transport.get_write_buffer_size()) or waiting != before:
        before = waiting
        await asyncio.sleep(_STALLED)
    transport.abort()


def _problem_of(request: Request, host: str, proxy: str) -> str:
    """Say why a request is refused, or return nothing. Only browsers send an origin."""
    asked = request.headers.get("Host", "").lower()
    own = {asked, proxy} - {""}
    origin = request.headers.get("Origin")
    if origin is not None and _host_of(origin) not in own:
        return f"a page of {origin}. {_ADVICE}"
    # Any site can point its own name at this machine, and so become the viewer's origin.
    if host in _LOCAL and asked != proxy and not _NUMBERS_OR_LOCALHOST.fullmatch(asked):
        return f"a request for the name {asked}. {_ADVICE}"
    query = parse_qs(request.path.partition("?")[2])
    starts = tuple(f"{scheme}://{each}/" for scheme in ("ws", "wss") for each in own)
    for name in _SOURCES:
        if not all(value.startswith(starts) for value in query.get(name, ())):
            return f"an address whose {name} is another server"
    return ""


def _host_of(url: str) -> str:
    """Return the name and any port of an address, as the header "Host" has them."""
    return url.split("://", 1)[-1].partition("/")[0].lower()

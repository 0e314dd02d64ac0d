"""A tab without a browser, and what the server has put on its page."""

import io
import socket
import time
from contextlib import contextmanager
from types import SimpleNamespace

import msgspec
import numpy as np
import trimesh
import viser
from websockets.sync.client import connect

from simstate.viewer.live import LiveViewer
from simstate.viewer.server import Server

HOST = "127.0.0.1"
CAMERA = {
    **{"wxyz": [1, 0, 0, 0], "position": [1, 1, 1], "look_at": [0, 0, 0], "fov": 1.0},
    **{"near": 0.1, "far": 10.0, "image_height": 9, "image_width": 9, "up_direction": [0, 0, 1]},
}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextmanager
def connected(url, max_queue=None):
    """Connects as a browser does, and yields a function that sends a message.

    It must end before its process does: closing it while Python exits can hang.
    """
    address = url.replace("http", "ws")
    options = {"subprotocols": [f"viser-v{viser.__version__}"], "proxy": None, "close_timeout": 1}
    with connect(address, max_size=None, max_queue=max_queue, **options) as ws:

        def send(kind, **fields):
            ws.send(msgspec.msgpack.encode({"type": kind, **fields}))

        send("ViewerCameraMessage", **CAMERA)
        yield send


@contextmanager
def tab(server, max_queue=None):
    """Is `connected` to a server of this process, and waits until that knows."""
    before = len(server._tabs)
    with connected(server.url, max_queue) as send:
        until(lambda: len(server._tabs) > before)
        yield send
    until(lambda: len(server._tabs) == before or server.is_closed)


@contextmanager
def watched(env, **options):
    """Yields a viewer at full speed with one tab, and closes the env."""
    viewer = LiveViewer(env.unwrapped, Server(HOST, 0), **{"speed": "full speed", **options})
    try:
        with tab(viewer.server):
            yield viewer
    finally:
        env.close()


def show_everything(viewer):
    viewer.grid.value = viewer.grid.options[-1]
    for name in ("contacts", "points", "markers"):
        viewer.stage.options[name].value = True


def refresh(viewer):
    """Brings the page up to date, and returns the frame."""
    with viewer._simulation.context.lock:
        viewer.show(was_written=False)
        return viewer.stage.frame


def status(viewer):
    refresh(viewer)
    return viewer._status.content


def is_free(port):
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def node(server, name):
    return server.viser.scene.get_handle_by_name(name)


def drawn(server):
    """Each instance of a mesh that shows: its vertices on the page, and its colour or its file."""
    found = []
    for handle in list(server.viser.scene._handle_from_node_name.values()):
        if not (hasattr(handle, "batched_scales") and handle.visible):
            continue
        mesh = handle
        if is_textured := hasattr(handle, "glb_data"):
            mesh = trimesh.load_mesh(io.BytesIO(handle.glb_data), "glb", process=False)
        for i, scale in enumerate(handle.batched_scales):
            if not scale.any():
                continue
            turn = trimesh.transformations.quaternion_matrix(handle.batched_wxyzs[i])[:3, :3]
            points = (mesh.vertices * scale) @ turn.T + handle.batched_positions[i]
            found.append(
                SimpleNamespace(
                    points=points,
                    faces=mesh.faces,
                    middle=(points.min(axis=0) + points.max(axis=0)) / 2,
                    is_ground=np.ptp(points) > 100 or handle.cast_shadow is False,
                    textured=mesh if is_textured else None,
                    rgb=None if is_textured else (handle.batched_colors[i] / 255) ** (1 / 2.2),
                )
            )
    return found

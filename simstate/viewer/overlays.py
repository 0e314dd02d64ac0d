"""Draws what a frame has besides its bodies: contacts, the points of rays, and cameras."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import viser

from simstate.engines.optics import Lens
from simstate.storage.text import printable
from simstate.viewer.bodies import is_sound
from simstate.viewer.frames import Frame
from simstate.viewer.pieces import distinct_color

_CONTACT_COLOR = (235, 60, 30)
_POINT_COLOR = (20, 90, 235)
_CAMERA_COLOR = (60, 60, 70)
# These are shares of the size of an env.
_ARROW = 0.07  # for each factor of e in a force
_SHAFT = 0.003
_CONTACT = 0.009
_POINT = 0.008
_CAMERA = 0.03
_SHOWN_WIDTH = 256  # pixels, up to which a small picture is enlarged so that it stays sharp
_ID_COLORS = np.array([(0, 0, 0), *map(distinct_color, range(1, 256))]) * 255


class Overlays:
    """The contacts, ray points and cameras on a page.

    Args:
        server: The page.
        size: About how many metres an env spans, which sets the size of all that is drawn.
        small_force: The newtons from which an arrow grows with the logarithm of its force.
        lenses: Each camera's lens, by its name. Their pictures go where the panel now adds things.
    """

    def __init__(
        self, server: viser.ViserServer, size: float, small_force: float, lenses: Mapping[str, Lens]
    ) -> None:
        scene = server.scene
        self._size = size
        self._small_force = small_force
        self._contacts = _cloud(scene, "/contacts", _CONTACT_COLOR, _CONTACT * size)
        self._points = _cloud(scene, "/points", _POINT_COLOR, _POINT * size)
        self._forces = scene.add_arrows(
            "/forces",
            np.zeros((0, 2, 3)),
            _CONTACT_COLOR,
            shaft_radius=_SHAFT * size,
            head_radius=2.5 * _SHAFT * size,
            head_length=6 * _SHAFT * size,
        )
        self._cameras: dict[str, tuple[Any, Any]] = {}
        self._pictures: dict[str, np.ndarray] = {}
        for index, (name, lens) in enumerate(lenses.items()):
            width, height = lens.size
            frustum = scene.add_camera_frustum(
                f"/cameras/{index}",
                fov=2 * math.atan(height / 2 / lens.focal[1]),
                aspect=width / height * lens.focal[1] / lens.focal[0],
                scale=_CAMERA * size,
                thickness=1.5,
                thickness_units="screen",
                color=_CAMERA_COLOR,
                visible=False,
                cast_shadow=False,
            )
            blank = np.zeros((height, width, 3), np.uint8)
            panel = server.gui.add_image(blank, label=printable(name), visible=False)
            self._cameras[name] = frustum, panel

    def show_contacts(self, contacts: np.ndarray, offsets: np.ndarray) -> None:
        """Draw the rows of `Frame.contacts`, with each env moved by its row of `offsets`."""
        is_used = is_sound(contacts[..., :3])
        points = (contacts[..., :3] + offsets[:, None])[is_used]
        forces = contacts[..., 3:][is_used].astype(float)
        newtons = np.linalg.norm(forces, axis=1, keepdims=True)
        presses = np.isfinite(newtons[:, 0]) & (newtons[:, 0] > 0)
        forces, newtons = forces[presses], newtons[presses]
        lengths = _ARROW * self._size * np.log1p(newtons / self._small_force)
        starts = points[presses]
        self._contacts.points = points.astype(np.float32)
        self._forces.points = np.stack([starts, starts + lengths * forces / newtons], axis=1)

    def show_points(self, points: np.ndarray, offsets: np.ndarray) -> None:
        """Draw the rows of `Frame.points`, with each env moved by its row of `offsets`."""
        lift = [0, 0, _POINT * self._size]  # or the ground would hide half of each
        is_hit = is_sound(points)
        self._points.points = (points + offsets[:, None] + lift)[is_hit].astype(np.float32)

    def show_cameras(self, frame: Frame, offset: np.ndarray, are_shown: bool) -> None:
        """Draw each camera that the frame has, moved by `offset`, and show its picture."""
        for name, (frustum, panel) in self._cameras.items():
            panel.visible = frustum.visible = are_shown and name in frame.pictures
            if not panel.visible:
                continue
            pose, picture = frame.pictures[name]
            if is_sound(pose):
                frustum.position = pose[:3] + offset
                frustum.wxyz = pose[3:]
            if not np.array_equal(picture, self._pictures.get(name, ())):
                self._pictures[name] = picture
                factor = max(_SHOWN_WIDTH // picture.shape[1], 1)
                panel.image = in_colors(picture).repeat(factor, axis=0).repeat(factor, axis=1)


def in_colors(picture: np.ndarray) -> np.ndarray:
    """Turn any channel of a camera into uint8 RGB. Near is bright, and nothing is black."""
    if picture.ndim == 3:
        return picture
    if picture.dtype.kind == "i":
        return _ID_COLORS[np.where(picture > 0, (picture - 1) % 255 + 1, 0)].astype(np.uint8)
    is_hit = picture > 0
    nearness = np.divide(1, picture, where=is_hit, out=np.zeros_like(picture))
    grey = is_hit * (40 + 215 * nearness / (nearness.max() or 1))
    return grey.astype(np.uint8)[..., None].repeat(3, axis=2)


def _cloud(scene: viser.SceneApi, name: str, color: tuple[int, int, int], size: float) -> Any:
    empty = np.zeros((0, 3), np.float32)
    return scene.add_point_cloud(
        name, empty, color, point_size=size, point_shape="circle", precision="float32"
    )

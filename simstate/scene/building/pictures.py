"""The builder's methods that add what only pictures show, and the cameras that take them."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from simstate.assets.arguments import Placement, resolve_placement
from simstate.compute.options import flag, positive_number
from simstate.engines.optics import Lens
from simstate.rendering import viewpoint
from simstate.rendering.appearance import make_marker
from simstate.rendering.lights import Light
from simstate.rendering.viewpoint import DEFAULT_FOV, DEFAULT_SIZE, Size
from simstate.scene.building.base import Building
from simstate.sensors.camera import Camera, Cameras, CameraSetup
from simstate.structs.fields import Field
from simstate.structs.frames import Frame
from simstate.structs.names import unknown_name

_SENSOR_FOV = 60.0
_SENSOR_SIZE = (128, 128)


class PictureBuilding(Building):
    """The part of `SceneBuilder` that adds cameras, lights and markers."""

    def add_camera(
        self,
        name: str,
        size: tuple[int, int] | None = None,
        *,
        position: Any = None,
        target: Any = None,
        pose: Any = None,
        attach: Any = None,
        fov: float | None = None,
        intrinsics: Any = None,
        near: float = 0.001,
        far: float = 100.0,
        shadows: bool = False,
    ) -> Camera:
        """Add a camera, whose pictures of all envs are tensors.

        Args:
            name: Its name in the scene. "robot/wrist" means the camera "wrist" in the MJCF file of
                the articulation "robot", whose place and lens are then the defaults.
            size: The width and height in pixels. By default it is the file's, or else 128 x 128.
            position: Where it is, of shape `(3,)`, in metres in the frame of `attach`.
            target: The point that it looks at, likewise, and by default the origin. Up in the
                picture is towards that frame's z, or towards y for a view along z.
            pose: Its pose in that frame, in place of those two, with x right, y down and z forward.
            attach: The body or site that it moves with, or its name. By default it is the world.
            fov: The vertical angle of view in degrees, and by default 60.
            intrinsics: A matrix `(3, 3)` in pixels, in place of `fov`. As in OpenCV, the middle of
                the top left pixel is at (0, 0).
            near: The depth in metres at which things begin to show.
            far: That at which they end.
            shadows: Whether lights cast shadows, which takes another ray for each pixel and light.
        """
        limits = positive_number("near", near), positive_number("far", far)
        if far <= near:
            raise ValueError(f"far must be beyond near, got near={near} and far={far}")
        size = None if size is None else viewpoint.resolve_size(size)
        placement = _placement(position, target, pose)
        mount: Frame | None = self._find_frame(attach)
        if placement is None and attach is not None:
            placement = resolve_placement(None)
        if any(str(name).startswith(f"{robot}/") for robot in self.blueprint.robots):
            model, index = self._find_files_camera(name)
            size = size or _files_size(model, index)
            lens = _files_lens(model, index, size, *limits)
            mount = self._files_mount(name, model, index) if placement is None else mount
        else:
            self._check_name(name)
            if placement is None:
                raise ValueError(f"give the camera {name!r} a position, a pose or a body to attach")
            size = size or _SENSOR_SIZE
            lens = viewpoint.lens_of_fov(_SENSOR_FOV, size, *limits)
        if fov is not None and intrinsics is not None:
            raise ValueError("pass fov or intrinsics, not both")
        if fov is not None:
            lens = viewpoint.lens_of_fov(viewpoint.resolve_fov(fov), size, *limits)
        if intrinsics is not None:
            lens = viewpoint.lens_of_matrix(intrinsics, size, *limits)
        setup = CameraSetup(lens, mount, placement, flag("shadows", shadows))
        return self._sensors.of(Cameras).add(name, setup)

    def add_light(
        self,
        name: str,
        *,
        direction: Any = None,
        position: Any = None,
        color: Sequence[float] = (0.55, 0.55, 0.55),
    ) -> Light:
        """Add a light to all pictures, which each env can change.

        One with a direction or a position takes the place of the default sun. One with neither is
        ambient, and takes the place of the default ambient light and of the one at each camera.

        Args:
            name: Its name in the scene.
            direction: The way that it shines from afar, of shape `(3,)`, in world axes.
            position: The point that it shines from, undimmed by distance, in the world frame.
            color: Its red, green and blue, each from 0 upwards.
        """
        self._check_name(name)
        return self.blueprint.appearance.lights.add(name, direction, position, color)

    def set_camera(
        self,
        position: Any,
        target: Any = (0, 0, 0),
        *,
        follow: Any = None,
        attach: Any = None,
        fov: float = DEFAULT_FOV,
        size: tuple[int, int] = DEFAULT_SIZE,
    ) -> None:
        """Aim the camera of `render` and of videos, in place of one that frames everything.

        Args:
            position: Where the camera is, of shape `(3,)`, in metres in the world frame.
            target: The point that it looks at, likewise.
            follow: A body or a site. Both points are then offsets from it, in world axes.
            attach: A body or a site. Both points are then in its frame, and turn with it.
            fov: The vertical angle of view, in degrees.
            size: The width and height in pixels.
        """
        self._check_open()
        if follow is not None and attach is not None:
            raise ValueError("pass follow or attach, not both")
        body = self._find_frame(attach if follow is None else follow)
        turns = attach is not None
        self.blueprint.appearance.camera = viewpoint.make_viewpoint(
            position, target, body, turns, fov, size
        )

    def add_marker(
        self, field: Field, *, radius: float = 0.02, color: Sequence[float] = (0.1, 0.75, 0.3)
    ) -> None:
        """Show a field's value as a ball in `render` and in videos. Cameras do not see it.

        Args:
            field: A field of shape `(3,)`, or `(2,)` for x and y, in metres in the world frame.
            radius: The ball's radius in metres.
            color: Its red, green, blue and optional alpha, each from 0 to 1.
        """
        self._check_open()
        if not any(field is each for each in self._contents.fields.values()):
            raise TypeError(f"a marker needs a field from this builder's add_field, got {field!r}")
        self.blueprint.appearance.markers.append(make_marker(field, radius, color))

    def _find_files_camera(self, name: str) -> tuple[mujoco.MjModel, int]:
        """Return the model of the file that has the camera "robot/camera", and its id there."""
        self._check_open()
        if name in self._sensors:
            raise ValueError(f"the camera {name!r} was already added")
        robot, _, own = name.partition("/")
        model = self.blueprint.robots[robot].imported.model
        names = [model.camera(i).name for i in range(model.ncam)]
        if not own or own not in names:
            raise ValueError(unknown_name(repr(robot), "camera", own, filter(None, names)))
        index = names.index(own)
        if model.cam_projection[index] or model.cam_distortion[index].any():
            raise ValueError(f"{name!r} is no pinhole camera in its file; add one of your own")
        return model, index

    def _files_mount(self, name: str, model: mujoco.MjModel, index: int) -> Frame | None:
        """Return the body that a file's camera is fixed to, or `None` for the world."""
        if model.cam_mode[index] != mujoco.mjtCamLight.mjCAMLIGHT_FIXED:
            raise ValueError(
                f"{name!r} tracks or aims at a body in its file, and only fixed cameras are taken "
                "over; give it a position or a pose"
            )
        if not (body := model.cam_bodyid[index]):
            return None
        return self._contents.handles[f"{name.partition('/')[0]}/{model.body(body).name}"][0]


def _placement(position: Any, target: Any, pose: Any) -> Placement | None:
    """Return where a camera was told to be, if it was."""
    if pose is not None and (position is not None or target is not None):
        raise ValueError("pass a position and a target, or a pose, not both")
    if position is None and target is None:
        return None if pose is None else resolve_placement(pose)
    points = ((0, 0, 0) if each is None else each for each in (position, target))
    return resolve_placement(viewpoint.looking_at(*viewpoint.resolve_aim(*points)))


def _files_size(model: mujoco.MjModel, index: int) -> Size:
    """Return the resolution of a file's camera, which is 1 x 1 if the file states none."""
    size = model.cam_resolution[index].tolist()
    return _SENSOR_SIZE if size == [1, 1] else viewpoint.resolve_size(size)


def _files_lens(model: mujoco.MjModel, index: int, size: Size, near: float, far: float) -> Lens:
    """Return the lens of a file's camera. A picture of other proportions crops its sensor."""
    if not model.cam_sensorsize[index].any():
        return viewpoint.lens_of_fov(model.cam_fovy[index], size, near, far)
    pixels_per_metre = max(np.divide(size, model.cam_sensorsize[index]))
    fx, fy, x, y = (pixels_per_metre * model.cam_intrinsic[index]).tolist()
    return Lens(size, (fx, fy), ((size[0] - 1) / 2 - x, (size[1] - 1) / 2 - y), near, far)

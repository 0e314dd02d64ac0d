"""Cameras, whose pictures are tensors. They are drawn when read, in the envs that have changed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.assets.arguments import Placement
from simstate.buffers.context import POSES
from simstate.buffers.quaternions import QuaternionView
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher
from simstate.compute.unfused import Access, unfused
from simstate.engines.optics import DEPTH, RGB, SEGMENTATION, Lens, built_as
from simstate.geometry.pose import Pose, in_wxyz
from simstate.rendering.viewpoint import looking_at
from simstate.sensors.base import PICTURES, Host, SensorKind
from simstate.structs.base import Bindings, Struct
from simstate.structs.contents import Contents
from simstate.structs.frames import Frame

if TYPE_CHECKING:
    from simstate.engines.mjwarp.raytracer import RayTracer

wp.set_module_options(MODULE)

_ALL_CHANNELS = RGB | DEPTH | SEGMENTATION
_BYTES_PER_PIXEL = 3 + 4 + 4


class Camera(Struct):
    """A pinhole camera in every env. `SceneBuilder.add_camera` returns one.

    It follows OpenCV: x points right, y down and z forward, and the middle of the top left pixel is
    at (0, 0). Each read is a copy, and agrees with every write so far. Every setter writes the envs
    in the bool `mask`, or those at the positions `env_ids`, or else all.

    Attributes:
        size: The width and height in pixels.
        mount: The body or site that it moves with, or `None` if it is fixed in the world.
    """

    def __init__(
        self, name: str, bindings: Bindings, size: tuple[int, int], mount: Frame | None
    ) -> None:
        super().__init__(name, bindings)
        self.size = size
        self.mount = mount

    @property
    def rgb(self) -> Tensor:
        """The colours, as uint8 of shape `(num_envs, height, width, 3)`."""
        return self._views.compute("picture", RGB)

    @property
    def depth(self) -> Tensor:
        """The metres along the view axis, `(num_envs, height, width)`, and 0 where nothing is."""
        return self._views.compute("picture", DEPTH)

    @property
    def segmentation(self) -> Tensor:
        """The `segmentation_id` of each pixel's actor or link, as int32 shaped like `depth`.

        It is 0 for the background, which the ground and all else that is no body are part of.
        """
        return self._views.compute("picture", SEGMENTATION)

    @property
    def intrinsics(self) -> Tensor:
        """The matrix that takes a point in its own frame to a pixel, `(num_envs, 3, 3)`."""
        return self._views.compute("intrinsics")

    @property
    def pose(self) -> Pose:
        """Its pose in the world frame, as a `Pose` of shape `(num_envs,)` in metres."""
        return self.local_pose if self.mount is None else self.mount.pose * self.local_pose

    @property
    def local_pose(self) -> Pose:
        """Its pose in the frame of its `mount`, or else of the world."""
        return Pose.from_raw(self._views["pose"].read())

    def points(self) -> Tensor:
        """Return the point that each pixel shows, in metres in the world frame.

        Returns:
            A tensor of shape `(num_envs, height, width, 3)`. A pixel that shows nothing has the
            camera's own position, so `points[depth > 0]` is the cloud.
        """
        pose = self.pose[:, None, None]
        return pose.p + pose.rotate(self._views.compute("rays") * self.depth[..., None])

    def set_pose(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Move a fixed camera in the selected envs.

        Args:
            value: A `Pose` in the world frame, or rows of shape `(7,)` or `(num_envs, 7)`.
        """
        if self.mount is not None:
            raise TypeError(
                f"{self!r} moves with {self.mount!r}; set_local_pose and look_at place it on that"
            )
        self.set_local_pose(value, mask=mask, env_ids=env_ids)

    def set_local_pose(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Move the camera on its `mount`, or else in the world, in the selected envs.

        Args:
            value: A `Pose` in that frame, or rows of shape `(7,)` or `(num_envs, 7)`.
        """
        self._views["pose"].write(in_wxyz(value), mask, env_ids)

    def look_at(self, position: Any, target: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Aim the camera in the selected envs, as `SceneBuilder.add_camera` does.

        Args:
            position: Where it is in the frame of its `mount`, or else of the world, in metres, of
                shape `(3,)` or `(num_envs, 3)`.
            target: Another point, which it looks at, likewise.
        """
        self.set_local_pose(looking_at(position, target), mask=mask, env_ids=env_ids)


@dataclass(frozen=True)
class CameraSetup:
    """What one camera was told. Its `placement` is on its mount, and `None` for a file's own."""

    lens: Lens
    mount: Frame | None
    placement: Placement | None
    has_shadows: bool


@wp.kernel
def _find_stale(
    words_in: wp.array2d[int],
    wanted: int,
    seen_out: wp.array2d[int],
    stale_out: wp.array[int],
    to_draw_out: wp.array[int],
) -> None:
    """Find the wanted channels that an env has not drawn since any of its words changed."""
    env, lane = wp.tid()
    has_changed = wp.int32(0)
    for column in range(lane, words_in.shape[1], lanes.count()):
        has_changed = has_changed | int(words_in[env, column] != seen_out[env, column])
        seen_out[env, column] = words_in[env, column]
    has_changed = lanes.bitwise_or(has_changed)
    if lane == 0:
        stale = wp.where(has_changed != 0, _ALL_CHANNELS, stale_out[env])
        to_draw_out[env] = stale & wanted
        stale_out[env] = stale & ~wanted


class _Film:
    """One camera's last pictures, with the bits of all that they were drawn from.

    A picture is a function of those bits, so an env in which none has changed keeps its own. That
    needs no flag, and so also holds for the writes that a graph replays.

    Attributes:
        read_in_hooks: The bits of the channels that a task's hooks have read.
    """

    def __init__(self, camera: Camera, setup: CameraSetup, host: Host) -> None:
        from simstate.engines.mjwarp.raytracer import RayTracer  # loads MuJoCo Warp

        device = host.context.device
        self.read_in_hooks = 0
        self._camera = camera
        self._sights = sights = host.renderer.sights
        self.tracer = RayTracer(host.renderer.scenery, setup.lens, host.num_envs, setup.has_shadows)
        width = 7 + sum(each[0].numel() for each in sights)
        seen = torch.zeros((host.num_envs, width), dtype=torch.int32, device=device)
        stale = seen.new_full((host.num_envs,), _ALL_CHANNELS)
        self._to_draw = torch.zeros_like(stale)
        launch = Launcher(_find_stale, device, (seen, stale, self._to_draw))
        self._find_stale = partial(launch, (host.num_envs, lanes.lanes(device)))

    def draw(self, channels: int) -> None:
        """Bring some channels up to date. The links' poses must be."""
        poses = self._camera.pose.raw_pose
        self._find_stale(torch.cat([poses, *(x.flatten(1) for x in self._sights)], 1), channels)
        self.tracer.placement.update(self._sights)
        self.tracer.draw(self._to_draw, poses, self._sights)


class Cameras(SensorKind):
    """A scene's cameras. Within a hook, one pass of each draws all the channels that hooks read."""

    prefix = PICTURES

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._setups: dict[str, CameraSetup] = {}
        self._films: list[_Film] = []
        self._previews: dict[str, RayTracer] = {}
        self._poses: dict[str, Tensor] = {}

    def add(self, name: str, setup: CameraSetup) -> Camera:
        """Add a camera, and return its handle."""
        self._setups[name] = setup
        self.handles[name] = Camera(name, self._contents.bindings, setup.lens.size, setup.mount)
        return self.handles[name]

    def least_bytes(self) -> dict[str, int]:
        """Count each camera's pictures, and a read of them."""
        return {
            f"the {width} x {height} pictures of {name!r}": 2 * _BYTES_PER_PIXEL * width * height
            for name, (width, height) in ((k, x.size) for k, x in self.handles.items())
        }

    def bind(self, host: Host) -> None:
        self._context = context = host.context
        tensor = partial(torch.tensor, dtype=torch.float32, device=context.device)
        self._renderer = host.renderer
        self._films = []
        for name, setup in self._setups.items():
            camera = self.handles[name]
            p, q = setup.placement or _files_placement(host.model, name)
            poses = tensor([*p, *q]).repeat(host.num_envs, 1)
            self._poses[built_as(f"camera/{name}", [*p, *q], repr(setup.mount))] = poses
            self._films.append(_Film(camera, setup, host))
            views = self._contents.bindings[camera]
            views["pose"] = QuaternionView(context, f"{name}.pose", poses, [3])
            views.computed["picture"] = partial(self._read, self._films[-1])
            views.computed |= _optics(setup.lens, tensor, host.num_envs)

    def refresh(self) -> None:
        for film in (each for each in self._films if each.read_in_hooks):
            film.draw(film.read_in_hooks)

    def preview(self, name: str, env: int, channel: int) -> tuple[Tensor, Tensor]:
        """Draw one channel of a camera in one env alone. The links' poses must be current.

        Returns:
            The camera's pose in the world frame, `(7,)`, and a copy of the picture.
        """
        from simstate.engines.mjwarp.raytracer import RayTracer  # loads MuJoCo Warp

        if name not in self._previews:
            setup = self._setups[name]
            scenery = self._renderer.scenery
            self._previews[name] = RayTracer(scenery, setup.lens, 1, setup.has_shadows)
        tracer = self._previews[name]
        sights = self._renderer.sights.map(lambda each: each[env, None])
        poses = self.handles[name].pose.raw_pose[env, None]
        tracer.placement.update(sights)
        tracer.draw(poses.new_full((1,), channel, dtype=torch.int32), poses, sights)
        return poses[0], tracer.pictures[channel][0].clone()

    def lens_of(self, name: str) -> Lens:
        """Return a camera's lens."""
        return self._setups[name].lens

    def close(self) -> None:
        self._previews.clear()
        for film in self._films:
            vars(film).clear()  # a handle outlives its scene, and holds its film

    def state(self) -> dict[str, Tensor]:
        return self._poses

    def readings(self) -> list[Tensor]:
        return []

    @unfused(Access.READS)
    def _read(self, film: _Film, channel: int) -> Tensor:
        stepper = self._context.stepper
        assert stepper is not None
        stepper.make_current(POSES)
        if self._context.hook is not None and film.read_in_hooks & channel:
            stepper.make_current(self)
        else:
            film.draw(channel)
        if self._context.hook is not None:
            film.read_in_hooks |= channel
        return film.tracer.pictures[channel].clone()


def _files_placement(model: mujoco.MjModel, name: str) -> Placement:
    """Return where a model's camera is, turned half round its x axis into OpenCV's axes."""
    w, x, y, z = model.camera(name).quat
    return model.camera(name).pos, np.array([-x, w, z, -y])


def _optics(lens: Lens, tensor: Callable[..., Tensor], count: int) -> dict[str, Callable[[], Any]]:
    """Return the functions that give a lens's matrices, and its pixels' rays at a depth of 1."""
    (fx, fy), (cx, cy) = lens.focal, lens.center
    matrix = tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    x = tensor([(column - cx) / fx for column in range(lens.size[0])])
    y = tensor([(row - cy) / fy for row in range(lens.size[1])])
    rays = torch.stack(torch.broadcast_tensors(x, y[:, None], tensor(1)), dim=-1)
    return {"intrinsics": lambda: matrix.repeat(count, 1, 1), "rays": lambda: rays}

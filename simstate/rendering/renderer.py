"""Draws pictures of envs from the poses of their bodies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import mujoco
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.compute.tensors import CPU, as_tensor
from simstate.engines.surface import terrain_geoms
from simstate.geometry import rotations
from simstate.geometry.pose import Pose
from simstate.rendering.appearance import (
    Appearance,
    ChangingShape,
    add_haze,
    chequer_terrain,
    marker_name,
)
from simstate.rendering.camera import Size, camera_axes, default_view

if TYPE_CHECKING:
    from simstate.engines.mjwarp.raytracer import RayTracer

_FARTHEST = 1e6  # m; what lies beyond, or is not finite, is not drawn
_MARGIN = 0.2  # m at most around a new scene, in the default view


@dataclass(frozen=True)
class FramePoses:
    """A copy on the host of all that pictures of `n` envs show, in metres in the world frame.

    Attributes:
        bodies: The position and wxyz quaternion of each body, of shape `(n, num_bodies, 7)`.
        camera_body: The pose of the body that the camera moves with, of shape `(n, 7)`, if any.
        markers: The position of each marker, of shape `(n, 3)` or `(n, 2)`.
        shapes: The size or the variant of each actor whose shape can change.
    """

    bodies: Tensor
    camera_body: Tensor | None
    markers: list[Tensor]
    shapes: list[Tensor]


class Renderer:
    """The maker of a scene's pictures, which compiles a model for them at the first one.

    Args:
        appearance: The camera and the markers.
        compile_model: A function that compiles the model for drawing.
        shapes: The actors whose shapes can change.
        body_rows: The row in the scene's buffer of each body in that model, and -1 for the world.
        context: The scene's device and lock.
    """

    def __init__(
        self,
        appearance: Appearance,
        compile_model: Callable[[], mujoco.MjModel],
        shapes: Sequence[ChangingShape],
        body_rows: Sequence[int],
        context: WriteContext,
    ) -> None:
        self.appearance = appearance
        self._compile_model = compile_model
        self._shapes = shapes
        self._device = context.device
        self._lock = context.lock
        self._body_rows = np.array(body_rows)
        self._tracers: dict[Size, RayTracer] = {}

    def capture(self, bodies: Tensor, envs: Tensor) -> FramePoses:
        """Copy to the host what pictures show of the envs at the positions `envs`.

        `bodies` is the scene's buffer, of shape `(num_envs, num_bodies, 13)`.
        """
        body = self.appearance.camera.body
        return FramePoses(
            bodies[envs, :, :7].cpu(),
            None if body is None else body.pose.raw_pose[envs].cpu(),
            [marker.field.value[envs].float().cpu() for marker in self.appearance.markers],
            [shape.read()[envs].cpu() for shape in self._shapes],
        )

    def draw(self, poses: FramePoses, index: int, size: Size, smooth: bool = True) -> np.ndarray:
        """Draw the env at `index` in `poses`, as uint8 RGB of shape `(height, width, 3)`.

        `size` is the width and height. A `smooth` picture takes four rays for each pixel.
        """
        with CPU:
            sizes, hidden = self._shape_geoms(poses, index)
            geoms = self._place_geoms(poses, index, hidden)
            camera_body = None if poses.camera_body is None else _drawable(poses.camera_body[index])
            eye, axes, distance = self._view(geoms, sizes, camera_body)
        scale = 2 if smooth else 1
        with self._lock:
            tracer = self._tracer((scale * size[0], scale * size[1]))
            colours, depths, hits = tracer.draw(geoms, sizes, eye, axes)
        if terrain := terrain_geoms(self._model):
            fov = self.appearance.camera.fov
            colours = chequer_terrain(colours, depths, np.isin(hits, terrain), eye, axes, fov)
        picture = add_haze(self._model, colours, depths, hits, distance)
        return np.array(Image.fromarray(picture).reduce(scale))

    def draw_grid(self, poses: FramePoses, size: Size | None, smooth: bool = True) -> np.ndarray:
        """Draw all the envs in `poses` as one picture, row by row with white lines between.

        `size` is the width and height of each tile. By default the grid is at most two of the
        camera's pictures wide.
        """
        count = len(poses.bodies)
        columns = math.ceil(math.sqrt(count))
        shrunk = (max(side // math.ceil(columns / 2), 1) for side in self.appearance.camera.size)
        width, height = size or shrunk
        grid = np.full((math.ceil(count / columns) * height, columns * width, 3), 255, np.uint8)
        for index in range(count):
            tile = grid[index // columns * height :, index % columns * width :]
            tile[:height, :width] = self.draw(poses, index, (width, height), smooth)
        grid[height::height] = grid[:, width::width] = 255
        return grid

    def prepare(self) -> mujoco.MjModel:
        """Compile and return the model now, so that the first picture need not read its files."""
        return self._model

    def _tracer(self, size: Size) -> "RayTracer":
        """Return a ray tracer for this size. Only the last one is kept."""
        if size not in self._tracers:
            from simstate.engines.mjwarp.raytracer import RayTracer  # loads MuJoCo Warp

            self._tracers = {size: RayTracer(self._model, size, self._device)}
        return self._tracers[size]

    @cached_property
    def _model(self) -> mujoco.MjModel:
        try:
            return self._compile_model()
        except ValueError as error:
            raise ValueError(f"the first picture reads the model's files again: {error}") from None

    def _shape_geoms(self, poses: FramePoses, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the size of each geom of one env, and a mask of those of other variants."""
        model = self._model
        sizes = model.geom_size.copy()
        hidden = np.zeros(model.ngeom, bool)
        for shape, values in zip(self._shapes, poses.shapes, strict=True):
            own = model.geom_bodyid == model.body(shape.body).id
            value = values[index].numpy().ravel()
            if shape.variants is None:
                sizes[own, : len(value)] = value
            else:
                hidden[own] = shape.variants != value
        return sizes, hidden

    def _place_geoms(self, poses: FramePoses, index: int, hidden: np.ndarray) -> np.ndarray:
        """Return the pose of each geom of one env in the world frame, of shape `(ngeom, 7)`."""
        model = self._model
        world = Pose().raw_pose.view(1, 7)  # the world's body row is -1
        bodies = torch.cat([poses.bodies[index], world])[self._body_rows[model.geom_bodyid]]
        offsets = as_tensor(np.hstack([model.geom_pos, model.geom_quat]), dtype=torch.float32)
        for i, points in enumerate(poses.markers):
            bodies[model.geom(marker_name(i)).id, : points.shape[1]] = points[index]
        bodies[hidden] = math.nan
        return (_drawable(bodies) * Pose.from_raw(offsets)).raw_pose.numpy()

    def _view(
        self, geoms: np.ndarray, sizes: np.ndarray, camera_body: Pose | None
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the camera's position, its axes, and the distance to its target."""
        camera = self.appearance.camera
        eye = camera.position
        target = camera.target
        if eye is None or target is None:
            grown = abs(sizes - self._model.geom_size).sum(axis=1)
            bounds = self._bounds(geoms[:, :3], grown)
            eye, target = default_view(self._start_box, bounds, camera.fov)
        axes = camera_axes(eye, target)
        distance = float(np.linalg.norm(eye - target))
        if camera_body is None:
            return eye, axes, distance
        rotation = rotations.to_matrix(camera_body.q).numpy() if camera.is_attached else np.eye(3)
        return camera_body.p.numpy() + rotation @ eye, rotation @ axes, distance

    @cached_property
    def _start_box(self) -> np.ndarray:
        """The corners of a box around the new scene, within which the default view stays still."""
        data = mujoco.MjData(self._model)
        mujoco.mj_kinematics(self._model, data)
        low, high = self._bounds(data.geom_xpos)
        margin = min((high - low).max(), _MARGIN) or _MARGIN
        return np.stack([low - margin, high + margin])

    def _bounds(self, centres: np.ndarray, grown: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the low and high corner of the bodies and markers, or zeros if none shows.

        Each geom may have `grown` by some metres since the build.
        """
        model = self._model
        shown = model.geom_bodyid > 0
        shown[[model.geom(marker_name(i)).id for i in range(len(self.appearance.markers))]] = True
        shown &= (abs(centres) < _FARTHEST / 2).all(axis=1)
        if not shown.any():
            return np.zeros((2, 3))
        centres = centres[shown]
        radii = (model.geom_rbound + grown)[shown, None]
        return np.stack([(centres - radii).min(axis=0), (centres + radii).max(axis=0)])


def _drawable(poses: Tensor) -> Pose:
    """Return poses with unit quaternions, and those that cannot be drawn far below the ground."""
    away = poses.new_tensor([0, 0, -_FARTHEST, 1, 0, 0, 0])
    poses = torch.where((poses.abs() < _FARTHEST).all(-1, keepdim=True), poses, away)
    p, q = poses.split([3, 4], dim=-1)
    return Pose(p, rotations.normalize(torch.where((q == 0).all(-1, keepdim=True), away[3:], q)))

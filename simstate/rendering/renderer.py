"""Holds a scene's one model for pictures, and draws the pictures of `render` and of videos."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import mujoco
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from simstate.buffers.checked import CheckedView, Rule
from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.compute.tensors import CPU
from simstate.engines.optics import RGB, Sights
from simstate.engines.protocol import Buffers
from simstate.engines.surface import terrain_geoms
from simstate.geometry.pose import Pose
from simstate.rendering.appearance import Appearance, shown_geoms
from simstate.rendering.viewpoint import Size, default_view, lens_of_fov, looking_at
from simstate.structs.base import Views
from simstate.structs.contents import Contents

if TYPE_CHECKING:
    from simstate.engines.mjwarp.raytracer import RayTracer
    from simstate.engines.mjwarp.scenery import Scenery

_NEAR = 0.001  # m
_FAR = 2000.0  # m
_MARGIN = 0.2  # m at most around a new scene, in the default view
_UNPAINTED = -1.0


@dataclass(frozen=True)
class FramePoses:
    """A copy on the host of all that pictures of `n` envs show.

    Attributes:
        sights: The envs, with a row for each marker after those of the bodies.
        camera_body: The pose of the body that the camera moves with, of shape `(n, 7)`, if any.
    """

    sights: Sights
    camera_body: Tensor | None

    def __len__(self) -> int:
        return len(self.sights.bodies)


class Renderer:
    """The maker of a scene's pictures, which compiles a model for them when one is first needed.

    Making it gives the lights their views, and the actors and links those of their colours.

    Args:
        appearance: What the scene has only in pictures.
        compile_model: A function that compiles the model for drawing.
        contents: The scene's handles.
        buffers: The scene's buffers.
        context: The scene's device and lock.

    Attributes:
        sights: Live views of all that the pictures of every env depend on.
        state: Those of its tensors that only pictures have, and that can change.
    """

    def __init__(
        self,
        appearance: Appearance,
        compile_model: Callable[[], mujoco.MjModel],
        contents: Contents,
        buffers: Buffers,
        context: WriteContext,
    ) -> None:
        self.appearance = appearance
        self._compile_model = compile_model
        self._buffers = buffers
        self._context = context
        self._solids = contents.solids
        self._tracers: dict[Size, RayTracer] = {}
        num_envs = len(buffers.bodies)
        lights, self.state = appearance.lights.bind(context, num_envs)
        colors = lights.new_full((num_envs, len(appearance.painted), 4), _UNPAINTED)
        self.sights = Sights(buffers.bodies[..., :7], buffers.physics.matrix, colors, lights)
        for solid, body in contents.solids.items():
            self._bind_color(solid.name, body, contents.bindings[solid])

    def prepare(self) -> mujoco.MjModel:
        """Compile and return the model now, so that the first picture need not read its files."""
        return self._model

    def gather(self, envs: Tensor | slice) -> Sights:
        """Return the sights of some envs on the device, with a row for each marker at the end."""
        sights = self.sights.map(lambda each: each[envs])
        rows = [sights.bodies]
        for marker in self.appearance.markers:
            points = marker.field.value[envs, None]
            rows.append(Pose(torch.nn.functional.pad(points, (0, 3 - points.shape[2]))).raw_pose)
        return sights._replace(bodies=torch.cat(rows, dim=1))

    def capture(self, envs: Tensor) -> FramePoses:
        """Copy to the host what pictures show of the envs at the positions `envs`."""
        body = self.appearance.camera.body
        camera_body = None if body is None else body.pose.raw_pose[envs].cpu()
        return FramePoses(self.gather(envs).map(Tensor.cpu), camera_body)

    def draw(self, poses: FramePoses, index: int, size: Size, smooth: bool = True) -> np.ndarray:
        """Draw the env at `index` in `poses`, as uint8 RGB of shape `(height, width, 3)`.

        `size` is the width and height. A `smooth` picture takes four rays for each pixel.
        """
        scale = 2 if smooth else 1
        device = self._context.device
        with self._context.lock, torch.inference_mode(False), CPU:
            tracer = self._tracer((scale * size[0], scale * size[1]))
            sights = poses.sights.map(lambda each: each[index, None].to(device))
            tracer.placement.update(sights)
            body = None if poses.camera_body is None else Pose.from_raw(poses.camera_body[index])
            pose, distance = self._view(tracer, body)
            clear = max((4 if terrain_geoms(self._model) else 1.5) * distance, 1.5)
            channels = torch.tensor([RGB], dtype=torch.int32, device=device)
            tracer.draw(channels, pose.raw_pose[None].to(device), sights, clear)
            picture = Image.fromarray(tracer.pictures[RGB][0].cpu().numpy())
            return np.array(picture.reduce(scale))

    def draw_grid(self, poses: FramePoses, size: Size | None, smooth: bool = True) -> np.ndarray:
        """Draw all the envs in `poses` as one picture, row by row with white lines between.

        `size` is the width and height of each tile. By default the grid is at most two of the
        camera's pictures wide.
        """
        count = len(poses)
        columns = math.ceil(math.sqrt(count))
        shrunk = (max(side // math.ceil(columns / 2), 1) for side in self.appearance.camera.size)
        width, height = size or shrunk
        grid = np.full((math.ceil(count / columns) * height, columns * width, 3), 255, np.uint8)
        for index in range(count):
            tile = grid[index // columns * height :, index % columns * width :]
            tile[:height, :width] = self.draw(poses, index, (width, height), smooth)
        grid[height::height] = grid[:, width::width] = 255
        return grid

    def _bind_color(self, name: str, body: str, views: Views) -> None:
        views.lacking["color"] = f"call builder.enable('color', {name!r}) in the build"
        if body in self.appearance.painted:
            rows = self.sights.colors[:, self.appearance.painted.index(body)]
            rule = Rule(0, "from 0 to 1", 1)
            views["color"] = CheckedView(self._context, f"{name}.color", rows, range(4), rule, ())
            views.computed["color"] = partial(_color_or, self._built_color(body), views["color"])
            self.state[f"color/{name}"] = rows

    def _built_color(self, body: str) -> Callable[[], Tensor]:
        """Make a function that gives the colour of a body's first geom, in each env's variant."""
        roles, physics = self.roles, self.sights.physics
        geoms = self.shown[self._model.geom_bodyid[self.shown] == self._model.body(body).id]
        variants = self.appearance.variants.get(body)
        colors = np.zeros((1 if variants is None else variants.max() + 1, 4))
        for geom in geoms[::-1]:
            colors[roles["variant"][geom]] = roles["rgba"][geom]
        table = physics.new_tensor(colors)
        if variants is None or not len(geoms):
            return lambda: table[0]
        column = int(roles["variant_column"][geoms[0]])
        return lambda: table[physics[:, column].long()]

    def _tracer(self, size: Size) -> "RayTracer":
        """Return a ray tracer for this size. Only the last one is kept."""
        if size not in self._tracers:
            from simstate.engines.mjwarp.raytracer import RayTracer  # loads MuJoCo Warp

            lens = lens_of_fov(self.appearance.camera.fov, size, _NEAR, _FAR)
            self._tracers = {size: RayTracer(self.scenery, lens, 1, True, True)}
        return self._tracers[size]

    @cached_property
    def _model(self) -> mujoco.MjModel:
        try:
            return self._compile_model()
        except ValueError as error:
            raise ValueError(f"the first picture reads the model's files again: {error}") from None

    @cached_property
    def roles(self) -> Mapping[str, np.ndarray]:
        """What each geom of the model for pictures is to the scene, as `Appearance.roles` says."""
        return self.appearance.roles(self._model, self._buffers, self._solids.values())

    @cached_property
    def shown(self) -> np.ndarray:
        """The ids of the geoms that pictures show."""
        return shown_geoms(self._model, self.roles)

    @cached_property
    def scenery(self) -> "Scenery":
        """The geoms that show, in the form that ray tracers take."""
        from simstate.engines.mjwarp.scenery import Scenery  # loads MuJoCo Warp

        markers = (self.roles["row"][self.shown] >= self._buffers.bodies.shape[1]).sum()
        return Scenery(self._model, self.shown, self.roles, int(markers), self._context.device)

    def _view(self, tracer: "RayTracer", body: Pose | None) -> tuple[Pose, float]:
        """Return the camera's pose, and the distance to its target."""
        camera = self.appearance.camera
        eye = camera.position
        target = camera.target
        if eye is None or target is None:
            geoms = tracer.placement.to_host()[0]
            grown = abs(geoms["size"] - self._model.geom_size[self.shown]).sum(axis=1)
            box = self._bounds(geoms["pos"], np.where(geoms["is_shown"], grown, np.nan))
            eye, target = default_view(self._start_box, box, camera.fov)
        pose = looking_at(eye, target)
        if body is not None:
            pose = (body if camera.is_attached else Pose(body.p)) * pose
        return pose, float(np.linalg.norm(eye - target))

    @cached_property
    def _start_box(self) -> np.ndarray:
        """The corners of a box around the new scene, within which the default view stays still."""
        data = mujoco.MjData(self._model)
        mujoco.mj_kinematics(self._model, data)
        low, high = self._bounds(data.geom_xpos[self.shown])
        margin = min((high - low).max(), _MARGIN) or _MARGIN
        return np.stack([low - margin, high + margin])

    def _bounds(self, centres: np.ndarray, grown: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the low and high corner of the bodies and markers, or zeros if none shows.

        The arguments have a row for each geom of the scenery. One may have `grown` by some metres
        since the build, and a hidden one has NaN there.
        """
        radii = self._model.geom_rbound[self.shown] + grown
        counts = (self._model.geom_bodyid[self.shown] > 0) & np.isfinite(radii)
        if not counts.any():
            return np.zeros((2, 3))
        centres = centres[counts].astype(float)
        radii = radii[counts, None]
        return np.stack([(centres - radii).min(axis=0), (centres + radii).max(axis=0)])


def _color_or(built: Callable[[], Tensor], view: View) -> Tensor:
    """Return each env's colour, which is `built` where none was set."""
    colors = view.read()
    return torch.where(colors == _UNPAINTED, built(), colors)

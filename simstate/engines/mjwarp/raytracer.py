"""MuJoCo Warp's ray tracer, which needs no display and no OpenGL. It has data of its own."""

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch

from simstate.compute.streams import warp_scope
from simstate.engines.mjwarp.dispatch import Dispatcher

_GEOM = mujoco.mjtGeom
_PRIMITIVES = ("PLANE", "SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX")


class RayTracer:
    """A renderer of the geoms of `model` through its first camera. `size` is width and height."""

    def __init__(self, model: mujoco.MjModel, size: tuple[int, int], device: torch.device) -> None:
        self._size = size
        self._device = device
        self._dispatcher = Dispatcher(device)
        with warp_scope(device):
            self._model = mjw.put_model(model)
            self._data = mjw.make_data(model, nconmax=1, njmax=1)
            self._context = mjw.create_render_context(
                model,
                cam_res=size,
                render_rgb=True,
                render_depth=True,
                render_seg=True,
                use_shadows=True,
            )
            self._data.light_xpos.assign(model.light_pos[None])
            self._data.light_xdir.assign(model.light_dir[None])
        # The kernel is compiled for these types. With all primitives, most scenes share one.
        types = {getattr(_GEOM, f"mjGEOM_{name}").value for name in _PRIMITIVES}
        self._context.geom_ray_types = tuple(sorted(types.union(self._context.geom_ray_types)))

    def draw(
        self, geoms: np.ndarray, sizes: np.ndarray, eye: np.ndarray, axes: np.ndarray
    ) -> list[np.ndarray]:
        """Return uint8 colours `(height, width, 3)`, depths, and geom ids with -1 for the sky.

        `geoms` and `sizes` have a pose and a size for each geom. `eye` is the camera's position,
        and the columns of `axes` point to the camera's right, up and back.
        """
        model = self._model
        data = self._data
        context = self._context
        with warp_scope(self._device):
            model.geom_size.assign(sizes[None])
            data.geom_xpos.assign(geoms[None, :, :3])
            data.geom_xquat.assign(geoms[None, :, 3:])
            data.cam_xpos.assign(eye[None, None])
            data.cam_xmat.assign(axes[None, None])
            self._dispatcher.run(self._trace, model, data)
            outputs = [
                x.numpy()[0] for x in (context.rgb_data, context.depth_data, context.seg_data)
            ]
        bgra, depths, hits = (x.reshape(*self._size[::-1], -1).copy() for x in outputs)
        return [bgra.view(np.uint8)[..., 2::-1], depths[..., 0], hits[..., 0]]

    def _trace(self, model: mjw.Model, data: mjw.Data) -> None:
        mjw.refit_bvh(model, data, self._context)
        mjw.render(model, data, self._context)

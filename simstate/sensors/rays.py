"""Sensors that cast rays: any pattern of them, such as a lidar's, and the grid of a height scan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.assets.arguments import as_numbers
from simstate.buffers.context import POSES
from simstate.buffers.view import DerivedView
from simstate.compute.options import positive_number
from simstate.engines.materials import colliding_geoms
from simstate.engines.surface import terrain_geoms
from simstate.sensors.base import Draft, Host, SensorKind
from simstate.sensors.site import Site
from simstate.structs.base import Bindings, Struct
from simstate.structs.bodies import Body
from simstate.structs.contents import WORLD, Bodies, Contents

if TYPE_CHECKING:
    from simstate.engines.mjwarp.rays import Targets

_MOST_POINTS = 2**20
_ALMOST = 1 - 1e-5  # of a sensor's reach, which a miss has but for rounding


class Rays(Struct):
    """Rays that start at a body or a site, and turn with it. `SceneBuilder.add_rays` returns one.

    Each read is a copy, and agrees with every write so far.

    Attributes:
        num_rays: The number of rays.
    """

    def __init__(self, name: str, bindings: Bindings, num_rays: int) -> None:
        super().__init__(name, bindings)
        self.num_rays = num_rays

    @property
    def distances(self) -> Tensor:
        """The metres to each ray's first hit, of shape `(num_envs, num_rays)`.

        It is `max_distance` for a miss. A ray that starts inside a geom hits it on the way out,
        and one that starts under a terrain has the distance 0.
        """
        return self._views["lengths"].read()

    @property
    def points(self) -> Tensor:
        """Where each ray ends, of shape `(num_envs, num_rays, 3)`, in metres in the world frame."""
        return self._views["points"].read()


class HeightScan(Struct):
    """The ground under a level grid, which turns with a body's heading.

    `SceneBuilder.add_height_scan` returns one. Each read is a copy, and agrees with every write so
    far.

    Attributes:
        shape: The number of points from back to front, and from right to left. The reads list them
            in that order, so `heights.view(-1, *shape)` is a picture.
        num_points: The number of points in all.
    """

    def __init__(self, name: str, bindings: Bindings, shape: tuple[int, int]) -> None:
        super().__init__(name, bindings)
        self.shape = shape
        self.num_points = shape[0] * shape[1]

    @property
    def heights(self) -> Tensor:
        """The body's height above the ground at each point, `(num_envs, num_points)`, in metres.

        It is negative where the ground is higher, and `max_distance` where there is none so near.
        """
        return self._views["lengths"].read()

    @property
    def points(self) -> Tensor:
        """The points on the ground, `(num_envs, num_points, 3)`, in metres in the world frame."""
        return self._views["points"].read()


@dataclass
class _Caster:
    """What one sensor was told. The compile adds the ids of the bodies that it `sees`."""

    frame: Body | Site
    pattern: np.ndarray
    reach: float
    against: Bodies | None
    headroom: float = 0.0
    sees: list[int] = field(default_factory=list)


class _RayKind(SensorKind):
    """What both kinds share. They keep no state, and cast when they are read."""

    _has_endless_planes = False  # whether a plane ignores its size

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._casters: dict[str, _Caster] = {}
        self._casts: list[tuple[Callable[[Tensor], None], Body | Site]] = []
        self._targets: list[Targets] = []  # keeps their meshes alive
        self._sees_links = False

    def declare(self, draft: Draft) -> None:
        model = draft.model
        for caster in self._casters.values():
            body = caster.frame.body if isinstance(caster.frame, Site) else caster.frame
            names = [name for name, handles in self._contents.handles.items() if body in handles]
            own = np.isin(model.body_weldid, [model.body(name).weldid[0] for name in names])
            caster.sees = [each for each in draft.body_ids(caster.against) if not own[each]]

    def bind(self, host: Host) -> None:
        from simstate.engines.mjwarp.rays import Targets  # loads MuJoCo Warp

        model = host.model
        context = host.context
        self._stepper = context.stepper
        counts = self._counts(model)
        counts[terrain_geoms(model)] = False
        for name, caster in self._casters.items():
            geoms = np.flatnonzero(counts & np.isin(model.geom_bodyid, caster.sees)).tolist()
            self._sees_links |= bool(model.body_parentid[model.geom_bodyid[geoms]].any())
            surface = host.terrain if 0 in caster.sees else None
            targets = Targets(model, geoms, surface, host.buffers, self._has_endless_planes)
            pattern = torch.tensor(caster.pattern, dtype=torch.float32, device=context.device)
            lengths = pattern.new_zeros(host.num_envs, len(pattern))
            points = pattern.new_zeros(host.num_envs, len(pattern), 3)
            cast = self._aim(targets, caster, pattern, lengths, points)
            self._targets.append(targets)
            self._casts.append((cast, caster.frame))
            shape = tuple(points.shape[1:])
            self._contents.bindings[self.handles[name]].update(
                lengths=DerivedView(context, name, lengths, self),
                points=DerivedView(context, name, points.flatten(1), self, row_shape=shape),
            )

    def refresh(self) -> None:
        assert self._stepper is not None
        if self._sees_links:
            self._stepper.make_current(POSES)
        for cast, frame in self._casts:
            cast(frame.pose.raw_pose)

    def hits(self, envs: slice) -> list[Tensor]:
        """Return each sensor's `points` in some envs, with NaN where a ray meets nothing."""
        found = []
        for name, caster in self._casters.items():
            views = self._contents.bindings[self.handles[name]]
            is_hit = views["lengths"].read()[envs] < _ALMOST * caster.reach
            found.append(torch.where(is_hit[..., None], views["points"].read()[envs], torch.nan))
        return found

    def _counts(self, model: mujoco.MjModel) -> np.ndarray:
        """Return a mask of the geoms that this kind of sensor can hit."""
        raise NotImplementedError

    def _aim(self, targets: "Targets", caster: _Caster, pattern: Tensor, *out: Tensor) -> Any:
        """Return the function of poses that fills one sensor's lengths and points."""
        raise NotImplementedError


class RayCasts(_RayKind):
    """A scene's `Rays`."""

    def add(
        self, name: str, frame: Body | Site, directions: Any, max_distance: float, against: Any
    ) -> Rays:
        """Add a sensor, with the arguments of `SceneBuilder.add_rays`."""
        vectors = as_numbers("directions", directions)
        if vectors.ndim != 2 or vectors.shape[1] != 3 or not len(vectors):
            raise ValueError(f"directions must have shape (rays, 3), got {vectors.shape}")
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if len(bad := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
            raise ValueError(
                f"each of directions must be finite and not zero, but number {bad[0]} is "
                f"{vectors[bad[0]].tolist()}"
            )
        reach = positive_number("max_distance", max_distance)
        bodies = None if against is None else self._contents.bodies(against)
        self._casters[name] = _Caster(frame, vectors / lengths, reach, bodies)
        self.handles[name] = Rays(name, self._contents.bindings, len(vectors))
        return self.handles[name]

    def _counts(self, model: mujoco.MjModel) -> np.ndarray:
        """Take every geom that is not wholly transparent, as `mj_ray` does."""
        of_materials = np.append(model.mat_rgba[:, 3], 0)[model.geom_matid]
        return np.where(model.geom_matid < 0, model.geom_rgba[:, 3], of_materials) != 0

    def _aim(self, targets: "Targets", caster: _Caster, pattern: Tensor, *out: Tensor) -> Any:
        return targets.caster(pattern, caster.reach, *out)


class HeightScans(_RayKind):
    """A scene's `HeightScan`s."""

    _has_endless_planes = True

    def add(
        self,
        name: str,
        frame: Body | Site,
        size: Any,
        spacing: float,
        max_distance: float,
        headroom: float,
    ) -> HeightScan:
        """Add a sensor, with the arguments of `SceneBuilder.add_height_scan`."""
        sides = as_numbers("size", size)
        if sides.shape != (2,):
            raise ValueError(f"size must be a length and a width, got {size!r}")
        spacing = positive_number("spacing", spacing)
        gaps = [positive_number("size", side, or_zero=True) / spacing for side in sides]
        along, across = (int(count + 1e-6) + 1 for count in gaps)
        if along * across > _MOST_POINTS:
            raise ValueError(f"a scan of {along:,} x {across:,} points is too large; raise spacing")
        steps = np.indices((along, across)).reshape(2, -1).T - (np.array([along, across]) - 1) / 2
        reach = positive_number("max_distance", max_distance)
        headroom = positive_number("headroom", headroom, or_zero=True)
        self._casters[name] = _Caster(frame, spacing * steps, reach, [WORLD], headroom)
        self.handles[name] = HeightScan(name, self._contents.bindings, (along, across))
        return self.handles[name]

    def _counts(self, model: mujoco.MjModel) -> np.ndarray:
        """Take the geoms that a foot could stand on."""
        return colliding_geoms(model)

    def _aim(self, targets: "Targets", caster: _Caster, pattern: Tensor, *out: Tensor) -> Any:
        return targets.scanner(pattern, caster.headroom, caster.reach, *out)

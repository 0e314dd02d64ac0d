"""The builder's methods that add a sensor."""

from collections.abc import Sequence
from typing import Any

from simstate.assets.arguments import resolve_placement
from simstate.compute.options import (
    ShapeLike,
)
from simstate.scene.building.base import Building
from simstate.sensors.base import Kind
from simstate.sensors.contact import Contact, Contacts
from simstate.sensors.history import Histories, History
from simstate.sensors.rays import HeightScan, HeightScans, RayCasts, Rays
from simstate.sensors.site import Site, Sites
from simstate.structs.bodies import Body


class SensorBuilding(Building):
    """The part of `SceneBuilder` that adds sites, sensors and histories."""

    def add_site(self, name: str, body: Any, *, pose: Any = None) -> Site:
        """Add a frame that is fixed to a body.

        Args:
            name: Its name in the scene.
            body: An actor, a link or an articulation's root, or the name of one.
            pose: Its pose in the body's frame, as a `Pose` in metres.
        """
        return self._sensors_for(name, Sites).add(name, body, resolve_placement(pose))

    def add_contact(self, name: str, bodies: Any, *, against: Any = None) -> Contact:
        """Add a sensor of what presses on a body, or on each item of a list.

        A body is an actor or a link, or its name in the scene. "ground" is all that is fixed to the
        world. An articulation, or a list inside the list, counts as one body.

        Args:
            name: Its name in the scene.
            bodies: A body, or a list of them.
            against: The only body or bodies whose contacts count. By default all do. An
                articulation against itself senses its self-collisions.
        """
        return self._sensors_for(name, Contacts).add(name, bodies, against)

    def add_height_scan(
        self,
        name: str,
        body: Any,
        *,
        size: Sequence[float] = (1.6, 1.0),
        spacing: float = 0.1,
        max_distance: float = 5.0,
        headroom: float = 1.0,
    ) -> HeightScan:
        """Add a level grid of points around a body, which measures the ground's height at each.

        Args:
            name: Its name in the scene.
            body: An actor, a link, an articulation's root or a site, or the name of one.
            size: The grid's length along the body's heading, and its width, in metres.
            spacing: The metres between two points.
            max_distance: The metres below the body down to which it finds ground.
            headroom: The metres above the body up to which a model file's fixed geoms are ground,
                and above which they are a roof. A terrain is ground at any height.
        """
        scans = self._sensors_for(name, HeightScans)
        return scans.add(name, self._find_mount(body), size, spacing, max_distance, headroom)

    def add_rays(
        self,
        name: str,
        body: Any,
        directions: Any,
        *,
        max_distance: float = 10.0,
        against: Any = None,
    ) -> Rays:
        """Add rays that start at a body's origin. They pass through it, and all that is welded on.

        Args:
            name: Its name in the scene.
            body: An actor, a link, an articulation's root or a site, or the name of one.
            directions: A vector of any length for each ray, `(rays, 3)`, in the body's frame.
            max_distance: The metres at which a ray ends.
            against: The only bodies that they hit, as in `add_contact`. By default they hit all.
        """
        casts = self._sensors_for(name, RayCasts)
        return casts.add(name, self._find_mount(body), directions, max_distance, against)

    def add_history(self, name: str, shape: ShapeLike, length: int) -> History:
        """Add a memory of the last few values of anything, which a reset empties.

        Args:
            name: Its name in the scene.
            shape: The shape of one value in one env.
            length: The number of values that it keeps.
        """
        return self._sensors_for(name, Histories).add(name, shape, length)

    def _sensors_for(self, name: str, kind: type[Kind]) -> Kind:
        """Check the name of a new sensor, and return the scene's sensors of its kind."""
        self._check_name(name)
        return self._sensors.of(kind)

    def _find_mount(self, item: Any) -> Body | Site:
        if (frame := self._find_frame(item)) is None:
            raise ValueError(f"a sensor goes on a body or a site, got {item!r}; use add_site")
        return frame

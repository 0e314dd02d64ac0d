"""What all the parts of a builder share."""

from typing import Any

from simstate.scene.blueprint import Blueprint
from simstate.sensors.site import Site, Sites
from simstate.structs.bodies import Body


class Building:
    """A scene that is being described, until it is built."""

    def __init__(self) -> None:
        self.blueprint = Blueprint()  # for the rest of simstate, and not for users
        self._contents = self.blueprint.contents
        self._sensors = self.blueprint.sensors
        self._built = False

    def _find_frame(self, item: Any) -> Body | Site | None:
        """Return the site or body that a user means, or `None` for the world."""
        for name, site in self._sensors.of(Sites).handles.items():
            if item is site or (isinstance(item, str) and item == name):
                return site
        return None if item is None else self._contents.find(item)

    def _check_open(self) -> None:
        if self._built:
            raise RuntimeError("this builder has built its scene; make a new SceneBuilder")

    def _check_name(self, name: str) -> None:
        self._check_open()
        if not isinstance(name, str):
            raise TypeError(f"the first argument is a name, a str; got {name!r}")
        if not name or "/" in name or not name.isprintable():
            raise ValueError(f"a name must be printable, not empty, and have no '/', got {name!r}")
        lights = self.blueprint.appearance.lights.handles
        if name in self._contents or name in self._sensors or name in lights:
            raise ValueError(f"the name {name!r} is already used in this scene; choose another")

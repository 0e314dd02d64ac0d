"""Keeps what `SceneBuilder.enable` was told, and finds it in the model at the build."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import mujoco

from simstate.compute.options import one_of
from simstate.engines.primitives import NO_SIZE
from simstate.engines.quantities import QUANTITIES
from simstate.engines.quantity import Quantity
from simstate.sensors.base import Sensors
from simstate.sensors.mjcf import MjcfSensors, Sensor
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.structs.contents import WORLD, Bodies, Contents, as_list, body_names

Links = Mapping[str, Sequence[str]]  # the names of each articulation's links


class Enabled:
    """The per-env quantities that may be set, and on what.

    It holds names, since a model's ids are not known before the build. A colour is no quantity of
    the engine's, so the names of the bodies that have one go into the list `painted`.

    Attributes:
        may_be_sized: The actors that are a single primitive.
    """

    def __init__(self, contents: Contents, sensors: Sensors, painted: list[str]) -> None:
        self._painted = painted
        self._contents = contents
        self._sensors = sensors
        self.may_be_sized: set[Actor] = set()
        self._targets: dict[str, Bodies] = defaultdict(list)

    def add(self, what: str | Sequence[str], on: Any) -> None:
        """Take the arguments of `SceneBuilder.enable`. After an error, none of them is kept."""
        words = dict.fromkeys(each.keyword for each in QUANTITIES.values())
        known = [*(word for word in words if word != "variant"), "color", "sensor"]
        keywords = [one_of("what", keyword, known) for keyword in as_list(what)]
        if "sensor" in keywords:
            self._check_sensors(_items("sensor", on))
        painted = self._find_painted(_items("color", on)) if "color" in keywords else []
        chosen = (each for each in QUANTITIES.values() if each.keyword in keywords)
        for name, targets in {each.name: self._find(each, on) for each in chosen}.items():
            self.add_found(name, targets)
        self._painted += [body for body in painted if body not in self._painted]

    def add_found(self, name: str, targets: Bodies) -> None:
        """Enable the quantity `name`, and those that it brings, on what is known to have it."""
        for each in (name, *QUANTITIES[name].brings):
            self._targets[each] += targets

    def prepare(self, spec: mujoco.MjSpec, model: mujoco.MjModel, links: Links) -> None:
        """Change `spec` so that the quantities take effect. `model` is `spec` compiled."""
        for name, targets in self._targets.items():
            if (prepare := QUANTITIES[name].prepare) is not None:
                prepare(spec, model, body_names(targets, links))

    def ids(self, model: mujoco.MjModel, links: Links) -> dict[str, list[int]]:
        """Return, for each quantity, the ids of the bodies, joints, dofs or actuators with it."""
        found = {}
        for name, targets in self._targets.items():
            quantity = QUANTITIES[name]
            owners = body_names(targets, links)
            if quantity.per == "scene":
                ids = [0]
            elif quantity.per == "body":
                ids = sorted({model.body(owner).id for owner in owners})
            else:
                robots = [self._contents.articulations[owner] for owner in owners]
                ids = [i for robot in robots for i in ids_of(quantity.per, model, robot)]
            found[name] = [i for i in ids if quantity.applies_to(model, i)]
        return {name: ids for name, ids in found.items() if ids}

    def _check_sensors(self, items: list[Any]) -> None:
        own = self._sensors.of(MjcfSensors).handles
        for item in items:
            if not isinstance(item, Sensor) or own.get(item.name) is not item:
                raise TypeError(f"enable('sensor') takes one of this scene's sensors, got {item!r}")

    def _find_painted(self, items: list[Any]) -> list[str]:
        if WORLD in (bodies := body_names(self._contents.bodies(items))):
            raise ValueError(
                "the ground has no color to set; cover it with a kinematic box with collide=False"
            )
        return bodies

    def _find(self, quantity: Quantity, on: Any) -> Bodies:
        if quantity.per == "scene":
            return []
        items = _items(quantity.keyword, on)
        return [each for item in items for each in self._find_one(quantity, item)]

    def _find_one(self, quantity: Quantity, item: Any) -> Bodies:
        """Return an item's bodies, or else the name of the articulation that it must be."""
        keyword = quantity.keyword
        handle = self._contents.find(item)
        if quantity.per != "body":
            if not isinstance(handle, Articulation):
                raise TypeError(f"enable({keyword!r}) takes an articulation, got {item!r}")
            return [handle.name]
        if quantity.name == "size" and handle not in self.may_be_sized:
            raise ValueError(f"{item!r} has no size: {NO_SIZE}")
        if quantity.is_applied and isinstance(handle, Actor) and handle.kinematic:
            raise ValueError(f"no force can move {handle!r}, which is kinematic")
        if quantity.is_applied and isinstance(handle, Articulation):
            if handle.fixed_base:
                raise ValueError(
                    f"no force can move {handle!r}, which is fixed; enable one of its links"
                )
            handle = handle.root_link
        if (bodies := self._contents.bodies(item if handle is None else handle)) == [WORLD]:
            raise ValueError(f"the ground has no {keyword} to set; enable it on what touches it")
        return bodies


def ids_of(per: str, model: mujoco.MjModel, articulation: Articulation) -> list[int]:
    """Return the model's ids of an articulation's actuators or joints, or of its `qvel`."""
    prefix = f"{articulation.name}/"
    if per == "actuator":
        return [model.actuator(prefix + name).id for name in articulation.actuator_names]
    joints = [model.joint(prefix + name) for name in articulation.joint_names]
    if per == "joint":
        return [joint.id for joint in joints]
    return [int(joint.dofadr[0]) + i for joint in joints for i in range(len(joint.armature))]


def _items(keyword: str, on: Any) -> list[Any]:
    if on is None:
        raise TypeError(f"enable({keyword!r}) needs a second argument: what to enable it on")
    return as_list(on)

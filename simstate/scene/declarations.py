"""What a builder is told of forces, per-env physics and contacts, which a build must prepare."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from simstate.compute.options import one_of
from simstate.engines.physics import (
    LEAST_FRICTION,
    SERVOS_WITH,
    body_frictions,
    colliding_geoms,
    servo_kind,
)
from simstate.engines.sensing import Watch
from simstate.scene.contents import WORLD, Bodies, Contents, joint_dofs
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor, Root
from simstate.structs.sensors import Sensor

_OF_BODIES = ("force", "mass", "center_of_mass", "friction")
_OF_ARTICULATIONS = ("damping", "armature", "gains")
_KINDS = (*_OF_BODIES, *_OF_ARTICULATIONS, "gravity", "sensor")


class Declarations:
    """It holds names, since a model's ids are not known before the build.

    `links` has the names of each articulation's links, under its own.
    """

    def __init__(self, contents: Contents) -> None:
        self.links: dict[str, list[str]] = {}
        self._contents = contents
        self._enabled: dict[str, Bodies] = defaultdict(list)
        self._watches: list[tuple[Bodies, Bodies | None]] = []

    def enable(self, what: str | Sequence[str], on: Any) -> None:
        kinds = [one_of("what", kind, _KINDS) for kind in _as_list(what)]
        found = [(kind, self._targets(kind, on)) for kind in kinds]  # nothing is kept on an error
        for kind, targets in found:
            self._enabled[kind] += targets

    def watch(self, bodies: Any, against: Any) -> tuple[int, ...]:
        """Returns the shape of one env's reading."""
        groups = [self._contents.bodies(item) for item in _as_list(bodies)]
        others = None if against is None else self._contents.bodies(against)
        opposed = None if others is None else set(self._names(others))
        if not groups or not all(map(self._names, groups)) or opposed == set():
            raise ValueError("a contact needs bodies on both sides, but got an empty list")
        for own in map(self._names, groups):
            if opposed is not None and opposed <= set(own):
                raise ValueError(f"against= names only {own[0]!r} itself; name another body")
        self._watches += [(own, others) for own in groups]
        return (len(groups),) if isinstance(bodies, list | tuple) else ()

    def prepare(self, spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
        """Makes the enabled quantities take effect. `model` is `spec` compiled."""
        for name in self._names(self._enabled.get("center_of_mass", [])):
            spec.body(name).simple = False  # or MuJoCo stores only its mass matrix's diagonal
        _prepare_friction(spec, model, self._names(self._enabled.get("friction", [])))

    def physics(self, model: mujoco.MjModel) -> dict[str, list[int]]:
        """For each quantity, the ids of its bodies, dofs or actuators."""
        found: dict[str, list[int]] = {}
        for kind, targets in self._enabled.items():
            names = self._names(targets)
            if kind in _OF_BODIES:
                found[kind] = sorted({model.body(name).id for name in names})
            elif kind in _OF_ARTICULATIONS:
                for name in names:
                    _add_joint_ids(found, kind, model, self._contents.articulations[name])
            elif kind == "gravity":
                found[kind] = [0]
        if "force" in found:
            found["torque"] = found["force"]
        return {quantity: ids for quantity, ids in found.items() if ids}

    def watches(self, model: mujoco.MjModel, anchors: Sequence[str]) -> list[Watch]:
        """`anchors` names the top-level bodies that are fixed to the world."""
        roots = [model.body(name).id for name in anchors]
        solid = np.unique(model.geom_bodyid[colliding_geoms(model)])
        ground = solid[np.isin(model.body_weldid[solid], roots)].tolist()

        def ids(bodies: Bodies | None) -> Any:
            if bodies is None:
                return range(model.nbody)
            named = [model.body(name).id for name in self._names(bodies)]
            return list(dict.fromkeys(named + ground)) if WORLD in bodies else named

        return [
            Watch(tuple(ids(own)), tuple(np.setdiff1d(ids(others), ids(own)).tolist()))
            for own, others in self._watches
        ]

    def _names(self, bodies: Bodies) -> list[str]:
        groups = ([each] if isinstance(each, str) else self.links[each.name] for each in bodies)
        return list(dict.fromkeys(name for group in groups for name in group))

    def _targets(self, kind: str, on: Any) -> Bodies:
        if kind == "gravity":
            return []
        if on is None:
            raise TypeError(f"enable({kind!r}) needs a second argument: what to enable it on")
        return [each for item in _as_list(on) for each in self._targets_of_item(kind, item)]

    def _targets_of_item(self, kind: str, item: Any) -> Bodies:
        contents = self._contents
        if kind == "sensor":
            if not isinstance(item, Sensor) or item not in contents.sensors:
                raise TypeError(f"enable('sensor') takes one of this scene's sensors, got {item!r}")
            return [item.name]
        handle = contents.find(item)
        if kind in _OF_ARTICULATIONS:
            if not isinstance(handle, Articulation):
                raise TypeError(f"enable({kind!r}) takes an articulation, got {item!r}")
            return [handle.name]
        if kind == "force" and isinstance(handle, Root) and handle._kinematic:
            what = "kinematic" if isinstance(handle, Actor) else "fixed; enable one of its links"
            raise ValueError(f"no force can move {handle!r}, which is {what}")
        if kind == "force" and isinstance(handle, Articulation):
            handle = handle.root_link
        if (bodies := contents.bodies(item if handle is None else handle)) == [WORLD]:
            raise ValueError(f"the ground has no {kind} to set; enable it on what touches it")
        return bodies


def _prepare_friction(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: list[str]) -> None:
    """Gives each body one friction, which applies in all its contacts."""
    # Between equal priorities the larger friction wins, so a low one would do nothing.
    priority = int(model.geom_priority.max(initial=0)) + 1
    colliding = colliding_geoms(model)
    frictions = body_frictions(model).clip(min=LEAST_FRICTION)
    enabled = np.zeros(model.nbody)
    for body in map(spec.body, bodies):
        enabled[body.id] = frictions[body.id]
        for geom in (geom for geom in body.geoms if colliding[geom.id]):
            geom.priority = priority
            geom.condim = max(geom.condim, 3)
            geom.friction[0] = frictions[body.id]
    for pair in spec.pairs:
        geoms = [model.pair_geom1[pair.id], model.pair_geom2[pair.id]]
        if friction := enabled[model.geom_bodyid[geoms]].max():
            pair.friction[:2] = friction
            pair.condim = max(pair.condim, 3)


def _add_joint_ids(
    found: dict[str, list[int]], kind: str, model: mujoco.MjModel, articulation: Articulation
) -> None:
    if kind != "gains":
        found.setdefault(kind, []).extend(joint_dofs(model, articulation))
        return
    for name in articulation.actuator_names:
        actuator = model.actuator(f"{articulation.name}/{name}").id
        for gain, servos in SERVOS_WITH.items():
            if servo_kind(model, actuator) in servos:
                found.setdefault(gain, []).append(actuator)


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]

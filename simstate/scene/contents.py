"""The handles of a scene, and the bodies of its model that they stand for."""

from collections.abc import Sequence
from typing import Any

import mujoco

from simstate.assets.shapes import Placement
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor, Body, Link
from simstate.structs.fields import Field, Parameter
from simstate.structs.frames import Frame
from simstate.structs.names import unknown_name
from simstate.structs.sensors import Contact, Sensor, Site

WORLD = "world"  # the model's name for the body of the ground
Bodies = list[str | Articulation]  # names in the model; an articulation stands for its links


class Contents:
    """Everything is in the order of adding, which is also the model's."""

    def __init__(self) -> None:
        self.actors: dict[str, Actor] = {}
        self.articulations: dict[str, Articulation] = {}
        self.fields: dict[str, Field] = {}
        self.parameters: dict[str, Parameter] = {}
        self.contacts: dict[str, Contact] = {}
        self.sites: dict[str, Site] = {}
        self.site_offsets: dict[str, Placement] = {}  # of those that are not in the model
        self.sensors: list[Sensor] = []
        # For each body of the model, the handles on its row. The first of them owns the row.
        self.handles: dict[str, list[Body]] = {}
        self.solids: dict[Actor | Link, str] = {}  # the name of each one's body in the model
        self._named: dict[str, Actor | Link | Articulation | None] = {"ground": None}

    def __contains__(self, name: str) -> bool:
        kinds = (self.actors, self.articulations, self.fields, self.parameters)
        return any(name in kind for kind in (*kinds, self.contacts, self.sites))

    def add_actor(self, actor: Actor, body_name: str) -> None:
        self.actors[actor.name] = self._named[actor.name] = actor
        self.handles[body_name] = [actor]
        self.solids[actor] = body_name

    def add_articulation(self, articulation: Articulation, roots: Sequence[str]) -> None:
        self.articulations[articulation.name] = self._named[articulation.name] = articulation
        for root in roots:
            self.handles[f"{articulation.name}/{root}"] = [articulation]
        for link in articulation.links_map.values():
            self.handles.setdefault(link.name, []).append(link)
            self._named[link.name] = link
            self.solids[link] = link.name
        for actor in articulation.actors_map.values():
            self.add_actor(actor, actor.name)
        self.sites |= {site.name: site for site in articulation.sites_map.values()}
        self.sensors += articulation.sensors_map.values()

    def find(self, item: Any) -> Actor | Link | Articulation | None:
        """A body's or articulation's handle, from itself or its name. "ground" has none."""
        if isinstance(item, str):
            if item not in self._named:
                raise ValueError(unknown_name("the scene", "body name", item, self._named))
            return self._named[item]
        if not isinstance(item, Actor | Link | Articulation):
            raise TypeError(f"expected an actor, link or articulation, or its name, got {item!r}")
        if self._named.get(item.name) is not item:
            raise ValueError(f"{item!r} was not added to this builder")
        return item

    def find_frame(self, item: Any) -> Frame | None:
        """As `find`, but it also takes a site, or `None` for the world."""
        for name, site in self.sites.items():
            if item is site or (isinstance(item, str) and item == name):
                return site
        return None if item is None else self.find(item)

    def bodies(self, item: Any) -> Bodies:
        """A list stands for all that it holds."""
        if isinstance(item, list | tuple):
            return [body for each in item for body in self.bodies(each)]
        handle = self.find(item)
        if isinstance(handle, Articulation):
            return [handle]
        return [WORLD if handle is None else self.solids[handle]]


def joint_dofs(model: mujoco.MjModel, articulation: Articulation) -> list[int]:
    """The model's degrees of freedom behind `qvel`."""
    joints = [model.joint(f"{articulation.name}/{name}") for name in articulation.joint_names]
    return [int(joint.dofadr[0]) + i for joint in joints for i in range(len(joint.armature))]

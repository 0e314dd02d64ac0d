"""The bodies, fields and parameters of a scene, and the bodies of its model behind them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from simstate.structs.articulation import Articulation
from simstate.structs.base import Bindings
from simstate.structs.bodies import Actor, Body, Link
from simstate.structs.fields import Field, Parameter
from simstate.structs.layout import ArticulationLayout
from simstate.structs.names import unknown_name

WORLD = "world"  # the model's name for the body of the ground
Bodies = list[str | Articulation]  # names in the model; an articulation stands for its links


class Contents:
    """A scene's handles other than its sensors, in the order of adding, which is also the model's.

    Attributes:
        control_fields: The names of the fields that belong to the controls, such as a controller's
            last target. A restore of the motion takes those too.
        bindings: The views of every handle, sensors included, which the build fills in.
        layouts: The parts of each articulation, under its name.
        defaults: The first value of each field and parameter, on the CPU.
        handles: For each body of the model, the handles on its row. The first owns the row.
        solids: The name in the model of each actor's and link's body.
    """

    def __init__(self) -> None:
        self.actors: dict[str, Actor] = {}
        self.articulations: dict[str, Articulation] = {}
        self.fields: dict[str, Field] = {}
        self.control_fields: set[str] = set()
        self.parameters: dict[str, Parameter] = {}
        self.bindings = Bindings()
        self.layouts: dict[str, ArticulationLayout] = {}
        self.defaults: dict[str, Tensor] = {}
        self.handles: dict[str, list[Body]] = {}
        self.solids: dict[Actor | Link, str] = {}
        self._named: dict[str, Actor | Link | Articulation | None] = {"ground": None}

    def __contains__(self, name: str) -> bool:
        kinds = (self.actors, self.articulations, self.fields, self.parameters)
        return any(name in kind for kind in kinds)

    @property
    def free_roots(self) -> list[Articulation | Actor]:
        """The floating articulations and the free actors, whose roots physics moves."""
        floating = (each for each in self.articulations.values() if not each.fixed_base)
        return [*floating, *(each for each in self.actors.values() if not each.kinematic)]

    def add_actor(self, actor: Actor, body_name: str) -> None:
        """Add an actor that stands for the model's body `body_name`."""
        self.actors[actor.name] = self._named[actor.name] = actor
        self.handles[body_name] = [actor]
        self.solids[actor] = body_name

    def add_articulation(
        self, name: str, layout: ArticulationLayout, roots: Sequence[str]
    ) -> Articulation:
        """Add an articulation with its links and actors. `roots` are the bodies on its own row."""
        articulation = Articulation(name, self.bindings, layout)
        self.articulations[name] = self._named[name] = articulation
        self.layouts[name] = layout
        for root in roots:
            self.handles[f"{name}/{root}"] = [articulation]
        for link in layout.links.values():
            self.handles.setdefault(link.name, []).append(link)
            self._named[link.name] = link
            self.solids[link] = link.name
        for actor in layout.actors.values():
            self.add_actor(actor, actor.name)
        return articulation

    def add_field(self, name: str, default: Tensor, persistent: bool) -> Field:
        """Add a field of which each env starts with `default`."""
        self.defaults[name] = default
        self.fields[name] = Field(name, self.bindings, default, persistent)
        return self.fields[name]

    def add_parameter(self, name: str, default: Tensor) -> Parameter:
        """Add a parameter that starts as `default`."""
        self.defaults[name] = default
        self.parameters[name] = Parameter(name, self.bindings, default)
        return self.parameters[name]

    def find(self, item: Any) -> Actor | Link | Articulation | None:
        """Return the handle that a user means by a handle or a name. "ground" has none."""
        if isinstance(item, str):
            if item not in self._named:
                raise ValueError(unknown_name("the scene", "body name", item, self._named))
            return self._named[item]
        if not isinstance(item, Actor | Link | Articulation):
            raise TypeError(f"expected an actor, link or articulation, or its name, got {item!r}")
        if self._named.get(item.name) is not item:
            raise ValueError(f"{item!r} was not added to this builder")
        return item

    def bodies(self, item: Any) -> Bodies:
        """Return the bodies that a user means by a handle, a name, or a list of those."""
        if isinstance(item, list | tuple):
            return [body for each in item for body in self.bodies(each)]
        handle = self.find(item)
        if isinstance(handle, Articulation):
            return [handle]
        return [WORLD if handle is None else self.solids[handle]]


def body_names(bodies: Bodies, links: Mapping[str, Sequence[str]] | None = None) -> list[str]:
    """List the bodies' names in the model, each once.

    `links` has other names for each articulation's links, as an older release read its file.
    """

    def names(body: str | Articulation) -> Sequence[str]:
        if isinstance(body, str):
            return [body]
        return [x.name for x in body.links_map.values()] if links is None else links[body.name]

    return list(dict.fromkeys(name for body in bodies for name in names(body)))


def as_list(items: Any) -> list[Any]:
    """Return a list or a tuple as a list, and anything else as a list of one."""
    return list(items) if isinstance(items, list | tuple) else [items]

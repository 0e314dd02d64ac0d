"""Sites, which are frames fixed to bodies. They keep no state: each read computes its answer."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simstate.assets.arguments import Placement
from simstate.buffers.view import View
from simstate.sensors.base import Host, SensorKind
from simstate.structs.articulation import Articulation
from simstate.structs.base import Bindings, Views
from simstate.structs.bodies import Body, Link
from simstate.structs.contents import Contents
from simstate.structs.frames import PARTS, Frame, offset_state


class Site(Frame):
    """A frame fixed to a body, such as a tool tip or an IMU. It can be read and not set.

    `SceneBuilder.add_site` returns one, and `Articulation.sites_map` has those of a model file.

    Attributes:
        body: The body that it is fixed to, or `None` for the world.
    """

    def __init__(self, name: str, bindings: Bindings, body: Body | None) -> None:
        super().__init__(name, bindings)
        self.body = body

    @property
    def jacobian(self) -> Tensor:
        """The Jacobian that takes its articulation's velocities to the site's, `(num_envs, 6, n)`.

        Its rows and columns are as in `Link.jacobian`, in world axes.
        """
        if not isinstance(self.body, Link):
            raise TypeError(f"{self!r} is not on a link, so it has no Jacobian")
        with self._views.context.lock:
            return self._views.compute("jacobian_at", self.pose.p)

    def _read(self, part: str) -> Tensor:
        return self._views.compute("state", part)


class Sites(SensorKind):
    """A scene's sites, both those of its model files and those that the builder added."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._mounts: dict[str, tuple[Body | None, Placement | None]] = {}

    def add(self, name: str, body: Any, offset: Placement) -> Site:
        """Add a site, with the arguments of `SceneBuilder.add_site`."""
        handle = self._contents.find(body)
        if isinstance(handle, Articulation):  # a link has a Jacobian, and a file's origin none
            handle = self._contents.layouts[handle.name].root_link or handle
        return self.mount(name, handle, offset)

    def mount(self, name: str, body: Body | None, offset: Placement | None = None) -> Site:
        """Add a site on a body, or on the world. Without an `offset` it is the model's own."""
        self._mounts[name] = (body, offset)
        self.handles[name] = Site(name, self._contents.bindings, body)
        return self.handles[name]

    def offset_of(self, site: Site) -> Placement | None:
        """Return a site's pose on its body, unless it is a model file's."""
        return self._mounts[site.name][1]

    def bind(self, host: Host) -> None:
        bindings = self._contents.bindings
        for name, (body, placement) in self._mounts.items():
            pose = np.concatenate(
                placement or (host.model.site(name).pos, host.model.site(name).quat)
            )
            offset = torch.tensor(pose, dtype=torch.float32, device=host.context.device)
            at_rest = torch.cat([offset, offset.new_zeros(6)]).expand(host.num_envs, -1)
            views = bindings[self.handles[name]]
            views["at_rest"] = View(host.context, name, at_rest)
            if body is None:
                views.computed["state"] = partial(_on_the_world, views["at_rest"])
            else:
                views.computed |= bindings[body].computed
                views.computed["state"] = partial(_on_a_body, bindings[body], offset)


def _on_the_world(at_rest: View, part: str) -> Tensor:
    return at_rest.read()[:, PARTS[part]].contiguous()


def _on_a_body(body: Views, offset: Tensor, part: str) -> Tensor:
    body[part].refresh()  # a pose needs none of the velocities
    return offset_state(body["state"].matrix, offset, PARTS[part])

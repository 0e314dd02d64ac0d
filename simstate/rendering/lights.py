"""The lights of a scene's pictures, which each env can turn, move and colour."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.checked import CheckedView, Rule
from simstate.buffers.context import WriteContext
from simstate.engines.optics import (
    AMBIENT,
    DIRECTIONAL,
    HEADLIGHT,
    LIGHT_COLOR,
    LIGHT_VECTOR,
    POINT,
    built_as,
)
from simstate.rendering.viewpoint import resolve_vector
from simstate.structs.base import Bindings, Struct

_SUN = [DIRECTIONAL, -0.2, 0.4, -1, 0.55, 0.55, 0.55]
_FILL = [[AMBIENT, 0, 0, 0, 0.33, 0.33, 0.33], [HEADLIGHT, 0, 0, 0, 0.27, 0.27, 0.27]]
_VECTORS = {DIRECTIONAL: "direction", POINT: "position"}


class Light(Struct):
    """A light in all of a scene's pictures. `SceneBuilder.add_light` returns one.

    Every read is a copy. Every setter writes the envs in the bool `mask`, or those at the positions
    `env_ids`, or else all. A reset puts back what the builder was given.
    """

    @property
    def color(self) -> Tensor:
        """Its red, green and blue, `(num_envs, 3)`. With 1, a white surface facing it is white."""
        return self._views["color"].read()

    @property
    def direction(self) -> Tensor:
        """The way that a directional light shines, of shape `(num_envs, 3)`, in world axes."""
        return self._views["direction"].read()

    @property
    def position(self) -> Tensor:
        """Where a point light is, of shape `(num_envs, 3)`, in metres in the world frame."""
        return self._views["position"].read()

    def set_color(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set its colour, and with that its brightness, in the selected envs.

        Args:
            value: Red, green and blue from 0 upwards, of shape `(3,)` or `(num_envs, 3)`.
        """
        self._views["color"].write(value, mask, env_ids)

    def set_direction(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Turn a directional light in the selected envs.

        Args:
            value: Vectors of any length in world axes, of shape `(3,)` or `(num_envs, 3)`. A zero
                one gives no light.
        """
        self._views["direction"].write(value, mask, env_ids)

    def set_position(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Move a point light in the selected envs.

        Args:
            value: Metres in the world frame, of shape `(3,)` or `(num_envs, 3)`.
        """
        self._views["position"].write(value, mask, env_ids)


class Lights:
    """The lights that a builder was given, and the default ones that they leave in place.

    Attributes:
        handles: The lights that were added, by name.
    """

    def __init__(self, bindings: Bindings) -> None:
        self.handles: dict[str, Light] = {}
        self._bindings = bindings
        self._rows: list[list[float]] = []

    def add(self, name: str, direction: Any, position: Any, color: Sequence[float]) -> Light:
        """Add a light, with the arguments of `SceneBuilder.add_light`."""
        rgb = resolve_vector("a light's color", color)
        if (rgb < 0).any():
            raise ValueError(f"a light's color must not be negative, got {color!r}")
        if direction is not None and position is not None:
            raise ValueError("give a light a direction or a position, not both")
        if direction is not None:
            row = [DIRECTIONAL, *resolve_vector("a light's direction", direction)]
            if not any(row[LIGHT_VECTOR:]):
                raise ValueError("a light's direction must not be zero")
        elif position is not None:
            row = [POINT, *resolve_vector("a light's position", position)]
        else:
            row = [AMBIENT, 0, 0, 0]
        self._rows.append([*row, *rgb])
        self.handles[name] = Light(name, self._bindings)
        return self.handles[name]

    def bind(self, context: WriteContext, num_envs: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Give each handle its views, and return `Sights.lights` and the parts that can change."""
        kinds = {row[0] for row in self._rows}
        rows = [*self._rows, *_FILL * (AMBIENT not in kinds), *[_SUN] * (kinds <= {AMBIENT})]
        lights = torch.tensor(rows, dtype=torch.float32, device=context.device)
        lights = lights.repeat(num_envs, 1, 1) if self._rows else lights.expand(num_envs, -1, -1)
        parts = {}
        for i, (name, light) in enumerate(self.handles.items()):
            views = self._bindings[light]
            rules = {"color": (LIGHT_COLOR, Rule(0, "finite and not negative"))}
            if (vector := _VECTORS.get(int(rows[i][0]))) is not None:
                rules[vector] = (LIGHT_VECTOR, Rule())
            for key, (start, rule) in rules.items():
                columns = range(start, start + 3)
                views[key] = CheckedView(context, f"{name}.{key}", lights[:, i], columns, rule, ())
            views.lacking |= {x: f"add_light was not given its {x}=" for x in _VECTORS.values()}
            parts[built_as(f"light/{name}", rows[i])] = lights[:, i, LIGHT_VECTOR:]
        return lights, parts

"""The force on a body, and what it is made of. Each setter needs its `SceneBuilder.enable`."""

from typing import Any

import torch
from torch import Tensor

from simstate.structs.base import Struct


class Pushable(Struct):
    @property
    def force(self) -> Tensor:
        """`(num_envs, 3)`: as last written."""
        return self._views["force"].read()

    @property
    def torque(self) -> Tensor:
        return self._views["torque"].read()

    def set_force(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """In N and world axes, at the centre of mass. It acts until the next write or reset."""
        self._views["force"].write(value, mask, env_ids)

    def set_torque(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """In N m and world axes. It acts until the next write or reset."""
        self._views["torque"].write(value, mask, env_ids)


class Solid(Pushable):
    @property
    def mass(self) -> Tensor:
        """`(num_envs,)`, kg."""
        return self._views["mass"].read()

    @property
    def inertia(self) -> Tensor:
        """`(num_envs, 3, 3)`, kg m², about the centre of mass and in the body's axes."""
        return torch.mul(self._views["inertia"].read(), self.mass[:, None, None])  # stored per kg

    @property
    def center_of_mass(self) -> Tensor:
        """`(num_envs, 3)`, m, in the body's frame."""
        return self._views["center_of_mass"].read()

    @property
    def friction(self) -> Tensor:
        """`(num_envs,)`: the sliding coefficient. Where its geoms differ, the largest."""
        return self._views["friction"].read()

    def set_mass(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """The inertia changes in proportion."""
        self._views["mass"].write(value, mask, env_ids)

    def set_center_of_mass(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        self._views["center_of_mass"].write(value, mask, env_ids)

    def set_friction(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """For all of the body's geoms. Below 0.01 contacts are unstable, so less acts as that."""
        self._views["friction"].write(value, mask, env_ids)

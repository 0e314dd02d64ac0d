"""What every controller is, and several of them as one."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from simstate.compute.tensors import as_tensor
from simstate.control.drive import Drive


class Controller:
    """Turns actions into the targets of some servos.

    Attributes:
        action_space: The `Box` of one env's action. An action is clamped to it.
    """

    def __init__(self, bounds: np.ndarray, drives: Sequence[Drive]) -> None:
        self.action_space = gym.spaces.Box(*bounds.astype(np.float32))
        self.drives = tuple(drives)  # for the rest of simstate, and not for users

    def apply(self, action: Any) -> None:
        """Set the servos' targets, which hold until the next call or reset.

        Args:
            action: An action for each env, of shape `(num_envs, *action_space.shape)`.
        """
        space = self.action_space
        context = self.drives[0].context
        action = as_tensor(action, context.device, torch.float32, what="action")
        shape = (*context.batch_sizes, *space.shape)
        if action.shape != shape:
            raise ValueError(
                f"{type(self).__name__} takes actions of shape {shape}, got {tuple(action.shape)}"
            )
        low, high = (as_tensor(x, context.device, torch.float32) for x in (space.low, space.high))
        self.command(action.clamp(low, high))

    def command(self, action: Tensor) -> None:
        """Do as `apply`, with a tensor that is known to lie in `action_space`."""
        raise NotImplementedError


class Combined(Controller):
    """Several controllers, whose actions lie side by side in that order.

    Attributes:
        controllers: As given.
    """

    def __init__(self, *controllers: Controller) -> None:
        if not controllers or not all(isinstance(each, Controller) for each in controllers):
            raise TypeError(f"Combined takes controllers as its arguments, got {controllers!r}")
        drives = [drive for each in controllers for drive in each.drives]
        servos = [(drive.robot, name) for drive in drives for name in drive.actuators]
        for robot, name in servos:
            if servos.count((robot, name)) > 1:
                raise ValueError(
                    f"two controllers drive the servo {name!r} of {robot!r}; give each its joints="
                )
        spaces = [each.action_space for each in controllers]
        super().__init__(np.hstack([[space.low, space.high] for space in spaces]), drives)
        self.controllers = controllers

    def command(self, action: Tensor) -> None:
        widths = [each.action_space.shape[0] for each in self.controllers]
        for controller, part in zip(self.controllers, action.split(widths, dim=1), strict=True):
            controller.command(part)

"""Random pushes, which teach a legged robot to keep its balance."""

from typing import Any

import numpy as np
from torch import Tensor

from simstate.assets.arguments import as_numbers
from simstate.scene.builder import SceneBuilder
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.vector.task import Task


class RandomPushes:
    """Pushes a body at random times, each env at its own, by changing its velocity at once.

    Make it in a task's `build`, and call `apply` in `act`. Its clock is a field, and its draws are
    the task's, so resets, snapshots and replays cover it.

    Args:
        builder: The task's builder.
        body: A free actor or a floating articulation.
        interval: The least and most seconds before an episode's first push, and between two.
        linear: The largest change in velocity along each world axis, in m/s. It is three numbers,
            or one for x and y.
        angular: The largest change in angular velocity about each world axis, in rad/s. It is three
            numbers, or one for all.
        name: The name of its field and of its draws. By default it follows from the body's.
    """

    def __init__(
        self,
        builder: SceneBuilder,
        body: Actor | Articulation,
        *,
        interval: tuple[float, float] = (2.0, 6.0),
        linear: Any = 0.5,
        angular: Any = 0.0,
        name: str | None = None,
    ) -> None:
        if not any(body is each for each in builder.blueprint.contents.free_roots):
            raise ValueError(f"only a free actor or a floating robot takes pushes, got {body!r}")
        seconds = as_numbers("interval", interval)
        if seconds.shape != (2,) or not 0 < seconds[0] <= seconds[1] < np.inf:
            raise ValueError(f"interval must be two positive times, least first, got {interval!r}")
        most = np.append(_per_axis("linear", linear, z=0), _per_axis("angular", angular, z=1))
        self._body = body
        self._name = name or f"pushes of {body.name.replace('/', ' ')}"
        self._low = [seconds[0], *-most]
        self._high = [seconds[1], *most]
        self._turns = bool(most[3:].any())
        self._due = builder.add_field(self._name)  # in seconds of the episode, or 0 at its start

    def apply(self, task: Task) -> Tensor:
        """Push the body in the envs whose time has come.

        Args:
            task: The task whose hook is running.

        Returns:
            Whether each env was pushed, as bools of shape `(num_envs,)`.
        """
        body = self._body
        draws = task.rng.uniform(self._name, self._low, self._high)
        now = task.episode_step * task.dt
        due = self._due.value
        is_over = now >= due
        is_pushed = is_over & (due > 0)
        self._due.set(now + draws[:, 0], mask=is_over)
        body.set_linear_velocity(body.linear_velocity + draws[:, 1:4], mask=is_pushed)
        if self._turns:
            body.set_angular_velocity(body.angular_velocity + draws[:, 4:], mask=is_pushed)
        return is_pushed


def _per_axis(what: str, value: Any, z: int) -> np.ndarray:
    """Return three bounds, from three or from one that counts `z` times for the z axis."""
    bounds = as_numbers(what, value)
    if bounds.shape not in ((), (3,)) or not (np.isfinite(bounds) & (bounds >= 0)).all():
        raise ValueError(
            f"{what} must be one or three numbers that are not negative, got {value!r}"
        )
    return bounds if bounds.shape else bounds * [1, 1, z]

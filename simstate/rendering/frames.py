"""The sequences of pictures that an env's `render` returns, drawn when they are asked for."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from torch import Tensor

from simstate.rendering.renderer import FramePoses, Renderer


class Frames(Sequence[np.ndarray]):
    """A picture of each env at one poses, drawn when it is asked for."""

    def __init__(self, renderer: Renderer, poses: FramePoses) -> None:
        self._renderer = renderer
        self._poses = poses

    def __len__(self) -> int:
        return len(self._poses.bodies)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> list[np.ndarray]: ...
    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[i] for i in chosen]
        return self._renderer.draw(self._poses, chosen, self._renderer.appearance.camera.size)


class FrameLists(Sequence[list[np.ndarray]]):
    """For each env, a list with a picture of each state of its episode that was added.

    It holds poses, and draws an env's pictures when its list is asked for.
    """

    def __init__(self, num_envs: int) -> None:
        self._states: list[Frames] = []
        self._episode_starts = np.zeros(num_envs, int)  # as indices into `_states`
        self._env_masks: list[np.ndarray] = []  # for each state, the envs whose lists have it

    def add(self, frames: Frames, starts: Tensor, envs: Tensor | None = None) -> None:
        """Adds a state for the envs in the mask `envs`, or all. Those in `starts` begin anew."""
        self._episode_starts[starts.cpu().numpy()] = len(self._states)
        self._states.append(frames)
        self._env_masks.append(np.ones(len(self), bool) if envs is None else envs.cpu().numpy())
        unused = self._episode_starts.min()
        del self._states[:unused]
        del self._env_masks[:unused]
        self._episode_starts -= unused

    def __len__(self) -> int:
        return len(self._episode_starts)

    @overload
    def __getitem__(self, index: int) -> list[np.ndarray]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[np.ndarray]]: ...
    def __getitem__(self, index: Any) -> Any:
        env = range(len(self))[index]
        if isinstance(env, range):
            return [self[i] for i in env]
        states = range(self._episode_starts[env], len(self._states))
        return [self._states[i][env] for i in states if self._env_masks[i][env]]

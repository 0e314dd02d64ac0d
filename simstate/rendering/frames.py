"""Holds the pictures that an env's `render` returns as poses, and draws each when it is read."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from torch import Tensor

from simstate.rendering.renderer import FramePoses, Renderer


class Frames(Sequence[np.ndarray]):
    """A sequence with a picture of each env in one state, which is drawn when it is read.

    A picture is uint8 RGB, of shape `(height, width, 3)`.
    """

    def __init__(self, renderer: Renderer, poses: FramePoses) -> None:
        self._renderer = renderer
        self._poses = poses

    def __len__(self) -> int:
        return len(self._poses)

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
    """A sequence with a list for each env, of the pictures that were added in its episode.

    It holds poses, and draws an env's pictures when its list is read.
    """

    def __init__(self, num_envs: int) -> None:
        self._states: list[Frames] = []
        self._episode_starts = np.zeros(num_envs, int)  # as indices into `_states`
        self._env_masks: list[np.ndarray] = []  # for each state, the envs whose lists have it

    def add(self, frames: Frames, starts: Tensor, envs: Tensor | None = None) -> None:
        """Append a state to the lists of some envs.

        Args:
            frames: The state of all envs.
            starts: A bool mask of shape `(num_envs,)`, of the envs whose lists begin anew with it.
            envs: A like mask of the envs whose lists get it. By default all do.
        """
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

"""Notes what some envs look like as they run, and draws them afterwards."""

from collections.abc import Callable

from tqdm import tqdm

from simstate.rendering.renderer import FramePoses
from simstate.rendering.video import encode_video
from simstate.storage.files import write_file
from simstate.vector.env import TaskVectorEnv


class VideoClip:
    """A video of the first `count` envs in a grid. Without a `path` it does nothing."""

    def __init__(self, env: TaskVectorEnv, path: str | None, count: int = 1) -> None:
        self._env = env
        self._path = path
        self._envs = slice(count)
        self._poses: list[FramePoses] = []

    def add_frame(self) -> None:
        """Copy the poses that the envs have now, for `write` to draw as one frame."""
        if self._path is not None:
            self._poses.append(self._env.scene.simulation.poses_to_draw(self._envs))

    def write(self, before_replacing: Callable[[], None] = lambda: None) -> None:
        """Draw the frames and write the video, as `write_file` does.

        On a CPU it takes one ray for each pixel, which is four times as fast.
        """
        if self._path is None:
            return
        renderer = self._env.scene.simulation.renderer
        smooth = self._env.device.type == "cuda"
        renderer.draw_grid(self._poses[0], None, smooth)  # compiles, under a bar of its own
        progress = tqdm(self._poses, desc="drawing", unit="frame")
        frames = (renderer.draw_grid(poses, None, smooth) for poses in progress)
        video = encode_video(self._path, frames, self._env.task.dt)
        write_file(self._path, video, before_replacing)
        print(f"video: {self._path}, {len(self._poses)} frames")

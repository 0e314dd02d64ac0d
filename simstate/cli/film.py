"""Notes what some envs look like as they run, and draws them afterwards."""

from collections.abc import Callable

from tqdm import tqdm

from simstate.scene.pictures.painter import Moment
from simstate.scene.pictures.video import encode_video
from simstate.scene.storage import write_file
from simstate.vector.env import TaskVectorEnv


class Film:
    """Of the first `count` envs. Without a `path` it does nothing."""

    def __init__(self, env: TaskVectorEnv, path: str | None, count: int = 1) -> None:
        self._env, self._path, self._envs = env, path, slice(count)
        self._moments: list[Moment] = []

    def add_frame(self) -> None:
        if self._path is not None:
            self._moments.append(self._env.scene._capture(self._envs))

    def write(self, before_replacing: Callable[[], None] = lambda: None) -> None:
        """Draw the frames and write the video, as `write_file` does.

        On a CPU it takes one ray for each pixel, which is four times as fast.
        """
        if self._path is None:
            return
        painter, smooth = self._env.scene._painter, self._env.device.type == "cuda"
        painter.draw_grid(self._moments[0], None, smooth)  # compiles, under a bar of its own
        moments = tqdm(self._moments, desc="drawing", unit="frame")
        frames = (painter.draw_grid(moment, None, smooth) for moment in moments)
        video = encode_video(self._path, frames, self._env.task.dt)
        write_file(self._path, video, before_replacing)
        print(f"video: {self._path}, {len(self._moments)} frames")

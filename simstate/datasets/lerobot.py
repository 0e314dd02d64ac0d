"""Writes a LeRobot v3.0 data set. LeRobot itself cannot be installed beside our torch."""

import json
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium.vector.utils import create_empty_array
from pyarrow import parquet

from simstate.datasets import lerobot_files as files
from simstate.datasets.lerobot_features import (
    STATE,
    action_names,
    features_of,
    is_video,
    merge_statistics,
    state_names,
    statistics_of,
)
from simstate.datasets.source import Source
from simstate.recording.batches import Rerun
from simstate.rl.groups import assign_groups
from simstate.storage.files import Arrays


def write(folder: Path, source: Source, episodes: Iterable[Rerun]) -> None:
    """Write episodes into an empty folder, one at a time."""
    writer = _Writer(source)
    episodes = iter(episodes)
    for number, first in enumerate(episodes):  # the inner loop takes from the same iterator
        with files.FileSet(folder, number, writer.fps) as file_set:
            writer.add(first, file_set)
            while not file_set.is_full and (episode := next(episodes, None)):
                writer.add(episode, file_set)
    writer.finish(folder / "meta")


class _Writer:
    """Numbers the episodes and frames, and gathers what the files in `meta` say of them all."""

    def __init__(self, source: Source) -> None:
        env = source.env
        self.fps = Fraction(1 / env.task.dt).limit_denominator(1000)
        self._task = source.task_in_words
        observation = create_empty_array(env.single_observation_space)
        self._actor_groups = assign_groups(env.task, observation)["actor"]
        self._episodes = 0
        self._frames = 0
        self._features: dict[str, dict[str, Any]] = {}
        self._statistics: dict[str, Arrays] = {}

    def add(self, episode: Rerun, file_set: files.FileSet) -> None:
        """Append an episode to the files."""
        features = features_of(episode, self._actor_groups)
        frames = np.arange(episode.length, dtype=np.int64)
        features |= {
            "timestamp": (frames / float(self.fps)).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, self._episodes),
            "index": self._frames + frames,
            "task_index": np.zeros_like(frames),
        }
        if not self._features:
            self._features = {key: self._describe(values) for key, values in features.items()}
            if STATE in features:
                self._features[STATE]["names"] = state_names(episode, self._actor_groups)
            if isinstance(episode.actions, dict):
                self._features["action"]["names"] = action_names(episode)
        about = {
            "episode_index": self._episodes,
            "tasks": [self._task],
            "length": len(frames),
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + len(frames),
            "simstate/env_id": episode.env_id,
            "simstate/episode": episode.number,
        }
        for key, values in features.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise ValueError(
                    f"{key} is not finite in episode {episode.number} of env {episode.env_id}, "
                    "so LeRobot could not normalise it; clamp it in the task"
                )
            own = statistics_of(values)
            about |= {f"stats/{key}/{name}": x.tolist() for name, x in own.items()}
            earlier = self._statistics.get(key)
            self._statistics[key] = own if earlier is None else merge_statistics(earlier, own)
        file_set.add(features, about)
        self._episodes += 1
        self._frames += len(frames)

    def finish(self, meta: Path) -> None:
        """Write the task, the statistics, and last of all the file by which LeRobot starts."""
        # LeRobot reads this with pandas, and takes the text from the index.
        names = {"task_index": "int64", "task": "object"}
        columns = [
            {"name": k, "field_name": k, "pandas_type": x, "numpy_type": x, "metadata": None}
            for k, x in names.items()
        ]
        layout = json.dumps({"index_columns": ["task"], "columns": columns})
        tasks = pa.table({"task_index": [0], "task": [self._task]}, metadata={"pandas": layout})
        parquet.write_table(tasks, meta / "tasks.parquet")
        has_videos = any(each["dtype"] == "video" for each in self._features.values())
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": 1,
            "chunks_size": files.FILES_PER_CHUNK,
            "data_files_size_in_mb": files.MEGABYTES,
            "video_files_size_in_mb": files.MEGABYTES,
            "fps": self._rate,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": files.DATA_PATH,
            "video_path": files.VIDEO_PATH if has_videos else None,
            "features": self._features,
        }
        for name, content in (("stats", self._statistics), ("info", info)):
            text = json.dumps(content, indent=1, default=np.ndarray.tolist)
            (meta / f"{name}.json").write_text(text, encoding="utf-8")

    @property
    def _rate(self) -> float:
        """The frames in a second, as an int where they are a whole number."""
        return int(self.fps) if self.fps.denominator == 1 else float(self.fps)

    def _describe(self, values: np.ndarray) -> dict[str, Any]:
        """Return a feature's entry in `info.json`."""
        shape = values.shape[1:] or (1,)
        if not is_video(values):
            return {"dtype": values.dtype.name, "shape": shape, "names": None}
        axes = ["height", "width", "channels"]
        video = dict(zip(axes, shape, strict=True)) | {"fps": self._rate, "is_depth_map": False}
        video |= {"codec": files.CODEC, "pix_fmt": files.PIXEL_FORMAT}
        info = {f"video.{name}": value for name, value in video.items()} | {"has_audio": False}
        return {"dtype": "video", "shape": shape, "names": axes, "info": info}

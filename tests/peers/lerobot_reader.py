"""Reads a data set with LeRobot, in its own environment, and saves what it gave beside it."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.utils import dataset_to_policy_features

root = Path(sys.argv[1])
options = {"root": root, "video_backend": "pyav"}  # the default needs the system's FFmpeg
dataset = LeRobotDataset("tests/data", **options)
(frames,) = torch.utils.data.DataLoader(dataset, batch_size=len(dataset))
ahead = {"action": [0, 1 / dataset.fps]}
second = LeRobotDataset("tests/data", episodes=[1], delta_timestamps=ahead, **options)
about = {
    "tasks": frames.pop("task"),
    "fps": dataset.fps,
    "episodes": dataset.num_episodes,
    "cameras": dataset.meta.camera_keys,
    "policy": {k: x.shape for k, x in dataset_to_policy_features(dataset.features).items()},
    "chunk": second[0]["action"].tolist(),
    "mean": dataset.meta.stats["action"]["mean"].tolist(),
}
if "observation.front_depth" not in frames:  # its tools fail on a 2-D feature
    rest = delete_episodes(dataset, [0], root.with_suffix(".rest"), "tests/rest")
    about["mean_of_the_rest"] = rest.meta.stats["action"]["mean"].tolist()
np.savez(root.with_suffix(".npz"), **{key: x.numpy() for key, x in frames.items()})
root.with_suffix(".json").write_text(json.dumps(about))

"""Turns an episode into LeRobot's features, and computes the statistics that it normalises by."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simstate.datasets.source import truncations
from simstate.recording.batches import Rerun
from simstate.rl.groups import as_groups
from simstate.storage.files import Arrays
from simstate.vector.results import named_leaves

STATE = "observation.state"
_PERCENTILES = (1, 10, 50, 90, 99)
_SAMPLES_A_SIDE = 32  # the statistics of a picture come from a grid of at least so many pixels


def is_video(frames: np.ndarray) -> bool:
    """Return whether an array is a sequence of RGB pictures."""
    return frames.dtype == np.uint8 and frames.ndim == 4 and frames.shape[3] == 3


def features_of(episode: Rerun, actor_groups: Sequence[str]) -> Arrays:
    """Return the features of an episode's frames: each has an action, and what was seen before it.

    LeRobot's policies take all that starts with "observation", so other groups get another name.
    """
    steps = episode.steps
    length = episode.length
    groups = {name: x[:length] for name, x in as_groups(episode.observations).items() if x.size}
    features = {}
    if vectors := [groups.pop(name) for name in _in_state(groups, actor_groups)]:
        features[STATE] = np.column_stack(vectors).astype(np.float32)
    for name, values in groups.items():
        key = name.replace("/", ".")
        if is_video(values):
            key = f"images.{key.removesuffix('_rgb')}"
        elif values.ndim == 4 and values.shape[3] == 1:
            values = values[..., 0]
        key = f"{'observation' if name in actor_groups else 'privileged'}.{key}"
        if key in features:
            raise ValueError(
                f"the group {name!r} would be LeRobot's {key}, as another is; rename it"
            )
        features[key] = values
    if isinstance(actions := episode.actions, dict):  # LeRobot's policies give one vector
        columns = [x.reshape(length, -1) for x in named_leaves(actions).values()]
        features["action"] = np.hstack(columns).astype(np.float32)
    elif actions.size:
        features["action"] = actions.reshape(length, -1)
    features["next.reward"] = steps["reward"]
    features["next.done"] = steps["terminated"] | truncations(episode)
    features["next.truncated"] = truncations(episode)
    if episode.success is not None:
        features["next.success"] = steps["success"] == 1
    for name, values in named_leaves(episode.agents).items():
        features[f"next.agents.{name.replace('/', '.')}"] = values
    return features


def action_names(episode: Rerun) -> list[str]:
    """Return a name for each entry of a flattened `Dict` action, which says what key it is of."""
    leaves = named_leaves(episode.actions).items()
    return [f"{name}.{i}" for name, values in leaves for i in range(values[0].size)]


def state_names(episode: Rerun, actor_groups: Sequence[str]) -> list[str]:
    """Return a name for each entry of `STATE`, which says from which group it comes."""
    groups = as_groups(episode.observations)
    names = _in_state(groups, actor_groups)
    return [f"{name}.{i}" for name in names for i in range(groups[name][0].size)]


def statistics_of(values: np.ndarray) -> Arrays:
    """Return a feature's statistics: by entry, by colour for a video, or else over all values."""
    shape: tuple[int, ...] = (-1,)
    samples = values.reshape(len(values), -1)
    if is_video(values):
        stride = max(min(values.shape[1:3]) // _SAMPLES_A_SIDE, 1)
        samples, shape = values[:, ::stride, ::stride].reshape(-1, 3) / 255, (3, 1, 1)
    elif values.ndim > 2:
        samples = values.reshape(-1, 1)
    samples = samples.astype(np.float64)
    found = {name: getattr(samples, name)(axis=0) for name in ("min", "max", "mean", "std")}
    percentiles = np.percentile(samples, _PERCENTILES, axis=0)
    found |= {f"q{p:02d}": x for p, x in zip(_PERCENTILES, percentiles, strict=True)}
    return {name: x.reshape(shape) for name, x in found.items()} | {
        "count": np.array([len(values)])
    }


def merge_statistics(a: Arrays, b: Arrays) -> Arrays:
    """Return the statistics of two sets of frames together. Percentiles are only averaged."""
    count = a["count"] + b["count"]
    share = b["count"][0] / count[0]
    merged: dict[str, Any] = {name: (1 - share) * a[name] + share * b[name] for name in a}
    within = (1 - share) * a["std"] ** 2 + share * b["std"] ** 2
    merged["std"] = np.sqrt(within + share * (1 - share) * (a["mean"] - b["mean"]) ** 2)
    merged["min"] = np.minimum(a["min"], b["min"])
    merged["max"] = np.maximum(a["max"], b["max"])
    return merged | {"count": count}


def _in_state(groups: Arrays, actor_groups: Sequence[str]) -> list[str]:
    """Return the actor's groups that have a number or a vector for each frame."""
    return [name for name in actor_groups if name in groups and groups[name].ndim <= 2]

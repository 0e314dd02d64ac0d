"""Writes a Minari data set, through Minari's own HDF5 storage."""

import errno
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py  # noqa: F401  (so that its absence shows before any work)
import minari
import numpy as np
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from simstate.datasets.source import Source, truncations
from simstate.recording.batches import Rerun
from simstate.rl.groups import as_groups
from simstate.vector.agents import AGENTS

# These say how a batch runs. Minari makes a single env, on whichever machine reads the data.
_OF_THE_RUN = ("autoreset_mode", "stagger", "device", "backend", "graph", "output", "num_envs")
_SPARE_BYTES = 64 * 2**20  # for what HDF5 has yet to write


def write(folder: Path, source: Source, episodes: Iterable[Rerun]) -> None:
    """Write episodes into an empty folder, one at a time. Pictures keep their exact bits."""
    env = source.env
    _check_keys(env.single_observation_space)
    dataset_id = _dataset_id(source.path)
    spaces = (env.single_observation_space, env.single_action_space)
    storage = MinariStorage.new(folder / "data", *spaces, _env_spec(source), jpeg_encoding=False)
    origins = []

    def as_buffer(episode: Rerun) -> EpisodeBuffer:
        _check_room(folder, episode)
        origins.append({"env_id": episode.env_id, "episode": episode.number})
        return _buffer(episode, env.single_action_space)

    storage.update_episodes(map(as_buffer, episodes))
    storage.update_episode_metadata(origins)
    storage.update_metadata(  # last, since Minari opens nothing that lacks these
        {
            "dataset_id": dataset_id,
            "minari_version": minari.__version__,
            "description": source.task_in_words,
            "requirements": [f"simstate>={version('simstate')}"],
        }
    )


def _dataset_id(path: Path) -> str:
    """Return a data set's id. Among Minari's own that is its path, and a bad one hides them all."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    if not path.is_relative_to(root):
        version = "" if re.search(r"-v\d+$", path.name) else "-v0"
        return re.sub(r"[^-\w]", "_", path.name) + version
    if not re.fullmatch(r"([-\w]{2,}/)*[-\w]+-v\d+", name := path.relative_to(root).as_posix()):
        raise ValueError(
            f"in {root}, Minari needs a name such as pick-v0 or me/pick-v0, got {name}"
        )
    return name


def _buffer(episode: Rerun, action_space: gym.Space[Any]) -> EpisodeBuffer:
    """Return an episode as Minari takes it, whose infos start with one for the reset."""
    steps = episode.steps
    infos: dict[str, Any] = {}
    if episode.success is not None:
        infos["success"] = np.append(False, steps["success"] == 1)
    for agent, results in episode.agents.items():
        infos.setdefault(AGENTS, {})[agent] = {k: np.insert(x, 0, 0) for k, x in results.items()}
    return EpisodeBuffer(
        observations=episode.observations,
        actions=_in_space(episode.actions, action_space),
        rewards=steps["reward"],
        terminations=steps["terminated"],
        truncations=truncations(episode),
        infos=infos,
    )


def _in_space(actions: Any, space: gym.Space[Any]) -> Any:
    """Return actions with the dtypes of their space."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _in_space(actions[key], inner) for key, inner in space.items()}
    return actions.astype(space.dtype)


def _env_spec(source: Source) -> EnvSpec:
    """Return the spec from which Minari can make a single env with the data set's options."""
    made = source.env.runner.spec
    options = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in made.options.items()
        if name not in _OF_THE_RUN
    }
    return replace(gym.spec(str(made.id)), kwargs=options)


def _check_room(folder: Path, episode: Rerun) -> None:
    """Raise before the disk is full, because HDF5 would then crash the process."""
    arrays = (*as_groups(episode.observations).values(), *as_groups(episode.actions).values())
    if shutil.disk_usage(folder).free < _SPARE_BYTES + 2 * sum(x.nbytes for x in arrays):
        raise OSError(errno.ENOSPC, "The disk is nearly full")


def _check_keys(space: gym.Space[Any]) -> None:
    """Raise at a key of the observation that HDF5 would not give back."""
    for key, inner in space.items() if isinstance(space, gym.spaces.Dict) else ():
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise ValueError(
                f"Minari cannot hold the observation's key {key!r}; use a name without '/'"
            )
        _check_keys(inner)

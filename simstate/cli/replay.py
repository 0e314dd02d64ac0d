"""`simstate replay`: reruns one recorded episode alone, and says whether it matched."""

import shlex
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from simstate.cli.listing import describe_end, print_contents
from simstate.console.video import VideoClip
from simstate.recording.folder import Manifest
from simstate.recording.reader import Recording
from simstate.recording.replay import first_start, play_back, replay
from simstate.rendering.video import check_video_path
from simstate.scene.migrations.corrections import NEW_FAULTS
from simstate.storage.files import Arrays, under
from simstate.structs.names import list_briefly
from simstate.vector.discovery import find_task, make_quiet, registered_tasks
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import NOT_FINITE


def replay_command(
    path: str,
    env: int | None,
    episode: int | None,
    task: str | None,
    video: str | None,
    playback: bool,
    device: str | None,
    options: list[tuple[str, Any]],
) -> int:
    recording = Recording(path)
    if (episode is not None and env is None) or ((video or playback) and episode is None):
        raise ValueError("name an episode with both --env and --episode")
    takes = _choose(recording, env, episode)
    if episode is None:
        print_contents(recording, takes, everything=env is not None)
        return 0
    manifest = recording.manifest
    _check_video(manifest, video, playback)
    alone = _make(manifest, _find_task(manifest, task), playback, device, dict(options))
    matched = True
    count = len(takes["env"])
    for i in range(count):  # a seeded reset or a restore can repeat an episode's number
        take = recording.read(takes["env"][i], takes["take"][i], takes["piece"][i])
        film = VideoClip(alone, video if i == count - 1 else None)
        label = f"env {takes['env'][i]}, episode {episode}"
        label += f", take {i + 1} of {count}" if count > 1 else ""
        print(f"{label}: {takes['length'][i]} steps, {describe_end(takes, i)}")
        if playback:
            _play_back(alone, manifest, take, film)
        else:
            matched &= _replay(alone, manifest, take, takes["cut"][i], film, dict(options))
        film.write()
    alone.close()
    return 0 if matched else 1


def _choose(recording: Recording, env: int | None, episode: int | None) -> Arrays:
    """`env` is a position in the batch, or else a global id."""
    takes = recording.takes()
    if env is None:
        return takes
    positions, ids = (takes.get(name, np.zeros(0, int)) for name in ("env", "global_id"))
    chosen = positions == env if env in recording.manifest.envs else ids == env
    if not chosen.any():
        known = list_briefly([str(x) for x in np.unique(positions)], 12) or "none"
        raise ValueError(f"{recording.path} holds no episode of env {env}; its envs are: {known}")
    if episode is not None:
        known = list_briefly([str(x) for x in np.unique(takes["episode"][chosen])], 12)
        if not (chosen := chosen & (takes["episode"] == episode)).any():
            raise ValueError(f"env {env} has no recorded episode {episode}; it has: {known}")
    return {name: column[chosen] for name, column in takes.items()}


def _check_video(manifest: Manifest, video: str | None, playback: bool) -> None:
    if playback and not manifest.states:
        raise ValueError("--playback needs a recording made with Recorder(..., states=True)")
    if video is not None:
        check_video_path(video)
    elif playback:
        raise ValueError("--playback only draws, so give it --video OUT")


def _find_task(manifest: Manifest, given: str | None) -> str:
    """The recorded id is only ever looked up among the tasks that are registered anyway."""
    recorded = manifest.provenance.task_id
    if given is None and recorded not in registered_tasks([]):
        reference = shlex.quote(f"module:{recorded or 'Id'}")
        raise ValueError(
            f"the recording is of {manifest.provenance.owner}, which no installed package has; "
            f"name the module that registers it, with --task {reference}"
        )
    task_id = str(recorded) if given is None else find_task(given)
    if recorded not in (None, task_id):
        raise ValueError(f"the recording is of the task {recorded}, but --task names {task_id}")
    return task_id


def _make(
    manifest: Manifest, task_id: str, playback: bool, device: str | None, changes: dict[str, Any]
) -> TaskVectorEnv:
    """Without a graph, so that a print or a breakpoint in a hook runs at each step."""
    spec = gym.spec(task_id)
    options = manifest.setup.env_options()
    if playback:
        options |= {"engine": None, "guarantee": "none", "device": device}
    else:
        is_there = manifest.setup.device_type == "cuda" and torch.cuda.is_available()
        options["device"] = device or ("cuda" if is_there else "cpu")
    return make_quiet(spec.entry_point, 1, spec.kwargs | options | {"graph": False} | changes)


def _play_back(env: TaskVectorEnv, manifest: Manifest, take: Arrays, film: VideoClip) -> None:
    for frame in play_back(env, manifest.provenance, take):
        if not frame.lost:
            film.add_frame()
    print("playback of the recorded states: nothing was simulated or compared")


def _replay(
    env: TaskVectorEnv,
    manifest: Manifest,
    take: Arrays,
    is_cut: bool,
    film: VideoClip,
    changes: dict[str, Any],
) -> bool:
    first = None
    for frame in replay(env, manifest.provenance, take):
        first = first or (frame if frame.differs else None)
        if not frame.lost:
            film.add_frame()
    causes = manifest.setup.differences(env) + [f"--option changes {name}" for name in changes]
    if first is None:
        count = len(take["steps/starts"]) - first_start(take)
        writes = np.count_nonzero(take["steps/starts"] >= 0) - 1
        restored = f" (the recorded state was restored before {writes} more)" if writes else ""
        if is_cut:
            steps = f"steps {frame.step - count + 1} to {frame.step}"
            print(f"matched in part: {steps} repeat bit for bit{restored}, and the others are lost")
        else:
            print(f"matched: all {count} steps repeat bit for bit{restored}")
        if causes:
            print(f"from the recorded start, although {'; '.join(causes)}")
        return True
    if first.overflowed:
        print(f"matched up to step {first.step}, which overflowed in the batch and has room here")
        return True
    print(f"differed at step {first.step}: {', '.join(first.differs)}")
    new_faults = {NEW_FAULTS: np.array(first.new_faults & NOT_FINITE)}
    for states in (under("starts/", take), under("steps/state/", take)):
        causes += env.runner.state.corrector.causes(manifest.provenance, states | new_faults)
    if (take["steps/fault"] & ~NOT_FINITE).any():
        causes.append("a capacity overflowed in the recorded run")
    for cause in dict.fromkeys(causes):
        print(f"set-up: {cause}")
    if not causes:
        print("set-up: the same as recorded, so suspect the task; `simstate verify` tests it")
    if manifest.states:
        print("to watch the recorded states instead, pass --playback --video OUT")
    return False

"""The command `replay`, which lists a recording's episodes, or reruns one and compares it."""

from typing import Any

import numpy as np

from simstate.console.video import VideoClip
from simstate.recording.folder import Manifest
from simstate.recording.listing import describe_end, describe_recording, find_rows
from simstate.recording.reader import Reader, key_of
from simstate.recording.remake import remake_alone
from simstate.recording.replay import first_start, likely_causes, play_back, replay
from simstate.rendering.video import check_video_path
from simstate.storage.files import Arrays
from simstate.storage.text import format_table, printable
from simstate.vector.env import TaskVectorEnv

_MOST_ROWS = 200  # of a listing of all envs


def replay_episode(
    path: str,
    env: int | None,
    episode: int | None,
    task: str | None,
    video: str | None,
    playback: bool,
    device: str | None,
    options: list[tuple[str, Any]],
) -> int:
    """Rerun an episode alone, and return 1 if it differs. Without an `episode`, list them."""
    recording = Reader(path)
    if (episode is not None and env is None) or ((video or playback) and episode is None):
        raise ValueError("name an episode with both --env and --episode")
    table = recording.trajectories()
    rows = find_rows(recording, table, env, episode)
    chosen = {name: column[rows] for name, column in table.items()}
    if episode is None:
        _print_contents(recording, chosen, everything=env is not None)
        return 0
    manifest = recording.manifest
    changes = dict(options)
    _check_video(manifest, video, playback)
    where = {"device": device} if device else {}
    alone = remake_alone(manifest, task, where | changes, only_draws=playback)
    matched = True
    count = len(chosen["env"])
    for i in range(count):  # a seeded reset or a restore can repeat an episode's number
        (trajectory,) = recording.read([key_of(chosen, i)])
        clip = VideoClip(alone, video if i == count - 1 else None)
        label = f"env {chosen['env'][i]}, episode {episode}"
        if count > 1:
            label += f", take {i + 1} of {count}"
        print(f"{label}: {chosen['length'][i]} steps, {describe_end(chosen, i)}")
        if playback:
            _play_back(alone, manifest, trajectory, clip)
        else:
            matched &= _replay(alone, manifest, trajectory, chosen["cut"][i], clip, changes)
        clip.write()
    alone.close()
    return 0 if matched else 1


def _print_contents(recording: Reader, table: Arrays, everything: bool) -> None:
    """Print what a recording was made with, and a table of some of its trajectories.

    Unless `everything`, a long table is cut down to its faults and its first episodes.
    """
    setup = recording.manifest.setup
    print(printable(describe_recording(recording)))
    print(f"options: {', '.join(f'{k}={v!r}' for k, v in setup.env_options().items())}")
    print(f"made with: {'; '.join(f'{k}: {v}' for k, v in setup.conditions.items())}\n")
    count = len(table.get("env", ()))
    if not count:
        print("It holds no episode.")
        return
    faults_first = np.argsort(table["fault"] == 0, kind="stable")
    shown = np.sort(faults_first if everything else faults_first[:_MOST_ROWS])
    header = ("env", "episode", "global id", "steps", "return", "end")
    print(format_table([header, *(_format_row(table, i) for i in shown)]))
    if len(shown) < count:
        print(f"and {count - len(shown)} more, which --env K lists")


def _format_row(table: Arrays, i: int) -> list[str]:
    first = table["step"][i]
    length = table["length"][i]
    return [
        *(str(table[name][i]) for name in ("env", "episode", "global_id")),
        f"{first + 1} to {first + length}" if first else str(length),
        f"{table['reward'][i]:.6g}",
        describe_end(table, i),
    ]


def _check_video(manifest: Manifest, video: str | None, playback: bool) -> None:
    """Raise if `--video` or `--playback` cannot be done as asked."""
    if playback and not manifest.states:
        raise ValueError("--playback needs a recording made with Recorder(..., states=True)")
    if video is not None:
        check_video_path(video)
    elif playback:
        raise ValueError("--playback only draws, so give it --video OUT")


def _play_back(env: TaskVectorEnv, manifest: Manifest, trajectory: Arrays, clip: VideoClip) -> None:
    """Add a trajectory's recorded states to the clip."""
    for step in play_back(env, manifest.provenance, trajectory):
        if not step.is_replaced:
            clip.add_frame()
    print("playback of the recorded states: nothing was simulated or compared")


def _replay(
    env: TaskVectorEnv,
    manifest: Manifest,
    trajectory: Arrays,
    is_cut: bool,
    clip: VideoClip,
    changes: dict[str, Any],
) -> bool:
    """Rerun a trajectory into the clip, print how it compares, and return whether it matched."""
    mismatch = None  # the first
    for latest in replay(env, manifest, trajectory):
        if mismatch is None and latest.differs:
            mismatch = latest
        if not latest.is_replaced:
            clip.add_frame()
    changed = [f"--option changes {name}" for name in changes]
    if mismatch is None:
        _print_match(trajectory, latest.step, is_cut, manifest.setup.differences(env) + changed)
        return True
    if mismatch.overflowed:
        print(
            f"matched up to step {mismatch.step}, which overflowed in the batch and has room here"
        )
        return True
    print(f"differed at step {mismatch.step}: {', '.join(mismatch.differs)}")
    causes = likely_causes(env, manifest, trajectory, mismatch.new_faults) + changed
    for cause in causes:
        print(f"set-up: {cause}")
    if not causes:
        print("set-up: the same as recorded, so suspect the task; `simstate verify` tests it")
    if manifest.states:
        print("to watch the recorded states instead, pass --playback --video OUT")
    return False


def _print_match(trajectory: Arrays, last_step: int, is_cut: bool, differences: list[str]) -> None:
    """Print which steps repeated, and the differences in the set-up that did not prevent it."""
    count = len(trajectory["steps/starts"]) - first_start(trajectory)
    writes = np.count_nonzero(trajectory["steps/starts"] >= 0) - 1
    restored = f" (the recorded state was restored before {writes} more)" if writes else ""
    if is_cut:
        steps = f"steps {last_step - count + 1} to {last_step}"
        print(f"matched in part: {steps} repeat bit for bit{restored}, and the others are lost")
    else:
        print(f"matched: all {count} steps repeat bit for bit{restored}")
    if differences:
        print(f"from the recorded start, although {'; '.join(differences)}")

"""Reruns one recorded take in a batch of one, or shows its recorded states."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from simstate.repro.recording import chunks
from simstate.repro.recording.tape import Tape
from simstate.scene.origin import Origin, some
from simstate.scene.snapshot import Snapshot
from simstate.scene.storage import Arrays, under
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import ENDING

_WHAT = "the recording"
_SHOWN = ("bodies/", "qpos/", "fields/")  # the parts that a picture depends on


@dataclass(frozen=True)
class Frame:
    """The env stands after `step` steps of its episode. `differs` says how from the recording.

    It is `lost` where a fault or a same-step reset has already replaced that state.
    """

    step: int
    differs: list[str]
    lost: bool = False


def replay(env: TaskVectorEnv, origin: Origin, take: Arrays) -> Iterator[Frame]:
    """Yields at the start, and after each step. A start after the first is a write from outside."""
    has_states = bool(under("steps/state/", take))
    tape = Tape(env, [0], 1, has_states)
    env._observers.append(tape)
    try:
        for i, step in _steps(take):
            parameters = chunks.row(take, "parameters", take["steps/parameters"][i])
            if (start := take["steps/starts"][i]) >= 0:
                _restore(env, chunks.row(take, "starts", start), parameters, origin)
            for name, value in parameters.items():
                env.scene.parameters[name].set(value[0])
            if i == first_start(take):
                yield Frame(step - 1, [])
            env.step(take["steps/action"][i].reshape(env._actions.shape))
            differs = _compare(tape, chunks.row(take, "steps", i))
            yield Frame(step, differs, _is_lost(env, take, i))
    finally:
        env._observers.remove(tape)


def play_back(env: TaskVectorEnv, origin: Origin, take: Arrays) -> Iterator[Frame]:
    """Runs no physics, so any engine and device will do."""
    env._state.origin.check_task(origin, _WHAT)
    env._state.origin.check_model(origin, _WHAT)
    for i, step in _steps(take):
        if i == first_start(take):
            _show(env, chunks.row(take, "starts", take["steps/starts"][i]))
            yield Frame(step - 1, [])
        _show(env, chunks.row(take, "steps/state", i))
        yield Frame(step, [], _is_lost(env, take, i))


def first_start(take: Arrays) -> int:
    """It is 0, unless `faults_only` had let go of the early steps of a long episode."""
    return int(np.argmax(take["steps/starts"] >= 0))


def _steps(take: Arrays) -> Iterator[tuple[int, int]]:
    """Each step's row, and its number in the episode, from 1."""
    for i in range(first_start(take), len(take["steps/starts"])):
        yield i, int(take["runs/step"][0]) + i + 1


def _restore(env: TaskVectorEnv, parts: Arrays, parameters: Arrays, origin: Origin) -> None:
    values = {name: value[0] for name, value in parameters.items()}
    for name, parameter in env.scene.parameters.items():
        if 0 in parameter.shape:  # a recording leaves out what is empty
            values[name] = parameter.value.cpu().numpy()
    snapshot = Snapshot._of(parts, values, origin)
    env._state.check(snapshot, _WHAT)
    env.restore(snapshot)


def _show(env: TaskVectorEnv, parts: Arrays) -> None:
    for name, tensor in env._state.table.tensors.items():
        if name.startswith(_SHOWN) and name in parts and parts[name].shape == tensor.shape:
            tensor.copy_(torch.from_numpy(parts[name]))


def _is_lost(env: TaskVectorEnv, take: Arrays, i: int) -> bool:
    done = take["steps/terminated"][i] or take["steps/truncated"][i]
    is_reset = done and env.autoreset_mode is AutoresetMode.SAME_STEP
    return bool(is_reset or take["steps/fault"][i] & ENDING)


def _compare(tape: Tape, recorded: Arrays) -> list[str]:
    stretch = tape.take()
    stretch.wait()
    now = stretch.after.layout.split(stretch.after.words.numpy()[0])
    _, state_hash, observation_hash = stretch.hashes.flatten().tolist()
    differs = []
    if state_hash != recorded["state_hash"][0]:
        states = under("state/", recorded).items()
        parts = some([name for name, value in states if value.tobytes() != now[name].tobytes()])
        differs.append(f"the state ({parts})" if parts else "the state")
    if observation_hash != recorded["observation_hash"][0]:
        differs.append("the observation")
    now["fault"], recorded["fault"] = now["fault"] & ENDING, recorded["fault"] & ENDING
    for name in ("reward", "terminated", "truncated", "fault"):
        if now[name].tobytes() != recorded[name].tobytes():
            differs.append(f"{name} ({now[name][0]}, recorded as {recorded[name][0]})")
    return differs

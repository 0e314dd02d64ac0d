"""Reruns one recorded take in a batch of one, or shows its recorded states."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from simstate.recording import chunks
from simstate.recording.step_buffer import RESULTS, StepBuffer
from simstate.scene.provenance import Provenance
from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.storage.files import Arrays, under
from simstate.structs.names import list_briefly
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import GROWING

_WHAT = "the recording"
_SHOWN = ("bodies/", "qpos/", "fields/")  # the parts that a picture depends on


@dataclass(frozen=True)
class Frame:
    """The env stands after `step` steps of its episode. `differs` says how from the recording.

    It is `lost` where a fault or a same-step reset has already replaced that state. It is
    `overflowed` where the recorded step was ended by a capacity, which may be larger here.
    `new_faults` has the bits of those faults of the step that the recorded one lacks.
    """

    step: int
    differs: list[str]
    lost: bool = False
    overflowed: bool = False
    new_faults: int = 0


def replay(env: TaskVectorEnv, provenance: Provenance, take: Arrays) -> Iterator[Frame]:
    """Yields at the start, and after each step. A start after the first is a write from outside."""
    first = first_start(take)
    has_states = bool(under("steps/state/", take))
    tape = StepBuffer(env, [0], 1, has_states, hashed=under("starts/", take))
    env.runner.observers.append(tape)
    try:
        for i in range(first, len(take["steps/starts"])):
            if take["steps/starts"][i] >= 0:
                env.restore(env.runner.state.fit(_start(env, provenance, take, i), _WHAT))
            else:
                for name, value in _parameters(take, i).items():
                    env.scene.parameters[name].set(value)
            if i == first:
                yield Frame(_number(take, i) - 1, [])
            differs, fault = _step(env, tape, chunks.row(take, "steps", i))
            overflowed = take["steps/terminated"][i] and take["steps/fault"][i] & GROWING
            flags = _is_lost(env, take, i), bool(overflowed), fault & ~int(take["steps/fault"][i])
            yield Frame(_number(take, i), differs, *flags)
    finally:
        env.runner.observers.remove(tape)


def play_back(env: TaskVectorEnv, provenance: Provenance, take: Arrays) -> Iterator[Frame]:
    """Runs no physics, so any engine and device will do."""
    state = env.runner.state
    state.provenance.check_task(provenance, _WHAT)
    state.corrector.check_model(state.provenance, provenance, _WHAT)
    first = first_start(take)
    _show(env, provenance, chunks.row(take, "starts", take["steps/starts"][first]))
    yield Frame(_number(take, first) - 1, [])
    for i in range(first, len(take["steps/starts"])):
        _show(env, provenance, chunks.row(take, "steps/state", i))
        yield Frame(_number(take, i), [], _is_lost(env, take, i))


def first_start(take: Arrays) -> int:
    """It is 0, unless `faults_only` had let go of the early steps of a long episode."""
    return int(np.argmax(take["steps/starts"] >= 0))


def _number(take: Arrays, i: int) -> int:
    """Of a step in its episode, from 1."""
    return int(take["runs/step"][0]) + i + 1


def _parameters(take: Arrays, i: int) -> Arrays:
    rows = chunks.row(take, "parameters", take["steps/parameters"][i])
    return {name: values[0] for name, values in rows.items()}


def _start(env: TaskVectorEnv, provenance: Provenance, take: Arrays, i: int) -> Snapshot:
    parameters = env.scene.parameters.items()  # a recording leaves out those that are empty
    empty = {name: each.value.cpu().numpy() for name, each in parameters if 0 in each.shape}
    parts = chunks.row(take, "starts", take["steps/starts"][i])
    return Snapshot(SnapshotData.from_parts(parts, _parameters(take, i) | empty, provenance))


def _show(env: TaskVectorEnv, provenance: Provenance, parts: Arrays) -> None:
    parts = env.runner.state.corrector.parts(provenance, parts)
    for name, tensor in env.runner.state.table.tensors.items():
        if name.startswith(_SHOWN) and name in parts and parts[name].shape == tensor.shape:
            tensor.copy_(torch.from_numpy(parts[name]))


def _is_lost(env: TaskVectorEnv, take: Arrays, i: int) -> bool:
    done = take["steps/terminated"][i] or take["steps/truncated"][i]
    is_reset = done and env.autoreset_mode is AutoresetMode.SAME_STEP
    return bool(is_reset or (take["steps/terminated"][i] and take["steps/fault"][i]))


def _step(env: TaskVectorEnv, tape: StepBuffer, recorded: Arrays) -> tuple[list[str], int]:
    """Gives what differs from the recorded step, and the step's fault.

    It takes the step again with more room, if it overflows where the recorded run had grown.
    """
    before = env.snapshot()
    room = env.scene.simulation.engine.overflows.room
    env.step(recorded["action"].reshape(env.runner.episodes.actions.shape))
    stretch = tape.read(tape.time - 1, tape.time)
    tape.discard(tape.time)
    stretch.wait()
    now = stretch.after.layout.split(stretch.after.words.numpy()[0])
    env.scene.simulation.engine.grow()
    if env.scene.simulation.engine.overflows.room != room and not recorded["fault"] & GROWING:
        env.restore(before)
        return _step(env, tape, recorded)
    _, state_hash, observation_hash = stretch.hashes.flatten().tolist()
    differs = []
    if state_hash != recorded["state_hash"][0]:
        states = under("state/", recorded).items()
        parts = list_briefly(
            [name for name, x in states if x.tobytes() != now.get(name, x).tobytes()]
        )
        differs.append(f"the state ({parts})" if parts else "the state")
    if observation_hash != recorded["observation_hash"][0]:
        differs.append("the observation")
    for name in RESULTS:
        if now[name].tobytes() != recorded[name].tobytes():
            differs.append(f"{name} ({now[name][0]}, recorded as {recorded[name][0]})")
    return differs, int(now["fault"][0])

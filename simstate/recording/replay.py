"""Reruns one recorded trajectory in a batch of one, or shows its recorded states."""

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
class ReplayStep:
    """What is known of the state that the env has just been put in.

    Attributes:
        step: The number of steps of its episode that the env has finished.
        differs: What differs from the recording, in words.
        is_replaced: Whether a fault or a same-step reset has already replaced that step's state.
        overflowed: Whether a capacity ended the recorded step. There may be more room here.
        new_faults: The bits of those faults of the step that the recorded one lacks.
    """

    step: int
    differs: list[str]
    is_replaced: bool = False
    overflowed: bool = False
    new_faults: int = 0


def replay(env: TaskVectorEnv, provenance: Provenance, trajectory: Arrays) -> Iterator[ReplayStep]:
    """Simulate a trajectory again, and yield at its start and after each step.

    Each start after the first, such as a write from outside left, is restored in its turn.
    """
    first = first_start(trajectory)
    has_states = bool(under("steps/state/", trajectory))
    buffer = StepBuffer(env, [0], 1, has_states, hashed=under("starts/", trajectory))
    env.runner.observers.append(buffer)
    try:
        for i in range(first, len(trajectory["steps/starts"])):
            if trajectory["steps/starts"][i] >= 0:
                start = _snapshot_before(env, provenance, trajectory, i)
                env.restore(env.runner.state.fit(start, _WHAT))
            else:
                for name, value in _parameters_before(trajectory, i).items():
                    env.scene.parameters[name].set(value)
            if i == first:
                yield ReplayStep(_step_number(trajectory, i) - 1, [])
            differs, fault = _step_and_compare(env, buffer, chunks.row(trajectory, "steps", i))
            recorded_fault = int(trajectory["steps/fault"][i])
            yield ReplayStep(
                _step_number(trajectory, i),
                differs,
                is_replaced=_is_replaced(env, trajectory, i),
                overflowed=bool(trajectory["steps/terminated"][i] and recorded_fault & GROWING),
                new_faults=fault & ~recorded_fault,
            )
    finally:
        env.runner.observers.remove(buffer)


def play_back(
    env: TaskVectorEnv, provenance: Provenance, trajectory: Arrays
) -> Iterator[ReplayStep]:
    """Put the env in each recorded state of a trajectory, for drawing, and yield after each.

    It runs no physics, so any engine and device will do.
    """
    state = env.runner.state
    state.provenance.check_task(provenance, _WHAT)
    state.corrector.check_model(state.provenance, provenance, _WHAT)
    first = first_start(trajectory)
    _show(env, provenance, chunks.row(trajectory, "starts", trajectory["steps/starts"][first]))
    yield ReplayStep(_step_number(trajectory, first) - 1, [])
    for i in range(first, len(trajectory["steps/starts"])):
        _show(env, provenance, chunks.row(trajectory, "steps/state", i))
        yield ReplayStep(_step_number(trajectory, i), [], _is_replaced(env, trajectory, i))


def first_start(trajectory: Arrays) -> int:
    """Return the index of the first step that has a stored state before it.

    That is 0, unless the episode's early steps were dropped by `faults_only` or lost in a gap.
    """
    return int(np.argmax(trajectory["steps/starts"] >= 0))


def _step_number(trajectory: Arrays, i: int) -> int:
    """Return the number of a trajectory's step `i` in its episode, counted from 1."""
    return int(trajectory["runs/step"][0]) + i + 1


def _parameters_before(trajectory: Arrays, i: int) -> Arrays:
    """Return the values that the parameters had before step `i`."""
    rows = chunks.row(trajectory, "parameters", trajectory["steps/parameters"][i])
    return {name: values[0] for name, values in rows.items()}


def _snapshot_before(
    env: TaskVectorEnv, provenance: Provenance, trajectory: Arrays, i: int
) -> Snapshot:
    """Return the start that is stored for step `i`, as a snapshot."""
    declared = env.scene.parameters.items()  # a recording leaves out those that are empty
    empty = {name: each.value.cpu().numpy() for name, each in declared if 0 in each.shape}
    parameters = _parameters_before(trajectory, i) | empty
    parts = chunks.row(trajectory, "starts", trajectory["steps/starts"][i])
    return Snapshot(SnapshotData.from_parts(parts, parameters, provenance))


def _show(env: TaskVectorEnv, provenance: Provenance, parts: Arrays) -> None:
    """Write those parts of a recorded state into the env that a picture depends on."""
    parts = env.runner.state.corrector.parts(provenance, parts)
    for name, tensor in env.runner.state.table.tensors.items():
        if name.startswith(_SHOWN) and name in parts and parts[name].shape == tensor.shape:
            tensor.copy_(torch.from_numpy(parts[name]))


def _is_replaced(env: TaskVectorEnv, trajectory: Arrays, i: int) -> bool:
    """Return whether a fault or a same-step reset replaced the state that step `i` led to."""
    terminated = trajectory["steps/terminated"][i]
    done = terminated or trajectory["steps/truncated"][i]
    is_reset = done and env.autoreset_mode is AutoresetMode.SAME_STEP
    return bool(is_reset or (terminated and trajectory["steps/fault"][i]))


def _step_and_compare(
    env: TaskVectorEnv, buffer: StepBuffer, recorded: Arrays
) -> tuple[list[str], int]:
    """Repeat a recorded step, and return what differs from it and the new step's fault.

    If the step overflows where the recorded one did not, it is taken again with more room.
    """
    engine = env.scene.simulation.engine
    before = env.snapshot()
    room = engine.overflows.capacities
    env.step(recorded["action"].reshape(env.runner.episodes.actions.shape))
    block = buffer.read(buffer.time - 1, buffer.time)
    buffer.discard(buffer.time)
    block.wait()
    now = {name: steps[0] for name, steps in block.after.split().items()}
    engine.grow()
    if engine.overflows.capacities != room and not recorded["fault"] & GROWING:
        env.restore(before)
        return _step_and_compare(env, buffer, recorded)

    _, state_hash, observation_hash = block.hashes.flatten().tolist()
    differs = []
    if state_hash != recorded["state_hash"][0]:
        states = under("state/", recorded).items()
        parts = [name for name, x in states if x.tobytes() != now.get(name, x).tobytes()]
        differs.append(f"the state ({list_briefly(parts)})" if parts else "the state")
    if observation_hash != recorded["observation_hash"][0]:
        differs.append("the observation")
    for name in RESULTS:
        if now[name].tobytes() != recorded[name].tobytes():
            differs.append(f"{name} ({now[name][0]}, recorded as {recorded[name][0]})")
    return differs, int(now["fault"][0])

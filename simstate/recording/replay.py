"""Reruns recorded trajectories and compares their steps, or shows their recorded states."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from simstate.recording import chunks
from simstate.recording.folder import Manifest
from simstate.recording.hashes import hashed_observations
from simstate.recording.migrations import chained_observation_hashes
from simstate.recording.step_buffer import RESULTS, StepBuffer
from simstate.scene.migrations.corrections import NEW_FAULTS
from simstate.scene.provenance import Provenance
from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.sensors.base import PICTURES
from simstate.storage.files import Arrays, under
from simstate.structs.names import list_briefly
from simstate.vector.actions import ACTION
from simstate.vector.agents import AGENTS
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import GROWING, NOT_FINITE
from simstate.vector.results import Info, Transition

_WHAT = "the recording"


@dataclass(frozen=True)
class ReplayStep:
    """What is known of the state that the env has just been put in.

    Attributes:
        step: The number of steps of its episode that the env has finished.
        differs: What differs from the recording, in words.
        is_replaced: Whether a fault or a same-step reset has already replaced that step's state.
        overflowed: Whether a capacity ended the recorded step. There may be more room here.
        new_faults: The bits of those faults of the step that the recorded one lacks.
        is_recorded_state: Whether the state has the recorded hash, whatever else differs.
        info: What the step returned as its info, if it was simulated.
    """

    step: int
    differs: list[str]
    is_replaced: bool = False
    overflowed: bool = False
    new_faults: int = 0
    is_recorded_state: bool = True
    info: Info = field(default_factory=dict)


def replay(
    env: TaskVectorEnv, manifest: Manifest, trajectory: Arrays
) -> Generator[ReplayStep, None, None]:
    """Simulate a trajectory again in a batch of one, and yield at its start and after each step.

    Each start after the first, such as a write from outside left, is restored in its turn.
    """
    first = first_start(trajectory)
    has_states = bool(under("steps/state/", trajectory))
    buffer = StepBuffer(env, [0], 1, has_states, hashed=under("starts/", trajectory))
    env.runner.observers.append(buffer)
    try:
        for i in range(first, len(trajectory["steps/starts"])):
            prepare_step(env, manifest.provenance, {0: (trajectory, i)}, is_first=i == first)
            if i == first:
                check_actions(env, under("steps/", trajectory))
                yield ReplayStep(step_number(trajectory, i) - 1, [])
            recorded = chunks.row(trajectory, "steps", i)
            may_overflow = bool(recorded["fault"] & GROWING)
            (*_, info), now = repeat_step(env, buffer, manifest, recorded, may_overflow)
            yield ReplayStep(
                step_number(trajectory, i),
                differences(now, recorded),
                is_replaced=is_replaced(env, trajectory, i),
                overflowed=overflowed(trajectory, i),
                new_faults=int(now["fault"][0]) & ~int(recorded["fault"][0]),
                is_recorded_state=bool(now["state_hash"][0] == recorded["state_hash"][0]),
                info=info,
            )
    finally:
        env.runner.observers.remove(buffer)


def play_back(
    env: TaskVectorEnv, provenance: Provenance, trajectory: Arrays
) -> Iterator[ReplayStep]:
    """Put the env in each recorded state of a trajectory, for drawing, and yield after each.

    It runs no physics, so any engine and device will do.
    """
    check_scene(env, provenance)
    first = first_start(trajectory)
    _show(env, provenance, chunks.row(trajectory, "starts", trajectory["steps/starts"][first]))
    yield ReplayStep(step_number(trajectory, first) - 1, [])
    for i in range(first, len(trajectory["steps/starts"])):
        _show(env, provenance, chunks.row(trajectory, "steps/state", i))
        yield ReplayStep(step_number(trajectory, i), [], is_replaced(env, trajectory, i))


def check_scene(env: TaskVectorEnv, provenance: Provenance) -> None:
    """Raise unless the env has the recorded task and model. Its engine may be another."""
    state = env.runner.state
    state.provenance.check_task(provenance, _WHAT)
    state.corrector.check_model(state.provenance, provenance, _WHAT)


def fitting_parts(env: TaskVectorEnv, provenance: Provenance, parts: Arrays) -> Arrays:
    """Return those parts of some recorded states that the env has too, as its model has them."""
    state = env.runner.state
    shapes = {part.name: part.shape for part in state.table.layout.parts}
    is_same_engine = provenance.engine == state.provenance.engine
    return {
        name: x
        for name, x in state.corrector.parts(provenance, parts).items()
        if shapes.get(name) == x.shape[1:] and (is_same_engine or not name.startswith("engine/"))
    }


def first_start(trajectory: Arrays) -> int:
    """Return the index of the first step that has a stored state before it.

    That is 0, unless the episode's early steps were dropped by `faults_only` or lost in a gap.
    """
    return int(np.argmax(trajectory["steps/starts"] >= 0))


def overflowed(trajectory: Arrays, i: int) -> bool:
    """Return whether a capacity that can grow ended the trajectory at step `i`."""
    return bool(trajectory["steps/terminated"][i] and trajectory["steps/fault"][i] & GROWING)


def is_replaced(env: TaskVectorEnv, trajectory: Arrays, i: int) -> bool:
    """Return whether a fault or a same-step reset replaced the state that step `i` led to."""
    terminated = trajectory["steps/terminated"][i]
    done = terminated or trajectory["steps/truncated"][i]
    is_reset = done and env.autoreset_mode is AutoresetMode.SAME_STEP
    return bool(is_reset or (terminated and trajectory["steps/fault"][i]))


def likely_causes(
    env: TaskVectorEnv, manifest: Manifest, trajectory: Arrays, new_faults: int = 0
) -> list[str]:
    """Return a phrase for each known reason why `env` may not repeat a trajectory."""
    causes = manifest.setup.differences(env)
    faults = {NEW_FAULTS: np.array(new_faults & NOT_FINITE)}
    for states in (under("starts/", trajectory), under("steps/state/", trajectory)):
        causes += env.runner.state.corrector.causes(manifest.provenance, states | faults)
    if (trajectory["steps/fault"] & ~NOT_FINITE).any():
        causes.append("a capacity overflowed in the recorded run")
    return list(dict.fromkeys(causes))


def step_number(trajectory: Arrays, i: int) -> int:
    """Return the number of a trajectory's step `i` in its episode, counted from 1."""
    return int(trajectory["runs/step"][0]) + i + 1


def parameters_before(trajectory: Arrays, i: int) -> Arrays:
    """Return the values that the parameters had before a trajectory's step `i`."""
    rows = chunks.row(trajectory, "parameters", trajectory["steps/parameters"][i])
    return {name: values[0] for name, values in rows.items()}


def prepare_step(
    env: TaskVectorEnv,
    provenance: Provenance,
    steps: Mapping[int, tuple[Arrays, int]],
    is_first: bool,
) -> Any:
    """Set the parameters before a step, and restore the envs for which it has a stored start.

    The cameras, colours and lights that a start lacks are as the episode's reset makes them.

    Args:
        steps: By an env's position, its trajectory and the index of its next step. They must
            agree on the parameters.
        is_first: Whether every env begins its trajectory here.

    Returns:
        The observation if it restored any env, and else `None`.
    """
    trajectory, i = next(iter(steps.values()))
    parameters = parameters_before(trajectory, i)
    starts = {
        env_id: chunks.row(trajectory, "starts", index)
        for env_id, (trajectory, i) in steps.items()
        if (index := trajectory["steps/starts"][i]) >= 0
    }
    if not starts:
        _set_parameters(env, parameters)
        return None
    env_ids = list(starts)
    parts = {
        name: np.concatenate([x[name] for x in starts.values()]) for name in starts[env_ids[0]]
    }
    snapshot = _as_snapshot(env, provenance, parts, parameters)  # raises if the scene has changed
    _set_parameters(env, parameters)
    names = env.runner.state.table.tensors
    if lacking := [name for name in names if name.startswith(PICTURES) and name not in parts]:
        if is_first:
            env.restore(snapshot)
            _reset_pictures(env, lacking)
        present = env.snapshot()[env_ids].data.parts()
        parts |= {name: present[name] for name in lacking}
        snapshot = _as_snapshot(env, provenance, parts, parameters)
    return env.restore(snapshot, env_ids=env_ids)


def check_actions(env: TaskVectorEnv, steps: Arrays) -> None:
    """Raise unless the env takes actions with the keys and shapes of those in `steps`."""
    parts = env.runner.episodes.actions.parts
    recorded = chunks.columns_of(ACTION, steps)
    if parts.keys() != recorded.keys():
        raise ValueError(f"an action has the parts {sorted(parts)}, and had {sorted(recorded)}")
    for name, column in recorded.items():
        if column.size and column.shape[1:] != (shape := tuple(parts[name].shape[1:])):
            raise ValueError(f"an {name} has the shape {shape}, and had {column.shape[1:]}")


def repeat_step(
    env: TaskVectorEnv,
    buffer: StepBuffer,
    manifest: Manifest,
    recorded: Arrays,
    may_overflow: bool = False,
) -> tuple[Transition, Arrays]:
    """Take a step that `buffer` sees, and return its results and its columns of `steps`.

    `recorded` has the action's columns of `steps`, with a row for each env. If the step overflows,
    it is taken again with more room, unless it `may_overflow`.
    """
    engine = env.scene.simulation.engine
    before = env.snapshot()
    room = engine.overflows.capacities
    parts = env.runner.episodes.actions.parts  # an empty action has lost its shape
    actions = {name: recorded[name].reshape(part.shape) for name, part in parts.items()}
    transition = env.step(chunks.tree_of(ACTION, actions))
    block = buffer.read(buffer.time - 1, buffer.time)
    buffer.discard(buffer.time)
    block.wait()
    engine.grow()
    if engine.overflows.capacities != room and not may_overflow:
        env.restore(before)
        return repeat_step(env, buffer, manifest, recorded)
    now = {name: x[0] for name, x in chunks.outcomes(block).items()}
    if manifest.chains_observations:
        now["observation_hash"] = chained_observation_hashes(hashed_observations(transition))
    return transition, now


def differences(now: Arrays, recorded: Arrays) -> list[str]:
    """Say in what a row of `steps` differs from the recorded one, of the columns that both have."""
    both = [name for name in recorded if name in now]
    changed = [name for name in both if now[name].tobytes() != recorded[name].tobytes()]
    found = []
    if "state_hash" in changed:
        parts = list(under("state/", {name: now[name] for name in changed}))
        found.append(f"the state ({list_briefly(parts)})" if parts else "the state")
    if "observation_hash" in changed:
        found.append("the observation")
    results = (name for name in (*RESULTS, *chunks.columns_of(AGENTS, now)) if name in changed)
    return found + [f"{x} ({now[x][0]}, recorded as {recorded[x][0]})" for x in results]


def _reset_pictures(env: TaskVectorEnv, names: list[str]) -> None:
    """Have each env's reset write the parts `names` once more.

    Persistent fields are as the first reset left them, so raise if a repeat gives other parts.
    """
    found = []
    for _ in range(2):
        env.reset(options={"episode": env.episode})
        found.append(torch.cat([env.runner.state.table.tensors[name] for name in names], dim=1))
    if not torch.equal(*found):
        raise ValueError(
            "the recording lacks some of the task's cameras, colours or lights, and reset() sets "
            "them from a persistent field that it also changes; record with them in the scene"
        )


def _set_parameters(env: TaskVectorEnv, parameters: Arrays) -> None:
    for name, value in parameters.items():
        env.scene.parameters[name].set(value)


def _as_snapshot(
    env: TaskVectorEnv, provenance: Provenance, parts: Arrays, parameters: Arrays
) -> Snapshot:
    """Return some rows of `starts` as a snapshot that fits the env."""
    declared = env.scene.parameters.items()  # a recording leaves out those that are empty
    empty = {name: each.value.cpu().numpy() for name, each in declared if 0 in each.shape}
    snapshot = Snapshot(SnapshotData.from_parts(parts, parameters | empty, provenance))
    return env.runner.state.fit(snapshot, _WHAT)


def _show(env: TaskVectorEnv, provenance: Provenance, parts: Arrays) -> None:
    """Write a recorded state into the env, as far as it fits."""
    for name, part in fitting_parts(env, provenance, parts).items():
        env.runner.state.table.tensors[name].copy_(torch.from_numpy(part))

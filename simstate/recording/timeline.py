"""One recorded episode, as frames that an env can be put into in any order."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch

from simstate.recording import chunks
from simstate.recording.batches import replayable_steps
from simstate.recording.diagnosis import MOTION, diagnose
from simstate.recording.folder import Manifest
from simstate.recording.replay import (
    ReplayStep,
    check_scene,
    first_start,
    fitting_parts,
    is_replaced,
    likely_causes,
    parameters_before,
    replay,
    step_number,
)
from simstate.recording.step_buffer import NO_SUCCESS
from simstate.scene.labels import Labels
from simstate.storage.files import Arrays, under
from simstate.vector.actions import ACTION
from simstate.vector.agents import AGENTS
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import Fault
from simstate.vector.results import Info, named_leaves, without_masks

_WIDEST_INFO = 64  # the most numbers in an entry of the info that is kept
_NOT_THE_TASKS = ("fault", "final_obs", "final_info")  # keys of the info


@dataclass(frozen=True)
class TimelineFrame:
    """What is known of an episode after some of its steps.

    Attributes:
        step: The number of those steps.
        shown: The step whose state the env is in: this one, or else the last before it whose state
            is known and finite. If there is none, the env is as new and this is `None`.
        why_not_shown: Why that is not this step, or else nothing.
        action: The parts of the step's action, by name. The first frame has none.
        results: The step's "reward", and the entries of its info that are known, by their paths.
        fault: The step's fault.
        causes: A phrase for each cause of that fault.
    """

    step: int
    shown: int | None
    why_not_shown: str
    action: Arrays
    results: Arrays
    fault: Fault
    causes: list[str]


class ReplayEnv:
    """A batch of one, into which whole states are written.

    Attributes:
        env: The batch, of the recording's task and model.
        manifest: What the recording says of itself.
        new_row: The state of an env that has just been reset, as a row of `layout`.
    """

    def __init__(self, env: TaskVectorEnv, manifest: Manifest) -> None:
        check_scene(env, manifest.provenance)
        self.env = env
        self.manifest = manifest
        self._table = env.runner.state.table
        self._write = self._table.writer(lambda name: True)
        self.layout = self._table.layout
        env.reset(seed=0)
        self.labels = env.snapshot().data.labels or Labels()
        self.new_row = self.read()

    def read(self) -> np.ndarray:
        """Return the env's state as a row of `layout`."""
        with self.env.scene.simulation.context.lock:
            return self._table.read()[0].cpu().numpy()

    def write(self, row: np.ndarray, parameters: Arrays) -> None:
        """Put the env into the state of a row, and set those of some parameters that it has."""
        env = self.env
        with env.scene.simulation.context.lock:
            self._write(torch.tensor(row[None], device=env.device))
            env.runner.episodes.follow_state()
            env.runner.episodes.actions.clear()  # or a bad one would renew the env at a read
            for name in parameters.keys() & env.scene.parameters.keys():
                env.scene.parameters[name].set(parameters[name])

    def list_contacts(self) -> np.ndarray:
        """Return the contacts that the engine has now, as rows of a point and a force."""
        simulation = self.env.scene.simulation
        with simulation.context.lock:
            rows = simulation.engine.list_contacts(slice(1))[0].cpu().numpy()
        return rows[~np.isnan(rows[:, 0])]

    def rows_of(self, parts: Arrays, rows: np.ndarray) -> np.ndarray:
        """Return some rows with the parts of as many recorded states in place of their own."""
        fitting = fitting_parts(self.env, self.manifest.provenance, parts)
        return self.layout.join(self.layout.split(rows) | fitting)


class Timeline:
    """The frames of a trajectory, from its first stored state on.

    A frame's state is stored in the recording, or comes from a replay whose state had the recorded
    hash. No other state is ever shown. The replay also gives the info and the causes of a fault.
    It runs only in `advance`, and only on the recorded kind of device.

    Attributes:
        steps: The frames, each as the number of steps that the episode has taken.
        replayed: The last of those that the replay has reached.
        problem: Why the replay does not give all the frames, or else nothing.
    """

    def __init__(self, alone: ReplayEnv, trajectory: Arrays) -> None:
        self._alone = alone
        self._trajectory = trajectory
        self._first = first = first_start(trajectory)
        self._columns = columns = replayable_steps(trajectory)
        count = len(columns["reward"])
        self.replayed = step_number(trajectory, first) - 1
        self.steps = range(self.replayed, self.replayed + count + 1)
        self._stored = {"reward": columns["reward"], **chunks.columns_of(AGENTS, columns)}
        if "success" in columns and columns["success"][0] != NO_SUCCESS:
            self._stored["success"] = columns["success"] > 0
        self._info: Arrays = {}
        self._has_info = np.zeros(count, bool)
        self._causes: dict[int, list[str]] = {}  # by the frame's index, as the replay found them

        # A start is the state before a step, which is that after the last unless it was written.
        self._starts = np.flatnonzero(columns["starts"] >= 0)
        starts = {
            k: x[columns["starts"][self._starts]] for k, x in under("starts/", trajectory).items()
        }
        self._rows = np.tile(alone.new_row, (count + 1, 1))
        self._rows[self._starts] = alone.rows_of(starts, self._rows[self._starts])
        self._is_known = np.isin(np.arange(count + 1), self._starts)
        if states := under("state/", columns):
            self._rows[1:] = alone.rows_of(states, self._rows[1:])
            self._is_known[:] = True
        self._is_replaced = np.zeros(count + 1, bool)
        self._is_replaced[-1] = is_replaced(alone.env, trajectory, -1)
        self._contacts: dict[int | None, np.ndarray] = {}  # by the frame's step
        self._motion = alone.layout.columns(lambda name: name.startswith(MOTION))

        self.problem = ""
        self._replay: Generator[ReplayStep, None, None] | None = None
        self._paused: np.ndarray | None = None  # the replay's state, while the env shows others
        recorded = alone.manifest.setup.device_type
        if alone.env.device.type == recorded:
            self._replay = replay(alone.env, alone.manifest, trajectory)
        else:
            self.problem = f"it was recorded on {recorded}, so it does not replay on this device"

    @property
    def is_complete(self) -> bool:
        """Whether `advance` has no more to find."""
        return self._replay is None

    def advance(self, count: int) -> None:
        """Replay up to `count` more steps. It leaves the env in some state of that replay."""
        if self._replay is None:
            return
        try:
            if self._paused is None:
                next(self._replay)
                self._keep_state(0)
            else:
                self._alone.write(self._paused, {})
            for _ in range(count):
                if self._replay is not None:
                    self._replay_step(self._replay)
            self._paused = self._alone.read()
        except Exception as error:  # of any code in the task, whose stored states may still fit
            self.problem = f"it does not replay here: {error}"
            self.close()

    def seek(self, step: int) -> TimelineFrame:
        """Put the env into the state after `step` steps, or else the last good one before it."""
        index = self.steps.index(step)
        shown = next((i for i in range(index, -1, -1) if not self._why_not_shown(i)), None)
        row = self._alone.new_row if shown is None else self._rows[shown]
        last = self._first + max((shown or 0) - 1, 0)
        self._alone.write(row, parameters_before(self._trajectory, last))
        number = None if shown is None else self.steps[shown]
        why = self._why_not_shown(index)
        if index == 0:
            return TimelineFrame(step, number, why, {}, {}, Fault(0), [])
        known = self._stored | (self._info if self._has_info[index - 1] else {})
        results = {name: column[index - 1] for name, column in known.items()}
        causes = self._causes.get(index) or self._diagnose(index, [], None)
        return TimelineFrame(
            step, number, why, self._action(index), results, self._fault(index), causes
        )

    def contacts(self, step: int | None) -> np.ndarray | None:
        """Return the contacts of a frame as rows of a point and a force, if its state lacks them.

        MuJoCo Warp lists those of its last step, so only the frames of a replay have any. The C
        engine finds them from the state, and gets `None`.
        """
        if not self._alone.env.scene.simulation.engine.lists_last_step:
            return None
        return self._contacts.get(step, np.zeros((0, 6), np.float32))

    def series(self) -> Arrays:
        """Return the results and actions of every step as `(steps, n)` floats, NaN if unknown."""
        info = {name: _as_floats(column) for name, column in self._info.items()}
        info = {name: np.where(self._has_info[:, None], x, np.nan) for name, x in info.items()}
        stored = self._stored | chunks.columns_of(ACTION, self._columns)
        stored = {name: _as_floats(column) for name, column in stored.items() if column.size}
        return stored | {name: x for name, x in info.items() if name not in stored}

    def close(self) -> None:
        """End the replay, so that the env can serve another timeline."""
        if self._replay is not None:
            self._replay.close()
            self._replay = None

    def _replay_step(self, steps: Generator[ReplayStep, None, None]) -> None:
        """Take the replay's next step, and keep what it repeats of the recording."""
        alone = self._alone
        runner = alone.env.runner
        index = self.steps.index(self.replayed + 1)
        checked: list[np.ndarray] = []
        if self._fault(index):
            runner.reporter.forget()
            runner.episodes.faults.before_check = lambda: checked.append(alone.read())
        try:
            step = next(steps)
        finally:
            runner.episodes.faults.before_check = None
        self.replayed = step.step
        if step.is_recorded_state:
            self._keep_state(index)
            if runner.simulation.engine.lists_last_step:
                self._contacts[step.step] = alone.list_contacts()
        if set(step.differs) <= {"the observation"}:  # which an option may change
            self._keep_info(index, step.info)
            if self._fault(index):
                runner.reporter.poll()  # a GPU has finished the step by now
                states = [alone.layout.split(row[None]) for row in checked]
                self._causes[index] = self._diagnose(index, states, runner.reporter.task_cause())
        elif not (self.problem or step.overflowed):
            causes = likely_causes(alone.env, alone.manifest, self._trajectory, step.new_faults)
            advice = "the set-up is as recorded, so suspect the task; `simstate verify` tests it"
            self.problem = (
                f"its replay differs at step {step.step} in {', '.join(step.differs)}: "
                f"{'; '.join(causes) or advice}"
            )
        is_lost = not step.is_recorded_state and index > self._starts[-1]
        if is_lost or step.step == self.steps[-1]:
            self.close()

    def _keep_state(self, index: int) -> None:
        """Make the env's state that of a frame. What is stored still counts, as no hash has it."""
        row = self._alone.read()[None]
        stored = chunks.row(self._columns, "state", index - 1) if index else {}
        self._rows[index] = (self._alone.rows_of(stored, row) if stored else row)[0]
        self._is_known[index] = True

    def _keep_info(self, index: int, info: Info) -> None:
        own = {key: x for key, x in info.items() if key not in _NOT_THE_TASKS}
        for name, tensor in named_leaves(without_masks(own)).items():
            if 0 < tensor.numel() <= _WIDEST_INFO:
                value = tensor[0].cpu().numpy()
                name = f"info/{name}" if name.partition("/")[0] in ("reward", ACTION) else name
                if name not in self._info:
                    self._info[name] = np.zeros((len(self._has_info), *value.shape), value.dtype)
                self._info[name][index - 1] = value
        self._has_info[index - 1] = True

    def _why_not_shown(self, index: int) -> str:
        if self._is_replaced[index]:
            return f"the {'fault' if self._fault(index) else 'same-step reset'} replaced its state"
        if not self._is_known[index]:
            is_ahead = not self.is_complete and self.steps[index] > self.replayed
            return "the replay has yet to reach it" if is_ahead else "its state was not stored"
        is_finite = np.isfinite(self._rows[index, self._motion].view(np.float32)).all()
        return "" if is_finite else "its state is not finite"

    def _fault(self, index: int) -> Fault:
        return Fault(int(self._columns["fault"][index - 1]))

    def _action(self, index: int) -> Arrays:
        return {name: x[index - 1] for name, x in chunks.columns_of(ACTION, self._columns).items()}

    def _diagnose(self, index: int, checked: list[Arrays], task_cause: str | None) -> list[str]:
        """Describe a step's fault from what is stored, and the states that a replay checked."""
        if not (fault := self._fault(index)):
            return []
        start = self._columns["starts"][index - 1]
        before = chunks.row(self._trajectory, "starts", start) if start >= 0 else None
        before = before or chunks.row(self._columns, "state", index - 2)
        states = [before, *checked, chunks.row(self._columns, "state", index - 1)]
        choices = self._alone.env.runner.episodes.actions.choices
        action = self._action(index)
        return diagnose(fault, action, choices, states, self._alone.labels, task_cause)


def _as_floats(column: np.ndarray) -> np.ndarray:
    return column.reshape(len(column), -1).astype(np.float64)

"""Runs a task with seeded actions, traces its steps, and finds where two traces differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from simstate.buffers.table import Table
from simstate.random.generator import Random
from simstate.structs.names import list_briefly
from simstate.vector.actions import random_actions
from simstate.vector.discovery import make_quiet
from simstate.vector.env import TaskVectorEnv
from simstate.vector.registration import EntryPoint
from simstate.vector.results import Transition, map_tensors, named_leaves

Quantities = dict[str, np.ndarray]  # each has a row per env; causes come before their effects
Trace = dict[int, Quantities]  # by the number of steps since the seeded reset
Policy = Callable[[int], Any]  # gives the actions for the step of a number
_RESULTS = ("observation", "reward", "terminated", "truncated", "info")


@dataclass(frozen=True)
class Trial:
    """A recipe for a run of a task: its options, and random actions that follow from a seed.

    The plain run, which every other is compared with, is `trial.run(trial.make())`.
    """

    entry_point: EntryPoint
    num_envs: int
    steps: int
    seed: int
    options: dict[str, Any]

    def make(self, num_envs: int | None = None, shift: int = 0, **changes: Any) -> TaskVectorEnv:
        """Make a batch that begins with the plain run's env `shift`, with some options changed."""
        offset = {"env_offset": self.options.get("env_offset", 0) + shift}
        options = self.options | offset | changes
        return make_quiet(self.entry_point, num_envs or self.num_envs, options)

    def action(self, env: TaskVectorEnv, step: int, other: bool = False) -> Any:
        """Draw actions that follow from the seed, each env's global id, the step and `other`."""
        offset = env.runner.episodes.counters.env_offset
        rng = Random(self.seed, env.num_envs, device=env.device, env_offset=offset)
        rng.seek(episode=int(other), step=step)
        return random_actions(rng, env.single_action_space)

    def start(self, env: TaskVectorEnv) -> Trace:
        """Reset the env with the seed, and return that as step 0 of a trace."""
        observation, _ = env.reset(seed=self.seed)
        return {0: starting_quantities(env, observation)}

    def play(self, env: TaskVectorEnv, steps: range, policy: Policy | None = None) -> Trace:
        """Take the steps of these numbers, with `action` or else `policy`, and trace them."""
        tracer = Tracer(env, steps.start)
        env.runner.observers.append(tracer)
        try:
            for step in steps:
                env.step(self.action(env, step) if policy is None else policy(step))
        finally:
            env.runner.observers.remove(tracer)
        return tracer.trace

    def run(self, env: TaskVectorEnv, policy: Policy | None = None) -> Trace:
        """Reset the env, take all the steps, close it, and return the trace."""
        trace = self.start(env) | self.play(env, range(self.steps), policy)
        env.close()
        return trace


class Tracer:
    """An `Observer` that keeps every env's whole state after each step, and all that it returned.

    Attributes:
        trace: The steps that it has seen, numbered on from the `finished` steps before them.
    """

    def __init__(self, env: TaskVectorEnv, finished: int) -> None:
        self._table = env.runner.state.table
        self._finished = finished
        self.trace: Trace = {}

    def before_step(self) -> None:
        """Copy nothing, since only what follows a step is compared."""

    def after_step(self, before: None, transition: Transition) -> tuple[Tensor, Transition]:
        """Copy the state and the step's results."""
        return self._table.read(), map_tensors(Tensor.clone, transition)

    def drain(self, samples: Sequence[tuple[Tensor, Transition]]) -> None:
        """Add the samples to the trace, which waits for the device."""
        for rows, transition in samples:
            self._finished += 1
            results = dict(zip(_RESULTS, transition, strict=True))
            self.trace[self._finished] = _quantities(self._table, rows, results)


def starting_quantities(env: TaskVectorEnv, observation: Any) -> Quantities:
    """Return the model's digests, the state and the observation after a reset or a restore."""
    state = env.runner.state
    digests = state.provenance.model.items()
    model = {f"model/{name}": np.full(env.num_envs, int(x, 16)) for name, x in digests}
    return model | _quantities(state.table, state.table.read(), {"observation": observation})


def _quantities(table: Table, rows: Tensor, results: dict[str, Any]) -> Quantities:
    """Bring the rows of a state's table and some results to the host, as named arrays."""
    parts = table.layout.split(rows.cpu().numpy())
    state = {name: parts[name] for name in table.tensors}  # in the table's order, causes first
    return state | {name: x.cpu().numpy() for name, x in named_leaves(results).items()}


def first_difference(
    expected: Trace, actual: Trace, envs: Sequence[int], shift: int = 0
) -> str | None:
    """Name the first step, env and quantity whose bits differ, or return `None` if none does.

    It compares the positions `envs` of `expected`, which lie `shift` places earlier in `actual`.
    """
    rows = np.array(envs)
    for step, now in actual.items():
        then = expected[step]
        for name in now.keys() - then.keys():
            if not name.startswith("model/"):
                return f"step {step}, env {envs[0]}: only one run has {name}"
        pairs = {name: (then[name][rows], now[name][rows - shift]) for name in now if name in then}
        unequal = {name: _unequal(*pair) for name, pair in pairs.items()}
        if (differs := np.any([x.any(axis=1) for x in unequal.values()], axis=0)).any():
            row = int(differs.argmax())
            name, *others = (name for name, x in unequal.items() if x[row].any())
            old, new = (x[row] for x in pairs[name])
            found = _describe(name, old, new, int(unequal[name][row].argmax()))
            also = f"; also {list_briefly(others, 2)}" if others else ""
            return f"step {step}, env {envs[row]}: {found}{also}"
    return None


def _unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return where the bits of two arrays differ, as bools of shape `(envs, elements)`."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return np.ones((len(a), 1), bool)
    return (a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")).reshape(len(a), a[0].size)


def _describe(name: str, expected: np.ndarray, actual: np.ndarray, element: int) -> str:
    """Say how one env's row of a quantity differs, at the flat index `element`."""
    if name.startswith("model/") or expected.shape != actual.shape:
        return f"{name} differs"
    index = [int(i) for i in np.unravel_index(element, actual.shape)] if actual.ndim else ""
    return f"{name}{index} is {actual.flat[element]!s}, not {expected.flat[element]!s}"

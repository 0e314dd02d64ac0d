"""Runs a task with seeded actions, and finds where two runs part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from simstate.random.generator import Random
from simstate.structs.names import list_briefly
from simstate.vector.discovery import make_quiet
from simstate.vector.env import TaskVectorEnv
from simstate.vector.registration import EntryPoint
from simstate.vector.results import named_leaves
from simstate.vector.spaces import random_actions

Quantities = dict[str, np.ndarray]  # each has a row per env; causes come before their effects
Trace = dict[int, Quantities]  # by the number of steps since the seeded reset
_RESULTS = ("observation", "reward", "terminated", "truncated", "info")


@dataclass(frozen=True)
class Trial:
    entry_point: EntryPoint
    num_envs: int
    steps: int
    seed: int
    options: dict[str, Any]

    def make(self, num_envs: int | None = None, shift: int = 0, **changes: Any) -> TaskVectorEnv:
        """Its first env is the one at position `shift` of the plain batch."""
        offset = {"env_offset": self.options.get("env_offset", 0) + shift}
        options = self.options | offset | changes
        return make_quiet(self.entry_point, num_envs or self.num_envs, options)

    def action(self, env: TaskVectorEnv, step: int, other: bool = False) -> torch.Tensor:
        """A function of the seed, the global id and the step. `other` gives different ones."""
        offset = env.runner.episodes.counters.env_offset
        rng = Random(self.seed, env.num_envs, device=env.device, env_offset=offset)
        rng.seek(episode=int(other), step=step)
        return random_actions(rng, env.single_action_space)

    def start(self, env: TaskVectorEnv) -> Trace:
        return {0: quantities(env, env.reset(seed=self.seed)[0])}

    def play(
        self, env: TaskVectorEnv, steps: range, act: Callable[[int], torch.Tensor] | None = None
    ) -> Trace:
        act = act or (lambda step: self.action(env, step))
        return {step + 1: quantities(env, *env.step(act(step))) for step in steps}

    def run(self, env: TaskVectorEnv, act: Callable[[int], torch.Tensor] | None = None) -> Trace:
        """Closes `env`."""
        trace = self.start(env) | self.play(env, range(self.steps), act)
        env.close()
        return trace


def quantities(env: TaskVectorEnv, *results: Any) -> Quantities:
    state = env.runner.state.snapshot().data.parts()
    digests = env.runner.state.provenance.model
    model = {f"model/{name}": np.full(env.num_envs, int(x, 16)) for name, x in digests.items()}
    returned = named_leaves(dict(zip(_RESULTS, results, strict=False)))
    return (
        (model if len(results) == 1 else {})
        | {name: state[name] for name in env.runner.state.table.tensors}
        | {name: tensor.cpu().numpy() for name, tensor in returned.items()}
    )


def first_difference(
    expected: Trace, actual: Trace, envs: Sequence[int], shift: int = 0
) -> str | None:
    """Among the positions `envs` of `expected`, which lie `shift` places earlier in `actual`."""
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
    """`(envs, elements)`: where the bits differ."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return np.ones((len(a), 1), bool)
    return (a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")).reshape(len(a), a[0].size)


def _describe(name: str, expected: np.ndarray, actual: np.ndarray, element: int) -> str:
    if name.startswith("model/") or expected.shape != actual.shape:
        return f"{name} differs"
    index = [int(i) for i in np.unravel_index(element, actual.shape)] if actual.ndim else ""
    return f"{name}{index} is {actual.flat[element]!s}, not {expected.flat[element]!s}"

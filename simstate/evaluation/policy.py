"""Calls a policy so that an episode's actions do not depend on the batch of envs.

A row of a network's output can depend on the size of its batch, on its place in that batch, and on
the state of a generator. So the episodes are divided by their global ids into blocks of `width`.
Each call is for one block, in which an episode always has the same row, and its draws are seeded by
the block and the step. Rows whose episodes are not being played hold copies of one that is.
"""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simstate.compute.tensors import tensors_in
from simstate.rl.actions import for_learner
from simstate.rl.groups import groups_for_rsl_rl
from simstate.vector.actions import ActionBuffer
from simstate.vector.results import map_tensors

Policy = Callable[[Any], Any]
_BY_REJECTION = ("_sample_dirichlet", "_standard_gamma", "poisson", "binomial")  # torch's ops


def has_memory(policy: Policy) -> bool:
    """Tell whether a policy has a `reset`. Every model of rsl-rl has, and says if it needs it."""
    return callable(getattr(policy, "reset", None)) and bool(getattr(policy, "is_recurrent", True))


class BlockPolicy:
    """A policy that acts in a batch of envs, through calls that all have `width` rows.

    Use it inside `isolated`. A policy with memory must be given one block at a time.

    Attributes:
        width: The number of rows in each call.
        has_memory: Whether the policy keeps something from step to step.
    """

    def __init__(
        self, policy: Policy, space: Space[Any], width: int, seed: int, device: torch.device
    ) -> None:
        self.width = width
        self.has_memory = has_memory(policy)
        self._policy = policy
        self._actions = ActionBuffer(space, (width,), device)
        self._learners = for_learner(space, device)
        self._seed = seed
        self._device = device
        self._takes_groups = any(x.__module__.startswith("rsl_rl.") for x in type(policy).__mro__)
        self._rows = lru_cache(partial(_rows_to_gather, width=width, device=device))
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Run the block in evaluation mode, and then put back the modes and the generators."""
        is_module = isinstance(self._policy, torch.nn.Module)
        modules = self._policy.modules() if is_module else ()  # type: ignore[attr-defined]
        modes = {module: module.training for module in modules}
        states = [generator.get_state() for generator in self._generators]
        of_numpy, of_python = np.random.get_state(), random.getstate()
        try:
            for module in modes:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            np.random.set_state(of_numpy)
            random.setstate(of_python)

    def act(self, observation: Any, ids: range, step: int) -> Any:
        """Return every env's action. The first envs play the episodes `ids`, which are at `step`.

        Any further envs get the action of the last episode.
        """
        blocks = range(ids.start // self.width, ids[-1] // self.width + 1)
        firsts = [block * self.width - ids.start for block in blocks]  # the env of each one's row 0
        pieces = [
            self._call(self._gather(observation, first, len(ids)), block, step)
            for block, first in zip(blocks, firsts, strict=True)
        ]
        spare = len(tensors_in(observation)[0]) - len(ids)
        return _join(pieces, slice(-firsts[0], len(ids) - firsts[0]), spare)

    def check(self, before: Any, after: Any, ids: range) -> None:
        """Raise if the policy shows memory that `reset` leaves, or a link between its rows.

        `before` and `after` are the observations around the first step. The policy is left as it
        was after that step.
        """
        block = ids.start // self.width
        first = block * self.width - ids.start

        def call(batch: Any) -> Any:
            return self._call(batch, block, step=0)

        # All rows are of the first episode, so that no verdict depends on the number of envs.
        one, other = (partial(self._gather, each, first, 1) for each in (before, after))
        expected = call(one())
        call(other())
        if not _is_same(call(one()), expected, slice(None)):
            raise ValueError(
                "the policy gave two different actions for the same observation, so its results "
                "would depend on num_envs. If it has memory, give it a method reset() that clears "
                "all of that. If it draws random numbers, take them from the global generator of "
                "torch, NumPy or Python, which evaluate seeds. If it has neither, call "
                "simstate.seed_everything first, for torch's deterministic algorithms"
            )
        unused = torch.Generator("cpu").manual_seed(torch.initial_seed()).get_state()
        if not torch.equal(torch.get_rng_state(), unused):  # so it draws on the CPU
            with _RefusingRejection():
                call(one())
        for kept in (slice(0, None, 2), slice(1, None, 2)):
            mixed = other()
            for target, source in zip(tensors_in(mixed), tensors_in(one()), strict=True):
                target[kept] = source[kept]
            if not _is_same(call(mixed), expected, kept):
                raise ValueError(
                    "the policy's action for one env depends on the observations of the others, so "
                    "its results would depend on num_envs. Look for a batch norm that is not in "
                    "eval() mode, or a statistic over axis 0"
                )
        if self.has_memory:
            self.act(before, ids, step=0)

    def _gather(self, observation: Any, first: int, count: int) -> Any:
        """Copy a block's rows into new tensors, since a kernel can depend on their alignment."""
        rows = self._rows(first, count)
        return map_tensors(lambda x: x.index_select(0, rows), observation)

    def _call(self, batch: Any, block: int, step: int) -> Any:
        """Return a checked copy of the actions for one block."""
        key = f"{self._seed} {block} {step}".encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
        for generator in self._generators:
            generator.manual_seed(seed)
        np.random.seed(seed >> 32)
        random.seed(seed)
        try:
            if step == 0 and self.has_memory:
                self._policy.reset()  # type: ignore[attr-defined]
            if self._takes_groups:
                flat = as_rsl_rl_does(self._policy, batch, self._learners.space)
                actions = self._learners.to_env(flat)
            else:
                actions = self._policy(batch)
        except Exception as error:
            error.add_note(
                f"evaluate called the policy at step {step}, with policy_batch={self.width} rows "
                f"for the global ids from {block * self.width}."
            )
            raise
        try:
            checked = self._actions.check(actions)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"the policy returned {_kind(actions)}, and {error}. It must return only actions, "
                "with a row for each row of the observation, which has "
                f"policy_batch={self.width} whatever num_envs is"
            ) from None
        # A copy, since the policy may use its buffer again.
        return map_tensors(lambda x: x.to(self._device, copy=True), checked)


class _RefusingRejection(TorchFunctionMode):
    """Raises at a draw by rejection on a CPU, where all rows take their tries from one stream."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _BY_REJECTION and result.is_cpu:
            raise ValueError(
                "the policy draws by rejection, as Beta, Gamma, Dirichlet, Poisson and Binomial "
                "do. On a CPU that makes one env's action depend on the others', so its results "
                "would depend on num_envs. Return the distribution's mean instead"
            )
        return result


def _rows_to_gather(first: int, count: int, width: int, device: torch.device) -> Tensor:
    """Return the env that fills each row of a block, if only the first `count` envs may."""
    return torch.arange(first, first + width, device=device).clamp(0, count - 1)


def as_rsl_rl_does(model: Policy, batch: Any, space: Space[Any]) -> Tensor:
    """Call a model of rsl-rl with the groups that `RslRlEnv` would give it."""
    from tensordict import TensorDict  # which rsl-rl has loaded

    groups: dict[Any, Tensor] = groups_for_rsl_rl(batch)
    actions: Tensor = model(TensorDict(groups, batch_size=[len(tensors_in(batch)[0])]))
    shape = space.shape or ()
    return actions.reshape(-1, *shape) if actions[0].numel() == np.prod(shape) else actions


def _join(pieces: list[Any], rows: slice, spare: int) -> Any:
    """Join the blocks' actions, keep `rows`, and repeat the last of those `spare` times."""
    if isinstance(pieces[0], dict):
        return {key: _join([piece[key] for piece in pieces], rows, spare) for key in pieces[0]}
    kept = (torch.cat(pieces) if len(pieces) > 1 else pieces[0])[rows]
    return torch.cat([kept, kept[-1:].expand(spare, *kept.shape[1:])]) if spare else kept


def _is_same(one: Any, other: Any, rows: slice) -> bool:
    """Tell whether two actions are equal in `rows`, where a NaN equals a NaN."""
    pairs = ((a[rows], b[rows]) for a, b in zip(tensors_in(one), tensors_in(other), strict=True))
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"

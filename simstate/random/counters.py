"""Each env's seed and counters, which are all that a draw depends on besides its name and hook."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from simstate.compute.options import one_of, whole_number
from simstate.compute.tensors import as_tensor, is_integer
from simstate.random.definitions import Stream

COUNTER_LIMIT = 2**32  # a global id, an episode and a step each fill one word of the counter


def resolve_seed(seed: Any) -> int:
    """Return a checked 64-bit seed. `None` takes one from the operating system."""
    if seed is None:
        return secrets.randbits(63)
    return whole_number("seed", seed, least=0, below=2**64)


def signed(bits: int) -> int:
    """Return the int64 that has these 64 bits."""
    return bits - 2**64 if bits >= 2**63 else bits


def as_counter(what: str, value: Any, num_envs: int, device: torch.device) -> torch.Tensor:
    """Return one episode or step number, or one per env, as int64 on `device`."""
    counter = as_tensor(value, what=what)
    if not is_integer(counter):
        raise TypeError(f"{what} must be an int, or one int per env, got {counter.dtype}")
    if counter.shape not in ((), (1,), (num_envs,)):
        raise ValueError(
            f"{what} must be one number or have shape ({num_envs},), got {tuple(counter.shape)}"
        )
    counter = counter.long()
    if counter.is_cpu and ((counter < 0) | (counter >= COUNTER_LIMIT)).any():
        raise ValueError(f"{what} must be at least 0 and below 2**32, got {value}")
    return as_tensor(counter, device)


class Counters:
    """Each env's seed, global id, episode and step, as the int64 columns of `table`.

    A task's env owns and moves them, and a `Random` on its own has its own. `hook` names the hook
    that is running, which is part of a draw's key too.
    """

    def __init__(self, seed: int, num_envs: int, env_offset: int, device: torch.device) -> None:
        self.env_offset = whole_number(
            "env_offset", env_offset, least=0, below=COUNTER_LIMIT - num_envs + 1
        )
        with torch.inference_mode(False):
            self.table = torch.zeros((num_envs, 4), dtype=torch.int64, device=device)
            self.seed, self.global_id, self.episode, self.step = (
                self.table[:, i] for i in range(4)
            )
        self.seed.fill_(signed(seed))
        self.global_id.copy_(torch.arange(num_envs, device=device) + self.env_offset)
        self.hook = ""
        self._drawn: set[str] = set()

    @contextmanager
    def running(self, hook: str) -> Iterator[None]:
        """Mark the block as one call of the task's hook `hook`."""
        self.hook = hook
        self._drawn = set()
        try:
            yield
        finally:
            self.hook = ""

    def claim(self, name: str, per: str) -> Stream:
        """Return the stream of a draw. Raise if this call of a hook has drawn `name` already."""
        if not isinstance(name, str):
            raise TypeError(f"a draw's first argument is its name, a str; got {name!r}")
        one_of("per", per, ("step", "episode", "env"))
        if self.hook:
            if name in self._drawn:
                raise ValueError(
                    f"{name!r} was drawn twice in one call of {self.hook}, which would repeat the "
                    "same numbers; give each draw its own name"
                )
            self._drawn.add(name)
        label = "\0".join([per, self.hook if per == "step" else "", name])
        digest = hashlib.blake2b(label.encode(), digest_size=8).digest()
        salt = int.from_bytes(digest, "little", signed=True)
        return Stream(salt, by_episode=per != "env", by_step=per == "step")

"""The processes of a run: several under `torchrun`, or else one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from simstate.compute.options import resolve_device

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the processes of a run, and its ways to talk to them.

    Attributes:
        rank: The index of this process.
        size: The number of processes.
        device: The device of this process.
        is_launched: Whether `torchrun` started it.
    """

    rank: int
    size: int
    device: torch.device
    is_launched: bool

    @classmethod
    def find(cls, device: str | None) -> "Ranks":
        """Read the ranks from the environment variables that `torchrun` sets, if it did.

        Under `torchrun`, a process on CUDA takes the GPU of its local rank.
        """
        found = resolve_device(device)
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls(rank=0, size=1, device=found, is_launched=False)
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        if found.type == "cuda":
            local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            if device not in (None, "cuda"):
                raise ValueError("under torchrun each process takes its own GPU; use --device cuda")
            if local > torch.cuda.device_count():
                raise ValueError(
                    f"{local} processes need a GPU each, but there are {torch.cuda.device_count()}"
                )
            found = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        return cls(rank=rank, size=size, device=found, is_launched=True)

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which alone prints and touches the run's folder."""
        return self.rank == 0

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Select this process's GPU, and join the process group for the `with` block."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not self.is_launched or distributed.is_initialized():
            yield
            return
        distributed.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks. All must call it."""
        values: list[Any] = [value] * self.size
        if self.is_launched:
            distributed.all_gather_object(values, value)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in rank 0, and return its result in every rank, or raise in all."""
        if not self.is_launched:
            return work()
        outcome: list[Any] = [None, None]  # the result, and the message of an error
        if self.is_first:
            try:
                outcome[0] = work()
            except Exception as error:
                distributed.broadcast_object_list([None, str(error)])
                raise
        distributed.broadcast_object_list(outcome)
        result, message = outcome
        if message is not None:
            raise RuntimeError(message)
        return result

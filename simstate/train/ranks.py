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
    rank: int
    size: int
    device: torch.device
    is_launched: bool  # by torchrun

    @classmethod
    def find(cls, device: str | None) -> "Ranks":
        """Under `torchrun`, a process takes the GPU of its local rank."""
        found = resolve_device(device)
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls(0, 1, found, False)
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
        return cls(rank, size, found, True)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def connected(self) -> Iterator[None]:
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
        """Every rank's, for every rank."""
        values: list[Any] = [value] * self.size
        if self.is_launched:
            distributed.all_gather_object(values, value)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Only rank 0 touches the run's folder. All ranks get its result, or else fail with it."""
        if not self.is_launched:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except Exception as error:
                distributed.broadcast_object_list([None, str(error)])
                raise
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise RuntimeError(outcome[1])
        return outcome[0]

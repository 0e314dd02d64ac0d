"""Errors for bad input that only the device has seen, raised later without waiting for it."""

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, shared_launcher
from simstate.compute.tensors import host_mailbox

wp.set_module_options(MODULE)

_LARGEST = 2**31 - 1


@wp.func
def refuse(mailbox_out: wp.array[wp.int64], code: int, number: wp.int64) -> None:
    """Post a refusal unless one is waiting. It is one word, so Python never reads half of it."""
    shown = wp.clamp(number, wp.int64(-_LARGEST), wp.int64(_LARGEST)) + wp.int64(_LARGEST)
    if mailbox_out[0] == wp.int64(0):
        mailbox_out[0] = wp.int64(code) << wp.int64(32) | shown


@wp.kernel
def _refuse_where(
    bad_in: wp.array[wp.bool],
    numbers_in: wp.array[wp.int64],
    code: int,
    mailbox_out: wp.array[wp.int64],
) -> None:
    i = wp.tid()
    if bad_in[i]:
        number = wp.int64(i)
        if numbers_in:
            number = numbers_in[i]
        refuse(mailbox_out, code, number)


class Refusals:
    """The errors that kernels report when they drop a row of a write.

    A kernel writes why into `mailbox`, which lies in host memory. That holds one refusal at a time:
    the others that come before the next `poll` are not named.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._errors = list[tuple[type[Exception], str, str]]()
        with torch.inference_mode(False):
            self.mailbox = host_mailbox(1, device)
        self._word = self.mailbox.numpy().data

    def code(
        self, kind: type[Exception], before: str, after: str = "", dropped: str = "that row"
    ) -> int:
        """Return what a kernel posts to have `kind` raised, with its number between two texts."""
        if self._device.type == "cuda":
            after += f". An earlier write on the GPU dropped {dropped}"
        if (kind, before, after) not in self._errors:
            self._errors.append((kind, before, after))
        return self._errors.index((kind, before, after)) + 1

    def post(self, code: int, bad: Tensor, numbers: Tensor | None = None) -> None:
        """Refuse if any of `bad` is true, with its entry of `numbers` or else its position."""
        shared_launcher(_refuse_where, self._device)((len(bad),), bad, numbers, code, self.mailbox)

    def poll(self, *, wait: bool = False) -> None:
        """Raise the refusal that has arrived, if any. With `wait`, wait for the device first."""
        if wait:
            self._wait()
        if word := self._word[0]:
            self._word[0] = 0
            kind, before, after = self._errors[(word >> 32) - 1]
            raise kind(f"{before}{word % 2**32 - _LARGEST}{after}")

    def forget(self) -> None:
        """Wait for the device, and discard any refusal so far."""
        self._wait()
        self._word[0] = 0

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

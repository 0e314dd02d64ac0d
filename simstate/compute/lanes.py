"""Lets the threads of a CUDA warp share one env's work, as its lanes. A CPU has one lane.

Launch over `(num_envs, lanes(device))`. All of an env's lanes must reach `sync` and `bitwise_or`.
"""

import torch
import warp as wp


def lanes(device: torch.device | wp.Device) -> int:
    return 32 if str(device).startswith("cuda") else 1


def _code(on_gpu: str, on_cpu: str) -> str:
    return f"#ifdef __CUDA_ARCH__\n{on_gpu}\n#else\n{on_cpu}\n#endif\n"


_SHUFFLES = "for (int far = 16; far; far /= 2) bits |= __shfl_xor_sync(~0u, bits, far);"


@wp.func_native(_code("return 32;", "return 1;"))
def count() -> int:  # type: ignore[empty-body]
    """`lanes`, within a kernel."""


@wp.func_native(_code("__syncwarp();", ""))
def sync():  # type: ignore[no-untyped-def]  # noqa: ANN201
    """Waits for the other lanes, and makes their writes visible."""


@wp.func_native(_code(_SHUFFLES, "") + "return bits;\n")
def bitwise_or(bits: int) -> int:  # type: ignore[empty-body]
    """Over all the lanes."""

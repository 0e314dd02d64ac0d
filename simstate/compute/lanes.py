"""Lanes, the threads of a CUDA warp that share one env's work. A CPU has one lane.

Launch over `(num_envs, lanes(device))`. All of an env's lanes must reach each call that joins them.
"""

import torch
import warp as wp


def lanes(device: torch.device | wp.Device) -> int:
    """Return the number of lanes that an env has on `device`."""
    return 32 if str(device).startswith("cuda") else 1


def _code(on_gpu: str, on_cpu: str) -> str:
    return f"#ifdef __CUDA_ARCH__\n{on_gpu}\n#else\n{on_cpu}\n#endif\n"


_SHUFFLES = "for (int far = 16; far; far /= 2) bits |= __shfl_xor_sync(~0u, bits, far);"


@wp.func_native(_code("return 32;", "return 1;"))
def count() -> int:  # type: ignore[empty-body]
    """Return the number of lanes, from within a kernel."""


@wp.func_native(_code("__syncwarp();", ""))
def sync():  # type: ignore[no-untyped-def]  # noqa: ANN201
    """Wait for the other lanes, and make their writes visible."""


@wp.func_native(_code(_SHUFFLES, "") + "return bits;\n")
def bitwise_or(bits: int) -> int:  # type: ignore[empty-body]
    """Return the OR of `bits` over all the lanes."""


_BALLOT = """unsigned flags = __ballot_sync(~0u, flag);
return wp::vec2i(__popc(flags & ((1u << threadIdx.x % 32) - 1)), __popc(flags));"""
_SUM = "for (int far = 16; far; far /= 2) value += __shfl_xor_sync(~0u, value, far);"


@wp.func_native(_code(_BALLOT, "return wp::vec2i(0, flag);"))
def rank(flag: bool) -> wp.vec2i:
    """Count the lanes whose flag is set: those before this one, and all of them."""


@wp.func_native(_code("return __fns(__ballot_sync(~0u, flag), 0, rank + 1);", "return 0;"))
def with_rank(flag: bool, rank: int) -> int:  # type: ignore[empty-body]
    """Return the lane whose flag is set and has `rank` set ones before it, if there is one."""


@wp.func_native(_code("return __shfl_sync(~0u, value, lane);", "return value;"))
def read(value: int, lane: int) -> int:  # type: ignore[empty-body]
    """Return the `value` that another lane has."""


@wp.func_native(_code(_SUM, "") + "return value;\n")
def total(value: float) -> float:  # type: ignore[empty-body]
    """Return the sum of `value` over all the lanes, in a fixed order and the same for each."""


def scratch(floats: int) -> wp.Function:
    """Make a Warp function that returns the address of `floats` floats of shared memory.

    On a CPU, and where `floats` is 0, that function returns the address that it is passed.
    """
    otherwise = "return address;"
    shared = f"__shared__ float memory[{floats}]; return (wp::uint64)memory;"

    @wp.func_native(_code(shared if floats else otherwise, otherwise))
    def place(address: wp.uint64) -> wp.uint64: ...

    return place

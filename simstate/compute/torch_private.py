"""Every private part of torch that simstate uses.

No other module imports one. Importing this module fails, and names the part, if the installed
version lacks one.
"""

from importlib import import_module
from operator import attrgetter
from typing import Any

import torch

TESTED = "2.11 to 2.16"


def _find(module: str, name: str) -> Any:
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError):
        raise ImportError(
            f"torch {torch.__version__} lacks {module}.{name}, which simstate needs. Install a "
            f"release of torch from {TESTED}"
        ) from None


has_storage = _find("torch._C", "_has_storage")
version_of = _find("torch", "Tensor._version").__get__  # counts a tensor's changes in place
TorchDispatchMode = _find("torch.utils._python_dispatch", "TorchDispatchMode")
is_in_dispatch_mode = _find("torch.utils._python_dispatch", "is_in_torch_dispatch_mode")
tree_leaves = _find("torch.utils._pytree", "tree_leaves")
tree_map_only = _find("torch.utils._pytree", "tree_map_only")
# A CPU build has no streams. The public way to the handle takes some microseconds longer.
current_raw_stream: Any = (
    _find("torch._C", "_cuda_getCurrentRawStream") if torch.backends.cuda.is_built() else None
)
schema_of = attrgetter("_schema")  # of an op


def compile_graph(graph: Any, examples: list[torch.Tensor], options: dict[str, Any]) -> Any:
    """Compile an FX graph with the compiler behind `torch.compile`, which is slow to import.

    Unlike `torch.compile`, it never compiles again when a global setting changes, which could
    happen inside the capture of a CUDA graph.
    """
    return _find("torch._inductor", "compile")(graph, examples, options)

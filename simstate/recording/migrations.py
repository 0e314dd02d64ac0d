"""What it takes to check a replay against a recording of format version 1 or 2."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from simstate.buffers.table import Layout
from simstate.recording.hashes import hash_rows


def chained_observation_hashes(tensors: Mapping[str, Tensor]) -> np.ndarray:
    """Hash each env's observations as those versions did: like a state, a word for each byte."""
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    rows = torch.from_numpy(Layout.of(arrays).join(arrays))
    columns = torch.from_numpy(np.arange(rows.shape[1], dtype=np.int32))
    return hash_rows(rows, columns).numpy()

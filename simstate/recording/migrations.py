"""What it takes to check a replay against a recording of format version 1 or 2."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from simstate.buffers.table import Layout
from simstate.recording.hashes import hash_rows


def chained_observation_hash(tensors: Mapping[str, Tensor]) -> int:
    """Hash env 0's observations as those versions did: like a state, with a word for each byte."""
    arrays = {name: tensor[:1].cpu().numpy() for name, tensor in tensors.items()}
    rows = torch.from_numpy(Layout.of(arrays).join(arrays))
    columns = torch.from_numpy(np.arange(rows.shape[1], dtype=np.int32))
    return int(hash_rows(rows, columns))

"""Checkpoints, which hold all that a run needs to go on as if it had never stopped."""

from __future__ import annotations

import hashlib
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simstate.compute.tensors import without_filling
from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.storage.encoding import decode, encode
from simstate.storage.files import Arrays
from simstate.storage.formats import CHECKPOINT
from simstate.train.curve import HASH, Curve
from simstate.train.interface import Interface
from simstate.train.networks import MODELS, Networks
from simstate.train.plan import Plan
from simstate.vector.results import map_tensors

SCRIPT_HASH = "the hash of the script"  # its key among a checkpoint's conditions
_TREES = ("learner", "ranks")  # the fields whose nested tensors are stored as arrays


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run after some iterations, as its file stores it.

    Attributes:
        plan: The run's options.
        conditions: The versions, device model and source hashes of its last iteration.
        seconds: The time spent in iterations.
        curve: A row for each iteration done.
        networks: What the networks see, and how they are made.
        interface: The env around the policy, or `None` in a file of a format before 4.
        learner: The networks, normalisers and optimiser, as rsl-rl saves them.
        ranks: The result of `process_state` in each process.
    """

    plan: Plan
    conditions: dict[str, str]
    seconds: float
    curve: Curve
    networks: Networks
    interface: Interface | None
    learner: dict[str, Any]
    ranks: list[dict[str, Any]]

    def continues(self, earlier: Checkpoint) -> bool:
        """Return whether this is `earlier`, or a later checkpoint of the same run."""
        is_same_run = self.plan.task == earlier.plan.task and self.plan.seed == earlier.plan.seed
        hashes = [row[HASH] for row in self.curve.rows]
        earlier_hashes = [row[HASH] for row in earlier.curve.rows]
        return is_same_run and hashes[: len(earlier_hashes)] == earlier_hashes

    def to_bytes(self) -> bytes:
        """Return the content of the checkpoint's file."""
        arrays: Arrays = {"curve": np.frombuffer(self.curve.to_csv().encode(), np.uint8)}
        metadata = {name: encode(getattr(self, name), arrays, name) for name in _TREES}
        metadata["plan"] = encode(vars(self.plan))
        metadata["networks"] = encode(vars(self.networks))
        metadata["interface"] = encode(self.interface and vars(self.interface))
        metadata["conditions"] = self.conditions
        metadata["seconds"] = self.seconds
        return CHECKPOINT.to_bytes(arrays, metadata)

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        """Read a checkpoint from its file."""
        _, metadata = CHECKPOINT.load(path, decode=_decode)
        with CHECKPOINT.reading(path):
            metadata["plan"] = Plan(**metadata["plan"])
            metadata["curve"] = Curve.from_csv(metadata["curve"])
            metadata["networks"] = Networks(**metadata["networks"])
            metadata["interface"] = metadata["interface"] and Interface(**metadata["interface"])
            return cls(**metadata)


def _decode(metadata: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    encoded = ("plan", "networks", "interface", *_TREES)
    trees = {name: decode(x, arrays) for name, x in metadata.items() if name in encoded}
    return metadata | trees | {"curve": arrays["curve"].tobytes().decode()}


def process_state(env: Any, ppo: Any) -> dict[str, Any]:
    """Return this rank's part of a checkpoint, on the CPU.

    It holds a snapshot of the envs, their episodes' running sums, the networks' hidden states, and
    the states of the global random generators.
    """
    batch = env.batch
    arrays, metadata = batch.core.snapshot().data.to_stored()
    generators = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if env.device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(env.device)
    on_device = {"sums": batch.totals.sums, "hidden": _hidden_states(ppo)}
    tensors = map_tensors(torch.Tensor.cpu, on_device)
    if (demand := batch.core.scene.simulation.engine.overflows.demand.cpu()).any():
        tensors["demand"] = demand  # the capacities that have grown follow from it
    return {"snapshot": arrays, "about": metadata, "generators": generators, **tensors}


def _hidden_states(ppo: Any) -> dict[str, Any]:
    """Return the hidden states of the networks that are recurrent, which rsl-rl does not save."""
    states = {name: getattr(ppo, name).get_hidden_state() for name in MODELS}
    return {name: state for name, state in states.items() if state is not None}


def restore_process(env: Any, ppo: Any, state: dict[str, Any]) -> None:
    """Put this rank's envs, hidden states and generators back as `process_state` found them."""
    sums, hidden = map_tensors(lambda x: x.to(env.device), (state["sums"], state["hidden"]))
    if "demand" in state:
        engine = env.batch.core.scene.simulation.engine
        engine.overflows.demand.copy_(state["demand"])
        engine.grow()
    env.batch.restore(Snapshot(SnapshotData.from_stored(state["snapshot"], state["about"])), sums)
    for name, tensors in hidden.items():
        getattr(ppo, name).reset(hidden_state=tensors)
    generators = state["generators"]
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["torch"])
    if "cuda" in generators:
        torch.cuda.set_rng_state(generators["cuda"], env.device)


@without_filling()
def weights_hash(learner: dict[str, Any]) -> str:
    """Return the SHA-256 of the actor's and the critic's tensors, in the order of their names.

    It raises for weights that are not finite, so that they never replace a good checkpoint.
    """
    models = (learner["actor_state_dict"], learner["critic_state_dict"])
    tensors = [model[name].flatten() for model in models for name in sorted(model)]
    if not torch.cat([x for x in tensors if x.is_floating_point()]).isfinite().all():
        raise RuntimeError("the weights are no longer finite; try a lower learning rate")
    data = torch.cat([tensor.view(torch.uint8) for tensor in tensors])  # one copy to the host
    return hashlib.sha256(data.cpu().numpy().data).hexdigest()

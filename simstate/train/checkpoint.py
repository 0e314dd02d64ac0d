"""All that a run needs in order to go on as if it had never stopped, and its file."""

from __future__ import annotations

import hashlib
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.storage.encoding import decode, encode
from simstate.storage.files import Arrays
from simstate.storage.formats import CHECKPOINT
from simstate.train.curve import HASH, Curve
from simstate.train.plan import Plan
from simstate.vector.results import map_tensors

_TREES = ("learner", "ranks")


@dataclass(frozen=True)
class Checkpoint:
    plan: Plan
    conditions: dict[str, str]
    seconds: float  # spent in iterations
    curve: Curve  # a row for each iteration done
    learner: dict[str, Any]  # as rsl-rl saves it: networks, normalisers and optimiser
    ranks: list[dict[str, Any]]  # of `process_state`

    def continues(self, earlier: Checkpoint) -> bool:
        """Whether this is `earlier`, or a later checkpoint of the same run."""
        runs = [(each.plan.task, each.plan.seed) for each in (self, earlier)]
        hashes = [[row[HASH] for row in each.curve.rows] for each in (self, earlier)]
        return runs[0] == runs[1] and hashes[0][: len(hashes[1])] == hashes[1]

    def to_bytes(self) -> bytes:
        arrays: Arrays = {"curve": np.frombuffer(self.curve.to_csv().encode(), np.uint8)}
        about = {name: encode(getattr(self, name), arrays, name) for name in _TREES}
        about |= {"plan": encode(vars(self.plan)), "conditions": self.conditions}
        return CHECKPOINT.to_bytes(arrays, about | {"seconds": self.seconds})

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        _, about = CHECKPOINT.load(path, decode=_decode)
        with CHECKPOINT.reading(path):
            curve = Curve.from_csv(about["curve"])
            return cls(**about | {"plan": Plan(**about["plan"]), "curve": curve})


def _decode(about: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    trees = {name: decode(about[name], arrays) for name in ("plan", *_TREES)}
    return about | trees | {"curve": arrays["curve"].tobytes().decode()}


def process_state(env: Any, ppo: Any) -> dict[str, Any]:
    """One rank's envs, their statistics and hidden states, and its generators, on the CPU."""
    batch = env.batch
    arrays, about = batch.core.snapshot().data.to_stored()
    generators = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if env.device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(env.device)
    tensors = map_tensors(torch.Tensor.cpu, {"sums": batch.totals.sums, "hidden": _hidden(ppo)})
    if (demand := batch.core.scene.simulation.engine.overflows.demand.cpu()).any():
        tensors["demand"] = demand  # from which the capacities that have grown follow
    return {"snapshot": arrays, "about": about, "generators": generators, **tensors}


def _hidden(ppo: Any) -> dict[str, Any]:
    """Of the networks that are recurrent. rsl-rl does not save these."""
    states = {name: getattr(ppo, name).get_hidden_state() for name in ("actor", "critic")}
    return {name: state for name, state in states.items() if state is not None}


def restore_process(env: Any, ppo: Any, state: dict[str, Any]) -> None:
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


def weights_hash(learner: dict[str, Any]) -> str:
    """SHA-256 of the bytes of the actor's and critic's tensors, in the order of their names.

    It refuses weights that are not finite, so that they never replace a good checkpoint.
    """
    models = (learner["actor_state_dict"], learner["critic_state_dict"])
    tensors = [model[name].flatten() for model in models for name in sorted(model)]
    if not torch.cat([x for x in tensors if x.is_floating_point()]).isfinite().all():
        raise RuntimeError("the weights are no longer finite; try a lower learning rate")
    data = torch.cat([tensor.view(torch.uint8) for tensor in tensors])  # one copy to the host
    return hashlib.sha256(data.cpu().numpy().tobytes()).hexdigest()

"""All that a run needs in order to go on as if it had never stopped, and its file."""

from __future__ import annotations

import hashlib
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simstate.repro.encoding import decode, encode
from simstate.scene.snapshot import Snapshot
from simstate.scene.storage import Arrays, Format
from simstate.train.curve import Curve
from simstate.train.plan import Plan

_FORMAT = Format("checkpoint", 1)
_TREES = ("learner", "ranks")


@dataclass(frozen=True)
class Checkpoint:
    plan: Plan
    conditions: dict[str, str]
    seconds: float  # spent in iterations
    curve: Curve  # a row for each iteration done
    learner: dict[str, Any]  # as rsl-rl saves it: networks, normalisers and optimiser
    ranks: list[dict[str, Any]]  # of `process_state`

    def save(self, path: Path) -> None:
        arrays: Arrays = {"curve": np.frombuffer(self.curve.to_csv().encode(), np.uint8)}
        about = {name: encode(getattr(self, name), arrays, name) for name in _TREES}
        about |= {"plan": encode(asdict(self.plan)), "conditions": self.conditions}
        _FORMAT.save(path, arrays, about | {"seconds": self.seconds})

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        arrays, about = _FORMAT.load(path)
        with _FORMAT.reading(path):
            return cls(
                plan=Plan(**decode(about["plan"])),
                conditions=about["conditions"],
                seconds=about["seconds"],
                curve=Curve.from_csv(arrays["curve"].tobytes().decode()),
                **{name: decode(about[name], arrays) for name in _TREES},
            )


def process_state(env: Any) -> dict[str, Any]:
    """One rank's envs, their running statistics, and its generators. It is all on the CPU."""
    batch = env._batch
    arrays, about = batch.core.snapshot()._contents()
    generators = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if env.device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(env.device)
    sums = {name: total.cpu() for name, total in batch.totals.sums.items()}
    return {"snapshot": arrays, "about": about, "sums": sums, "generators": generators}


def restore_process(env: Any, state: dict[str, Any]) -> None:
    env._batch.restore(Snapshot._from_contents(state["snapshot"], state["about"]), state["sums"])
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

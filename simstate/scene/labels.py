"""Names the columns of a scene's state, so that a scene with another model can find its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import mujoco

from simstate.engines.actuation import servo_kind
from simstate.structs.contents import Contents
from simstate.structs.names import list_briefly

_Runs = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Labels:
    """For some parts of a state, the label and width of each run of columns, in their order.

    A label is the name of a joint or an actuator with its kind, as in "knee (hinge)", so columns
    with the same label mean the same. Files store them under the key "labels".
    """

    parts: tuple[tuple[str, _Runs], ...] = ()

    @classmethod
    def of(cls, model: mujoco.MjModel, contents: Contents) -> Labels:
        """Label a scene's joint buffers, and what its engine carries of joints and actuators."""
        parts: dict[str, list[tuple[str, int]]] = defaultdict(list)
        springs = {model.nplastic: ""}  # by their addresses
        for joint in map(model.joint, range(model.njnt)):
            kind = _word(mujoco.mjtJoint(joint.type[0]))
            body = model.body(joint.bodyid[0]).name
            name = contents.handles[body][0].name if kind == "free" else joint.name
            label = springs[model.jnt_plasticadr[joint.id]] = f"{name} ({kind})"
            parts["engine/qacc_warmstart"].append((label, len(joint.armature)))
            for part, width in (("qpos", len(joint.qpos0)), ("qvel", len(joint.armature))):
                parts[f"engine/{part}"].append((label, width))
                if kind != "free":
                    robot, _, own_label = label.partition("/")
                    parts[f"{part}/{robot}"].append((own_label, width))
        for i in range(model.ntendon):
            springs[model.tendon_plasticadr[i]] = f"{model.tendon(i).name or i} (tendon)"
        for start, end in pairwise(sorted(springs.keys() - {-1})):
            parts["engine/plastic"].append((springs[start], int(end - start)))
        for i in range(model.nactuator):
            robot, _, name = model.actuator(i).name.partition("/")
            servo = servo_kind(model, i)
            label = f"{name} ({f'{servo} servo' if servo else 'motor'})"
            parts[f"ctrl/{robot}"].append((label, int(model.actuator_ctrlnum[i])))
            if width := int(model.actuator_actnum[i]):
                dynamics = _word(mujoco.mjtDyn(model.actuator_dyntype[i])).removesuffix("exact")
                parts["engine/act"].append((f"{robot}/{label}, {dynamics}", width))
        return cls.from_stored(parts)

    @classmethod
    def from_stored(cls, parts: Mapping[str, Any]) -> Labels:
        """Undo `to_stored`."""
        return cls(tuple((name, tuple(map(tuple, parts[name]))) for name in sorted(parts)))

    def to_stored(self) -> dict[str, _Runs]:
        """Return the runs of each part, as a file's JSON has them."""
        return dict(self.parts)

    def spans(self, part: str) -> dict[str, range]:
        """Return the columns of each label in a part, which has none if it is not labelled."""
        runs = next((runs for name, runs in self.parts if name == part), ())
        edges = pairwise(accumulate((width for _, width in runs), initial=0))
        return {label: range(*edge) for (label, _), edge in zip(runs, edges, strict=True)}

    def describe(self, part: str) -> str:
        """List the labels of a part for an error message."""
        return list_briefly(list(self.spans(part)), most=12)


def _word(member: Any) -> str:
    """Return the last word of one of MuJoCo's enums, such as "hinge" for `mjJNT_HINGE`."""
    return member.name.partition("_")[2].lower()

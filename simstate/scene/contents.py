"""The handles of a scene, and where each one lies in the buffers."""

from collections.abc import Sequence

import mujoco
import torch

from simstate.buffers.context import WriteContext
from simstate.engines.protocol import Buffers
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import STATE_WIDTH, Actor, Body
from simstate.structs.fields import Field, Parameter

_JOINT_BUFFERS = ("qpos", "qvel", "ctrl")


class Contents:
    """Everything is in the order of adding, which is also the model's."""

    def __init__(self) -> None:
        self.actors: dict[str, Actor] = {}
        self.articulations: dict[str, Articulation] = {}
        self.fields: dict[str, Field] = {}
        self.parameters: dict[str, Parameter] = {}
        # For each body of the model, the handles on its row. The first of them owns the row.
        self._handles: dict[str, list[Body]] = {}

    def __contains__(self, name: str) -> bool:
        kinds = (self.actors, self.articulations, self.fields, self.parameters)
        return any(name in kind for kind in kinds)

    def add_actor(self, actor: Actor, body_name: str) -> None:
        self.actors[actor.name] = actor
        self._handles[body_name] = [actor]

    def add_articulation(self, articulation: Articulation, roots: Sequence[str]) -> None:
        self.articulations[articulation.name] = articulation
        for root in roots:
            self._handles[f"{articulation.name}/{root}"] = [articulation]
        for link in articulation.links_map.values():
            self._handles.setdefault(link.name, []).append(link)
        for actor in articulation.actors_map.values():
            self.add_actor(actor, actor.name)

    def allocate(
        self, model: mujoco.MjModel, num_envs: int, device: torch.device
    ) -> tuple[Buffers, list[str]]:
        """Zeroed buffers, and the name of each body row."""
        owners = [self._handles[model.body(i).name][0] for i in range(1, model.nbody)]
        rows = {owner: row for row, owner in enumerate(dict.fromkeys(owners))}

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros((num_envs, *shape), dtype=torch.float32, device=device)

        qpos, qvel, ctrl = (zeros(sum(self._widths(part))) for part in _JOINT_BUFFERS)
        body_rows = (-1, *(rows[owner] for owner in owners))
        buffers = Buffers(zeros(len(rows), STATE_WIDTH), qpos, qvel, ctrl, body_rows)
        return buffers, [owner.name for owner in rows]

    def bind(self, model: mujoco.MjModel, buffers: Buffers, context: WriteContext) -> None:
        """Gives every handle its views."""
        for name, handles in self._handles.items():
            for handle in handles:
                handle._bind(context, buffers.bodies[:, buffers.body_rows[model.body(name).id]])
        for part in _JOINT_BUFFERS:
            start = 0
            for articulation, width in zip(
                self.articulations.values(), self._widths(part), strict=True
            ):
                matrix = getattr(buffers, part)[:, start : start + width]
                articulation._bind_joints(context, part, matrix)
                start += width
        for field in self.fields.values():
            field._bind(context, len(buffers.bodies))
        for parameter in self.parameters.values():
            parameter._bind(context)

    def _widths(self, part: str) -> list[int]:
        return [articulation._width(part) for articulation in self.articulations.values()]

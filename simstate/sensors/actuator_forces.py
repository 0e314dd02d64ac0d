"""The force that each actuator exerted in the last substep, which its articulation shows."""

import torch
from torch import Tensor

from simstate.buffers.view import View
from simstate.sensors.base import Host, SensorKind


class ActuatorForces(SensorKind):
    """A copy of the engine's `actuator_force`, which its next refresh would overwrite."""

    copies_engine = True

    def bind(self, host: Host) -> None:
        model = host.model
        shape = (host.num_envs, model.nout)
        self._engine = host.engine
        self._forces = torch.zeros(shape, dtype=torch.float32, device=host.context.device)
        for name, articulation in self._contents.articulations.items():
            ids = [model.actuator(f"{name}/{each}").id for each in articulation.actuator_names]
            outputs = [
                int(model.actuator_outadr[i]) + k
                for i in ids
                for k in range(model.actuator_outnum[i])
            ]
            view = View(host.context, name, self._forces, columns=outputs)
            self._contents.bindings[articulation]["actuator_forces"] = view

    def step(self) -> None:
        if self._forces.numel():
            self._forces.copy_(self._engine().actuator_forces)

    def state(self) -> dict[str, Tensor]:
        return {"actuator_forces": self._forces}

"""The sensors that an MJCF model file defines, which the engine itself computes."""

import mujoco
import torch
from torch import Tensor

from simstate.buffers.view import DerivedView, View
from simstate.engines.sensing import needs_constraints
from simstate.sensors.base import Host, SensorKind
from simstate.structs.base import Bindings, Struct


class Sensor(Struct):
    """A sensor of an MJCF model. `Articulation.sensors_map` has them by name.

    Attributes:
        kind: MuJoCo's name for its type, such as "gyro".
        size: How many numbers it reads in each env.
    """

    def __init__(self, name: str, bindings: Bindings, kind: str, size: int) -> None:
        super().__init__(name, bindings)
        self.kind = kind
        self.size = size

    @property
    def value(self) -> Tensor:
        """The reading, of shape `(num_envs, size)`, in the unit and frame that MuJoCo gives it.

        Positions and velocities are current. Forces, accelerations and sensors with a history come
        from the last substep, and a reset zeroes them.
        """
        return self._views["value"].read()


class MjcfSensors(SensorKind):
    """The sensors of a scene's model files, as two copies of the engine's `sensordata`.

    One is of the last substep, and is state. The other is computed when it is read.
    """

    copies_engine = True

    def add(self, prefix: str, model: mujoco.MjModel) -> dict[str, Sensor]:
        """Add the sensors of one file's model, and return them by their names in it."""
        added = {}
        for sensor in map(model.sensor, range(model.nsensor)):
            name = prefix + sensor.name
            kind = mujoco.mjtSensor(sensor.type[0]).name.removeprefix("mjSENS_").lower()
            handle = Sensor(name, self._contents.bindings, kind, int(sensor.dim[0]))
            added[sensor.name] = self.handles[name] = handle
        return added

    def bind(self, host: Host) -> None:
        model = host.model
        context = host.context
        shape = (host.num_envs, model.nsensordata)
        self._engine = host.engine
        self._last_substep = torch.zeros(shape, dtype=torch.float32, device=context.device)
        self._current = self._last_substep.clone()
        self.refresh_collides = needs_constraints(model)
        for name, sensor in self.handles.items():
            index = model.sensor(name).id
            columns = slice(model.sensor_adr[index], model.sensor_adr[index] + sensor.size)
            self._contents.bindings[sensor]["value"] = (
                DerivedView(context, name, self._current[:, columns], self)
                if _follows_from_the_state(model, index)
                else View(context, name, self._last_substep[:, columns])
            )

    def step(self) -> None:
        if self._last_substep.numel():
            self._last_substep.copy_(self._engine().sensor_data)

    def refresh(self) -> None:
        engine = self._engine()
        engine.refresh_sensors()
        self._current.copy_(engine.sensor_data)

    def state(self) -> dict[str, Tensor]:
        return {"sensors": self._last_substep}

    def readings(self) -> list[Tensor]:
        return [self._last_substep, self._current]


def _follows_from_the_state(model: mujoco.MjModel, sensor: int) -> bool:
    """Tell whether a sensor needs neither a solve nor a history."""
    stage = model.sensor_needstage[sensor]
    return bool(stage < mujoco.mjtStage.mjSTAGE_ACC.value and model.sensor_historyadr[sensor] < 0)

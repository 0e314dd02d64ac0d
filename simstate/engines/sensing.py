"""The buffers of what a step measures: actuator forces, sensors and contacts."""

from dataclasses import dataclass

import mujoco
import numpy as np
import torch

DISTANCE_SENSORS = ("GEOMDIST", "GEOMNORMAL", "GEOMFROMTO")
_NEED_CONSTRAINTS = (
    *("JOINTLIMITPOS", "JOINTLIMITVEL", "TENDONLIMITPOS", "TENDONLIMITVEL"),
    *(*DISTANCE_SENSORS, "CONTACT", "TACTILE", "E_KINETIC"),
)


@dataclass(frozen=True)
class Watch:
    """The contacts of the bodies `own` with the bodies `others`. The two share no body."""

    own: tuple[int, ...]
    others: tuple[int, ...]


class Readings:
    """`last_substep` is state: a step fills it and a reset zeroes it. Three blocks divide it."""

    def __init__(
        self, model: mujoco.MjModel, watches: int, num_envs: int, device: torch.device
    ) -> None:
        widths = [model.nout, model.nsensordata, 4 * watches]
        self.last_substep = torch.zeros(num_envs, sum(widths), dtype=torch.float32, device=device)
        # Each watch has four columns: the force on it, and 1 if a contact presses on it.
        self.actuator_forces, self.sensors, self.contacts = self.last_substep.split(widths, dim=1)
        self.current_sensors = self.sensors.clone()

    def keep(self, actuator_forces: torch.Tensor, sensors: torch.Tensor) -> None:
        """Copies what the engine's next refresh would overwrite."""
        for block, values in ((self.actuator_forces, actuator_forces), (self.sensors, sensors)):
            if block.numel():
                block.copy_(values)


def is_current(model: mujoco.MjModel, sensor: int) -> bool:
    """Whether a sensor follows from the state alone, without a solve."""
    stage = model.sensor_needstage[sensor]
    return bool(stage < mujoco.mjtStage.mjSTAGE_ACC.value and model.sensor_historyadr[sensor] < 0)


def sensors_of(model: mujoco.MjModel, *kinds: str) -> np.ndarray:
    """A mask of the sensors that have one of these types, named as after `mjSENS_`."""
    types = [getattr(mujoco.mjtSensor, f"mjSENS_{kind}").value for kind in kinds]
    return np.isin(model.sensor_type, types)


def has_adhesive_contacts(model: mujoco.MjModel) -> bool:
    return bool(model.geom_adhesion.any() or model.pair_adhesion.any())


def has_sensor(model: mujoco.MjModel, *kinds: str) -> bool:
    return bool(sensors_of(model, *kinds).any())


def needs_constraints(model: mujoco.MjModel) -> bool:
    """Whether a sensor of positions or velocities needs the contacts or constraint rows."""
    adhesion = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_BODY).any()
    return bool(adhesion or has_sensor(model, *_NEED_CONSTRAINTS))


def sensor_kind(model: mujoco.MjModel, sensor: int) -> str:
    return mujoco.mjtSensor(model.sensor_type[sensor]).name.removeprefix("mjSENS_").lower()

"""The parts of MuJoCo Warp's pipeline that run outside a step. None of them changes the state."""

from collections.abc import Callable

import mujoco
import mujoco_warp as mjw
import numpy as np
from mujoco_warp._src.smooth import tendon_armature

Stage = Callable[[mjw.Model, mjw.Data], None]

_NEED_CONSTRAINTS = [
    getattr(mujoco.mjtSensor, f"mjSENS_{name}").value
    for name in (
        *("JOINTLIMITPOS", "JOINTLIMITVEL", "TENDONLIMITPOS", "TENDONLIMITVEL"),
        *("GEOMDIST", "GEOMNORMAL", "GEOMFROMTO", "CONTACT", "TACTILE", "E_KINETIC"),
    )
]


def kinematics(model: mjw.Model, data: mjw.Data) -> None:
    mjw.kinematics(model, data)
    mjw.com_pos(model, data)
    mjw.com_vel(model, data)


def mass_matrix(model: mjw.Model, data: mjw.Data) -> None:
    mjw.fwd_kinematics(model, data)
    mjw.crb(model, data)
    tendon_armature(model, data)


def sum_masses(model: mjw.Model, data: mjw.Data) -> None:
    """The only derived constants that kinematics reads."""
    mjw.set_const(model, data, mjw.SetConstGroup.FIXED, restore=False)


def derive_constants(model: mjw.Model, data: mjw.Data) -> None:
    mjw.set_const(model, data, mjw.SetConstGroup.FIXED | mjw.SetConstGroup.INERT0, restore=False)


def sensing(model: mujoco.MjModel) -> Stage:
    """Position and velocity sensors. Collisions are skipped unless one of them needs those."""
    adhesion = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_BODY).any()
    needs_constraints = adhesion or np.isin(model.sensor_type, _NEED_CONSTRAINTS).any()

    def sense(model: mjw.Model, data: mjw.Data) -> None:
        if needs_constraints:
            mjw.fwd_position(model, data, factorize=False)
        else:
            mjw.fwd_kinematics(model, data)
            mjw.transmission(model, data)
        mjw.sensor_pos(model, data)
        mjw.fwd_velocity(model, data)
        mjw.sensor_vel(model, data)

    return sense

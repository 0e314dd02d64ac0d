"""The parts of MuJoCo Warp's pipeline that run outside a step. None of them changes the state."""

import mujoco
import mujoco_warp as mjw

from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.dispatch import Stage
from simstate.engines.sensing import needs_constraints

poses: Stage = private.body_poses


def kinematics(model: mjw.Model, data: mjw.Data) -> None:
    mjw.kinematics(model, data)
    mjw.com_pos(model, data)
    mjw.com_vel(model, data)


def mass_matrix(model: mjw.Model, data: mjw.Data) -> None:
    mjw.fwd_kinematics(model, data)
    mjw.crb(model, data)
    private.tendon_armature(model, data)


def sensing(model: mujoco.MjModel) -> Stage:
    """Position and velocity sensors. Collisions are skipped unless one of them needs those."""
    with_constraints = needs_constraints(model)

    def sense(model: mjw.Model, data: mjw.Data) -> None:
        if with_constraints:
            mjw.fwd_position(model, data, factorize=False)
        else:
            mjw.fwd_kinematics(model, data)
            mjw.transmission(model, data)
        mjw.sensor_pos(model, data)
        mjw.fwd_velocity(model, data)
        mjw.sensor_vel(model, data)

    return sense

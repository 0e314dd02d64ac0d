"""A position servo, a velocity servo or a motor, and the MuJoCo actuator that it becomes."""

import math
from dataclasses import dataclass

import mujoco

from simstate.assets.model import ImportedModel
from simstate.engines.actuation import INPUTS, limit_speed


@dataclass(frozen=True)
class Servo:
    """A servo or a motor on one hinge or slide. A number that is `None` is left to the file.

    Attributes:
        name: The name of its actuator within the articulation.
        kind: "position", "velocity" or "motor".
        joint: The name of its joint within the articulation.
        max_delay: The most substeps by which its control can be delayed.
        kp: The stiffness in N m/rad or N/m.
        kd: The damping in N m s/rad or N s/m.
        force_limit: The largest force in N m or N.
        velocity_limit: The speed in rad/s or m/s at which it can no longer drive the joint.
        stall_force: The force at which the line of its speed limit meets zero speed. By default it
            is the force limit.
        armature: The rotor's inertia in kg m² or kg.
    """

    name: str
    kind: str
    joint: str
    max_delay: int
    kp: float = 0.0
    kd: float = 0.0
    force_limit: float | None = None
    velocity_limit: float | None = None
    stall_force: float | None = None
    armature: float | None = None

    def speed_limit(self, file: ImportedModel | None) -> float:
        """Return its own velocity limit, or else its joint's in `file`, or else infinity."""
        return self.velocity_limit or (file.velocity_limit(self.joint) if file else math.inf)

    def add_to(self, spec: mujoco.MjSpec, prefix: str, file: ImportedModel | None) -> None:
        """Add the actuator to a scene's spec, where the articulation's names have `prefix`.

        `file` is the model whose velocity limits apply, if any do.
        """
        joint = spec.joint(prefix + self.joint)
        actuator = spec.add_actuator(
            name=prefix + self.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT
        )
        actuator.nsample = self.max_delay
        if self.armature is not None:
            joint.armature = self.armature
        self._limit_force(actuator, joint)
        speed = self.speed_limit(file)
        stall = self.stall_force or abs(actuator.forcerange).max()
        if math.isfinite(speed) and stall:
            limit_speed(actuator, INPUTS[self.kind], self.kp, self.kd, speed, stall)
        elif self.kind == "position":
            actuator.set_to_position(self.kp, self.kd)
        elif self.kind == "velocity":
            actuator.set_to_velocity(self.kd)

    def _limit_force(self, actuator: mujoco.MjsActuator, joint: mujoco.MjsJoint) -> None:
        is_limited = joint.actfrclimited != mujoco.mjtLimited.mjLIMITED_FALSE
        if self.force_limit is None:
            actuator.forcerange = joint.actfrcrange if is_limited else [0, 0]
            return
        limit = min(self.force_limit, mujoco.mjMAXVAL)
        low, high = joint.actfrcrange
        actuator.forcerange = [-limit, limit] if math.isfinite(self.force_limit) else [0, 0]
        if is_limited and low < high:  # or the joint's own limit would silently cap a larger one
            joint.actfrcrange = [min(low, -limit), max(high, limit)]

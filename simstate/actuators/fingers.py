"""Makes a gripper grip: its fingers stay coupled, and do not sink into what they hold.

MuJoCo's constraints yield in proportion to the acceleration that a force would give their bodies.
So under its defaults a servo's force drives a finger of a few grams straight through a contact, a
joint limit or a mimic. These are therefore made firm wherever a builder's servo drives a finger.
"""

from collections.abc import Sequence

import mujoco
import numpy as np

from simstate.actuators.servos import Servo
from simstate.assets.materials import DAMPING_RATIO, MOST_IMPEDANCE, USUAL_GEOM
from simstate.assets.model import ImportedModel
from simstate.engines.materials import colliding_geoms
from simstate.engines.rotors import stable_inertia
from simstate.structs.mimics import coupled_to

_HEAVIEST_FINGER = 0.25  # kg
_LEAD = 4  # times the inertia that a servo needs without followers
# A firm contact's impedance as it touches, and at a depth of 1 mm. Were it rigid from the start, a
# grasp would be microns deep, and its points of contact would come and go with every tremor.
_FIRM = (0.995, MOST_IMPEDANCE)
_USUAL_CONTACT = [*USUAL_GEOM.solref, *USUAL_GEOM.solimp]


def finger_joints(imported: ImportedModel, servos: Sequence[Servo]) -> list[str]:
    """Return the joints that the servos move, and that are fingers.

    Those are the ones that a mimic couples, and on a fixed base the ones that carry only a light
    and solid part.
    """
    model = imported.model
    solid = np.bincount(model.geom_bodyid[colliding_geoms(model)], minlength=model.nbody)
    for body in range(model.nbody - 1, 0, -1):
        solid[model.body_parentid[body]] += solid[body]
    found = []
    for servo in servos:
        body = model.joint(servo.joint).bodyid[0]
        is_light = solid[body] and model.body_subtreemass[body] <= _HEAVIEST_FINGER
        coupled = coupled_to([servo.joint], imported.mimics)
        if coupled or (is_light and imported.base.fixed):
            found += [servo.joint, *coupled]
    return found


def make_firm(spec: mujoco.MjSpec, fingers: Sequence[str]) -> None:
    """Make the limits and couplings of the joints `fingers` firm, and all the scene's contacts.

    Either side may decide how soft a contact is, so the fingers' geoms alone would not do. A geom
    that states its own softness keeps it.
    """
    solref = [2 * spec.option.timestep, 1]  # the least that MuJoCo takes
    for geom in spec.geoms:
        if [*geom.solref, *geom.solimp] == _USUAL_CONTACT:
            geom.solref = [solref[0], DAMPING_RATIO]
            geom.solimp[:2] = _FIRM
    for joint in map(spec.joint, fingers):
        joint.solref_limit = solref
        joint.solimp_limit[:2] = MOST_IMPEDANCE
    for equality in spec.equalities:
        if equality.type == mujoco.mjtEq.mjEQ_JOINT and equality.name1 in fingers:
            equality.solref = solref
            equality.solimp[:2] = MOST_IMPEDANCE


def leader_inertia(servo: Servo, imported: ImportedModel, timestep: float) -> float:
    """Return the inertia that a servo's joint needs for its followers to keep up, or else 0.

    The solver does not see the servo's damping, so it expects the leader to accelerate more than it
    then does. That parts them, unless the inertia outweighs the damping of a substep.
    """
    has_followers = bool(coupled_to([servo.joint], imported.mimics))
    return has_followers * _LEAD * stable_inertia(servo.kp, servo.kd, timestep)

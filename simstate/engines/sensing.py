"""What a model's own sensors need of an engine."""

import mujoco
import numpy as np

DISTANCE_SENSORS = ("GEOMDIST", "GEOMNORMAL", "GEOMFROMTO")
_NEED_CONSTRAINTS = (
    "JOINTLIMITPOS",
    "JOINTLIMITVEL",
    "TENDONLIMITPOS",
    "TENDONLIMITVEL",
    *DISTANCE_SENSORS,
    "CONTACT",
    "TACTILE",
    "E_KINETIC",
)


def sensors_of(model: mujoco.MjModel, *kinds: str) -> np.ndarray:
    """Return a mask of the sensors that have one of these types, named as after `mjSENS_`."""
    types = [getattr(mujoco.mjtSensor, f"mjSENS_{kind}").value for kind in kinds]
    return np.isin(model.sensor_type, types)


def has_adhesive_contacts(model: mujoco.MjModel) -> bool:
    """Tell whether any geom or explicit pair has adhesion."""
    return bool(model.geom_adhesion.any() or model.pair_adhesion.any())


def has_sensor(model: mujoco.MjModel, *kinds: str) -> bool:
    """Tell whether the model has a sensor of one of these types, named as after `mjSENS_`."""
    return bool(sensors_of(model, *kinds).any())


def needs_constraints(model: mujoco.MjModel) -> bool:
    """Tell whether a sensor of positions or velocities needs the contacts or constraint rows."""
    adhesion = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_BODY).any()
    return bool(adhesion or has_sensor(model, *_NEED_CONSTRAINTS))

"""Contact forces on the C engine. A batch cannot list contacts, so sensors in the model do."""

from collections.abc import Sequence

import mujoco
import numpy as np

from simstate.engines.protocol import ContactQuery
from simstate.engines.quantities import colliding_geoms

_FORCE = 1 << mujoco.mjtConDataField.mjCONDATA_FORCE.value
_STRONGEST = 2
_NET = 3  # MuJoCo's reductions


def add_contact_sensors(
    spec: mujoco.MjSpec, model: mujoco.MjModel, queries: Sequence[ContactQuery]
) -> None:
    """Two for each pair of bodies, after the model's own. `model` is `spec` compiled."""
    for query in queries:
        for own, other in _pairs(model, query):
            for reduction in (_NET, _STRONGEST):
                sensor = spec.add_sensor(
                    type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[_FORCE, reduction, 1]
                )
                sensor.objtype = mujoco.mjtObj.mjOBJ_BODY
                sensor.objname = model.body(own).name
                if other is not None:
                    sensor.reftype = sensor.objtype
                    sensor.refname = model.body(other).name


class ContactSums:
    def __init__(self, model: mujoco.MjModel, queries: Sequence[ContactQuery]) -> None:
        self._counts = [len(_pairs(model, query)) for query in queries]

    def __call__(self, sensordata: np.ndarray, out: np.ndarray) -> None:
        start = sensordata.shape[1] - 6 * sum(self._counts)
        for query, count in enumerate(self._counts):
            pairs = sensordata[:, start : start + 6 * count].reshape(len(out), count, 2, 3)
            total = np.zeros((len(out), 3))
            for pair in range(count):  # a sensor gives the force that its first body exerts
                total -= pairs[:, pair, 0]
            out[:, 4 * query : 4 * query + 3] = total
            out[:, 4 * query + 3] = pairs[:, :, 1].any(axis=(1, 2))
            start += 6 * count


def _pairs(model: mujoco.MjModel, query: ContactQuery) -> list[tuple[int, int | None]]:
    """`None` stands for every other body."""
    if len(query.own) == 1 and len(query.others) == model.nbody - 1:
        return [(query.own[0], None)]
    solid = set(model.geom_bodyid[colliding_geoms(model)].tolist())
    return [(a, b) for a in query.own if a in solid for b in query.others if b in solid]

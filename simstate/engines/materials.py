"""Where MuJoCo keeps the friction and softness of a body's contacts, for the per-env quantities."""

from collections.abc import Iterator, Sequence

import mujoco
import numpy as np

from simstate.engines.quantity import Quantity, Target

# With less, MuJoCo's contacts are so stiff that float32 gives NaN.
LEAST_FRICTION = 0.01
_USUAL_SOLREF = (0.02, 1.0)  # MuJoCo's default time constant and damping ratio


def colliding_geoms(model: mujoco.MjModel) -> np.ndarray:
    """Return a mask of the geoms that can collide, by their bits or in an explicit pair."""
    mask = (model.geom_contype | model.geom_conaffinity) != 0
    mask[model.pair_geom1] = mask[model.pair_geom2] = True
    return mask


def _largest_of_bodies(
    model: mujoco.MjModel, of_geoms: np.ndarray, of_pairs: np.ndarray
) -> np.ndarray:
    """Return the largest value of each body's geoms. One that is in pairs has the pairs'."""
    of_geoms = np.where(colliding_geoms(model), of_geoms, 0)
    paired = np.append(model.pair_geom1, model.pair_geom2)
    of_geoms[paired] = 0
    np.maximum.at(of_geoms, paired, np.tile(of_pairs, 2))
    largest = np.zeros(model.nbody)
    np.maximum.at(largest, model.geom_bodyid, of_geoms)
    return largest


def _body_values(quantity: str, model: mujoco.MjModel) -> np.ndarray:
    """Return each body's "friction" or "solref", which is the first number of that field."""
    fields = (getattr(model, f"{owner}_{quantity}")[:, 0] for owner in ("geom", "pair"))
    if quantity == "solref":  # a negative one is a stiffness, and not a time constant
        fields = (np.where(x > 0, x, _USUAL_SOLREF[0]) for x in list(fields))
    return _largest_of_bodies(model, *fields)


def read_material(quantity: Quantity, model: mujoco.MjModel, enabled: Sequence[int]) -> np.ndarray:
    """Return the friction or the softness of each body."""
    values = _body_values(quantity.array.removeprefix("geom_"), model)
    for body in enabled:  # its pairs may have another body's
        own = colliding_geoms(model) & (model.geom_bodyid == body)
        values[body] = getattr(model, quantity.array)[own, 0].max(initial=0)
    return values


def write_material(
    quantity: Quantity, model: mujoco.MjModel, bodies: Sequence[int]
) -> Iterator[Target]:
    """List the bodies' geoms and their explicit pairs, whose friction has two directions."""
    is_friction = quantity.name == "friction"
    least = LEAST_FRICTION if is_friction else -np.inf
    of_pairs = quantity.array.replace("geom_", "pair_")
    per_geom, per_pair = (getattr(model, name).shape[1] for name in (quantity.array, of_pairs))
    for geom, body in enumerate(model.geom_bodyid.tolist()):
        if body in bodies:
            yield Target(quantity.array, per_geom * geom, [body], least=least)
    for pair, geoms in enumerate(zip(model.pair_geom1, model.pair_geom2, strict=True)):
        if sources := [body for body in model.geom_bodyid[list(geoms)].tolist() if body in bodies]:
            for direction in range(2 if is_friction else 1):
                yield Target(of_pairs, per_pair * pair + direction, sources, least=least)


def _take_precedence(
    spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: Sequence[str], values: np.ndarray
) -> Iterator[tuple[mujoco.MjsGeom | mujoco.MjsPair, float]]:
    """Let the bodies decide all their contacts, and list their geoms and pairs with their value."""
    # Between equal priorities the larger friction wins, so a low one would do nothing.
    priority = int(model.geom_priority.max(initial=0)) + 1
    colliding = colliding_geoms(model)
    enabled = np.zeros(model.nbody)
    for body in map(spec.body, bodies):
        enabled[body.id] = values[body.id]
        for geom in (geom for geom in body.geoms if colliding[geom.id]):
            geom.priority = priority
            geom.condim = max(geom.condim, 3)
            yield geom, values[body.id]
    for pair in spec.pairs:
        geoms = [model.pair_geom1[pair.id], model.pair_geom2[pair.id]]
        if value := enabled[model.geom_bodyid[geoms]].max():
            yield pair, value


def prepare_friction(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: Sequence[str]) -> None:
    """Give each body one friction, which applies in all its contacts."""
    frictions = _body_values("friction", model).clip(min=LEAST_FRICTION)
    for part, friction in _take_precedence(spec, model, bodies, frictions):
        part.friction[: 2 if isinstance(part, mujoco.MjsPair) else 1] = friction
        part.condim = max(part.condim, 3)


def prepare_softness(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: Sequence[str]) -> None:
    """Give each body one time constant, which applies in all its contacts."""
    for part, seconds in _take_precedence(spec, model, bodies, _body_values("solref", model)):
        part.solref = [seconds, part.solref[1] if part.solref[0] > 0 else _USUAL_SOLREF[1]]

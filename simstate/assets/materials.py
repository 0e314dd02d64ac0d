"""Checks what a builder is told of a body's density and surface, and gives that to its geoms."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import mujoco
import numpy as np

from simstate.compute.options import check_keys, positive_number
from simstate.structs.names import by_pattern

Material = Mapping[str, float]  # the checked numbers of `MaterialOptions`, for one body
# Each friction, in the order of MuJoCo's, with the dimension that a contact needs to have it.
_FRICTIONS = {"friction": 3, "torsional_friction": 4, "rolling_friction": 6}
_USUAL_SPEC = mujoco.MjSpec()
USUAL_GEOM = _USUAL_SPEC.default.geom
_USUAL_IMPEDANCE = USUAL_GEOM.solimp[1]
MOST_IMPEDANCE = 0.9999
DAMPING_RATIO = 4  # of a stiff contact. With less, what a gripper holds rattles loose


class MaterialOptions(TypedDict, total=False):
    """What an actor or a link is made of. All are optional.

    For `SceneBuilder.add_articulation`, each is one number for all links, or a dict from link
    patterns to numbers. Where several patterns match a link, the one that matches fewest counts.

    Attributes:
        density: The density in kg/m³, from which the collision shapes give the mass and the
            inertia. By default an actor has 1000, and a link has its file's inertia.
        friction: The sliding friction coefficient, which overrides that of any geom without a
            priority. By default it is 1.
        torsional_friction: The largest torque about a contact's normal, for each newton that
            presses, in metres. It is about the radius of the patch. By default there is none, or
            0.005 with rolling friction.
        rolling_friction: The largest torque against rolling, likewise. By default there is none.
        stiffness: The N/m with which each point of contact pushes back. A body that has one decides
            its contacts' friction too. By default they are as soft as MuJoCo's, unless the scene
            has a gripper.
    """

    density: Any
    friction: Any
    torsional_friction: Any
    rolling_friction: Any
    stiffness: Any


def read_material(options: Mapping[str, Any]) -> Material:
    """Check those of `options` that are a material's, and return the ones that are given."""
    given = (key for key in MaterialOptions.__annotations__ if options.get(key) is not None)
    material = {key: positive_number(key, options[key], or_zero=key in _FRICTIONS) for key in given}
    turning = [key for key in _FRICTIONS if material.get(key)]
    if material.get("friction") == 0 and turning:
        raise ValueError(f"{turning[0]} needs a friction above 0")
    return material


def link_materials(owner: str, links: list[str], options: Mapping[str, Any]) -> dict[str, Material]:
    """Check the `MaterialOptions` of an articulation, and return each link's, if it has any."""
    check_keys("add_articulation", options, MaterialOptions.__annotations__)
    found: dict[str, dict[str, Any]] = {}
    for key, value in options.items():
        patterns = value if isinstance(value, Mapping) else {".*": value}
        for link, number in by_pattern(owner, "link", patterns, links).items():
            found.setdefault(link, {})[key] = number
    return {link: material for link in found if (material := read_material(found[link]))}


def surface_of(material: Material, geom: mujoco.MjsGeom = USUAL_GEOM) -> dict[str, Any]:
    """Return the attributes that give a geom a material's frictions, and that make those apply."""
    attributes: dict[str, Any] = {}
    if given := material.keys() & _FRICTIONS:
        frictions = zip(_FRICTIONS, geom.friction, strict=True)
        attributes["friction"] = [material.get(key, own) for key, own in frictions]
        # Between equal priorities MuJoCo takes the larger friction, so a low one would do nothing.
        attributes["priority"] = max(geom.priority, 1)
        attributes["condim"] = max([geom.condim, *(_FRICTIONS[x] for x in given if material[x])])
    if material.get("friction") == 0:  # a friction cone of no width makes the solver blow up
        attributes["condim"] = 1
    if "stiffness" in material:  # between equals it takes the mean softness
        attributes["priority"] = max(geom.priority, 2)
    return attributes


def apply_to_link(body: mujoco.MjsBody, material: Material) -> None:
    """Give a link a material, but for its stiffness. One that has no solid shape takes none."""
    solid = [geom for geom in body.geoms if geom.contype or geom.conaffinity]
    for geom in solid:
        for key, value in surface_of(material, geom).items():
            setattr(geom, key, value)
    if solid and "density" in material:
        body.explicitinertial = False
        body.ipos = [math.nan, 0, 0]
        body.fullinertia = [math.nan, 0, 0, 0, 0, 0]
        for geom in body.geoms:
            geom.mass = 0
        for geom in solid:
            geom.mass = math.nan
            geom.density = material["density"]


def set_stiffness(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: Mapping[str, float]) -> None:
    """Give each of some bodies' contacts a stiffness in N/m.

    MuJoCo's contacts are stiff in proportion to their bodies' reduced mass. A free actor gets its
    stiffness against a fixed surface, and any other body against the lightest free actor. `model`
    is `spec` compiled, and is changed likewise.
    """
    mujoco.mj_setConst(model, mujoco.MjData(model))
    weights = model.body_invweight0[:, 0]
    is_loose = (model.body_dofnum == 6) & (model.body_subtreemass == model.body_mass)
    for name, stiffness in bodies.items():
        body = model.body(name).id
        weight = weights[body] + (0 if is_loose[body] else weights[is_loose].max(initial=0))
        for geom in spec.body(name).geoms:
            yielding = _pyramid_gain(model, geom) / (stiffness * (weight or weights.max() or 1))
            *solref, impedance = _contact_parameters(yielding, 2 * model.opt.timestep)
            geom.solref = model.geom_solref[geom.id] = np.array(solref)
            geom.solimp[:2] = impedance


def _contact_parameters(yielding: float, least: float) -> tuple[float, float, float]:
    """Return a time constant of at `least` some seconds, a damping ratio and an impedance.

    A contact sinks by its acceleration times `yielding`, which is `(1 - impedance) * (time constant
    * damping ratio) ** 2`. They are rounded, so that another machine's compile gives the same.
    """
    give = yielding / (least * DAMPING_RATIO) ** 2
    give = float(f"{np.clip(give, 1 - MOST_IMPEDANCE, 1 - _USUAL_IMPEDANCE):.3g}")
    seconds = float(f"{math.sqrt(yielding / give):.3g}")
    ratio = float(np.clip(seconds / least, 1, DAMPING_RATIO))
    return max(least, seconds / ratio), ratio, 1 - give


def _pyramid_gain(model: mujoco.MjModel, geom: mujoco.MjsGeom) -> float:
    """Return how much stiffer the edges of a pyramidal cone make a contact than one row would."""
    if model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC or geom.condim == 1:
        return 1
    square = geom.friction[0] ** 2
    return float((geom.condim - 1) * model.opt.impratio / (square * (1 + square)))

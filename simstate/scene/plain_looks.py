"""Gives the spec of one env's physics the looks of that env's pictures, and changes no physics."""

from collections.abc import Collection, Mapping

import mujoco
import numpy as np

from simstate.assets.editing import claim_name
from simstate.assets.looks import LAST_SHOWN_GROUP, UNSET_RGBA
from simstate.engines import optics
from simstate.engines.materials import colliding_geoms
from simstate.engines.optics import Sights
from simstate.engines.surface import TERRAIN
from simstate.rendering.appearance import FLOOR_RGBA
from simstate.scene.blueprint import Blueprint

_HIDDEN_GROUP = LAST_SHOWN_GROUP + 1
_GEOM = mujoco.mjtGeom
_FLOOR = "/floor"
_RGB = mujoco.mjtTextureRole.mjTEXROLE_RGB
_LIGHT = mujoco.mjtLightType


def add_looks(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    blueprint: Blueprint,
    variants: Mapping[str, int],
    sights: Sights,
) -> None:
    """Leave each actor with its variant alone, and add textures, colours, markers and lights.

    Args:
        spec: The scene's spec, whose bodies all have explicit inertias.
        model: That spec compiled.
        blueprint: What the builder was told.
        variants: The variant of each actor that has several, by the name of its body.
        sights: What pictures show of the env, with no batch axis.
    """
    solid = [x for x, collides in zip(spec.geoms, colliding_geoms(model), strict=True) if collides]
    for name, robot in blueprint.robots.items():
        files = robot.imported.looks.meshes
        painted = {f"{name}/{k}" for k, x in files.items() if x.suffix.lower() != ".stl"}
        _add_twins(spec, solid, painted)
        robot.imported.looks.add_to(spec, name)
    for actor in blueprint.actors.values():
        actor.keep_variant(spec, variants.get(actor.body_name, 0))
    used = {geom.meshname for geom in spec.geoms}
    for mesh in (x for x in spec.meshes if x.name.startswith("/") and x.name not in used):
        spec.delete(mesh)
    _chequer_ground(spec)
    appearance = blueprint.appearance
    for body, rgba in zip(appearance.painted, sights.colors.numpy(), strict=True):
        _paint(spec.body(body), rgba)
    places = sights.bodies[len(sights.bodies) - len(appearance.markers) :, :3].nan_to_num()
    taken = {site.name for site in spec.sites}
    for marker, place in zip(appearance.markers, places.tolist(), strict=True):
        spec.worldbody.add_site(
            name=claim_name(marker.field.name, taken),
            pos=place,
            size=[marker.radius] * 3,
            rgba=marker.rgba,
        )
    _add_lights(spec, sights.lights.numpy())


def _add_twins(spec: mujoco.MjSpec, solid: list[mujoco.MjsGeom], meshes: Collection[str]) -> None:
    """Hide the geoms that collide as one of some meshes, and show a copy of each that does not.

    Texture coordinates come with a new mesh, whose hull might differ in its last bits.
    """
    for geom in solid:
        if geom.type == _GEOM.mjGEOM_MESH and geom.meshname in meshes and _shows(geom):
            twin = geom.parent.add_geom(contype=0, conaffinity=0)
            for key in ("type", "meshname", "pos", "quat", "material", "rgba", "group"):
                setattr(twin, key, getattr(geom, key))
            if geom.alt.type != mujoco.mjtOrientation.mjORIENTATION_QUAT:  # in its file's units
                units = geom.compiler.degree, geom.compiler.eulerseq
                twin.quat = spec.resolve_orientation(*units, geom.alt)
            if geom.frame is not None:
                twin.set_frame(geom.frame)
            geom.group = _HIDDEN_GROUP


def _shows(geom: mujoco.MjsGeom) -> bool:
    return bool(geom.group <= LAST_SHOWN_GROUP and geom.rgba[3])


def _paint(body: mujoco.MjsBody, rgba: np.ndarray) -> None:
    """Give a body's geoms a colour that was set. One with a negative alpha was not."""
    for geom in filter(_shows, body.geoms):
        if rgba[3] == 0:
            geom.group = _HIDDEN_GROUP  # and rays still meet it
        elif rgba[3] > 0:
            geom.material = ""
            geom.rgba = rgba


def _chequer_ground(spec: mujoco.MjSpec) -> None:
    """Give squares of half a metre to the terrain, and to the planes that have no material."""
    for geom in spec.worldbody.geoms:
        is_floor = geom.type == _GEOM.mjGEOM_PLANE and not geom.material and _shows(geom)
        if not (is_floor or geom.name.startswith(TERRAIN)):
            continue
        if tuple(geom.rgba) == UNSET_RGBA:
            geom.rgba = FLOOR_RGBA
        if spec.material(_FLOOR) is None:
            spec.add_texture(
                name=_FLOOR,
                type=mujoco.mjtTexture.mjTEXTURE_2D,
                builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
                width=256,
                height=256,
                rgb1=[1, 1, 1],
                rgb2=[0.85, 0.85, 0.85],
            )
            material = spec.add_material(name=_FLOOR, texuniform=True, texrepeat=[2, 2])
            material.textures[_RGB] = _FLOOR
        geom.material = _FLOOR


def _add_lights(spec: mujoco.MjSpec, rows: np.ndarray) -> None:
    """Put the lights of pictures, whose `rows` are as in `Sights`, in place of the files' own."""
    for light in spec.lights:
        light.active = False
    kinds = rows[:, optics.LIGHT_KIND]
    vectors = rows[:, optics.LIGHT_VECTOR : optics.LIGHT_COLOR]
    colors = rows[:, optics.LIGHT_COLOR :]
    headlight = spec.visual.headlight
    headlight.ambient = colors[kinds == optics.AMBIENT].sum(axis=0)
    headlight.diffuse = colors[kinds == optics.HEADLIGHT].sum(axis=0)
    headlight.specular = [0, 0, 0]
    for kind, vector, color in zip(kinds, vectors, colors, strict=True):
        if kind == optics.DIRECTIONAL and vector.any():
            direction = vector / np.linalg.norm(vector)
            place = spec.stat.center - 2 * spec.stat.extent * direction  # whence shadows are cast
            spec.worldbody.add_light(
                type=_LIGHT.mjLIGHT_DIRECTIONAL, pos=place, dir=direction, diffuse=color
            )
        elif kind == optics.POINT:
            spec.worldbody.add_light(
                type=_LIGHT.mjLIGHT_POINT, pos=vector, diffuse=color, castshadow=False
            )

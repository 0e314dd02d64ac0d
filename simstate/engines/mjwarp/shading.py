"""Where a ray meets a geom, and the colour that it has there.

The hits on meshes and the mapping of textures are MuJoCo Warp's own functions.
"""

from functools import cache
from typing import Any

import mujoco
import warp as wp

from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.entries import PLANE, enter
from simstate.engines.mjwarp.scenery import FARTHEST, Placed, Tables
from simstate.engines.optics import (
    AMBIENT,
    HEADLIGHT,
    LIGHT_COLOR,
    LIGHT_KIND,
    LIGHT_VECTOR,
    POINT,
)
from simstate.geometry.fused import vector_at

_SKY = wp.vec3(218.0 / 255.0, 228.0 / 255.0, 240.0 / 255.0)
_DARK_SQUARES = 0.88  # their share of the light
_IN_SHADOW = 0.3  # the share of a light that reaches its shadow
_GLINT = 0.27  # the share of a light that a wholly specular surface reflects
_SHINIEST = 128.0  # the exponent of a shininess of 1
_CREASE = 0.8  # the cosine beyond which a vertex's normal is not of its face
_LIFT = 1e-4  # m above a surface, at which a ray towards a light starts
_sample_texture = private.texture_sampler(tuple(range(mujoco.mjtGeom.mjGEOM_SDF.value + 1)))


@wp.struct
class Hit:
    """Where a ray meets a geom, in multiples of its direction. A miss has a negative `distance`."""

    geom: int
    distance: float
    normal: wp.vec3  # of any length for a primitive
    face: int  # the triangle, with the weights of its first two corners
    weights: wp.vec2


@cache
def make_meet(has_assets: bool) -> Any:
    """Make the function that finds a ray's first hit on the outside of one geom."""

    @wp.func
    def meet(
        tables: Tables, index: int, placed: Placed, start: wp.vec3, ray: wp.vec3, reach: float
    ) -> Hit:
        hit = Hit()
        hit.geom = index
        kind = tables.types[index]
        if wp.static(has_assets):  # noqa: SIM102  (the compiler leaves this block out)
            if tables.warp_meshes[index] != wp.uint64(0):
                distance, normal, u, v, face, _ = private.ray_to_mesh(
                    tables.warp_meshes, index, placed.pos, placed.tree_axes, start, ray, reach,
                    tables.geoms[index].is_two_sided == 0,
                )  # fmt: skip
                hit.distance = distance
                hit.normal = wp.where(wp.dot(normal, ray) > 0.0, -normal, normal)
                hit.face = face
                hit.weights = wp.vec2(u, v)
                return hit
        found = enter(kind, placed.size, (start - placed.pos) @ placed.axes, ray @ placed.axes)
        hit.normal = placed.axes @ wp.vec3(found[0], found[1], found[2])
        hit.distance = wp.where(found[3] < reach, found[3], -1.0)
        return hit

    return meet


@wp.func
def _smooth_normal(tables: Tables, mesh: int, axes: wp.mat33, hit: Hit) -> wp.vec3:
    """Blend the normals at a triangle's corners."""
    flat = hit.normal @ axes
    corners = tables.mesh_facenormal[tables.mesh_faceadr[mesh] + hit.face]
    weights = wp.vec3(hit.weights[0], hit.weights[1], 1.0 - hit.weights[0] - hit.weights[1])
    blend = wp.vec3()
    for i in range(3):
        normal = tables.mesh_normal[tables.mesh_normaladr[mesh] + corners[i]]
        blend += weights[i] * wp.where(wp.dot(normal, flat) < _CREASE, flat, normal)
    return wp.normalize(axes @ blend)


@wp.func
def _chequer(point: wp.vec3, square: float, footprint: float) -> float:
    """Return the share of light on a pattern, which evens out where a pixel covers its squares."""
    # The lines lie off a terrain's own, where a wall would flicker between two squares.
    count = wp.floor(point[0] / square + 0.03) + wp.floor(point[1] / square + 0.03)
    is_dark = count - 2.0 * wp.floor(0.5 * count)
    contrast = wp.clamp(1.5 - footprint / square, 0.0, 1.0)
    return wp.lerp(1.0, _DARK_SQUARES, wp.lerp(0.5, is_dark, contrast))


@wp.func
def _reflected(
    color: wp.vec3,
    gloss: float,
    shininess: float,
    normal: wp.vec3,
    to_light: wp.vec3,
    to_eye: wp.vec3,
) -> wp.vec3:
    """Return the share of a light that goes to the eye, by Lambert's law and Blinn's highlight."""
    facing = wp.dot(normal, to_light)
    if facing <= 0.0 or gloss * shininess == 0.0:
        return wp.max(facing, 0.0) * color
    aim = wp.max(wp.dot(normal, wp.normalize(to_light + to_eye)), 0.0)
    return facing * color + wp.vec3(gloss * wp.pow(aim, _SHINIEST * shininess))


@cache
def make_shade(has_assets: bool, has_shadows: bool) -> Any:
    """Make the function that gives the colour that a ray sees, from 0 to 1."""
    meet = make_meet(has_assets)

    @wp.func
    def is_blocked(
        tables: Tables, geoms: wp.array[Placed], start: wp.vec3, ray: wp.vec3, reach: float
    ) -> bool:
        for index in range(geoms.shape[0]):
            placed = geoms[index]
            offset = placed.middle - start
            aside = offset - wp.clamp(wp.dot(offset, ray), 0.0, reach) * ray
            if placed.is_shown == 0 or wp.length_sq(aside) > wp.length_sq(placed.half):
                continue
            if meet(tables, index, placed, start, ray, reach).distance >= 0.0:
                return True
        return False

    @wp.func
    def reaching(
        tables: Tables,
        geoms: wp.array[Placed],
        light: wp.array[float],
        point: wp.vec3,
        normal: wp.vec3,
        backwards: wp.vec3,
    ) -> tuple[wp.vec3, wp.vec3]:
        """Return the colour of a light at a point, and the unit vector towards that light."""
        kind = int(light[LIGHT_KIND])
        color = vector_at(light, LIGHT_COLOR)
        if kind == AMBIENT:
            return color, normal
        if kind == HEADLIGHT:
            return color, backwards
        vector = vector_at(light, LIGHT_VECTOR)
        way = wp.where(kind == POINT, vector - point, -vector)
        to_light = wp.normalize(way)
        if wp.static(has_shadows):  # noqa: SIM102  (the compiler leaves this block out)
            if wp.dot(normal, way) > 0.0:
                reach = wp.where(kind == POINT, wp.length(way), FARTHEST)
                if is_blocked(tables, geoms, point + _LIFT * normal, to_light, reach):
                    return _IN_SHADOW * color, to_light
        return color, to_light

    @wp.func
    def shade(
        tables: Tables,
        geoms: wp.array[Placed],
        lights: wp.array2d[float],
        hit: Hit,
        start: wp.vec3,
        ray: wp.vec3,
        backwards: wp.vec3,
        pixel: float,
        clearness: float,
    ) -> wp.vec3:
        """Light a hit. `backwards` is the camera's axis, and `pixel` the metres that one covers.

        `clearness` falls from 1 as the ground there fades into the sky.
        """
        if hit.geom < 0:
            return _SKY
        point = start + hit.distance * ray
        to_eye = -wp.normalize(ray)
        geom = tables.geoms[hit.geom]
        placed = geoms[hit.geom]
        color = wp.vec3(placed.color)
        normal = wp.normalize(hit.normal)
        if wp.static(has_assets):
            if geom.mesh >= 0:
                normal = _smooth_normal(tables, geom.mesh, placed.axes, hit)
            if geom.texture >= 0 and placed.is_painted == 0:
                texel = _sample_texture(
                    tables.types, tables.mesh_faceadr, hit.geom, placed.size, geom.repeat,
                    geom.is_uniform != 0, tables.textures[geom.texture], placed.pos, placed.axes,
                    tables.mesh_facetexcoord, tables.mesh_texcoord, tables.mesh_texcoordadr,
                    point, normal, hit.weights[0], hit.weights[1], hit.face, geom.mesh,
                )  # fmt: skip
                color = wp.cw_mul(color, texel)
        if geom.square > 0.0:
            on_plane = (point - placed.pos) @ placed.axes
            place = wp.where(tables.types[hit.geom] == PLANE, on_plane, point)
            color *= _chequer(place, geom.square, pixel / wp.max(wp.dot(normal, to_eye), 1e-6))

        lit = geom.emission * color
        specular = wp.where(geom.square > 0.0, 0.0, _GLINT * geom.specular)
        for i in range(lights.shape[0]):
            light, to_light = reaching(tables, geoms, lights[i], point, normal, backwards)
            gloss = wp.where(int(lights[i, LIGHT_KIND]) > HEADLIGHT, specular, 0.0)
            lit += wp.cw_mul(
                light, _reflected(color, gloss, geom.shininess, normal, to_light, to_eye)
            )
        kept = wp.where(geom.is_ground != 0, clearness * clearness, 1.0)
        return wp.lerp(_SKY, wp.min(lit, wp.vec3(1.0)), kept)

    return shade

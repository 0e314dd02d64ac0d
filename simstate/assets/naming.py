"""Gives readable names to what simstate itself put into a spec.

Those names start with a slash, which no user's name has. Some hold a hash or a file's path.
"""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

import mujoco

_OBJECT = mujoco.mjtObj
_SENSED = {"body": (_OBJECT.mjOBJ_BODY, _OBJECT.mjOBJ_XBODY), "geom": (_OBJECT.mjOBJ_GEOM,)}


def name_readably(spec: mujoco.MjSpec) -> None:
    """Drop the slash of bodies, geoms and height fields, and name other assets after their body."""
    names = {"body": _rename(spec.bodies, {}), "geom": _rename(spec.geoms, {})}
    _redirect(spec.excludes, names["body"], "bodyname1", "bodyname2")
    _redirect(spec.pairs, names["geom"], "geomname1", "geomname2")
    for kind, types in _SENSED.items():
        _redirect((x for x in spec.sensors if x.objtype in types), names[kind], "objname")
        _redirect((x for x in spec.sensors if x.reftype in types), names[kind], "refname")
    for body in (x for x in map(spec.body, names["body"].values()) if x.joints):
        body.joints[0].name = body.name  # an actor's free joint

    geoms = spec.geoms
    owners = [x.name if x.parent is spec.worldbody else x.parent.name for x in geoms]
    for parts, key in (
        (spec.hfields, "hfieldname"),
        (spec.meshes, "meshname"),
        (spec.materials, "material"),
    ):
        wanted = {getattr(geom, key): owner for geom, owner in zip(geoms, owners, strict=True)}
        _redirect(geoms, _rename(parts, wanted), key)
    textures = _rename(spec.textures, {x: y.name for y in spec.materials for x in y.textures})
    for material in spec.materials:
        material.textures = [textures.get(x, x) for x in material.textures]


def _rename(parts: list[Any], wanted: Mapping[str, str]) -> dict[str, str]:
    """Give our parts a free name like the one `wanted`, and return the new names by the old."""
    taken = {part.name for part in parts}
    names = {}
    for part in (x for x in parts if x.name.startswith("/")):
        stem = wanted.get(part.name, part.name[1:]) or "world"
        numbered = (f"{stem} {i}" if i else stem for i in count())
        names[part.name] = name = next(x for x in numbered if x not in taken)
        taken.add(name)
        part.name = name
    return names


def _redirect(parts: Iterable[Any], names: Mapping[str, str], *keys: str) -> None:
    for part in parts:
        for key in keys:
            if (old := getattr(part, key)) in names:
                setattr(part, key, names[old])

"""Refuses a model or a scene that is too large to build, before MuJoCo sees it.

MuJoCo's parser and compiler take time and memory that grow with the square of the counts in
`LIMITS`, so an oversized model would hang, or fail in an allocation.
"""

from __future__ import annotations

import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import mujoco

BODIES = "bodies"
DOFS = "degrees of freedom"
GEOMS = "geoms"
SITES = "sites"
COPIES = "copies in a <replicate>"
DEPTH = "bodies in one chain"
LIMITS = {BODIES: 5_000, DOFS: 8_000, GEOMS: 20_000, SITES: 20_000, COPIES: 20_000, DEPTH: 500}
Size = Counter[str]  # a count for each key of `LIMITS`

_JOINT_DOFS = {mujoco.mjtJoint.mjJNT_FREE: 6, mujoco.mjtJoint.mjJNT_BALL: 3}
_TAGS = {
    "body": BODIES,
    "link": BODIES,
    "geom": GEOMS,
    "collision": GEOMS,
    "visual": GEOMS,
    "site": SITES,
}
# What these elements hold only refers to parts, or gives defaults for them.
_WITHOUT_PARTS = ("default", "equality", "tendon", "transmission", "gazebo", "ros2_control")
_TYPE_DOFS = {"free": 6, "floating": 6, "ball": 3, "planar": 3, "fixed": 0}


class TooLargeError(ValueError):
    """The error for a model or scene that is valid, but over a limit."""


def check_size(size: Size, what: str) -> None:
    """Raise if a count is over its limit. `what` starts the message, as in "it has"."""
    for kind, limit in LIMITS.items():
        if size[kind] > limit:
            raise TooLargeError(
                f"{what} more than {limit:,} {kind}, which is the limit for one env. Envs are "
                "copies of a scene, so describe one and pass num_envs"
            )


def size_of_model(model: mujoco.MjModel) -> Size:
    """Count a compiled model's bodies, degrees of freedom, geoms and sites."""
    return Counter(
        {BODIES: model.nbody - 1, DOFS: model.nv, GEOMS: model.ngeom, SITES: model.nsite}
    )


def check_spec(spec: mujoco.MjSpec) -> None:
    """Raise if a spec is over a limit.

    The counting stops at that limit, because MuJoCo lists a spec's elements in quadratic time too.
    """

    def children(first: Callable[[], Any], after: Callable[[Any], Any], kind: str) -> list[Any]:
        def each() -> Iterator[Any]:
            child = first()
            while child is not None:
                yield child
                child = after(child)

        return list(islice(each(), LIMITS[kind] + 1))

    size = Size()
    pending = [(spec.worldbody, 0)]
    while pending:
        body, depth = pending.pop()
        size[DEPTH] = depth
        bodies = children(body.first_body, body.next_body, BODIES)
        pending += ((child, depth + 1) for child in bodies)
        size[BODIES] += len(bodies)
        size[DOFS] += sum(_JOINT_DOFS.get(joint.type, 1) for joint in body.joints)
        size[GEOMS] += len(children(body.first_geom, body.next_geom, GEOMS))
        size[SITES] += len(children(body.first_site, body.next_site, SITES))
        check_size(size, "it has")


def check_tags(count: Callable[[str], int]) -> None:
    """Raise if a file's tags alone put it over a limit, which is quick even for a large one.

    `count` returns how often a tag occurs in the file.
    """
    size = Size({DOFS: 6 * count("freejoint")})
    for tag, kind in _TAGS.items():
        size[kind] += count(tag)
    check_size(size, "it has")


def check_xml(root: ET.Element, linked: Mapping[ET.Element, ET.Element]) -> None:
    """Raise if an MJCF or URDF document is over a limit, with each `<replicate>` multiplied out.

    `linked` has the root of the document that each `<include>` or `<attach>` stands for.
    """
    size = Size()
    pending = [(root, 1)]
    while pending:
        element, copies = pending.pop()
        if element.tag in _TAGS:
            size[_TAGS[element.tag]] += copies
        elif element.tag in ("joint", "freejoint"):
            kind = "free" if element.tag == "freejoint" else element.get("type", "")
            size[DOFS] += copies * _TYPE_DOFS.get(kind, 1)
        elif element.tag == "replicate" and (count := element.get("count", "").strip()).isdecimal():
            copies *= int(count)
            size[COPIES] = copies
        check_size(size, "it has")
        if element.tag not in _WITHOUT_PARTS:
            pending += ((child, copies) for child in linked.get(element, element))

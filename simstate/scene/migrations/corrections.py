"""Lists the corrections to how a scene is read or run, each with a way to take it back."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import mujoco
import numpy as np

from simstate.assets.base import fix_base
from simstate.assets.editing import quietly
from simstate.engines.controls import remembers_controls
from simstate.geometry.rotations import UNIT_TOLERANCE
from simstate.scene.blueprint import Blueprint
from simstate.scene.migrations import urdf
from simstate.scene.robot import Robot
from simstate.sensors.contact import Contacts
from simstate.storage.files import Arrays, under

# The part in which `Corrector.causes` gets the faults of a replay that its recording lacks.
NEW_FAULTS = "replay/new_faults"


@dataclass(frozen=True)
class Correction:
    """One change between releases to how a scene's code is read or run.

    Attributes:
        description: What changed, as the user is told.
        rewrite: A function that takes it back in a URDF, and returns whether that matters.
        undo: A function that takes it back in a blueprint, whose models are already imported.
        may_differ: A function of the blueprint and a file's states, which returns whether the
            change may have an effect that the compiled model does not show.
    """

    description: str
    rewrite: Callable[[urdf.UrdfDraft], bool] = lambda draft: False
    undo: Callable[[Blueprint], Blueprint] = lambda blueprint: blueprint
    may_differ: Callable[[Blueprint, Arrays], bool] = lambda blueprint, parts: False


def _each_robot(undo: Callable[[Robot], Robot]) -> Callable[[Blueprint], Blueprint]:
    """Turn a function that changes one robot into one that changes all of a blueprint's."""
    return lambda blueprint: blueprint.variant(robots=map(undo, blueprint.robots.values()))


def _with_massless_off_center(robot: Robot) -> Robot:
    """Return a robot whose bodies with no inertia have MuJoCo's default centre of mass."""
    if not robot.imported.massless:
        return robot
    spec = robot.imported.spec.copy()
    for name in robot.imported.massless:
        spec.body(name).ipos = [math.nan, 0, 0]
    with quietly():
        return replace(robot, imported=replace(robot.imported, spec=spec, model=spec.compile()))


def _with_bare_ground(blueprint: Blueprint) -> Blueprint:
    """Return a blueprint whose contact sensors count no robot's bodies as ground."""
    if not blueprint.sensors.of(Contacts).handles:
        return blueprint
    return blueprint.variant(
        robots=(replace(x, is_ground=False) for x in blueprint.robots.values())
    )


def _without_rotors(blueprint: Blueprint) -> Blueprint:
    """Return a blueprint whose servos have only the armature that they were given."""
    bare = blueprint.variant()
    bare.has_rotors = False
    return bare


def _without_base_contacts(robot: Robot) -> Robot:
    """Return a robot whose fixed base does not collide with the links jointed to it."""
    base = replace(robot.imported.base, welded=())
    return replace(robot, imported=replace(robot.imported, base=base))


def _as_fixed(robot: Robot) -> Robot:
    """Return a robot with a fixed base, if its floating root was picked among several bodies."""
    imported = robot.imported
    if imported.original_spec is None:
        return robot
    with quietly():
        spec, base = fix_base(imported.original_spec.copy(), imported.original_spec.compile())
        imported = replace(imported, spec=spec, model=spec.compile(), base=base)
    return _without_base_contacts(replace(robot, imported=imported))


def _has_actors_on_a_fixed_base(blueprint: Blueprint, _: Arrays) -> bool:
    return any(x.fixed_base and x.actors_map for x in blueprint.contents.articulations.values())


def _uses_massless_center(blueprint: Blueprint, parts: Arrays) -> bool:
    """Return whether a force, a mass or a sensor may be at the centre of a link with no inertia."""
    is_loaded = bool(parts.keys() & {"physics/force", "physics/mass"})
    return any(
        (is_loaded and model.body(name).pos.any())
        or model.body(name).mass[0] > 0
        or any(_is_on(sensor, name) for sensor in robot.imported.spec.sensors)
        for robot in blueprint.robots.values()
        for model in [robot.imported.model]
        for name in robot.imported.massless
    )


def _is_on(sensor: mujoco.MjsSensor, body: str) -> bool:
    """Return whether a sensor has a body's inertial frame as its object or its reference."""
    ends = ((sensor.objtype, sensor.objname), (sensor.reftype, sensor.refname))
    return (mujoco.mjtObj.mjOBJ_BODY, body) in ends


def _lacks_plastic_springs(blueprint: Blueprint, parts: Arrays) -> bool:
    has_some = any(robot.imported.model.nplastic for robot in blueprint.robots.values())
    return has_some and "engine/qpos" in parts and "engine/plastic" not in parts


def _has_moved_mimics(blueprint: Blueprint, _: Arrays) -> bool:
    return any(layout.has_moved_mimics for layout in blueprint.contents.layouts.values())


def _has_long_quaternion(_: Blueprint, parts: Arrays) -> bool:
    """Return whether any stored body has a quaternion that is not of unit length."""
    squares = (np.square(rows[:, 3:7]).sum(axis=1) for rows in under("bodies/", parts).values())
    return any((abs(square - 1) > UNIT_TOLERANCE).any() for square in squares)


# Files store these names. They are undone in this order, so a new one goes first.
CORRECTIONS = {
    "plastic springs": Correction(
        "the C engine's stored states now hold how far each plastic spring has yielded",
        may_differ=_lacks_plastic_springs,
    ),
    "firm fingers": Correction(
        "the mimics, limits and contacts of a scene whose servos drive fingers are now firm",
        undo=_each_robot(lambda robot: replace(robot, grips=False)),
    ),
    "rotors": Correction(
        "a servo that would shake at its force limit now has a rotor", undo=_without_rotors
    ),
    "contact times": Correction("a contact now counts its times in the air and in contact"),
    "velocity limits": Correction(
        "a servo on a URDF's joint now keeps to the velocity of its <limit>",
        undo=_each_robot(lambda robot: replace(robot, limits_speeds=False)),
    ),
    "task faults": Correction(
        "a NaN in a reward, an observation or a field, or a huge control, now ends the episode",
        may_differ=lambda _, parts: bool(np.any(parts.get(NEW_FAULTS, 0))),
    ),
    "control memory": Correction(
        "an actuator's delay or filter now starts from the control that a reset leaves",
        may_differ=lambda blueprint, _: any(
            remembers_controls(robot.imported.model) for robot in blueprint.robots.values()
        ),
    ),
    "static ground": Correction(
        'a contact\'s "ground" now has all the bodies that are fixed to the world',
        undo=_with_bare_ground,
    ),
    "mimic setters": Correction(
        "set_qpos and set_qvel now move a mimic joint and its leader together",
        may_differ=_has_moved_mimics,
    ),
    "packages": Correction(
        "a URDF's mesh now comes from the package that it names", rewrite=urdf.take_first_meshes
    ),
    "quat_xyzw": Correction(
        "the quat_xyzw of a URDF's origin now applies", rewrite=urdf.drop_quaternions
    ),
    "flat shapes": Correction(
        "a URDF's shape with a size of zero along some axis now collides",
        rewrite=urdf.drop_flat_shapes,
    ),
    "held joints": Correction(
        "a URDF's joint is no longer free if its limits leave no room or it mimics a fixed joint",
        rewrite=urdf.free_held_joints,
    ),
    "frames": Correction(
        "the centre of mass of a link with no inertia is now its origin",
        undo=_each_robot(_with_massless_off_center),
        may_differ=_uses_massless_center,
    ),
    "options": Correction(
        "the options that a model file states, or that a low friction needs, now apply",
        undo=lambda blueprint: blueprint.variant(option=blueprint.option.without_files()),
        may_differ=lambda blueprint, _: bool(blueprint.option.conflicts()),
    ),
    "ground": Correction(
        "a floating robot with no pose now starts clear of the ground",
        undo=_each_robot(lambda robot: replace(robot, clears_ground=False)),
    ),
    "base contacts": Correction(
        "a fixed base now collides with the links jointed to it, as in its MJCF file",
        undo=_each_robot(_without_base_contacts),
    ),
    "floating": Correction(
        "a floating robot with other bodies in its file is now the articulation's root",
        undo=_each_robot(_as_fixed),
    ),
    "actors": Correction(
        "set_pose on a fixed model now moves the actors of its file too",
        may_differ=_has_actors_on_a_fixed_base,
    ),
    "quaternions": Correction(
        "setters now scale a quaternion to unit length", may_differ=_has_long_quaternion
    ),
}

"""Works out how any quadruped stands, by trying it in a small scene on the CPU."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

import simstate as ss

KNEE_BEND = -1.5  # rad, for a knee whose limits do not say which way it bends
HEIGHT_STEP = 0.002  # m
TALLEST = 2.0  # m


@dataclass(frozen=True)
class Body:
    """The standing pose and the masses of a quadruped.

    Attributes:
        stance: Its `qpos` when it stands, in radians.
        height: The height of its root in that stance, in metres, with the feet just off the ground.
        mass: Its whole mass in kg.
        trunk_masses: The masses in kg of the links of `find_trunk`.
    """

    stance: list[float]
    height: float
    mass: float
    trunk_masses: list[float]


def add_robot(builder: ss.SceneBuilder, source: Any, **options: Any) -> ss.Articulation:
    """Add a floating robot, without the file's actuators or collisions between its own links."""
    options |= {"fixed_base": False, "actuators": False, "self_collision": False}
    return builder.add_articulation("robot", source, **options)


def find_legs(robot: ss.Articulation) -> list[list[ss.Link]]:
    """Return for each leg its last moving link, and the links that are fixed to that."""
    legs: dict[tuple[str, ...], list[ss.Link]] = {}
    for link in robot.links_map.values():
        if len(joints := _joints_above(link)) == 3:
            legs.setdefault(joints, []).append(link)
    if len(legs) != 4 or len({name for leg in legs for name in leg}) != 12 or robot.dof != 12:
        raise ValueError(
            "robot= must have four legs of three joints each, and no other joint, but it has: "
            f"{', '.join(robot.joint_names) or 'none'}"
        )
    return list(legs.values())


def find_trunk(robot: ss.Articulation) -> list[ss.Link]:
    """Return the root link, and the links that are fixed to it."""
    return [link for link in robot.links_map.values() if not _joints_above(link)]


def names(links: list[ss.Link]) -> list[str]:
    """Return the links' names without the robot's, as the keys of `links_map` are."""
    return [link.name.partition("/")[2] for link in links]


def measure(source: str | os.PathLike[str], stance: Any, **options: Any) -> Body:
    """Measure the quadruped in a model file as it stands with the joint positions `stance`.

    Without `stance`, it stands as in its first keyframe, or else with its knees bent.
    """
    builder = ss.SceneBuilder()
    builder.add_ground()
    with warnings.catch_warnings(action="ignore"):  # the task's own scene repeats them
        robot = add_robot(builder, source, default_qpos=stance, pose=ss.Pose(), **options)
        legs = find_legs(robot)
        ground = builder.add_contact("floor", robot, against="ground")
        scene = builder.build(round(TALLEST / HEIGHT_STEP), engine="mujoco")
    if stance is None:
        _take_stance(robot, legs)
    qpos = robot.qpos[0].tolist()

    # Each env holds the robot at another height. It stands just above the highest that touches.
    robot.set_pose(ss.Pose([[0, 0, HEIGHT_STEP * i] for i in range(scene.num_envs)]))
    scene.step()
    height = HEIGHT_STEP * (max(ground.touching.nonzero()[:, 0].tolist(), default=-1) + 1)
    if not 0 < height < TALLEST:
        raise ValueError(f"robot= needs legs that collide and are under {TALLEST} m long")
    trunk_masses = [float(link.mass[0]) for link in find_trunk(robot)]
    return Body(qpos, height, sum(robot.link_masses[0].tolist()), trunk_masses)


def _joints_above(link: Any) -> tuple[str, ...]:
    """Return the names of the joints from the root down to a link."""
    return (*_joints_above(link.parent), *link.joint_names) if isinstance(link, ss.Link) else ()


def _take_stance(robot: ss.Articulation, legs: list[list[ss.Link]]) -> None:
    """Put the robot in its first keyframe, or else bend its knees.

    A thigh turns half as far as its knee, the other way: that keeps the foot under the hip.
    """
    if robot.keyframes:
        robot.set_qpos(next(iter(robot.keyframes.values())))
        return
    middles = robot.joint_limits.mean(dim=1).nan_to_num()
    for shin, *_ in legs:
        joints = _joints_above(shin)[1:]
        hip, knee = (robot.joint_names.index(joint) for joint in joints)
        bend = float(middles[knee]) if abs(middles[knee]) > 0.5 else KNEE_BEND
        axes = shin.jacobian[0, 3:, 6:]
        same_way = float(torch.dot(axes[:, hip], axes[:, knee]).sign())
        robot.set_qpos([-same_way * bend / 2, bend], joints=joints)

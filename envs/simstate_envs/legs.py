"""Works out how any quadruped or biped stands, by trying it in a small scene on the CPU."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import simstate as ss

KNEE_BEND = -1.5  # rad, for a knee whose limits do not say which way it bends
CROUCH = 0.6  # rad, by which a biped's straight knees are bent
HEIGHT_STEP = 0.002  # m
TALLEST = 2.0  # m


@dataclass(frozen=True)
class Leg:
    """One leg of a robot that stands.

    Attributes:
        joints: The names of its joints, from the hip down.
        pitch_joints: Those of them that swing it forward and back.
        foot: The names of its last moving link, and of the links that are fixed to that.
        sole: The point on which it stands, in metres in the frame of that link.
        place: That point's x and y in metres, from the middle of all the feet.
    """

    joints: tuple[str, ...]
    pitch_joints: list[str]
    foot: list[str]
    sole: list[float]
    place: list[float]


@dataclass(frozen=True)
class Body:
    """The standing pose, the masses and the legs of a robot.

    Attributes:
        stance: Its `qpos` when it stands, in radians.
        height: The height of its root in that stance, in metres, with the feet just off the ground.
        mass: Its whole mass in kg.
        trunk_masses: The masses in kg of the links of `find_trunk`.
        heaviest: The name of its heaviest link.
        force_limits: The file's largest force for each joint, which is infinite if it has none.
        armatures: The file's rotor inertia for each joint.
        legs: Its legs.
    """

    stance: list[float]
    height: float
    mass: float
    trunk_masses: list[float]
    heaviest: str
    force_limits: dict[str, float]
    armatures: dict[str, float]
    legs: list[Leg]


def add_robot(builder: ss.SceneBuilder, source: Any, **options: Any) -> ss.Articulation:
    """Add a floating robot, without the file's actuators, and by default with no self-collision."""
    options = {"fixed_base": False, "actuators": False, "self_collision": False} | options
    return builder.add_articulation("robot", source, **options)


def find_legs(robot: ss.Articulation) -> list[list[ss.Link]]:
    """Return for each of four legs its last moving link, and the links that are fixed to that."""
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


def measure(source: str | os.PathLike[str], stance: Any, count: int = 4, **options: Any) -> Body:
    """Measure a robot with `count` legs as it stands with the joint positions `stance`.

    Without `stance`, it stands as in its first keyframe, with its knees bent if they are straight.
    """
    builder = ss.SceneBuilder()
    builder.add_ground()
    with warnings.catch_warnings(action="ignore"):  # the task's own scene repeats them
        robot = add_robot(builder, source, default_qpos=stance, pose=ss.Pose(), **options)
        legs = find_legs(robot) if count == 4 else []
        motors = builder.add_motors(robot)
        if len(motors) != robot.dof:
            raise ValueError("robot= needs a servo on each joint, so no ball or mimic joints")
        ground = builder.add_contact("floor", robot, against="ground")
        scene = builder.build(round(TALLEST / HEIGHT_STEP), engine="mujoco")
    if stance is None and robot.keyframes:
        robot.set_qpos(next(iter(robot.keyframes.values())))
    legs = legs or _find_lowest_limbs(robot)
    if stance is None and count == 2:
        _crouch(robot, legs)
    elif stance is None and not robot.keyframes:
        _bend_knees(robot, legs)
    qpos = robot.qpos[0].tolist()

    # Each env holds the robot at another height. It stands just above the highest that touches.
    robot.set_pose(ss.Pose([[0, 0, HEIGHT_STEP * i] for i in range(scene.num_envs)]))
    scene.step()
    height = HEIGHT_STEP * (max(ground.touching.nonzero()[:, 0].tolist(), default=-1) + 1)
    if not 0 < height < TALLEST:
        raise ValueError(f"robot= needs legs that collide and are under {TALLEST} m long")
    robot.set_pose(ss.Pose([0, 0, height]))
    robot.set_qpos(qpos)
    masses = dict(zip(robot.links_map, robot.link_masses[0].tolist(), strict=True))
    return Body(
        stance=qpos,
        height=height,
        mass=sum(masses.values()),
        trunk_masses=[masses[name] for name in names(find_trunk(robot))],
        heaviest=max(masses, key=masses.__getitem__),
        force_limits=dict(zip(motors, robot.force_limit[0].tolist(), strict=True)),
        armatures=dict(zip(motors, robot.armature[0].tolist(), strict=True)),
        legs=_describe(robot, legs),
    )


def _joints_above(link: Any) -> tuple[str, ...]:
    """Return the names of the joints from the root down to a link."""
    return (*_joints_above(link.parent), *link.joint_names) if isinstance(link, ss.Link) else ()


def _find_lowest_limbs(robot: ss.Articulation) -> list[list[ss.Link]]:
    """Do as `find_legs` for a biped, whose legs are the two limbs that reach lowest."""
    groups: dict[tuple[str, ...], list[ss.Link]] = {}
    for link in robot.links_map.values():
        groups.setdefault(_joints_above(link), []).append(link)
    inner = {joints[:i] for joints in groups for i in range(len(joints))}
    limbs = [links for joints, links in groups.items() if joints not in inner]
    lowest = sorted(limbs, key=lambda links: float(links[0].pose.p[0, 2]))[:2]
    if len(lowest) < 2 or any(len(_pitch_axes(robot, foot)) < 3 for foot, *_ in lowest):
        raise ValueError(
            "robot= must have z up, x forward, and two legs with a hip, a knee and an ankle that "
            f"turn about y, but its joints are: {', '.join(robot.joint_names) or 'none'}"
        )
    return [links for links in limbs if links in lowest]


def _pitch_axes(robot: ss.Articulation, foot: ss.Link) -> dict[str, float]:
    """Return those of a leg's joints that turn about y, each with the sign of its axis."""
    about_y = dict(zip(robot.joint_names, foot.jacobian[0, 4, 6:].tolist(), strict=True))
    return {name: round(about_y[name]) for name in _joints_above(foot) if abs(about_y[name]) > 0.75}


def _bend_knees(robot: ss.Articulation, legs: list[list[ss.Link]]) -> None:
    """Bend a quadruped's knees.

    A thigh turns half as far as its knee, the other way: that keeps the foot under the hip.
    """
    middles = robot.joint_limits.mean(dim=1).nan_to_num()
    for shin, *_ in legs:
        joints = _joints_above(shin)[1:]
        hip, knee = (robot.joint_names.index(joint) for joint in joints)
        bend = float(middles[knee]) if abs(middles[knee]) > 0.5 else KNEE_BEND
        axes = shin.jacobian[0, 3:, 6:]
        same_way = float(torch.dot(axes[:, hip], axes[:, knee]).sign())
        robot.set_qpos([-same_way * bend / 2, bend], joints=joints)


def _crouch(robot: ss.Articulation, legs: list[list[ss.Link]]) -> None:
    """Bend a biped's knees if they are straight, and keep its feet level and under its hips."""
    for foot, *_ in legs:
        signs = _pitch_axes(robot, foot)
        joints = list(signs)[:3]
        if abs(robot.get_qpos(joints)[0, 1]) < CROUCH / 4:
            shares = zip(joints, (-0.5, 1, -0.5), strict=True)
            robot.set_qpos([signs[name] * share * CROUCH for name, share in shares], joints=joints)


def _describe(robot: ss.Articulation, legs: list[list[ss.Link]]) -> list[Leg]:
    """Describe the legs of a robot that stands on z = 0. A foot is under the link above it."""

    def ground_under(link: Any) -> Tensor:
        return link.pose.p[0] * link.pose.p.new_tensor([1, 1, 0])

    points = torch.stack([ground_under(foot.parent) for foot, *_ in legs])
    return [
        Leg(
            joints=_joints_above(links[0]),
            pitch_joints=list(_pitch_axes(robot, links[0])),
            foot=names(links),
            sole=(links[0].pose[0].inv() * ss.Pose(point)).p.tolist(),
            place=(point - points.mean(dim=0))[:2].tolist(),
        )
        for links, point in zip(legs, points, strict=True)
    ]

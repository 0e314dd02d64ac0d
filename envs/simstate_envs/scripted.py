"""Scripted solutions of StackCube, PegInsertion, PickClutter and Handover.

Each is a function of the present state alone, so it needs no reset, and tries again after a slip.
"""

import math
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

import simstate as ss
from simstate_envs import handover, peg_insertion, pick_clutter, stack_cube
from simstate_envs.handover import Handover
from simstate_envs.peg_insertion import PegInsertion
from simstate_envs.pick_clutter import PickClutter
from simstate_envs.stack_cube import StackCube
from simstate_envs.tabletop import Tabletop, is_grasped

CONTROL_MODE = "pd_ee_delta_pose"
STEP = 0.1  # the metres and radians of an action of 1
GAIN = 1.2  # a servo covers only a part of its step before the next
HOVER = 0.07  # m above an object, until the gripper is over it
LOWEST = 0.016  # m, at which the fingertips are just off the table
CUBE, BALL = 0, 2  # among the shapes in the bin
HALF_OPEN = 0.5  # the gripper's action that leaves 55 mm between the fingers
FINGERS = 0.035  # m from the middle of the gripper to each finger's, when it is half open
PATIENCE = 40  # steps


def scripted_action(env: Any) -> Any:
    """Return the actions with which a script solves an env's task, of shape `(num_envs, 7)`.

    Args:
        env: An env of StackCube, PegInsertion or PickClutter, with
            `control_mode="pd_ee_delta_pose"`. For a single env the action is a NumPy array of shape
            `(7,)`. It may also be of Handover, whose actions are a dict with four entries an agent.
    """
    task = env.unwrapped.task
    is_batch = isinstance(env, gym.vector.VectorEnv)
    if isinstance(task, Handover):
        return {name: x if is_batch else x[0].cpu().numpy() for name, x in _pass(task).items()}
    scripts = {StackCube: _stack, PegInsertion: _insert, PickClutter: _pick}
    if not (found := [script for kind, script in scripts.items() if isinstance(task, kind)]):
        known = ", ".join(kind.__name__ for kind in (*scripts, Handover))
        raise TypeError(f"there is no script for {type(task).__name__}; there are for {known}")
    if task.control_mode != CONTROL_MODE:
        raise ValueError(
            f"the script needs control_mode={CONTROL_MODE!r}, not {task.control_mode!r}"
        )
    actions = found[0](task)  # type: ignore[operator]
    return actions if is_batch else actions[0].cpu().numpy()


def _stack(task: StackCube) -> Tensor:
    cube = task.cube.pose
    to_goal = task.to_goal()
    astray = to_goal[:, :2].norm(dim=1)
    shift = to_goal + _up(1.5 * stack_cube.HALF_SIZE * (astray > 0.005))
    is_low = (to_goal[:, 2] > -0.008) & (astray > 0.015)  # it would knock the base over
    shift[:, :2] *= ~is_low[:, None]
    is_there = (astray < 0.012) & (to_goal[:, 2].abs() < 0.002)
    carry = _action(shift, _tilt(task), closes=~is_there)

    yaw = _wrap(_level_axis(cube) - task.hand.pose.heading, math.pi / 2)
    grasp = _grasp(task, cube.p, yaw)
    return torch.where((is_grasped(task.grip) | is_there)[:, None], carry, grasp)


def _insert(task: PegInsertion) -> Tensor:
    peg = task.peg.pose
    hole = ss.Pose.from_raw(task.hole.value)
    head, tail = task.ends()
    astray = torch.maximum(head[:, 1:].norm(dim=1), tail[:, 1:].norm(dim=1))
    mouth = -peg_insertion.HALF_DEPTH
    may_enter = (astray < 0.002) | ((head[:, 0] > mouth) & (astray < 0.01))
    shift = -0.5 * (head + tail)
    shift[:, 0] = torch.where(may_enter, 0.02, mouth - 0.015 - head[:, 0])
    axis = hole.rotate([1, 0, 0])
    roll = (_tilt(task) * axis).sum(dim=1, keepdim=True) * axis
    turn = torch.linalg.cross(peg.rotate([1, 0, 0]), axis) + roll
    carry = _action(hole.rotate(shift), turn, closes=torch.ones_like(may_enter))

    handle = (peg * ss.Pose([peg_insertion.HANDLE, 0, 0])).p
    yaw = _wrap(peg.heading - task.hand.pose.heading, math.pi)
    return torch.where(is_grasped(task.grip)[:, None], carry, _grasp(task, handle, yaw))


def _pick(task: PickClutter) -> Tensor:
    hand = task.hand.pose
    poses = [each.pose.raw_pose for each in task.objects]
    target = ss.Pose.from_raw(task.of_target(poses))
    variant = task.of_target(task.variants())[:, 0]
    length = target.rotate([0, 0, 1])
    is_lying = (length[:, 2].abs() < 0.7) & (variant != CUBE) & (variant != BALL)

    # Of some headings for the hand, take the one that fits the target and has room for the fingers.
    turns = torch.linspace(-math.pi / 2, math.pi / 2, 25, device=hand.p.device)[1:]
    along = torch.where(is_lying, torch.atan2(length[:, 1], length[:, 0]), _level_axis(target))
    headings = along[:, None] + turns
    misfit = torch.where(
        is_lying[:, None], turns, _wrap(turns, math.pi / 2) * (variant != BALL)[:, None]
    )
    across = torch.stack([-headings.sin(), headings.cos()], dim=2) * FINGERS
    tips = target.p[:, None, :2] + torch.stack([across, -across])
    others = torch.stack(poses, dim=1)[:, None, :, :2]
    crowding = (0.04 - (tips[..., None, :] - others).norm(dim=4)).clamp(min=0).sum(dim=(0, 3))
    room = tips.new_tensor(pick_clutter.BIN[:2]) - 0.012
    crowding += 2 * (tips.abs() - room).clamp(min=0).sum(dim=(0, 3))
    yaws = _wrap(headings - hand.heading[:, None], math.pi)
    best = (crowding + 0.05 * misfit**2 + 0.004 * yaws.abs()).argmin(dim=1, keepdim=True)

    # Open only as far as needed, and keep off the walls.
    reach = across.gather(1, best[..., None].expand(-1, 1, 2))[:, 0].abs()
    point = torch.cat([target.p[:, :2].clamp(reach - room, room - reach), target.p[:, 2:]], dim=1)
    grasp = _grasp(task, point, yaws.gather(1, best)[:, 0])
    grasp[:, -1].clamp_(max=HALF_OPEN)

    opening = task.arm.qpos[:, -1]
    is_squeezing = (task.arm.ctrl[:, -1] < 0) & (task.arm.qvel[:, -1].abs() < 0.03)
    is_held = is_squeezing & (opening > 0.005) & ((target.p - hand.p).norm(dim=1) < 0.03)
    shift = task.goal.value - target.p
    shift[:, :2] *= target.p[:, 2:] > 0.09
    carry = _action(shift, _tilt(task), closes=is_held)
    is_empty = is_squeezing & ~is_held
    grasp[:, -1] = torch.where(is_empty, HALF_OPEN, grasp[:, -1])
    # A finger that has come down on something stays there, so rise now and then.
    rises = (task.episode_step % PATIENCE >= PATIENCE - 4)[:, None]
    grasp = torch.where(rises, grasp.new_tensor([0, 0, 1, 0, 0, 0, HALF_OPEN]), grasp)
    return torch.where(is_held[:, None], carry, grasp)


def _pass(task: Handover) -> dict[str, Tensor]:
    cube = task.cube.pose.p
    held, taken = task.giver.grasps(), task.taker.grasps()
    to_meeting = task.meeting - cube
    offered = held & (to_meeting.norm(dim=1) < 0.02)
    to_meeting[:, :2] *= to_meeting[:, 2:] < 0.06  # lift first, to clear the stand

    reach, closes = _slide_onto(cube - task.giver.hand.pose.p, forward=1)
    shift = torch.where(held[:, None], to_meeting, reach) * ~taken[:, None]
    giver = _level_action(shift, (closes | held) & ~taken, forward=1)

    hand = task.taker.hand.pose.p
    reach, closes = _slide_onto(cube - hand, forward=-1)
    is_free = ~task.giver.grip.touched.any(dim=1, keepdim=True)
    shift = torch.where(offered[:, None], reach, task.waiting - hand)
    shift = torch.where(taken[:, None], (task.goal.value - cube) * is_free, shift)
    return {"giver": giver, "taker": _level_action(shift, closes | taken, forward=-1)}


def _slide_onto(offset: Tensor, forward: int) -> tuple[Tensor, Tensor]:
    """Line a level gripper up before a cube, and advance. Return the shift, and when to close."""
    shift = offset.clone()
    shift[:, 0] -= forward * (5 * (offset[:, 1:].norm(dim=1) - 0.006)).clamp(0, 0.06)
    return shift, offset.norm(dim=1) < 0.01


def _level_action(shift: Tensor, closes: Tensor, forward: int) -> Tensor:
    """Return the action for a shift in the world, of an arm whose base faces `forward` along x."""
    step = shift * shift.new_tensor([forward, forward, 1]) * (GAIN / handover.MAX_STEP)
    step = step / step.abs().amax(dim=1, keepdim=True).clamp(min=1)
    return torch.cat([step, 1 - 2 * closes[:, None].float()], dim=1)


def _grasp(task: Tabletop, point: Tensor, yaw: Tensor) -> Tensor:
    """Go above a point while turning by `yaw`, go down to it, and close."""
    hand = task.hand.pose.p
    shift = point - hand
    shift[:, 2] = point[:, 2].clamp(min=LOWEST) - hand[:, 2]
    astray = shift[:, :2].norm(dim=1) + 0.05 * yaw.abs()
    closes = (astray < 0.02) & (shift[:, 2] > -0.01)
    shift[:, 2] += (3 * (astray - 0.01)).clamp(0, HOVER) * ~closes
    return _action(shift, _tilt(task) + _up(yaw), closes)


def _action(shift: Tensor, turn: Tensor, closes: Tensor) -> Tensor:
    """Return the action that heads straight for a shift and a rotation vector."""
    steps = [GAIN / STEP * each for each in (shift, turn)]
    steps = [each / each.abs().amax(dim=1, keepdim=True).clamp(min=1) for each in steps]
    return torch.cat([*steps, 1 - 2 * closes[:, None].float()], dim=1)


def _tilt(task: Tabletop) -> Tensor:
    """Return the rotation vector that points the gripper down."""
    forward = task.hand.pose.rotate([0, 0, 1])
    return torch.stack([-forward[:, 1], forward[:, 0], 0 * forward[:, 2]], dim=1)


def _level_axis(pose: ss.Pose) -> Tensor:
    """Return the heading of a box's x axis, or of its y axis if that is the more level."""
    x, y = pose.rotate([1, 0, 0]), pose.rotate([0, 1, 0])
    axis = torch.where(x[:, 2:].abs() <= y[:, 2:].abs(), x, y)
    return torch.atan2(axis[:, 1], axis[:, 0])


def _up(length: Tensor) -> Tensor:
    return torch.nn.functional.pad(length[:, None], (2, 0))


def _wrap(angle: Tensor, period: float) -> Tensor:
    """Return the angle nearest to zero that differs from `angle` by whole periods."""
    return (angle + period / 2) % period - period / 2

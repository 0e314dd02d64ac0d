"""A scripted policy for PickCube. It sees observations, and the Jacobian of the gripper's site."""

import math

import torch

import simstate as ss
from simstate_envs import pick_cube

HOVER = 0.07  # m above the cube, while lining up


def pick(env, observation):
    qpos, _, targets, hand, cube, _, to_cube, to_goal, grasped = observation.split(
        [9, 9, 8, 7, 7, 3, 3, 3, 1], dim=1
    )
    hand, grasped = ss.Pose.from_raw(hand), grasped > 0
    up = observation.new_tensor([0, 0, 1])

    # Turn to the nearest of the cube's four faces, and point straight down.
    across, face = hand.rotate([0, 1, 0]), ss.Pose.from_raw(cube).rotate([0, 1, 0])
    angle = torch.atan2(face[:, 1:2], face[:, :1]) - torch.atan2(across[:, 1:2], across[:, :1])
    twist = (angle + math.pi / 4) % (math.pi / 2) - math.pi / 4
    turn = torch.linalg.cross(hand.rotate([0, 0, 1]), -up[None]) + twist * up * ~grasped

    lined_up = (to_cube[:, :2].norm(dim=1, keepdim=True) < 0.012) & (twist.abs() < 0.1)
    close = grasped | (to_cube.norm(dim=1, keepdim=True) < 0.008)
    move = torch.where(grasped, to_goal, to_cube + HOVER * up * ~(lined_up | close))
    move = move * (0.04 / move.norm(dim=1, keepdim=True)).clamp(max=1)

    jacobian = env.task.hand.jacobian[:, :, :7]
    damped = jacobian @ jacobian.mT + 1e-4 * torch.eye(6, device=env.device)
    change = (jacobian.mT @ torch.linalg.solve(damped, torch.cat([move, turn], 1)[..., None]))[
        ..., 0
    ]
    step = (qpos[:, :7] + 0.7 * change - targets[:, :7]) / pick_cube.MAX_TARGET_STEP
    step = step / step.abs().amax(dim=1, keepdim=True).clamp(min=1)
    return torch.cat([step, 1 - 2 * close.float()], dim=1)

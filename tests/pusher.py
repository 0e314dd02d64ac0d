"""A scripted policy for PushCube. It sees only observations, and uses MuJoCo for Jacobians."""

import mujoco
import numpy as np

from simstate_envs import push_cube

BEHIND = 0.06  # m from the cube's centre, where a push starts
LOW, HIGH = 0.02, 0.085  # m: the tip's height while pushing, and while crossing the cube


class Pusher:
    def __init__(self):
        self.model = mujoco.MjModel.from_xml_path(str(push_cube.MODEL))
        self.data = mujoco.MjData(self.model)
        self.tip = self.model.body("tip").id

    def __call__(self, observations):
        return np.stack([self.act(row) for row in observations.double().cpu().numpy()])

    def act(self, observation):
        self.data.qpos = observation[14:21]  # plan from the servos' targets
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)
        tip = self.data.xpos[self.tip] + push_cube.BASE
        move = tip_motion(tip, cube=observation[24:26], goal=observation[31:33])
        upright = 0.3 * np.cross(self.data.xmat[self.tip].reshape(3, 3)[:, 2], [0, 0, -1])

        jacobian = np.zeros((6, 7))
        mujoco.mj_jacBody(self.model, self.data, jacobian[:3], jacobian[3:], self.tip)
        damped = jacobian @ jacobian.T + 1e-4 * np.eye(6)
        action = jacobian.T @ np.linalg.solve(damped, [*move, *upright]) / push_cube.MAX_TARGET_STEP
        return action / max(1, np.abs(action).max())


def tip_motion(tip, cube, goal):
    if np.linalg.norm(goal - cube) < 0.7 * push_cube.GOAL_RADIUS:
        return [0, 0, 0]
    forward = (goal - cube) / np.linalg.norm(goal - cube)
    along = (tip[:2] - cube) @ forward
    aside = tip[:2] - cube - along * forward
    if along < -0.02 and np.linalg.norm(aside) < 0.02 and tip[2] < LOW + 0.015:
        return [*(0.003 * forward - 0.4 * aside), 0.5 * (LOW - tip[2])]
    across = cube - BEHIND * forward - tip[:2]
    height = LOW if np.linalg.norm(across) < 0.02 else HIGH
    if height == HIGH and tip[2] < HIGH - 0.02:
        across = np.zeros(2)
    move = np.array([*across, height - tip[2]])
    return move * min(0.5, 0.012 / np.linalg.norm(move))

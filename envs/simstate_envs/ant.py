"""The locomotion task simstate/Ant-v0, on the model that Gymnasium installs."""

from pathlib import Path

import gymnasium as gym
import mujoco
import torch

import simstate as ss

MODEL = Path(gym.__file__).parent / "envs" / "mujoco" / "assets" / "ant.xml"
INTEGRATORS = {
    "implicitfast": mujoco.mjtIntegrator.mjINT_IMPLICITFAST,
    "rk4": mujoco.mjtIntegrator.mjINT_RK4,
}
RESET_NOISE = 0.1
CONTROL_COST = 0.5
MIN_HEIGHT = 0.2  # m
MAX_HEIGHT = 1.0  # m


class Ant(ss.Task):
    """Run along x on four legs.

    The actions, reward and observation are Ant-v5's, without their contact terms. An action is the
    eight motors' controls, from -1 to 1. The reward is the speed along x in m/s, plus 1 while the
    torso is 0.2 to 1 m high, less a cost for the controls. Leaving those heights ends the episode.

    The observation is the torso's height (1) and wxyz quaternion (4), the joints' positions (8),
    the torso's linear velocity in world axes and angular velocity in its own (3 each), and the
    joints' velocities (8), in SI units.

    Args:
        integrator: "implicitfast", or Ant-v5's "rk4", which solves for the contacts four times in
            each substep.
    """

    timestep = 0.01
    substeps = 5
    episode_length = 1000
    action_space = gym.spaces.Box(-1, 1, (8,))
    nconmax = 16
    njmax = 112  # fits every geom on the floor and every joint at its limit

    def __init__(self, integrator: str = "implicitfast") -> None:
        if integrator not in INTEGRATORS:
            raise ValueError(f"integrator must be one of {list(INTEGRATORS)}, got {integrator!r}")
        self.integrator = INTEGRATORS[integrator]

    def build(self, builder: ss.SceneBuilder) -> None:
        model = mujoco.MjSpec.from_file(str(MODEL))  # it brings its own floor
        model.option.integrator = self.integrator
        builder.option.integrator = self.integrator
        floor = model.geom("floor")  # in pictures it is 80 m long, and a good ant runs off that
        floor.size = (0, 0, 1)
        floor.material = ""
        floor.rgba = (0.88, 0.89, 0.91, 1)
        self.ant = builder.add_articulation("ant", model)
        self.x_before = builder.add_field("x_before")
        builder.set_camera([0.7, -3.0, 1.3], [0, 0, -0.25], follow=self.ant)

    def reset(self) -> None:
        noise = self.rng.uniform("qpos", -RESET_NOISE, RESET_NOISE, shape=15)
        velocity = self.rng.normal("qvel", std=RESET_NOISE, shape=14)
        p, q = (self.ant.pose.raw_pose + noise[:, :7]).split([3, 4], dim=1)
        self.ant.set_state(torch.cat([p, q / q.norm(dim=1, keepdim=True), velocity[:, :6]], dim=1))
        self.ant.set_qpos(noise[:, 7:])
        self.ant.set_qvel(velocity[:, 6:])

    def act(self, action: torch.Tensor) -> None:
        self.x_before.set(self.ant.pose.p[:, 0])
        self.ant.set_ctrl(action)

    def evaluate(self) -> ss.Outcome:
        x, _, height = self.ant.pose.p.unbind(dim=1)
        x_velocity = (x - self.x_before.value) / self.dt
        healthy = (height >= MIN_HEIGHT) & (height <= MAX_HEIGHT)
        reward = x_velocity + healthy.float() - CONTROL_COST * self.ant.ctrl.square().sum(dim=1)
        return ss.Outcome(reward=reward, terminated=~healthy, info={"x_velocity": x_velocity})

    def observe(self) -> torch.Tensor:
        """Return MuJoCo's `qpos` without x and y, then its `qvel`, of shape `(num_envs, 27)`."""
        state = self.ant.state
        turn_back = ss.Pose(q=torch.cat([state[:, 3:4], -state[:, 4:7]], dim=1))
        spin = turn_back.rotate(state[:, 10:])  # MuJoCo has it in the torso's axes
        return torch.cat([state[:, 2:7], self.ant.qpos, state[:, 7:10], spin, self.ant.qvel], dim=1)

"""The locomotion task simstate/Quadruped-v0, with domain randomisation."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import gymnasium as gym
import torch

import simstate as ss
from simstate_envs import legs

MODEL = Path(__file__).parent / "models" / "quadruped.xml"
GRAVITY = 9.81  # m/s²
ACTION_SCALE = 0.5  # rad
MAX_COMMAND = (1.0, 0.5, 1.0)  # m/s forward, m/s to the left, rad/s to the left
COMMAND_STEPS = 250  # env steps until a new command
PUSH_EVERY = 200  # env steps
PUSH_STEPS = 5
MAX_PUSH = 0.3  # as a share of its weight, on each axis
TRUNK_MASS = (0.8, 1.3)  # as shares of its own
FRICTION = (0.4, 1.2)
STRIDE = 0.25  # s in the air: a longer step earns, and a shorter one costs
MIN_UPRIGHT = 0.5  # the cosine of its tilt
MIN_HEIGHT = 0.4  # as a share of its standing height
CAMERA = ((2.6, -3.2, 1.3), (0, 0, -0.4))  # its position and target, in standing heights
# The largest noise on the linear and angular velocity, gravity, joint offsets and their velocities.
NOISE = (0.1,) * 3 + (0.2,) * 3 + (0.05,) * 3 + (0.01,) * 12 + (1.0,) * 12


class Quadruped(ss.Task):
    """Follow a commanded velocity on four legs.

    An action has 12 entries from -1 to 1, which offset the servos' targets from the standing pose
    by up to 0.5 rad. The reward is for tracking the command and for time that a foot spends in the
    air, less costs for bouncing, tilting, effort and jerky actions. Falling ends the episode. The
    trunk's mass and the feet's friction are random, and the trunk is pushed now and then.

    The observation is the trunk's linear and angular velocity and the direction of gravity, in its
    own axes (3 each), and the joints' offsets and velocities (12 each), all in SI units and with
    noise; then the command (3) and the last action (12). The command is a speed forward and to the
    left in m/s, and a rate of turning left in rad/s. The info has "velocity_error", in m/s.

    Args:
        robot: The MJCF or URDF file of any quadruped with z up, x forward and three joints in each
            leg. Its servos' gains follow from its weight and height. By default it is simstate's.
        stance: Its joints' positions in radians when it stands, as a `qpos` of shape `(12,)` or a
            dict from joint patterns to values. By default it stands as in its first keyframe, or
            else with its knees bent.
        package_dirs: Folders to search for `package://` meshes.
    """

    timestep = 0.005
    substeps = 4
    episode_length = 1000
    action_space = gym.spaces.Box(-1, 1, (12,))

    def __init__(
        self,
        robot: str | os.PathLike[str] | None = None,
        stance: Mapping[str, float] | Sequence[float] | None = None,
        package_dirs: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        self.source = MODEL if robot is None else robot
        self.package_dirs = package_dirs
        self.body = legs.measure(self.source, stance, package_dirs=package_dirs)
        if robot is None:
            self.nconmax = 16
            self.njmax = 112  # fits every geom down, every joint at a limit

    def build(self, builder: ss.SceneBuilder) -> None:
        body = self.body
        start = ss.Pose([0, 0, body.height])
        builder.add_ground()
        robot = legs.add_robot(
            builder,
            self.source,
            pose=start,
            default_qpos=body.stance,
            package_dirs=self.package_dirs,
        )
        self.robot = robot
        self.weight = body.mass * GRAVITY
        self.kp = 1.2 * self.weight * body.height
        builder.add_position_servos(robot, kp=self.kp, kd=self.kp / 40, armature=self.kp / 4000)
        self.stance = robot.default_qpos
        eye, target = ([x * body.height for x in point] for point in CAMERA)
        builder.set_camera(eye, target, follow=robot)

        shins = legs.find_legs(robot)
        self.feet = builder.add_contact("feet", shins, against="ground")
        feet = [link for shin in shins for link in shin]
        trunk = legs.find_trunk(robot)
        self.foot_links = legs.names(feet)
        self.trunk_links = legs.names(trunk)
        self.trunk_masses = torch.tensor(body.trunk_masses, dtype=torch.float32, device=self.device)
        builder.enable("friction", feet)
        builder.enable("mass", trunk)
        builder.enable("force", robot)

        self.command = builder.add_field("command", 3)
        self.action = builder.add_field("action", 12)
        self.jerk = builder.add_field("jerk")
        self.air_time = builder.add_field("air_time", 4)
        self.push_phase = builder.add_field("push_phase", dtype=int)

    def reset(self) -> None:
        robot = self.robot
        rng = self.rng
        robot.set_pose(ss.Pose([0, 0, 1.05 * self.body.height], rng.yaw("yaw")))
        robot.set_qpos(self.stance + rng.uniform("qpos", -0.05, 0.05, shape=12))
        masses = self.trunk_masses * rng.uniform("mass", *TRUNK_MASS, shape=1)
        robot.set_link_masses(masses, links=self.trunk_links)
        friction = rng.uniform("friction", *FRICTION, shape=1).expand(-1, len(self.foot_links))
        robot.set_link_frictions(friction, links=self.foot_links)
        self.push_phase.set(rng.integers("push_phase", PUSH_EVERY))
        self.command.set(self._draw_command())

    def act(self, action: torch.Tensor) -> None:
        action = action.clamp(-1, 1)
        self.robot.set_ctrl(self.stance + ACTION_SCALE * action)
        self.jerk.set((action - self.action.value).square().sum(dim=1))
        self.action.set(action)

        phase = (self.episode_step + self.push_phase.value) % PUSH_EVERY
        most = MAX_PUSH * self.weight
        push = self.rng.uniform("push", [-most, -most, 0], [most, most, 0])
        self.robot.set_force(push, mask=phase == 0)
        self.robot.set_force([0, 0, 0], mask=phase == PUSH_STEPS)

    def evaluate(self) -> ss.Outcome:
        robot = self.robot
        command = self.command.value
        velocity = robot.local_linear_velocity
        spin = robot.local_angular_velocity
        down = robot.projected_gravity
        speed_error = (velocity[:, :2] - command[:, :2]).square().sum(dim=1)
        turn_error = (spin[:, 2] - command[:, 2]).square()
        reward = (
            (-4 * speed_error).exp()
            + 0.5 * (-4 * turn_error).exp()
            + self._stride_reward(command)
            - velocity[:, 2].square()
            - 0.05 * spin[:, :2].square().sum(dim=1)
            - 2 * down[:, :2].square().sum(dim=1)
            - (0.2 / self.kp**2) * robot.actuator_forces.square().sum(dim=1)
            - 0.01 * self.jerk.value
        )
        fallen = (down[:, 2] > -MIN_UPRIGHT) | (robot.pose.p[:, 2] < MIN_HEIGHT * self.body.height)
        self.command.set(self._draw_command(), mask=self.episode_step % COMMAND_STEPS == 0)
        return ss.Outcome(reward, fallen, info={"velocity_error": speed_error.sqrt()})

    def observe(self) -> torch.Tensor:
        robot = self.robot
        trunk = [robot.local_linear_velocity, robot.local_angular_velocity, robot.projected_gravity]
        sensed = torch.cat([*trunk, robot.qpos - self.stance, robot.qvel], dim=1)
        noise = self.rng.uniform("noise", [-x for x in NOISE], NOISE)
        return torch.cat([sensed + noise, self.command.value, self.action.value], dim=1)

    def _draw_command(self) -> torch.Tensor:
        return self.rng.uniform("command", [-x for x in MAX_COMMAND], MAX_COMMAND)

    def _stride_reward(self, command: torch.Tensor) -> torch.Tensor:
        """Update the feet's times in the air, and return the reward for those that just landed.

        It is zero while the command is to stand.
        """
        touching = self.feet.touching
        air_time = self.air_time.value
        self.air_time.set((air_time + self.dt) * ~touching)
        landed = touching & (air_time > 0)
        moving = command.square().sum(dim=1) > 0.01
        return ((air_time.clamp(max=2 * STRIDE) - STRIDE) * landed).sum(dim=1) * moving

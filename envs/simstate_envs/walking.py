"""What the walking tasks share: following a velocity command, on flat or rough ground."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

import simstate as ss
from simstate.terrain import Terrain
from simstate_envs import legs
from simstate_envs.gait import Gait
from simstate_envs.sim_to_real import Randomizer

GRAVITY = 9.81  # m/s²
ACTION_SCALE = 0.25  # rad
MAX_ACTION = 5.0
MAX_SPEED = (1.0, 0.5)  # m/s forward and to the left
MAX_TURN = 1.0  # rad/s
COMMAND_STEPS = 350  # env steps until a new command
STANDING_SHARE = 0.1  # of the commands
MAX_DELAY = 3  # substeps
MEMORY = 3  # env steps that the policy sees
# The largest noise on the linear and angular velocity and gravity, and on each other reading.
TRUNK_NOISE = (0.1,) * 3 + (0.2,) * 3 + (0.05,) * 3
QPOS_NOISE = 0.01  # rad
QVEL_NOISE = 1.0  # rad/s
SCAN_NOISE = 0.03  # m


class Walking(ss.Task):
    """Follow a commanded velocity and heading. A subclass gives the robot, its gains and ground.

    An action offsets each servo's target from the stance, by 0.25 rad for each unit. The reward is
    for tracking the command and for stepping in time, less costs for bouncing, tilting, straying
    from the stance, effort, jerky actions and collisions. Falling ends the episode.

    The policy sees the group "proprioception", which is the last three of: the trunk's linear and
    angular velocity and the direction of gravity in its own axes, the joints' offsets and
    velocities, all with noise, and the action. It also sees "command", which is the speed forward
    and to the left, the rate of turning, and the gait's clock; and on a terrain a noisy "scan" of
    187 heights. The value function sees only "critic": the newest of all that with no noise, the
    feet's contacts and air times, and the friction and load.

    The info has "velocity_error" in m/s, and the terrain's "level". The parameter `pace` scales
    all commanded speeds, for a curriculum over the whole batch.

    Args:
        robot: The MJCF or URDF file of a robot with z up and x forward. By default it is our own.
        terrain: "flat", "rough" or a `Terrain`. By default it is the task's own choice.
        stance: Its joints' positions in radians when it stands, as a whole `qpos` or a dict from
            joint patterns to values. By default it stands as in its first keyframe, knees bent.
        servos: Its servos' gains and `MotorOptions`, in place of those that follow from its size.
        first_levels: The terrain's levels on which an env may start. A higher one means the last.
        package_dirs: Folders to search for `package://` meshes.
    """

    timestep = 0.005
    substeps = 4
    episode_length = 1000
    critic_groups = ("critic",)

    model: Path
    num_legs: int
    default_terrain: str
    tilt_cost: float
    min_upright: float  # the cosine of its tilt
    min_height: float  # as a share of its standing height

    def __init__(
        self,
        robot: str | os.PathLike[str] | None = None,
        terrain: str | Terrain | None = None,
        stance: Mapping[str, float] | Sequence[float] | None = None,
        servos: Mapping[str, Any] | None = None,
        first_levels: Sequence[int] = (0, 1, 2),
        package_dirs: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        self.source = self.model if robot is None else robot
        self.ground = self.default_terrain if terrain is None else terrain
        if not isinstance(self.ground, Terrain) and self.ground not in ("flat", "rough"):
            raise ValueError(f"terrain must be 'flat', 'rough' or a Terrain, got {terrain!r}")
        if "joints" in (servos or {}):
            raise ValueError("servos= cannot choose joints, since the policy drives them all")
        self.package_dirs = package_dirs
        self.body = legs.measure(self.source, stance, self.num_legs, package_dirs=package_dirs)
        self.servos = {"max_delay": MAX_DELAY, **(servos or {})}
        self.first_levels = first_levels
        if robot is None:
            self.nconmax = 20  # the envs share one pool, and few lie on the ground at once

    def make_terrain(self) -> Terrain:
        """Make the terrain that "rough" stands for."""
        raise NotImplementedError

    def joint_settings(self, joint: str) -> tuple[float, float, float]:
        """Return a joint's stiffness, its limit if its file has none, and its cost of straying.

        The first two are shares of the robot's weight times its height.
        """
        raise NotImplementedError

    def build(self, builder: ss.SceneBuilder) -> None:
        body = self.body
        self.robot = robot = legs.add_robot(
            builder,
            self.source,
            pose=ss.Pose([0, 0, body.height]),
            default_qpos=body.stance,
            package_dirs=self.package_dirs,
            self_collision=True,
        )
        self._add_servos(builder)
        self.terrain = None
        if self.ground == "flat":
            builder.add_ground()
        else:
            terrain = self.ground if isinstance(self.ground, Terrain) else self.make_terrain()
            self.terrain = builder.add_terrain(terrain)
            self.scan = builder.add_height_scan("scan", robot)
        eye = [x * body.height + 0.4 * math.copysign(1, x) for x in (1.6, -2.4, 0.6)]
        builder.set_camera(eye, [0, 0, -0.2 * body.height], follow=robot)

        self.gait = Gait(builder, robot, body)
        self.randomizer = Randomizer(builder, robot, body, self.servos["max_delay"])
        self.pushes = ss.RandomPushes(builder, robot, interval=(4, 8), linear=0.5)
        feet = {name for leg in body.legs for name in leg.foot}
        others = [link for name, link in robot.links_map.items() if name not in feet]
        self.crash = builder.add_contact("crash", [others], against="ground")
        self.tangle = builder.add_contact("tangle", robot, against=robot)

        actions = len(robot.actuator_names)
        self.action_space = gym.spaces.Box(-MAX_ACTION, MAX_ACTION, (actions,))
        self.noise = TRUNK_NOISE + (QPOS_NOISE,) * actions + (QVEL_NOISE,) * actions
        self.past = builder.add_history("past", 9 + 3 * actions, MEMORY)
        self.action = builder.add_field("action", actions)
        self.jerk = builder.add_field("jerk")
        self.goal = builder.add_field("goal", 4)  # two speeds, a heading, and 0 to stand or else 1
        self.command = builder.add_field("command", 3)
        self.travel = builder.add_field("travel", 2)  # the metres asked for, and those made good
        self.level = builder.add_field("level", dtype=int, default=-1, persistent=True)
        self.origin = builder.add_field("origin", 3)
        self.pace = builder.add_parameter("pace", 1.0)

    def reset(self) -> None:
        robot = self.robot
        rng = self.rng
        if (terrain := self.terrain) is not None:
            first = rng.choice("first level", self.first_levels).clamp(0, terrain.levels - 1)
            self.level.set(first, mask=self.level.value < 0)
            column = rng.integers("column", terrain.columns, per="env")
            self.origin.set(terrain.origins[self.level.value, column])
        height = self.body.height + 0.03
        offset = rng.uniform("start", [-0.2, -0.2, height], [0.2, 0.2, height])
        robot.set_pose(ss.Pose(self.origin.value + offset, rng.yaw("yaw")))
        robot.set_qpos(robot.default_qpos + rng.uniform("qpos", -0.05, 0.05, shape=robot.dof))
        self.randomizer.apply(rng)
        self._steer(None)
        self._remember()

    def act(self, action: Tensor) -> None:
        action = action.clamp(-MAX_ACTION, MAX_ACTION)
        self.robot.set_ctrl(self.stance + ACTION_SCALE * action)
        self.jerk.set((action - self.action.value).square().sum(dim=1))
        self.action.set(action)
        self.pushes.apply(self)

    def evaluate(self) -> ss.Outcome:
        robot = self.robot
        command = self.command.value
        sensed = self._remember()
        velocity, spin, down, offsets = sensed.split([3, 3, 3, len(self.stance)], dim=1)
        speed_error = (velocity[:, :2] - command[:, :2]).square().sum(dim=1)
        effort = (robot.actuator_forces / robot.force_limit).square().sum(dim=1)
        reward = (
            1.0
            + 2 * (-4 * speed_error).exp()
            + (-4 * (spin[:, 2] - command[:, 2]).square()).exp()
            + self.gait.reward(self._time(), self.goal.value[:, 3:], self._ground_under)
            - velocity[:, 2].square()
            - 0.05 * spin[:, :2].square().sum(dim=1)
            - self.tilt_cost * down[:, :2].square().sum(dim=1)
            - (self.stray_costs * offsets.square()).sum(dim=1)
            - 0.1 * effort
            - 0.02 * self.jerk.value
            - 0.5 * (self.crash.touched[:, 0] | self.tangle.touched)
        )
        position = robot.pose.p
        is_low = position[:, 2] - self._ground_under(position) < self.min_height * self.body.height
        fallen = is_low | (down[:, 2] > -self.min_upright)

        asked = command[:, :2].norm(dim=1)
        made = (velocity[:, :2] * command[:, :2]).sum(dim=1) / asked.clamp(min=1e-3)
        self.travel.set(self.travel.value + self.dt * torch.stack([asked, made], dim=1))
        self._steer(self.episode_step % COMMAND_STEPS == 0)
        info = {"velocity_error": speed_error.sqrt(), "level": self.level.value.clamp(min=0)}
        return ss.Outcome(reward, fallen, info=info)

    def end_episode(self) -> None:
        """Go up a level after leaving the tile, and down after a fall or half the way asked for."""
        if (terrain := self.terrain) is None:
            return
        asked, made = self.travel.value.unbind(dim=1)
        away = (self.robot.pose.p - self.origin.value)[:, :2].norm(dim=1)
        has_failed = ~self.timed_out | (made < 0.5 * asked)
        level = self.level.value + torch.where(has_failed, -1, away > min(terrain.tile_size) / 2)
        anew = self.rng.integers("level", terrain.levels)  # so that it forgets none of them
        self.level.set(torch.where(level < terrain.levels, level.clamp(min=0), anew))

    def observe(self) -> dict[str, Tensor]:
        robot = self.robot
        command = torch.cat([self.command.value, self.gait.clock(self._time())], dim=1)
        groups = {"proprioception": self.past.value.flatten(1), "command": command}
        secrets = [self._sense(), robot.qvel, self.action.value, command]
        secrets += [self.gait.contacts(), self.randomizer.drawn.value]
        if self.terrain is not None:
            heights = (self.scan.heights - self.body.height).clamp(-1, 1)
            noise = self.rng.uniform("scan", -SCAN_NOISE, SCAN_NOISE, self.scan.num_points)
            groups["scan"] = heights + noise
            secrets.append(heights)
        return groups | {"critic": torch.cat(secrets, dim=1)}

    def _add_servos(self, builder: ss.SceneBuilder) -> None:
        """Add servos whose gains and limits follow from the robot's size, or are the user's."""
        robot = self.robot
        unit = self.body.mass * GRAVITY * self.body.height
        kp = {}
        limits = {}
        costs = {}
        for joint in robot.joint_names:
            stiffness, limit, costs[joint] = self.joint_settings(joint)
            kp[joint] = unit * stiffness
            own = self.body.force_limits[joint]
            limits[joint] = own if math.isfinite(own) else unit * limit
        options: dict[str, Any] = {"kp": kp, "force_limit": limits}
        options["kd"] = {joint: x / 30 for joint, x in kp.items()}
        options["armature"] = {
            joint: self.body.armatures[joint] or kp[joint] / 4000 for joint in kp
        }
        if Path(self.source).suffix.lower() != ".urdf":  # which would state its own
            options["velocity_limit"] = 30.0
        builder.add_position_servos(robot, **options | self.servos)
        self.stance = robot.default_qpos
        self.stray_costs = self.stance.new_tensor(list(costs.values()))

    def _time(self) -> Tensor:
        return self.episode_step * self.dt

    def _ground_under(self, points: Tensor) -> Tensor | float:
        return 0.0 if self.terrain is None else self.terrain.height(points[..., :2])

    def _sense(self) -> Tensor:
        robot = self.robot
        trunk = [robot.local_linear_velocity, robot.local_angular_velocity, robot.projected_gravity]
        return torch.cat([*trunk, robot.qpos - self.stance], dim=1)

    def _remember(self) -> Tensor:
        """Push what the robot senses, with noise, and return it without the joints' velocities."""
        sensed = self._sense()
        noise = self.rng.uniform("noise", [-x for x in self.noise], self.noise)
        noisy = torch.cat([sensed, self.robot.qvel], dim=1) + noise
        self.past.push(torch.cat([noisy, self.action.value], dim=1))
        return sensed

    def _steer(self, is_due: Tensor | None) -> None:
        """Draw a new goal where one is due, and command the turn that leads to its heading."""
        most = [*MAX_SPEED, math.pi]
        goal = self.rng.uniform("goal", [-x for x in most], most)
        walks = self.rng.bernoulli("walks", 1 - STANDING_SHARE, shape=1)
        self.goal.set(torch.cat([goal, walks], dim=1), mask=is_due)
        speeds, heading, walks = self.goal.value.split([2, 1, 1], dim=1)
        error = (heading - self.robot.pose.heading[:, None] + math.pi) % math.tau - math.pi
        turn = (0.5 * error).clamp(-MAX_TURN, MAX_TURN)
        self.command.set(walks * torch.cat([self.pace.value * speeds, turn], dim=1))

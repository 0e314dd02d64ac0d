"""Scenes, tasks and comparisons that several test files share.

MuJoCo Warp compiles kernels for each model, so tests that step it keep to few models.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import mujoco
import numpy as np
import torch

import simstate as ss
from simstate.rendering.renderer import Renderer
from simstate.vector.env import TaskVectorEnv
from simstate.vector.runner import TaskSpec

ROOT = Path(__file__).parents[1]
MODELS = Path(__file__).parent / "models"
TASKS = [f"simstate/{name}-v0" for name in ("Cartpole", "Ant", "PushCube", "PickCube", "Quadruped")]
WALKING = ["simstate/QuadrupedRough-v0", "simstate/Humanoid-v0"]
TABLETOP = [f"simstate/{name}-v0" for name in ("StackCube", "PegInsertion", "PickClutter")]
MODES = list(gym.vector.AutoresetMode)
CRANE_WEIGHT = 2 * 9.81


def add_yard(builder):
    """One of everything, on a ground."""
    builder.add_ground()
    return SimpleNamespace(
        crane=builder.add_articulation("crane", MODELS / "crane.xml"),
        box=builder.add_box("box", 0.05, mass=0.5, pose=ss.Pose([0, 0, 0.05])),
        crawler=builder.add_articulation("crawler", MODELS / "crawler.xml"),
        paddle=builder.add_sphere("paddle", 0.05, kinematic=True, pose=ss.Pose([0.3, 0, 0.05])),
        goal=builder.add_field("goal", shape=3, default=[1, 2, 3]),
    )


def enable_all(builder, yard):
    """Every setter of forces and physics, and a contact, within the limits of batch invariance."""
    builder.enable(["mass", "center_of_mass", "friction"], [yard.box, yard.crawler, yard.crane])
    builder.enable("force", [yard.box, yard.crawler, yard.crane.links_map["hook"]])
    builder.enable(["damping", "armature"], [yard.crane, yard.crawler])
    builder.enable("gravity")
    yard.contact = builder.add_contact("contact", [yard.box, yard.crawler])


def build_yard(num_envs, declare=None, **options):
    builder = ss.SceneBuilder(timestep=0.005)
    yard = add_yard(builder)
    if declare:
        declare(builder, yard)
    yard.scene = builder.build(num_envs, **options)
    return yard


def compiled(builder):
    """The MjModel that a build would step."""
    return builder.blueprint.compile("mujoco_warp")[0]


class Yard(ss.Task):
    """Draws and writes in every hook that may, and ends at random."""

    timestep, substeps, episode_length = 0.005, 2, 7
    action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, ending=0.15):
        self.ending = ending

    def build(self, builder):
        self.yard = add_yard(builder)
        self.steps = builder.add_field("steps", dtype=int)
        self.lifetime = builder.add_field("lifetime", dtype=int, persistent=True)
        self.bonus = builder.add_parameter("bonus", 0.0)

    def reset(self):
        p = self.rng.uniform("box", [-0.1, -0.1, 0.05], [0.1, 0.1, 0.06])
        self.yard.box.pose = ss.Pose(p, self.rng.yaw("box_yaw"))
        self.yard.crane.set_qpos(self.rng.normal("swing", shape=1), joints=["swing"])
        self.yard.goal.set(self.rng.uniform("goal", shape=3))

    def act(self, action):
        self.yard.crane.set_ctrl(action[:, :2] * CRANE_WEIGHT)
        self.yard.crawler.set_ctrl(action[:, 2:])
        self.steps.set(self.steps.value + 1)
        self.lifetime.set(self.lifetime.value + 1)

    def before_substep(self, i):
        nudge = self.rng.uniform("nudge", [0.09, 0, 0], [0.12, 0, 0])
        self.yard.paddle.set_pose(ss.Pose(self.yard.box.pose.p + nudge))

    def evaluate(self):
        tip = self.yard.crane.links_map["tip"].pose.p
        reward = tip[:, 0] - self.yard.goal.value[:, 0] + self.bonus.value
        ended = self.rng.bernoulli("end", self.ending)
        return ss.Outcome(reward, ended, info={"steps": self.steps.value, "crane": {"tip": tip}})

    def observe(self):
        yard = self.yard
        parts = [yard.box.state, yard.crawler.state, yard.crane.links_map["tip"].state]
        parts += [yard.crane.qpos, yard.goal.value, self.rng.normal("noise", shape=2)]
        counts = torch.stack([self.steps.value, self.lifetime.value], dim=1)
        return {"state": torch.cat(parts, dim=1), "counts": counts}


ss.register("tests/Yard-v0", Yard)


def make(task, num_envs, **options):
    """An env of a registered id, or of a task class."""
    if isinstance(task, str):
        return gym.make(task, num_envs=num_envs, **options)
    return TaskVectorEnv(TaskSpec(task), num_envs, **options)


def random_actions(env, steps, env_offset=0):
    """`(steps, num_envs, n)`. Each env's actions depend on its global id alone."""
    rng = ss.Random(99, env.num_envs, device=env.device, env_offset=env_offset)
    shape = (steps, *env.single_action_space.shape)
    return rng.uniform("action", -1, 1, shape=shape).transpose(0, 1)


def play(env, actions):
    """All that each step returns."""
    return [env.step(action) for action in actions]


def shrink_pictures(monkeypatch):
    """Gives each new scene's camera few pixels, because a CPU traces them slowly."""
    start = Renderer.__init__

    def start_small(renderer, look, *arguments, **keywords):
        look = replace(look, camera=replace(look.camera, size=(120, 90)))
        start(renderer, look, *arguments, **keywords)

    monkeypatch.setattr(Renderer, "__init__", start_small)


def environment_for_tests():
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, sys.path)])
    return {**os.environ, "PYTHONPATH": path}


def in_new_process(code, *arguments, python=sys.executable, **options):
    """Runs Python code that can import the tests' modules."""
    command = [python, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment_for_tests(), **options)


def leaves(tree):
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def rows(count, width, device="cpu"):
    return torch.arange(1, count * width + 1, dtype=torch.float32, device=device).view(count, width)


def bits(value):
    array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    return array.view(f"u{array.itemsize}") if array.dtype.kind == "f" else array


def assert_same_bits(actual, expected, rows=..., expected_rows=None):
    """Compares tensors, arrays, or tuples and dicts of them."""
    expected_rows = rows if expected_rows is None else expected_rows
    for a, b in zip(leaves(actual), leaves(expected), strict=True):
        np.testing.assert_array_equal(bits(a)[rows], bits(b)[expected_rows], strict=True)


def assert_close(actual, expected, atol=1e-5):
    actual, expected = (torch.as_tensor(x).cpu().double() for x in (actual, expected))
    torch.testing.assert_close(actual, expected.expand_as(actual), atol=atol, rtol=0)


def state_of(scene):
    """A copy of all the scene's state, with one row per env."""
    bodies = scene.rigid_body_state.view(scene.num_envs, -1)
    fields = [field.value for field in scene.fields.values()]
    return [x.clone() for x in (bodies, scene.qpos, scene.qvel, scene.ctrl, scene.time, *fields)]


def to_numpy(tensor):
    return tensor.double().cpu().numpy()


def shake(yard, seed=0):
    """Random roots, joints and velocities. No quaternion has unit length."""
    rng = ss.Random(seed, yard.scene.num_envs, device=yard.scene.device)
    yard.crane.set_pose(rng.normal("base", shape=7))
    yard.crawler.set_state(rng.normal("trunk", shape=13))
    for robot in (yard.crane, yard.crawler):
        robot.set_qpos(rng.normal(f"{robot.name} qpos", shape=robot.qpos.shape[1]))
        robot.set_qvel(rng.normal(f"{robot.name} qvel", shape=robot.dof))


def in_plain_mujoco(robot, env, spec=None):
    """The robot's file, loaded by MuJoCo alone and put in the state of one env."""
    model = (spec or mujoco.MjSpec.from_file(str(MODELS / f"{robot.name}.xml"))).compile()
    model.opt.timestep, model.opt.integrator = 0.005, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    data = mujoco.MjData(model)
    p, q, linear, angular = np.split(to_numpy(robot.state[env]), [3, 7, 10])
    q /= np.linalg.norm(q)
    qpos, qvel = to_numpy(robot.qpos[env]), to_numpy(robot.qvel[env])
    if robot.fixed_base:
        model.body_pos[1], model.body_quat[1] = p, q
        data.qpos, data.qvel = qpos, qvel
    else:
        local = np.zeros(3)
        mujoco.mju_rotVecQuat(local, angular, q * [1, -1, -1, -1])
        data.qpos, data.qvel = [*p, *q, *qpos], [*linear, *local, *qvel]
    data.ctrl = to_numpy(robot.ctrl[env])
    mujoco.mj_forward(model, data)
    return model, data


def inertia_of(model, body):
    """About the centre of mass, in the body's axes."""
    axes = np.zeros(9)
    mujoco.mju_quat2Mat(axes, model.body(body).iquat)
    return axes.reshape(3, 3) @ np.diag(model.body(body).inertia) @ axes.reshape(3, 3).T


def body_state(model, data, name):
    """A body's 13 numbers, from MuJoCo's C functions."""
    body, velocity = data.body(name), np.zeros(6)
    mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_XBODY, body.id, velocity, 0)
    return np.concatenate([body.xpos, body.xquat, velocity[3:], velocity[:3]])


@contextmanager
def deterministic(on=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def flat(results):
    """`(num_envs, n)`, on the CPU."""
    return torch.cat([x.reshape(len(x), -1).float() for x in leaves(results)], dim=1).cpu()

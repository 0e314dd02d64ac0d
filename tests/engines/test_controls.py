"""Controls that the engine cannot take, and what an actuator remembers when an episode starts."""

from math import inf, nan

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODES, assert_close, assert_same_bits, make, play

SLIDERS = """<mujoco><option timestep="0.005" integrator="implicitfast" gravity="0 0 0"/>
<worldbody>
  <body><joint name="a" type="slide"/><geom size="0.1" mass="1"/></body>
  <body pos="1 0 0"><joint name="b" type="slide"/><geom size="0.1" mass="1"/></body>
  <body pos="2 0 0"><joint name="c" type="slide"/><geom size="0.1" mass="1"/></body>
</worldbody>
<actuator>
  <position joint="a" kp="100" forcerange="-200 200"/>
  <position joint="b" kp="100" ctrlrange="-2 2" delay="0.015" nsample="3"/>
  <position joint="c" kp="100" ctrlrange="-2 2" timeconst="0.1"/>
</actuator>
<keyframe><key qpos="1 1 1" ctrl="1 1 1" act="1"/></keyframe></mujoco>"""


def add_sliders(builder, **options):
    return builder.add_articulation("robot", mujoco.MjSpec.from_string(SLIDERS), **options)


class Sliders(ss.Task):
    """Each episode starts at rest somewhere else, and an action moves the targets."""

    action_space, episode_length = gym.spaces.Box(-1, 1, (3,)), 6

    def build(self, builder):
        self.robot, self.home = add_sliders(builder), builder.add_field("home", shape=3)

    def reset(self):
        home = self.rng.uniform("home", 0.5, 1, shape=3)
        for write in (self.home.set, self.robot.set_qpos, self.robot.set_ctrl):
            write(home)

    def act(self, action):
        self.robot.set_ctrl(self.home.value + action)

    def evaluate(self):
        return ss.Outcome(info={"force": self.robot.actuator_forces})

    def observe(self):
        return self.robot.qpos


def test_a_control_too_large_for_mujoco_is_a_fault_unless_it_is_clamped(physics):
    env = make(Sliders, 3, on_fault="ignore", **physics)
    env.reset(seed=0)
    info = env.step([[1e11, 0, 0], [0.5, 0, -1e11], [0.5, 0, 0]])[4]
    assert info["fault"].tolist() == [ss.Fault.STATE, 0, 0]
    assert_close(info["force"][1:, 0], 50, atol=1e-3)


def test_without_a_task_such_a_control_makes_its_env_nan(physics):
    builder = ss.SceneBuilder()
    robot, scene = add_sliders(builder), builder.build(4, **physics)
    robot.set_ctrl([[-1e11, 0, 0], [1, 0, nan], [1, 0, inf], [1, 0, 0]])
    scene.step()
    assert robot.qvel.isnan().all(dim=1).tolist() == [True, True, False, False]
    assert_close(robot.actuator_forces[2:, 0], 100)
    scene.reset()
    scene.step()
    assert not robot.qvel.any()


@pytest.mark.parametrize("mode", MODES[:2])
def test_servos_with_a_delay_or_filter_hold_where_each_reset_leaves_them(setup, mode):
    env = make(Sliders, 3, autoreset_mode=mode, stagger=True, **setup)
    env.reset(seed=0)
    for *_, info in play(env, torch.zeros(15, 3, 3)):
        assert_close(info["force"], 0, atol=1e-4)
    assert env.episode.min() >= 2


def test_the_first_action_is_still_delayed_as_in_mujoco(physics):
    env = make(Sliders, 2, **physics)
    home = env.reset(seed=0)[0][1].cpu().double().numpy()
    model = mujoco.MjModel.from_xml_string(SLIDERS)
    data = mujoco.MjData(model)
    data.qpos, data.act, data.ctrl = home, home[2], home + 0.25
    mujoco.mj_initCtrlHistory(model, data, 1, None, np.full((3, 1), home[1]))
    forces = [info["force"][1] for *_, info in play(env, torch.full((5, 2, 3), 0.25))]
    assert_close(torch.stack(forces)[:4, 1], [0, 0, 0, 25], atol=1e-3)
    for force in forces:
        mujoco.mj_step(model, data)
        assert_close(force, data.actuator_force, atol=1e-3)


def test_a_reset_leaves_the_other_envs_delays_alone(physics):
    env, twin = (make(Sliders, 2, **physics) for _ in range(2))
    actions = torch.linspace(-0.5, 0.5, 30).view(5, 2, 3)
    for each in (env, twin):
        each.reset(seed=0)
        play(each, actions[:2])
    env.reset(options={"reset_mask": [False, True]})
    assert_same_bits(play(env, actions[2:]), play(twin, actions[2:]), rows=0)


def test_a_scene_starts_its_delays_from_its_default_controls(physics):
    builder = ss.SceneBuilder()
    robot, scene = add_sliders(builder, keyframe=0), builder.build(2, **physics)
    for _ in range(2):
        scene.step()
        assert not robot.actuator_forces.any()
        robot.set_ctrl([0, 0, 0])
        scene.step(5)
        scene.reset()

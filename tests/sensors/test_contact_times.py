"""A contact's times count every substep, and a robot can sense itself."""

import gymnasium as gym
import mujoco
import numpy as np
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits, make

TIMES = ("air_time", "contact_time", "last_air_time", "last_contact_time")
BALLS = """<mujoco><worldbody>
  <body name="lively" pos="0 0 0.07"><freejoint/>
    <geom size="0.05" priority="1" solref="-30000 -20"/></body>
  <body name="dull" pos="1 0 0.1"><freejoint/><geom size="0.05"/></body>
</worldbody></mujoco>"""
TONGS = """<mujoco><worldbody><body name="base" pos="0 0 0.05"><freejoint/>
  <geom type="capsule" size="0.05 0.3" quat="1 0 1 0"/>
  <body name="left" pos="0.1 0 0.2"><joint name="left" type="slide" axis="-1 0 0"/>
    <geom size="0.04"/></body>
  <body name="right" pos="-0.1 0 0.2"><geom size="0.04" contype="0" conaffinity="0"/>
    <body name="pad"><joint name="right" type="slide" axis="1 0 0"/><geom size="0.04"/></body>
  </body>
</body></worldbody></mujoco>"""


def add_balls(builder):
    builder.add_ground()
    balls = builder.add_articulation("balls", mujoco.MjSpec.from_string(BALLS)).actors_map
    return list(balls.values()), builder.add_contact("floor", list(balls.values()))


def bouncing(physics):
    builder = ss.SceneBuilder()
    balls, contact = add_balls(builder)
    scene = builder.build(3, **physics)
    balls[0].set_linear_velocity([[0, 0, speed] for speed in (0, 0.4, -0.7)])
    return scene, contact


def counted(touching, substeps):
    """What each step should give, from `touching` `(substeps, ...)`, by a loop over one body."""
    air = contact = last_air = last_contact = 0
    for step in np.reshape(touching, (-1, substeps)):
        landed = False
        for is_touching in step:
            if is_touching and air:
                last_air, landed = air, True
            if not is_touching and contact:
                last_contact = contact
            air, contact = (0, contact + 1) if is_touching else (air + 1, 0)
        yield [step.any(), landed, *(0.005 * x for x in (air, contact, last_air, last_contact))]


def readings(contact):
    names = ("touched", "landed", *TIMES)
    return torch.stack([getattr(contact, name).float() for name in names], dim=-1).cpu()


def test_times_are_those_of_a_loop_over_every_substep(physics):
    single, each = bouncing(physics)
    touching = np.array([single.step() or each.touching.cpu().numpy() for _ in range(160)])
    expected = np.apply_along_axis(lambda x: np.array(list(counted(x, 8))), 0, touching)
    scene, contact = bouncing(physics)
    actual = torch.stack([scene.step(8) or readings(contact) for _ in range(20)])
    assert_close(actual, expected.transpose(0, 2, 3, 1), atol=1e-6)
    missed = touching.reshape(20, 8, 3, 2).any(axis=1) & ~touching[7::8]
    assert missed.sum() > 3


def test_a_reset_clears_them_and_a_snapshot_holds_them(physics):
    scene, contact = bouncing(physics)
    scene.step(60)
    before, snapshot = readings(contact), scene.snapshot()
    scene.reset(env_ids=1)
    assert before[1].any() and not readings(contact)[1].any()
    assert_same_bits(readings(contact), before, rows=[0, 2])
    scene.restore(snapshot)
    assert_same_bits(readings(contact), before)


class Bounce(ss.Task):
    substeps = 8
    action_space = gym.spaces.Box(-1, 1, (1,))

    def build(self, builder):
        _, self.contact = add_balls(builder)

    def act(self, action):
        pass

    def evaluate(self):
        return ss.Outcome()

    def observe(self):
        return torch.cat([self.contact.touched, self.contact.landed, self.contact.air_time], dim=1)


class HookedBounce(Bounce):
    def after_substep(self, i):
        pass


def test_a_step_is_the_envs_also_with_substep_hooks(physics):
    plain, hooked = (make(task, 2, **physics) for task in (Bounce, HookedBounce))
    seen = []
    for env in (plain, hooked):
        env.reset(seed=0)
        seen.append(torch.stack([env.step(torch.zeros(2, 1))[0] for _ in range(12)]))
    assert_same_bits(*seen)
    assert 0 < seen[0][:, 0, 0].sum() < 12


def test_a_robot_senses_its_own_links_and_not_the_ground(physics):
    builder = ss.SceneBuilder()
    builder.add_ground()
    robot = builder.add_articulation("robot", mujoco.MjSpec.from_string(TONGS))
    builder.add_motors(robot)
    fingers = robot.find_links(["left", "pad"])
    itself = builder.add_contact("itself", robot, against=robot)
    among = builder.add_contact("among", [fingers], against=fingers)
    each = builder.add_contact("each", fingers, against=robot)
    floor = builder.add_contact("floor", robot)
    scene = builder.build(2, **physics)
    robot.set_ctrl([[2.0, 2.0], [0, 0]])
    scene.step(100)
    assert floor.touching.all()
    assert itself.touching.tolist() == among.touched[:, 0].tolist() == [True, False]
    assert not itself.force.any() and itself.contact_time[0] > 0.1
    assert_close(each.force[0, :, 0], [2, -2], atol=0.02)

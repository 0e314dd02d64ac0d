"""Each controller moves a real arm as its action says."""

from functools import partial

import mujoco
import numpy as np
import pytest
import torch

import robots
import simstate as ss
from helpers import assert_close, assert_same_bits, make, play, random_actions
from promise import check_the_promise
from robots import ARMS, DOWN, TOOLS, tool_poses
from simstate import control

pytestmark = pytest.mark.filterwarnings("ignore:.* was mended")
CPU = {"device": "cpu"}
STEPPING = {
    "joints": lambda name: partial(control.JointPosition, joints=ARMS[name], delta=True),
    "position": lambda name: partial(control.EndEffectorPosition, site=TOOLS[name], delta=True),
    "pose": lambda name: partial(control.EndEffectorPose, site=TOOLS[name], delta=True),
}


def arm_with(name, declare, physics=CPU, num_envs=4, **options):
    """An arm whose base is somewhere else in each env, and a function that plays an action."""
    builder = ss.SceneBuilder()
    arm = robots.add(builder, name, **options)
    controller = declare(builder, arm)
    scene = builder.build(num_envs, **physics)
    rng = ss.Random(0, num_envs, device=scene.device)
    arm.set_pose(ss.Pose(rng.normal("base", shape=3), rng.quaternion("turn")))

    def hold(action, steps=1, substeps=10):
        for _ in range(steps):
            controller.apply(torch.as_tensor(action, dtype=torch.float32).expand(num_envs, -1))
            scene.step(substeps)

    return scene, arm, controller, hold


@pytest.mark.parametrize("name", robots.FILES)
def test_joint_positions_and_velocities(name):
    _, arm, controller, hold = arm_with(name, partial(control.JointPosition, joints=ARMS[name]))
    count = len(arm.actuator_names)
    assert_close(controller.action_space.high, arm.joint_limits[:count, 1])
    hold(target := arm.default_qpos[:count] + 0.2, 30)
    assert_close(arm.qpos[:, :count], target, atol=1e-3)
    hold([100.0] * count)
    assert_close(arm.ctrl, arm.joint_limits[:count, 1])

    _, arm, _, hold = arm_with(name, partial(STEPPING["joints"](name), max_step=0.05))
    hold([1.0] * count, 3)
    before = arm.qpos[:, :count]
    hold([5.0, *[-0.5] * (count - 1)])
    assert_close(arm.ctrl - before, [0.05, *[-0.025] * (count - 1)])

    _, arm, _, hold = arm_with(name, partial(STEPPING["joints"](name), use_target=True))
    hold([-0.5] * count, 4)
    assert_close(arm.ctrl, arm.default_qpos[:count] - 0.2)

    _, arm, _, hold = arm_with(
        name, partial(control.JointVelocity, joints=ARMS[name], max_speed=0.4)
    )
    hold([-0.5] * count, 8)
    assert_close(arm.qvel[:, :count], -0.2, atol=0.003)


@pytest.mark.parametrize("name", robots.FILES)
def test_an_absolute_pose_or_position_is_in_the_roots_frame(name, physics):
    _, arm, _, hold = arm_with(name, partial(control.EndEffectorPose, site=TOOLS[name]), physics)
    start = tool_poses(name, arm.qpos)
    wanted = ss.Pose.from_euler([-0.1, 0.1, 0.1], [0.2, 0, 0.3]) * start[0]
    hold(wanted.raw_pose, 30)
    reached = tool_poses(name, arm.qpos)
    assert_close(reached.p, wanted.p, atol=1e-4)
    assert_close(reached.angle_to(wanted), 0, atol=2e-3)

    _, arm, _, hold = arm_with(
        name, partial(control.EndEffectorPosition, site=TOOLS[name]), physics
    )
    hold(wanted.p, 30)
    reached = tool_poses(name, arm.qpos)
    assert_close(reached.p, wanted.p, atol=1e-4)
    assert_close(reached.angle_to(start), 0, atol=2e-3)


@pytest.mark.parametrize("use_target", [False, True])
@pytest.mark.parametrize("name", robots.FILES)
def test_a_step_shifts_and_turns_in_the_roots_axes(name, use_target):
    declare = partial(STEPPING["pose"](name), use_target=use_target, max_step=0.05, max_turn=0.2)
    _, arm, _, hold = arm_with(name, partial(declare, velocity_limit=np.inf))

    def target():
        return tool_poses(name, torch.cat([arm.ctrl, arm.qpos[:, arm.ctrl.shape[1] :]], dim=1))

    hold([0, 0, 1, 0, 0, 0], 2)
    start = target() if use_target else tool_poses(name, arm.qpos)
    hold([-1, 0.5, 0, 0, 0.6, 0.8])
    assert_close(target().p - start.p, [-0.05, 0.025, 0], atol=1e-4)
    turn = np.zeros(4)
    mujoco.mju_axisAngle2Quat(turn, np.array([0, 0.6, 0.8]), 0.2)
    assert_close(target().angle_to(ss.Pose(q=turn) * start), 0, atol=1e-3)


@pytest.mark.parametrize("use_target", [False, True])
@pytest.mark.parametrize("kind", STEPPING)
def test_a_zero_action_holds_what_a_reset_left_for_a_thousand_steps(kind, use_target, device):
    declare = partial(STEPPING[kind]("ur5"), use_target=use_target)
    options = {"gravity_compensation": False}  # a load, which must not drag it along
    scene, arm, controller, hold = arm_with("ur5", declare, {"device": device}, 2, **options)
    zero = np.zeros(controller.action_space.shape)
    hold(zero + 0.5, 3)
    scene.reset()
    arm.set_qpos(start := arm.default_qpos + 0.3)  # and not the servos' targets
    hold(zero, 1000, substeps=1)
    assert_close(arm.ctrl, start, atol=1e-6)
    assert_close(arm.qpos, start, atol=0.05)


def test_the_gripper_and_the_arm_combine():
    def declare(builder, arm):
        tcp = builder.add_site("tcp", arm.links_map["panda_hand"], pose=ss.Pose([0, 0, 0.1034]))
        return control.Combined(
            control.EndEffectorPose(builder, arm, tcp, joints="panda_joint.*", delta=True),
            control.Gripper(builder, arm, joints="panda_finger_joint1"),
        )

    _, arm, controller, hold = arm_with("panda", declare)
    assert controller.action_space.shape == (7,) and (controller.action_space.low == -1).all()
    assert_close(
        arm.kp[0, [0, 6, 7]], [870, 120, 1000], atol=1e-3
    )  # for 87 N m, 12 N m and a slide
    start = tool_poses("panda", arm.qpos)
    for action, width in ((-1, 0), (0.5, 0.03)):
        hold([0] * 6 + [action], 25)
        assert_close(arm.qpos[:, 7:], width, atol=1e-4)
    assert_close(tool_poses("panda", arm.qpos).p, start.p, atol=1e-4)


HAND = """<mujoco>
<default><joint type="slide" range="0 0.04" armature="0.1"/><geom size="0.001"/></default>
<worldbody><body>
  <body><joint name="left" axis="0 1 0"/><geom pos="0 0.1 0"/></body>
  <body><joint name="right" axis="0 -1 0"/><geom/></body>
  <body><joint name="lift" axis="1 0 0"/><geom pos="0 0 1"/></body>
</body></worldbody>
<equality><joint joint1="left" joint2="right"/></equality>
<tendon><fixed name="both">
  <joint joint="left" coef="0.5"/><joint joint="right" coef="0.5"/>
</fixed></tendon>
<actuator>
  <general tendon="both" biastype="affine" ctrlrange="0 255"
    gainprm="0.0156863" biasprm="0 -100 -10"/>
  <position joint="lift" gear="3" kp="100" kv="10"/>
</actuator></mujoco>"""


def test_a_files_own_servos_are_used_in_their_own_units():
    builder = ss.SceneBuilder()
    hand = builder.add_articulation("hand", mujoco.MjSpec.from_string(HAND))
    gripper = control.Gripper(builder, hand, "left|right", closed=0.04, opened=0)
    lift = control.JointPosition(builder, hand, "lift", delta=True, use_target=True, max_step=0.01)
    controller = control.Combined(gripper, lift)
    scene = builder.build(2, device="cpu")
    assert len(hand.actuator_names) == 2
    for _ in range(2):
        controller.apply([[-1, 1], [0.5, 0.5]])
    scene.step(300)
    assert_close(hand.ctrl[:, 0], [255, 63.75], atol=0.01)
    assert_close(hand.qpos, [[0.04, 0.04, 0.02], [0.01, 0.01, 0.01]], atol=1e-4)


class Reach(ss.Task):
    """Starts at a random point through `solve_ik`, and takes steps of the hand."""

    substeps, episode_length = 4, 6

    def build(self, builder):
        self.arm = robots.add(builder, "panda")
        self.controller = control.Combined(
            control.EndEffectorPosition(builder, self.arm, "panda_hand_tcp", delta=True),
            control.Gripper(builder, self.arm, ".*finger.*"),
        )
        self.action_space = self.controller.action_space

    def reset(self):
        point = self.rng.uniform("point", [0.3, -0.3, 0.1], [0.6, 0.3, 0.4])
        self.arm.set_qpos(self.arm.solve_ik("panda_hand_tcp", ss.Pose(point, DOWN))[0])

    def act(self, action):
        self.controller.apply(action)

    def evaluate(self):
        return ss.Outcome(self.arm.solve_ik("panda_hand", [0.3, 0, 0.5], iterations=3)[0][:, 1])

    def observe(self):
        return torch.cat([self.arm.links_map["panda_hand_tcp"].pose.raw_pose, self.arm.qpos], 1)


def test_ik_and_controllers_keep_the_promise_and_are_in_snapshots(physics):
    count, steps = (4096, 30) if physics["device"] == "cuda" else (5, 8)
    check_the_promise(Reach, count, steps, alone=(0, count - 1), stagger=True, **physics)
    env = make(Reach, 3, **physics)
    observation, _ = env.reset(seed=0)
    assert_close(observation[:, 3:7].abs(), DOWN, atol=1e-3)
    actions = random_actions(env, 5)
    play(env, actions[:2])
    snapshot, expected = env.snapshot(), play(env, actions[2:])
    env.reset(seed=1)
    env.restore(snapshot)
    assert_same_bits(play(env, actions[2:]), expected)


def test_mistakes_are_named():
    builder = ss.SceneBuilder()
    arm = robots.add(builder, "panda")
    box = builder.add_box("box", 0.1)
    first = control.JointPosition(builder, arm, "panda_joint[12]")
    second = control.JointPosition(builder, arm, "panda_joint2")
    for make_it, error, message in [
        (lambda: control.EndEffectorPose(builder, arm, "tcp"), ValueError, "no site or link name"),
        (lambda: control.JointPosition(builder, box), TypeError, "drives an articulation"),
        (lambda: control.JointPosition(arm, arm), TypeError, "first argument is the builder"),
        (lambda: control.JointPosition(builder, arm, "elbow"), ValueError, "has no joint 'elbow'"),
        (lambda: control.JointPosition(builder, arm, kpp=1), TypeError, "no option 'kpp'"),
        (lambda: control.JointPosition(builder, arm, use_target=True), ValueError, "delta=True"),
        (lambda: control.JointPosition(builder, arm, "panda_joint1", kp=1), ValueError, "nothing"),
        (lambda: control.JointVelocity(builder, arm), ValueError, "have position servos"),
        (lambda: control.Gripper(builder, arm, ".*finger.*", closed=[0, 0]), ValueError, "closed"),
        (lambda: control.Combined(first, second), ValueError, "two controllers drive"),
        (lambda: control.Combined([first]), TypeError, "takes controllers as its arguments"),
    ]:
        with pytest.raises(error, match=message):
            make_it()
    assert arm.actuator_names == ["panda_joint1", "panda_joint2"]
    builder.build(3, device="cpu")
    with pytest.raises(ValueError, match=r"actions of shape \(3, 2\), got \(3, 7\)"):
        first.apply(torch.zeros(3, 7))


def test_a_coupled_joint_uses_its_leaders_servo():
    builder = ss.SceneBuilder()
    arm = robots.add(builder, "panda")
    first, second = (control.Gripper(builder, arm, f"panda_finger_joint{i}") for i in (1, 2))
    with pytest.raises(ValueError, match="two controllers drive"):
        control.Combined(first, second)
    scene = builder.build(1, device="cpu")
    second.apply([[0.5]])
    scene.step(200)
    assert_close(arm.qpos[:, 7:], 0.03, atol=1e-4)


def test_each_site_holds_its_own_orientation():
    builder = ss.SceneBuilder()
    arm = robots.add(builder, "ur5")
    turned = builder.add_site("turned", arm.links_map["tool0"], pose=ss.Pose(q=[1, 1, 0, 0]))
    both = [control.EndEffectorPosition(builder, arm, x, delta=True) for x in ("tool0", turned)]
    builder.build(1, device="cpu")
    for controller in both:
        controller.apply(torch.zeros(1, 3))
    assert_close(arm.ctrl, arm.default_qpos)


def test_steps_from_the_target_stop_at_an_envs_limits_and_at_the_servos():
    builder = ss.SceneBuilder()
    model = HAND.replace('gear="3"', 'gear="3" ctrlrange="0 0.09"')
    hand = builder.add_articulation("hand", mujoco.MjSpec.from_string(model))
    builder.enable("joint_range", hand)
    lift = control.JointPosition(builder, hand, "lift", delta=True, use_target=True, max_step=0.01)
    builder.build(2, device="cpu")
    hand.set_joint_ranges([[[0, 0.02]], [[0, 1]]], joints="lift")
    for action in [1] * 9 + [-1]:
        lift.apply([[action]] * 2)
    assert_close(hand.ctrl[:, 1] / 3, [0.01, 0.02])


@pytest.mark.parametrize("kind", ["position", "pose"])
@pytest.mark.parametrize("gains", [{}, robots.GAINS], ids=str)
def test_a_full_step_goes_straight_though_joints_reach_their_speed_limits(kind, gains):
    _, arm, controller, hold = arm_with("panda", partial(STEPPING[kind]("panda"), **gains))
    start = tool_poses("panda", arm.qpos)
    hold(-np.eye(controller.action_space.shape[0])[0], 8)
    x, y, z = (tool_poses("panda", arm.qpos).p - start.p).T
    assert (x < -0.1).all() and (y.abs() + z.abs() < 0.015).all()


def test_by_default_only_the_joints_that_a_file_drives_are_controlled():
    builder = ss.SceneBuilder()
    model = HAND.replace('<position joint="lift" gear="3" kp="100" kv="10"/>', "")
    hand = builder.add_articulation("hand", mujoco.MjSpec.from_string(model))
    assert control.JointPosition(builder, hand).action_space.shape == (1,)
    with pytest.raises(ValueError, match="share a servo; name only one"):
        control.Gripper(builder, hand, ["left", "right"])
    assert len(hand.actuator_names) == 1

"""A URDF gives the physics that it describes, or a message that names what was changed."""

import math

import mujoco
import numpy as np
import pytest

import simstate as ss
from helpers import assert_close
from model_files import model_of, write_files
from simstate.cli.main import main

pytestmark = pytest.mark.filterwarnings("error")
INERTIAL = '<inertial><mass value="1"/><inertia ixx="0.5" iyy="0.5" izz="0.5"/></inertial>'
LIMIT = '<limit lower="-1" upper="1" effort="9"/>'


def limb(name, kind="revolute", joint="", link=INERTIAL, parent="base"):
    """A link, and a joint of the same name."""
    ends = f'<parent link="{parent}"/><child link="{name}"/>'
    return (
        f'<link name="{name}">{link}</link><joint name="{name}" type="{kind}">{ends}{joint}</joint>'
    )


def collision(shape, origin=""):
    return f"<collision>{origin}<geometry>{shape}</geometry></collision>"


@pytest.fixture
def urdf(tmp_path):
    def write(*parts, base=INERTIAL):
        text = f'<robot name="r"><link name="base">{base}</link>{"".join(parts)}</robot>'
        return write_files(tmp_path, {"r.urdf": text})

    return write


def build(source, declare=lambda builder, robot: None, **options):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("r", source, **options)
    declare(builder, robot)
    return robot, builder.build(1, device="cpu")


@pytest.mark.parametrize("kind", ["bare", "visual", "mjcf"])
def test_a_force_or_payload_on_a_frame_acts_at_its_origin(urdf, kind):
    visual = '<visual><geometry><sphere radius="0.1"/></geometry></visual>' * (kind == "visual")
    source = urdf(
        limb("arm", "continuous", '<axis xyz="0 0 1"/>'),
        limb("tool", "fixed", '<origin xyz="0.5 0 0" rpy="0 0 1"/>', visual, "arm"),
    )
    if kind == "mjcf":
        source = mujoco.MjSpec.from_string(
            "<mujoco><worldbody><body><joint/>"
            '<inertial pos="0 0 0" mass="1" diaginertia="0.5 0.5 0.5"/>'
            '<body name="tool" pos="0.5 0 0"/></body></worldbody></mujoco>'
        )
    robot, scene = build(source, lambda b, r: b.enable(["force", "mass"], r.links_map["tool"]))
    tool = robot.links_map["tool"]
    assert_close(tool.center_of_mass, 0)
    tool.set_force([0, 1, 0])
    scene.step()
    assert_close(robot.qvel / scene.timestep, 1 * 0.5 / 0.5)
    tool.set_mass(2)
    assert_close(robot.mass_matrix, 0.5 + 2 * 0.5**2)


def test_a_root_with_no_inertia_has_its_centre_at_its_origin_wherever_it_is_put(urdf):
    source = urdf(limb("body", "fixed"), base="")
    robot, _ = build(source, fixed_base=False, pose=ss.Pose([1, 2, 3]))
    assert_close(robot.root_link.center_of_mass, 0)


def test_joints_with_no_room_are_held(urdf):
    source = urdf(
        limb("equal", joint='<limit lower="0.3" upper="0.3"/>'),
        limb("slide", "prismatic", '<axis xyz="0 0 1"/><limit lower="-0.1" upper="-0.1"/>'),
        limb("zeros", joint='<limit lower="0" upper="0"/>'),
        limb("omitted", joint='<limit effort="9"/>'),
        limb("behind", joint=f'{LIMIT}<mimic joint="equal" multiplier="2"/>'),
        limb("weld", "fixed"),
        limb("follower", joint=f'{LIMIT}<mimic joint="weld" multiplier="3" offset="0.2"/>'),
        limb("wheel", "continuous", '<limit lower="0" upper="0"/>'),
    )
    said = "held at 0 .*: zeros, omitted; a joint that mimics a fixed one .*: follower$"
    with pytest.warns(UserWarning, match=said) as caught:
        robot, scene = build(source)
    assert len(caught) == 1
    assert_close(robot.qpos, [0.3, -0.1, 0, 0, 0.6, 0.2, 0])
    assert_close(robot.joint_limits[[0, 1, 2, 3, 5]].T, [0.3, -0.1, 0, 0, 0.2])
    robot.set_qvel([2.0] * 7)
    scene.step(100)
    assert_close(robot.qpos, [0.3, -0.1, 0, 0, 0.6, 0.2, 2 * 0.5], atol=1e-3)


def test_a_joint_on_the_world_is_held_too_and_inspect_shows_it(urdf, capsys):
    stop = limb("a", joint='<limit lower="0.3" upper="0.3"/>', parent="world")
    source = urdf('<link name="world"/>', stop)
    robot, scene = build(source)
    robot.set_qvel([2])
    scene.step(20)
    assert_close(robot.qpos, 0.3, atol=1e-3)
    assert main(["inspect", str(source)]) == 0 and "0.3 to 0.3" in capsys.readouterr().out


@pytest.mark.cuda
def test_a_joint_is_held_on_a_gpu(urdf):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("r", urdf(limb("a", joint='<limit lower="1" upper="1"/>')))
    scene = builder.build(2, device="cuda")
    robot.set_qvel([2])
    scene.step(20)
    assert_close(robot.qpos, 1, atol=1e-3)
    assert scene.guarantee is ss.Guarantee.BATCH_INVARIANT


def test_a_follower_with_no_room_does_not_lock_its_leader(urdf):
    source = urdf(limb("a", joint=LIMIT), limb("b", joint='<limit effort="9"/><mimic joint="a"/>'))
    with pytest.warns(UserWarning, match="follows its leader, though.*: b$"):
        robot, scene = build(source)
    robot.set_qvel([1], joints="a")
    scene.step(100)
    assert_close(robot.qpos, 0.5)


@pytest.mark.parametrize(
    "quat", [[0.1, -0.5, 0.3, 0.8], [0, 2, 0, 2], [-0.3, 0.6, 0.3, 0.6], [1, 0, 0, 0]], ids=range(4)
)
def test_quat_xyzw_turns_every_kind_of_origin(urdf, quat):
    origin = f'<origin quat_xyzw="{" ".join(map(str, quat))}"/>'
    link = f'<inertial>{origin}<mass value="1"/><inertia ixx="2" iyy="3" izz="4"/></inertial>'
    link += collision('<box size="1 2 3"/>', origin)
    model = model_of(urdf(limb("a", "fixed", origin, link)))
    wxyz = np.roll(quat, 1) / np.linalg.norm(quat)
    for found in (model.body("robot/a").quat, model.geom(0).quat):
        assert_close(found * np.sign(found @ wxyz), wxyz, atol=1e-12)
    axes, body = np.zeros((2, 3, 3)), model.body("robot/a")
    mujoco.mju_quat2Mat(axes[0].reshape(9), wxyz)
    mujoco.mju_quat2Mat(axes[1].reshape(9), body.iquat)
    assert_close(axes[1] * body.inertia @ axes[1].T, axes[0] * [2, 3, 4] @ axes[0].T)


@pytest.mark.parametrize(
    ("shape", "height"),
    [
        ('<box size="0.4 0.4 0"/>', 0.0005),
        ('<box size="0.4 0e0 0.2"/>', 0.1),
        ('<cylinder radius="0.2" length="0.0"/>', 0.0005),
        ('<capsule radius="0.2" length="0"/>', 0.2),
    ],
    ids=range(4),
)
def test_a_flat_shape_rests_on_the_ground(urdf, recwarn, shape, height):
    source = urdf(base=INERTIAL + collision(shape))
    pose = ss.Pose([0, 0, height + 0.01])
    robot, scene = build(source, lambda b, r: b.add_ground(), fixed_base=False, pose=pose)
    scene.step(100)
    assert_close(robot.pose.p, [0, 0, height], atol=4e-4)
    said = [each for each in recwarn if "made 1 mm thick: base" in str(each.message)]
    assert len(said) == ("capsule" not in shape)


@pytest.mark.parametrize(
    ("part", "said"),
    [
        (limb("a"), "no <limit> is unlimited: a"),
        (limb("a", joint=LIMIT.replace("9", "0")), "effort of 0 .*: a"),
        (limb("a", "planar", LIMIT), "only to its first axis: a"),
        (limb("a", "planar") + limb("b", "continuous", '<mimic joint="a"/>'), "dropped.*: b"),
        (limb("a", "fixed", link=collision('<sphere radius="0"/>')), "no size was left out: a"),
        (limb("a", "fixed", link=collision("")), "no size was left out: a"),
        (
            limb(
                "a", "fixed", link=INERTIAL + collision('<sphere radius="1"/><box size="1 1 1"/>')
            ),
            "only one.*: a",
        ),
        (limb("a", "fixed", '<origin quat="1 0 0 0"/>'), "ignored: origin quat= of a"),
        (limb("a", "fixed", link="<colision/>"), "ignored: <colision> of a"),
        (limb("a", "continuous", '<dynamics Damping="1"/>'), "ignored: dynamics Damping= of a"),
        (limb("a", "continuous", '<dynamics stiffness="1"/>'), "dynamics stiffness= of a"),
        ("<mujoco><equality/></mujoco>", "ignored: <equality> in <mujoco>"),
        ('<gazebo><joint name="j"><child>a</child></joint></gazebo>', "closes a loop.*: j"),
        (
            limb(
                *("a", "fixed"),
                link=INERTIAL
                + collision('<sphere radius="1"/>')
                + '<contact><lateral_friction value="0.3"/></contact>',
            ),
            "friction in a link was ignored, and is 1: a",
        ),
    ],
    ids=range(14),
)
def test_what_is_dropped_or_changed_is_said_once(urdf, part, said):
    with pytest.warns(UserWarning, match=f"r.urdf was mended; [^;]*{said}$") as caught:
        model_of(urdf(part))
    assert len(caught) == 1


def test_what_leaves_the_physics_alone_is_not_said(urdf):
    joint = f'{LIMIT}<safety_controller k_velocity="1"/><dynamics damping="1" K="7"/><calibration/>'
    link = INERTIAL + '<visual><geometry><box size="0 0 0"/></geometry></visual>'
    turned = f'<origin rpy="0 0 {math.pi:.3f}" quat_xyzw="0 0 1 0"/><mimic joint="gone"/>'
    source = urdf(limb("a", joint=joint, link=link), limb("b", "fixed", turned), "<transmission/>")
    assert model_of(source).njnt == 1


@pytest.mark.parametrize(
    ("joint", "cause"),
    [
        ('<limit lower="1" upper="-1"/>', "a lower limit of 1, above its upper limit of -1"),
        ('<limit lower="1"/>', "a lower limit of 1, above its upper limit of 0"),
        ('<limit lower="nan" upper="1"/>', "limit lower='nan', not a number"),
        ('<origin quat_xyzw="0 0 0 0"/>', "a quat_xyzw of zeros"),
        ('<origin quat_xyzw="0 0 1"/>', "origin quat_xyzw='0 0 1', not 4 numbers"),
        ('<origin rpy="0 0 0" quat_xyzw="0 0 1 1"/>', "an origin whose rpy and quat_xyzw disagree"),
    ],
    ids=range(6),
)
def test_a_joint_that_makes_no_sense_is_refused(urdf, joint, cause):
    with pytest.raises(ValueError, match=f"r.urdf.*joint 'elbow' has {cause}"):
        model_of(urdf(limb("elbow", joint=joint)))


def test_an_mjcf_range_with_no_room_is_as_in_mujoco_and_is_said():
    spec = mujoco.MjSpec.from_string(
        '<mujoco><worldbody><body><joint name="j" range="1 -1"/><geom size="1"/></body></worldbody>'
        '<actuator><motor joint="j" ctrlrange="2 2"/></actuator></mujoco>'
    )
    with pytest.warns(UserWarning, match="the range of joint j, the ctrlrange of actuator j;"):
        assert model_of(spec).jnt_limited == spec.compile().jnt_limited

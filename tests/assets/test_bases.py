"""Which body of a file is the root, what it collides with, and what moves with it."""

import math

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODELS, assert_close, assert_same_bits, compiled, state_of
from stored_corrections import POST, PROP, ROBOT, mjcf

WALKER = ROBOT.format(mass=1)
# A lid that lies on its box, and a flap that overlaps the lid, as a child may its parent.
LID = """<body name="lid" pos="0 0 0.12"><joint name="hinge" axis="0 1 0"/>
  <geom type="box" size="0.1 0.1 0.02" pos="0.1 0 0"/>
  <body name="flap"><joint axis="0 1 0" damping="1"/><geom size="0.015"/></body></body>"""
BOX = '<geom type="box" size="0.1 0.1 0.1" pos="0.1 0 0"/>'
CHEST = f'<body name="box">{BOX}{LID}</body>'
DOOR = '<body name="door" pos="3 0 1"><joint name="door"/><geom size="0.1"/></body>'


def build(model, num_envs=1, ground=False, physics=None, **options):
    builder = ss.SceneBuilder()
    if ground:
        builder.add_ground()
    robot = builder.add_articulation("robot", model, **options)
    return robot, builder.build(num_envs, **physics or {"device": "cpu"})


def touching(model):
    """The pairs of bodies that collide when all geoms overlap."""
    model.geom_margin[:] = model.body_margin[:] = 10
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    pairs = model.geom_bodyid[data.contact.geom]
    return {frozenset(model.body(i).name.rpartition("/")[2] for i in pair) for pair in pairs}


def test_a_lid_rests_on_its_fixed_box(physics):
    chest, scene = build(mjcf(CHEST), physics=physics)
    scene.step(100)
    assert_close(chest.get_qpos("hinge"), 0, atol=0.01)


@pytest.mark.parametrize(
    "bodies",
    [
        CHEST,
        f'<body name="box"><body name="inner">{BOX}</body>{LID}</body>',
        CHEST + DOOR + PROP,
        CHEST.replace('"box">', '"box" mocap="true">', 1),
        CHEST + POST.format(name="post", x=1) + WALKER,
        CHEST + DOOR + WALKER,
    ],
    ids=range(6),
)
def test_an_mjcf_file_keeps_mujocos_collision_pairs(bodies):
    builder = ss.SceneBuilder()
    builder.add_articulation("robot", mjcf(bodies))
    expected = touching(mjcf(bodies).compile())
    assert touching(compiled(builder)) == expected and {"lid", "flap"} not in expected


def test_a_root_that_was_free_or_is_a_urdfs_does_not_touch_its_child():
    for model in (mjcf(WALKER), MODELS / "hopper.urdf"):
        builder = ss.SceneBuilder()
        builder.add_articulation("chest", mjcf(CHEST))
        builder.add_articulation("robot", model, fixed_base=True)
        pairs = touching(compiled(builder))
        assert {"box", "lid"} in pairs and {"trunk", "leg"} not in pairs
        assert {"body", "foot"} not in pairs


def test_set_pose_moves_what_the_pose_option_moves(device):
    pose, options = ss.Pose.from_euler([1, 2, 3], [0, 0, math.pi / 2]), {"device": device}
    _, placed = build(MODELS / "workshop.xml", 2, physics=options, pose=pose)
    shop, scene = build(MODELS / "workshop.xml", 2, physics=options)
    ball = shop.actors_map["ball"]
    ball.set_linear_velocity([1, 0, 0])
    before = state_of(scene)
    shop.set_state(shop.state)
    assert_same_bits(state_of(scene), before)
    shop.set_pose(pose, env_ids=1)
    assert_same_bits(state_of(scene), before, rows=0)
    assert_close(ball.linear_velocity[1], [0, 1, 0])
    ball.set_linear_velocity([0, 0, 0])
    assert_close(state_of(scene)[0][1], state_of(placed)[0][1])


@pytest.mark.parametrize(
    ("world", "more", "named"),
    [
        ('<geom name="table" type="box" size="1 1 0.1" pos="0 0 -1"/>', "", "the geom 'table'"),
        ("<site/><site/>", "", "the site 'site_0' and 1 more"),
        ("", '<equality><connect body1="flap" anchor="0 0 0"/></equality>', "equality 0"),
    ],
)
def test_set_pose_is_refused_where_part_of_the_file_would_stay_behind(world, more, named):
    chest, scene = build(mjcf(world + CHEST, more))
    before = state_of(scene)
    for write in (lambda: chest.set_pose(ss.Pose([1, 0, 0])), lambda: chest.set_state(chest.state)):
        with pytest.raises(ValueError, match=f"fixes {named} to the world.*pose="):
            write()
    assert_same_bits(state_of(scene), before)


@pytest.mark.parametrize(
    "others", [PROP, POST.format(name="post", x=1), CHEST, DOOR + PROP], ids=range(4)
)
def test_the_one_free_tree_with_joints_is_the_robot(others):
    robot, scene = build(mjcf(others + WALKER))
    model = mjcf(others + WALKER, '<option timestep="0.005" integrator="implicitfast"/>').compile()
    data = mujoco.MjData(model)
    scene.step(20)
    mujoco.mj_step(model, data, 20)
    mujoco.mj_kinematics(model, data)
    assert not robot.fixed_base and robot.root_link is robot.links_map["trunk"]
    assert_close(robot.pose.p, data.body("trunk").xpos)
    bodies = {**robot.links_map, **robot.actors_map}
    for body in map(model.body, range(1, model.nbody)):
        assert_close(bodies[body.name].pose.p, data.xpos[body.id])


def test_actuators_tell_the_robot_from_a_jointed_prop():
    def motor(target):
        return f"<actuator><motor {target}/></actuator>"

    assert build(mjcf(CHEST + WALKER, motor('joint="hinge"')))[0].fixed_base
    assert not build(mjcf(CHEST + WALKER, motor('joint="j"')))[0].fixed_base
    drone = '<body name="drone" pos="0 0 1"><freejoint/><geom size="0.1"/><site name="s"/></body>'
    robot, _ = build(mjcf(PROP + drone, motor('site="s" gear="0 0 1"')))
    assert list(robot.links_map) == ["drone"] and not robot.fixed_base
    robot, _ = build(mjcf(DOOR + drone, motor('site="s" gear="0 0 1"')))
    assert robot.root_link is robot.links_map["drone"] and not robot.fixed_base


def test_a_floating_robot_with_no_pose_starts_clear_of_the_ground():
    urdf = MODELS / "hopper.urdf"
    robot, scene = build(urdf, ground=True, fixed_base=False, default_qpos={"leg": -0.2})
    assert_close(robot.pose.p, [0, 0, 0.751])
    for _ in range(50):
        scene.step(4)
        assert robot.pose.p[0, 2] < 0.752
    scene.reset()
    assert_close(robot.pose.p, [0, 0, 0.751])
    assert_close(build(mjcf(CHEST), ground=True, fixed_base=False)[0].pose.p, [0, 0, 0.101])


def test_the_origin_of_a_urdfs_floating_joint_is_no_height_over_the_ground(tmp_path):
    joint = """<link name="world"/><joint name="free" type="floating"><origin xyz="0 0 0.05"/>
      <parent link="world"/><child link="body"/></joint></robot>"""
    text = (MODELS / "hopper.urdf").read_text().replace("</robot>", joint)
    (tmp_path / "hopper.urdf").write_text(text)
    assert_close(build(tmp_path / "hopper.urdf", ground=True)[0].pose.p, [0, 0, 0.551])


def test_a_ball_joint_cannot_start_at_a_quaternion_of_zeros():
    with pytest.raises(ValueError, match="ball joint j is a quaternion of zeros"):
        build(mjcf(WALKER.replace("slide", "ball")), default_qpos=[0, 0, 0, 0])


def test_a_height_that_somebody_chose_or_that_is_clear_stays():
    urdf, sunk = MODELS / "hopper.urdf", WALKER.replace("0 0 0.3", "0 0 0.05")
    assert not build(urdf, fixed_base=False)[0].pose.p.any()
    assert not build(urdf, ground=True, fixed_base=False, pose=ss.Pose())[0].pose.p.any()
    assert torch.equal(
        build(mjcf(sunk), ground=True)[0].pose.p[0, 2], torch.tensor(np.float32(0.05))
    )

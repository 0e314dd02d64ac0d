"""MJCF's features, the choice of base, keyframes, and robots that others wrote."""

import warnings
from pathlib import Path

import gymnasium as gym
import mujoco
import mujoco_warp
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODELS, assert_close, assert_same_bits, body_state, inertia_of, to_numpy

SINK = MODELS / "kitchen_sink" / "scene.xml"
TEST_DATA = Path(mujoco_warp.__file__).parent / "test_data"
PUBLIC = {
    **{
        path.stem: path for path in (Path(gym.__file__).parent / "envs/mujoco/assets").glob("*.xml")
    },
    "warp_humanoid": TEST_DATA / "humanoid" / "humanoid.xml",
    "aloha": TEST_DATA / "aloha_pot" / "scene.xml",
}
# Each model costs MuJoCo Warp some 20 s of compiling on a CPU.
ON_WARP_CPU = ("hopper", "warp_humanoid")


def test_two_copies_of_a_scene_file_each_move_as_in_mujoco(physics):
    builder = ss.SceneBuilder()
    builder.add_ground()
    first = builder.add_articulation("first", SINK, keyframe="bent")
    second = builder.add_articulation("second", SINK, keyframe="bent", pose=ss.Pose([0, 3, 1]))
    assert list(first.links_map) == ["post", "upper", "body_3", "hand", "finger"]
    assert first.joint_names == ["shoulder", "elbow", "wrist", "joint_3"]
    builder.build(2, guarantee="none", **physics).step(40)

    model = mujoco.MjModel.from_xml_path(str(SINK))
    model.opt.timestep, model.opt.integrator = 0.005, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_step(model, data, 40)
    mujoco.mj_forward(model, data)
    for robot, y in ((first, 0), (second, 3)):
        expected = body_state(model, data, "finger") + y * np.eye(13)[1]
        assert_close(robot.links_map["finger"].state, expected, atol=5e-4)
    assert_close(second.sites_map["beacon"].pose.p, [1, 5, 3])


BENT = [0.3, 0.2, 0.1, 0.8, 0.6, 0, 0]


@pytest.mark.parametrize(
    ("options", "qpos", "ctrl"),
    [
        ({}, [0, 0, 0, 1, 0, 0, 0], [0, 0]),
        ({"keyframe": "bent"}, BENT, [0.3, 0.5]),
        ({"keyframe": 1}, [-0.4, 0, 0, 1, 0, 0, 0], [-0.4, 0]),  # the servo holds it
        ({"keyframe": 0, "default_qpos": {"shoulder|wrist": 1}}, [1, 2, 1, *BENT[3:]], [1, 0.5]),
        ({"default_qpos": BENT}, BENT, [0.3, 0]),
        ({"keyframe": "bent", "actuators": False}, BENT, []),
    ],
)
def test_the_default_pose_is_where_a_reset_puts_it(options, qpos, ctrl):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("robot", SINK, **options)
    assert_close(robot.default_qpos, qpos)
    assert list(robot.keyframes) == ["bent", "key_1"]
    assert_close(robot.keyframes["bent"], BENT)
    scene = builder.build(2, device="cpu")
    scene.step(5)
    scene.reset(env_ids=1)
    assert_close(robot.qpos[1], qpos)
    assert_close(robot.ctrl[1], ctrl)


@pytest.mark.parametrize("fixed_base", [None, True])
def test_a_keyframe_places_the_root_unless_a_pose_does(fixed_base):
    builder, options = ss.SceneBuilder(), {"keyframe": "squat", "fixed_base": fixed_base}
    keyed = builder.add_articulation("keyed", PUBLIC["warp_humanoid"], **options)
    placed = builder.add_articulation(
        "placed", PUBLIC["warp_humanoid"], pose=ss.Pose([5, 0, 2]), **options
    )
    builder.build(1, device="cpu")
    key = mujoco.MjModel.from_xml_path(str(PUBLIC["warp_humanoid"])).key("squat").qpos
    assert keyed.fixed_base == bool(fixed_base)
    assert_close(torch.cat([keyed.pose.raw_pose, keyed.qpos], dim=1), key)
    assert_close(
        torch.cat([placed.pose.raw_pose, placed.qpos], dim=1), [5, 0, 2, 1, 0, 0, 0, *key[7:]]
    )


def test_a_keyframes_actors_move_with_a_placed_file():
    spec = mujoco.MjSpec.from_file(str(MODELS / "workshop.xml"))
    spec.add_key(name="k", qpos=[2, 0, 1, 1, 0, 0, 0, 0.1], mpos=[0, 1, 0])
    builder, pose = ss.SceneBuilder(), ss.Pose.from_euler([0, 3, 0], [0, 0, np.pi / 2])
    shop = builder.add_articulation("shop", spec, keyframe="k", pose=pose)
    builder.build(1, device="cpu")
    assert_close(shop.actors_map["ball"].pose.p, [0, 5, 1])
    assert_close(shop.actors_map["marker"].pose.p, [-1, 3, 0])


def test_fixed_base_picks_the_robot_out_of_a_scene_file():
    spec = mujoco.MjSpec.from_file(str(MODELS / "crawler.xml"))
    spec.worldbody.add_body(name="table", pos=[3, 0, 0]).add_geom(size=[0.1, 0.1])
    ball = spec.worldbody.add_body(name="ball", pos=[5, 0, 0])
    ball.add_geom(size=[0.1, 0.1])
    ball.add_freejoint()
    builder = ss.SceneBuilder()
    free = builder.add_articulation("free", spec, fixed_base=False)
    fixed = builder.add_articulation("fixed", spec, fixed_base=True, pose=ss.Pose([0, 9, 0]))
    builder.build(1, device="cpu").step(2)
    assert (list(free.links_map), list(free.actors_map)) == (
        ["trunk", "thigh", "shin"],
        ["table", "ball"],
    )
    assert_close(free.linear_velocity, [0, 0, -0.0981])
    assert_close(fixed.links_map["trunk"].state[0, :], [0, 7, 0.12, 1, *[0] * 9])


def test_self_collision_can_be_turned_off():
    def touches(**options):
        builder = ss.SceneBuilder()
        robot = builder.add_articulation("robot", MODELS / "crawler.xml", **options)
        contact = builder.add_contact("contact", robot.links_map["shin"])
        scene = builder.build(1, device="cpu")
        robot.set_qpos([3.0], joints="hip")
        scene.step()
        return contact.touching.item()

    assert touches() and not touches(self_collision=False)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (SINK, {"keyframe": "home"}, ValueError, "no keyframe 'home'.*bent, key_1"),
        (SINK, {"keyframe": 2}, ValueError, "no keyframe 2"),
        (SINK, {"default_qpos": {"knee": 1}}, ValueError, "no joint 'knee'"),
        (SINK, {"default_qpos": [1, 2]}, ValueError, "one finite number or 7"),
        (SINK, {"fixed_base": "yes"}, TypeError, "True or False"),
        (SINK, {"package_dirs": ["nowhere"]}, FileNotFoundError, "nowhere.*not a folder"),
        (PUBLIC["hopper"], {"fixed_base": False}, ValueError, "hopper.xml.*world by rootx"),
    ],
)
def test_bad_options(source, options, error, message):
    with pytest.raises(error, match=message):
        ss.SceneBuilder().add_articulation("robot", source, **options)


def all_bodies(robot):
    """In the order of the file."""
    handles = {**robot.links_map, **robot.actors_map}
    return lambda model: [handles[model.body(i).name or f"body_{i}"] for i in range(1, model.nbody)]


@pytest.mark.parametrize("name", sorted(PUBLIC))
def test_a_public_robot_is_what_mujoco_makes_of_it_and_steps(name, physics):
    if physics == {"device": "cpu", "engine": "mujoco_warp"} and name not in ON_WARP_CPU:
        pytest.skip("runs on a GPU")
    with warnings.catch_warnings(action="ignore"):  # of its solver options, and of slow settings
        model = mujoco.MjModel.from_xml_path(str(PUBLIC[name]))
        builder = ss.SceneBuilder(timestep=min(model.opt.timestep, 0.005))
        robot = builder.add_articulation("robot", PUBLIC[name], keyframe=0 if model.nkey else None)
        if builder.option.solver == mujoco.mjtSolver.mjSOL_PGS and physics["engine"] != "mujoco":
            with pytest.raises(ValueError, match="PGS.*builder.option"):
                builder.build(2, **physics)
            builder.option.solver = mujoco.mjtSolver.mjSOL_NEWTON
        scene = builder.build(2, **physics)
    rng, start = ss.Random(0, 2, device=scene.device), robot.qpos

    low, high = robot.joint_limits.clamp(-1, 1).unbind(dim=1)
    robot.set_qpos(rng.uniform("qpos", low, high))
    data, bodies = mujoco.MjData(model), all_bodies(robot)(model)
    for joint in map(model.joint, range(model.njnt)):
        if len(joint.qpos0) == 7:
            value = bodies[joint.bodyid[0] - 1].pose.raw_pose
        else:
            value = robot.get_qpos(joint.name or f"joint_{joint.id}")
        data.joint(joint.id).qpos = to_numpy(value[1])
    mujoco.mj_forward(model, data)
    for i, body in enumerate(bodies, start=1):
        assert_close(body.state[1], body_state(model, data, i))
        assert_close(body.mass, model.body_mass[i])
        assert_close(body.center_of_mass, model.body_ipos[i])
        np.testing.assert_allclose(to_numpy(body.inertia[1]), inertia_of(model, i), 1e-5, 1e-9)

    scene.reset()
    assert_same_bits(robot.qpos, start)
    robot.set_ctrl(robot.ctrl + rng.uniform("ctrl", -0.1, 0.1, shape=robot.ctrl.shape[1]))
    scene.step(200)
    assert scene.rigid_body_state.isfinite().all() and robot.qvel.abs().max() < 100
    assert not torch.equal(robot.qpos, start) and scene.overflows() == {}


def test_a_default_pose_outside_the_limits_gets_a_warning():
    with pytest.warns(UserWarning, match="outside the limits of shoulder.*radians"):
        ss.SceneBuilder().add_articulation("robot", SINK, default_qpos={"shoulder": 45})


def test_a_keyframes_zero_controls_are_kept():
    spec, builder = mujoco.MjSpec.from_file(str(SINK)), ss.SceneBuilder()
    spec.key("bent").ctrl = [0, 0]
    robot = builder.add_articulation("robot", spec, keyframe="bent")
    builder.build(1, device="cpu")
    assert robot.ctrl.tolist() == [[0, 0]]


def test_a_sensor_on_a_merged_floor_still_senses():
    xml = """<mujoco><worldbody><geom name="floor" type="plane" size="1 1 1"/>
    <body name="ball" pos="0 0 0.09"><freejoint/><geom size="0.1"/></body></worldbody>
    <sensor><contact name="down" geom1="floor" body2="ball"/></sensor></mujoco>"""
    builder = ss.SceneBuilder()
    builder.add_ground(friction=1)
    sensor = builder.add_articulation("a", mujoco.MjSpec.from_string(xml)).sensors_map["down"]
    builder.build(1, device="cpu")
    assert sensor.value.item() == 1

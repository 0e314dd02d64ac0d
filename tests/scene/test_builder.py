import itertools
import math
import warnings
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    MODELS,
    add_yard,
    assert_close,
    assert_same_bits,
    body_state,
    build_yard,
    compiled,
)

GYMNASIUM_MODELS = sorted((Path(gym.__file__).parent / "envs/mujoco/assets").glob("*.xml"))


def test_handles_give_names_and_sizes_but_no_state_before_the_build():
    builder = ss.SceneBuilder()
    yard, level = add_yard(builder), builder.add_parameter("level", 1)
    crane = yard.crane
    assert (crane.dof, crane.joint_names) == (5, ["lift", "swing", "swivel"])
    assert crane.joint_limits.tolist() == [[-1, 1], [-math.inf, math.inf], [-math.inf, math.inf]]
    assert (crane.actuator_names, yard.crawler.actuator_names) == (
        ["hoist", "slew"],
        ["knee", "hip"],
    )
    assert crane.fixed_base and not yard.crawler.fixed_base
    for use in (
        lambda: crane.qpos,
        lambda: crane.set_ctrl([0, 0]),
        lambda: crane.links_map["tip"].pose,
        lambda: yard.box.set_pose(ss.Pose()),
        lambda: yard.goal.value,
        lambda: level.value,
    ):
        with pytest.raises(RuntimeError, match="no state until its scene is built"):
            use()
    builder.build(1, device="cpu")
    for use in (lambda: builder.build(1), lambda: builder.add_field("late")):
        with pytest.raises(RuntimeError, match="has built its scene"):
            use()


def test_rows_are_in_the_order_of_adding_with_parents_first():
    yard = build_yard(2, device="cpu")
    assert yard.scene.body_names == [
        *("crane", "crane/carriage", "crane/boom", "crane/hook", "crane/tip"),
        *("box", "crawler", "crawler/thigh", "crawler/shin", "paddle"),
    ]
    assert yard.scene.rigid_body_state.shape == (20, 13)
    assert_same_bits(yard.scene.rigid_body_state[4::10], yard.crane.links_map["tip"].state)
    assert_close(yard.crane.pose.p, [0, 2, 0.5])
    assert yard.scene.actors["box"] is yard.box


@pytest.mark.grid
@pytest.mark.parametrize("order", list(itertools.permutations("abcd"))[::5])
def test_each_write_lands_in_its_own_entity(setup, order):
    builder = ss.SceneBuilder()
    adders = {
        "a": lambda: builder.add_articulation("a", MODELS / "crawler.xml"),
        "b": lambda: builder.add_articulation("b", MODELS / "crawler.xml"),
        "c": lambda: builder.add_box("c", 0.1),
        "d": lambda: builder.add_box("d", 0.1),
    }
    things = {name: adders[name]() for name in order}
    builder.build(2, **setup)
    for height, name in enumerate("abcd"):
        things[name].set_pose(ss.Pose([0, 0, height]))
    things["a"].set_qpos([0.1, math.pi / 2], joints=["knee", "hip"])
    things["b"].set_qpos([0.2, 0], joints=["knee", "hip"])
    assert [things[name].pose.p[1, 2].item() for name in "abcd"] == [0, 1, 2, 3]
    assert_close(things["a"].links_map["shin"].pose.p, [0.2, 0, -0.2])
    assert_close(things["b"].links_map["shin"].pose.raw_pose[:, :3], [0.4, 0, 1])
    assert_close(things["b"].links_map["shin"].pose.to_euler(), [0, 0, 0.2])


def test_shapes_rest_at_their_size():
    builder = ss.SceneBuilder()
    builder.add_ground(color=(0.1, 0.2, 0.3))
    heights = {
        builder.add_box("box", [0.3, 0.2, 0.1], pose=ss.Pose([0, 0, 0.4])): 0.1,
        builder.add_sphere("sphere", 0.2, pose=[1, 0, 0.4, 1, 0, 0, 0]): 0.2,
        builder.add_capsule("capsule", 0.1, 0.2, pose=ss.Pose([2, 0, 0.4])): 0.3,
        builder.add_cylinder("cylinder", 0.2, 0.15, pose=ss.Pose([3, 0, 0.4])): 0.15,
        builder.add_sphere("held", 0.1, kinematic=True, pose=ss.Pose([4, 0, 1])): 1,
    }
    ghost = builder.add_sphere("ghost", 0.1, collide=False, pose=ss.Pose([5, 0, 0.4]))
    builder.build(1, device="cpu").step(200)
    for actor, height in heights.items():
        assert_close(actor.pose.p[:, 2], height, atol=2e-3)
    assert_close(ghost.linear_velocity, [0, 0, -9.81])


def test_a_low_friction_takes_effect():
    builder = ss.SceneBuilder()
    builder.add_ground()
    box = builder.add_box("box", [0.2, 0.2, 0.02], friction=0.1, pose=ss.Pose([0, 0, 0.02]))
    scene = builder.build(1, device="cpu")
    box.set_linear_velocity([1, 0, 0])
    scene.step(300)
    assert_close(box.pose.p[:, 0], 1 / (2 * 0.1 * 9.81), atol=0.02)


def test_a_file_with_several_top_level_bodies(setup):
    builder = ss.SceneBuilder()
    shop = builder.add_articulation("shop", MODELS / "workshop.xml")
    scene = builder.build(2, **setup)
    assert (list(shop.links_map), shop.joint_names) == (["bench", "puck"], ["drop"])
    assert scene.actors["shop/ball"] is shop.actors_map["ball"]
    assert shop.actors_map["marker"].kinematic
    shop.set_pose(ss.Pose([0, 5, 0]), env_ids=1)
    assert_close(shop.links_map["bench"].pose.p, [[1, 0, 0.2], [1, 5, 0.2]])
    assert_close(shop.links_map["puck"].pose.p, [[1, 0.1, 0.45], [1, 5.1, 0.45]])
    assert_close(shop.actors_map["ball"].pose.p, [[1, 1, 0.1], [1, 6, 0.1]])


def test_a_placed_file_keeps_its_contacts_and_its_floor():
    builder = ss.SceneBuilder()
    shop = builder.add_articulation("shop", MODELS / "workshop.xml", pose=ss.Pose([0, 3, 0.5]))
    builder.build(1, device="cpu").step(300)
    assert_close(shop.links_map["puck"].pose.p, [1, 3.1, 0.95], atol=2e-3)  # on the bench
    assert_close(shop.actors_map["ball"].pose.p, [1, 4, 0.1], atol=2e-3)  # on the floor


@pytest.mark.parametrize("name", ["crane", "crawler"])
def test_pose_places_the_root(name):
    builder, pose = ss.SceneBuilder(), ss.Pose.from_euler([1, 2, 3], [0.1, 0.2, 0.3])
    robot = builder.add_articulation(name, MODELS / f"{name}.xml", pose=pose)
    builder.build(1, device="cpu")
    assert_close(robot.pose.raw_pose, pose.raw_pose, atol=1e-7)


def test_a_second_floor_does_not_double_the_contacts():
    def ball_after_a_fall(ground):
        builder = ss.SceneBuilder()
        shop = builder.add_articulation("shop", MODELS / "workshop.xml", pose=ss.Pose([0, 0, 0.2]))
        if ground:
            builder.add_ground()
        builder.build(1, device="cpu").step(100)
        return shop.actors_map["ball"].state

    assert_same_bits(ball_after_a_fall(True), ball_after_a_fall(False))


ICY_FLOOR = """
<mujoco><size memory="50M"/><worldbody>
  <geom type="plane" size="1 1 1" friction="0.1" priority="1"/>
</worldbody></mujoco>"""


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("friction", "in_effect"), [(None, 0.1), (0.05, 0.05), (0, 0)])
def test_a_files_floor_wins_unless_the_ground_has_a_friction(order, friction, in_effect):
    builder = ss.SceneBuilder()
    for add in [
        lambda: builder.add_ground(friction=friction),
        lambda: builder.add_articulation("rink", mujoco.MjSpec.from_string(ICY_FLOOR)),
    ][::order]:
        add()
    box = builder.add_box("box", 0.05, pose=ss.Pose([0, 0, 0.05]))
    scene = builder.build(1, device="cpu")
    box.set_linear_velocity([1, 0, 0])
    scene.step(100)
    assert_close(box.linear_velocity[0, 0], 1 - in_effect * 9.81 * 0.5, atol=0.03)
    assert_close(box.pose.p[0, 2], 0.05, atol=0.002)


def test_a_files_memory_size_is_kept():
    builder = ss.SceneBuilder()
    builder.add_articulation("rink", mujoco.MjSpec.from_string(ICY_FLOOR))
    assert compiled(builder).narena == 50 * 2**20


@pytest.mark.filterwarnings("ignore:.*settotalmass")
@pytest.mark.parametrize("path", GYMNASIUM_MODELS, ids=lambda path: path.stem)
def test_gymnasiums_models_move_as_in_mujoco(path):
    model = mujoco.MjModel.from_xml_path(str(path))
    builder = ss.SceneBuilder(timestep=model.opt.timestep)
    for option in ("integrator", "solver", "iterations", "gravity", "density", "viscosity"):
        setattr(builder.option, option, getattr(model.opt, option))
    robot = builder.add_articulation("robot", path)
    with warnings.catch_warnings(action="error"):
        scene = builder.build(1, device="cpu")
    data = mujoco.MjData(model)
    data.ctrl = np.linspace(-0.25, 0.25, model.nu, dtype=np.float32)
    robot.set_ctrl(data.ctrl)
    scene.step(40)
    mujoco.mj_step(model, data, 40)
    mujoco.mj_forward(model, data)
    for body, link in enumerate(robot.links_map.values(), start=1):
        assert_close(link.state[0], body_state(model, data, body))


def test_fields_and_parameters(device, backend):
    builder = ss.SceneBuilder()
    count = builder.add_field("count", dtype=int, default=2**40 + 1)
    kept = builder.add_field("kept", (2, 2), dtype=bool, persistent=True)
    level = builder.add_parameter("level", [1, 2])
    scene = builder.build(2, device=device, backend=backend)
    count.set(0)
    kept.set(np.eye(2))
    level.set([3, 4])
    with pytest.raises(RuntimeError, match="one value for all envs"), scene.only([True, False]):
        level.set([5, 6])
    scene.reset(mask=[True, False])
    assert count.value.tolist() == [2**40 + 1, 0]
    assert kept.value.sum() == 4
    scene.reset(env_ids=1, persistent=True)
    assert kept.value.sum(dim=(1, 2)).tolist() == [2, 0]
    with pytest.raises(ValueError, match=r"shape \(2,\).*got \(\)"):
        level.set(1)
    assert level.value.tolist() == [3, 4] and level.value.dtype == torch.float32


BAD_CALLS = [
    (lambda b: b.add_box("box", 0.1), ValueError, "'box' is already used"),
    (lambda b: b.add_field("crane"), ValueError, "'crane' is already used"),
    (lambda b: b.add_field("a/b"), ValueError, "no '/'"),
    (lambda b: b.add_ground(), ValueError, "already has a ground"),
    (lambda b: b.add_box("x", [1, 2]), ValueError, "one number or three"),
    (lambda b: b.add_box("x", 0), ValueError, "half_size must be finite and positive"),
    (lambda b: b.add_sphere("x", 0.1, mass=-1), ValueError, "mass must be finite and positive"),
    (lambda b: b.add_sphere("x", 1e-9), ValueError, "too small"),
    (lambda b: b.add_sphere("x", 0.1, color=[255, 0, 0]), ValueError, "from 0 to 1"),
    (lambda b: b.add_sphere("x", 0.1, colour=[1, 0, 0]), TypeError, "no option 'colour'"),
    (lambda b: b.add_sphere("x", 0.1, pose=[1, 2, 3]), ValueError, "7 numbers"),
    (lambda b: b.add_capsule("x", 0.1, math.nan), ValueError, "half_length"),
    (lambda b: b.add_field("x", 2, default=[1, 2, 3]), ValueError, r"\(2,\), got \(3,\)"),
    (lambda b: b.add_field("x", dtype=str), TypeError, "float, int, bool"),
    (lambda b: b.add_articulation("x", "nowhere.xml"), FileNotFoundError, "nowhere.xml"),
    (lambda b: b.add_articulation("x", MODELS), FileNotFoundError, "no model file"),
    (lambda b: b.add_articulation("x", None), TypeError, "path of an MJCF file"),
    (lambda b: b.build(0), ValueError, "num_envs must be at least 1"),
    (lambda b: b.build(2.0), TypeError, "num_envs must be an int"),
    (lambda b: b.build(1, device="tpu"), ValueError, "'cpu', 'cuda'"),
    (lambda b: b.build(1, engine="physx"), ValueError, "'mujoco', 'mujoco_warp'"),
    (lambda b: b.build(1, guarantee="best"), ValueError, "simstate.Guarantee"),
    (lambda b: b.build(1, nconmax=0), ValueError, "nconmax must be at least 1"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input_leaves_the_builder_usable(call, error, message):
    builder = ss.SceneBuilder()
    add_yard(builder)
    with pytest.raises(error, match=message):
        call(builder)
    builder.add_sphere("x", 0.1)
    assert builder.build(1, device="cpu").num_bodies == 11


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "mpty"),
        ("<mujoco><worldbody>", "XML"),
        ('<mujoco><worldbody><geom sise="1"/></worldbody></mujoco>', "sise"),
        ('<mujoco><actuator><motor joint="elbow"/></actuator></mujoco>', "elbow"),
    ],
)
def test_a_malformed_model_names_its_file_and_fault(tmp_path, text, cause):
    (tmp_path / "robot.xml").write_text(text)
    with pytest.raises(ValueError, match=f"robot.xml is not a valid MJCF model.*{cause}"):
        ss.SceneBuilder().add_articulation("robot", tmp_path / "robot.xml")


def test_cuda_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="no CUDA GPU; use device='cpu'"):
        ss.SceneBuilder().build(1, device="cuda")
    assert ss.SceneBuilder().build(1).engine == "mujoco"

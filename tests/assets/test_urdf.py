"""What a URDF becomes, and what is mended on the way."""

import math
import re
import shutil

import mujoco
import numpy as np
import pytest

import simstate as ss
from helpers import assert_close, compiled
from model_files import SIDES, URDF, assert_same_model, model_of, write_digger

pytestmark = pytest.mark.filterwarnings("error")


def build(path, num_envs=1, physics=None, **options):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("digger", path, **options)
    return robot, builder.build(num_envs, **(physics or {"device": "cpu"}))


def transform(xyz=(0, 0, 0), rpy=(0, 0, 0)):
    """By URDF's definition: turns about the fixed x, y and z axes."""
    matrix = np.eye(4)
    for axis, angle in enumerate(rpy):
        (i, j), turn, c, s = (
            ((axis + 1) % 3, (axis + 2) % 3),
            np.eye(4),
            np.cos(angle),
            np.sin(angle),
        )
        turn[[i, i, j, j], [i, j, i, j]] = c, -s, s, c
        matrix = turn @ matrix
    matrix[:3, 3] = xyz
    return matrix


def test_links_joints_and_inertias_are_the_files(tmp_path):
    robot, _ = build(write_digger(tmp_path))
    assert list(robot.links_map) == ["base", "cab", "boom", "left_jaw", "right_jaw", "tool"]
    assert robot.joint_names == ["slew", "raise", "left", "right"]
    assert robot.fixed_base and robot.actuator_names == []
    assert_close(robot.joint_limits[:2], [[-math.inf, math.inf], [0.2, 1.2]])
    assert_close(robot.qpos, [0, 0.2, 0, -0.01])  # within the limits, and as the mimic demands
    assert_close(robot.damping, [0, 0.5, 0, 0])
    assert_close(robot.link_masses, [5, 2, 1, 0.1, 0.1, 0])

    robot.set_qpos([7, 0.6, 0.02, 0])
    cab = transform([0, 0, 1.05], [0, 0, 7])
    boom = cab @ transform([0.1, 0, 0], [0.3, 0, 0.2]) @ transform(rpy=[0, -0.6, 0])
    for name, offset in {"tool": [0.5, 0, 0], "left_jaw": [0.4, 0.02, 0]}.items():
        assert_close(robot.links_map[name].pose.to_matrix(), boom @ transform(offset))
    axes = transform(rpy=[0.1, 0.2, 0.3])[:3, :3]
    inertia = np.array([[20, 1, 2], [1, 30, 3], [2, 3, 40]]) / 1000
    assert_close(robot.links_map["cab"].inertia, axes @ inertia @ axes.T, atol=1e-8)
    assert_close(robot.links_map["cab"].center_of_mass, [0.01, 0.02, 0.03])


def test_visual_meshes_are_kept_and_do_not_collide(tmp_path):
    model = model_of(write_digger(tmp_path))
    meshes = [g for g in map(model.geom, range(model.ngeom)) if g.dataid[0] >= 0]
    assert [(geom.contype[0], geom.group[0]) for geom in meshes] == [(0, 1), (1, 3), (0, 1)]
    assert_close(meshes[0].rgba, [1, 0.8, 0, 1])
    for geom, scale in zip(meshes, [1, 1, [2, 1, 1]], strict=True):
        assert_close(np.sort(2 * geom.size), np.sort(SIDES * scale))
        assert_close(geom.pos, 0)


def test_servos_settle_and_a_mimic_joint_follows(tmp_path, setup):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("digger", write_digger(tmp_path))
    assert builder.add_position_servos(robot, "raise|left|right", kp=400, kd=20) == [
        "raise",
        "left",
    ]
    builder.add_velocity_servos(robot, "slew", kd=10)
    builder.option.gravity = [0, 0, 0]
    scene = builder.build(2, **setup)
    assert_close(robot.ctrl, [0.2, 0, 0])
    robot.set_ctrl([0.9, 0.03, 4], env_ids=1)
    scene.step()
    assert_close(robot.actuator_forces, [[0, 0, 0], [30, 12, 8]], atol=5e-4)  # two at their effort
    scene.step(799)
    # The cab starts inside the base. If they collided, it would not reach its file's velocity.
    assert_close(robot.qvel, [[0, 0, 0, 0], [2, 0, 0, 0]], atol=2e-3)
    assert robot.qpos[1, 0] > 2 * math.pi
    assert_close(robot.qpos[:, 1:], [[0.2, 0, -0.01], [0.9, 0.03, -0.07]], atol=7e-3)
    assert_close(robot.qpos[:, 3], -2 * robot.qpos[:, 2] - 0.01, atol=1e-4)
    assert scene.guarantee is ss.Guarantee.BATCH_INVARIANT


@pytest.mark.parametrize(
    ("joint", "fixed_base", "falls"),
    [("fixed", None, 0), ("fixed", False, 1), ("floating", None, 1), ("floating", True, 0)],
)
@pytest.mark.parametrize("anchor", ["world", "odom"])
def test_fixed_base(tmp_path, joint, fixed_base, falls, anchor):
    urdf = URDF.replace('"anchor" type="fixed"', f'"anchor" type="{joint}"')
    path = write_digger(tmp_path, urdf.replace('"world"', f'"{anchor}"'))
    robot, scene = build(path, fixed_base=fixed_base, pose=ss.Pose([1, 2, 3]))
    assert_close(robot.pose.p, [1, 2, 3])
    scene.step(2)
    assert robot.fixed_base != falls and robot.dof == 4
    assert_close(robot.linear_velocity[0, 2], -9.81 * 0.01 * falls, atol=1e-3)


def test_packages_are_found_in_parent_folders_or_package_dirs(tmp_path):
    path = write_digger(tmp_path, URDF.replace("../meshes", "package://digger/meshes"))
    expected = model_of(path)
    (tmp_path / "far" / "away").mkdir(parents=True)
    sibling = shutil.copy(path, tmp_path / "far" / "away")
    assert_same_model(model_of(sibling), expected)

    shelf = tmp_path / "shelf"
    shelf.mkdir()
    shutil.move(tmp_path / "digger", shelf)
    with pytest.raises(FileNotFoundError, match="block.dae' of link 'base'.*package_dirs="):
        model_of(sibling)
    assert_same_model(model_of(sibling, package_dirs=[shelf]), expected)
    assert_same_model(model_of(sibling, package_dirs=str(shelf / "digger")), expected)
    renamed = (shelf / "digger").rename(shelf / "digger-main")
    assert_same_model(model_of(renamed / "urdf" / "digger.urdf"), expected)


BOOM = re.search(r'(?<=<link name="boom">).*?</inertial>', URDF, re.S)[0]
BOX = '<collision><origin xyz="0.2 0 0"/><geometry><box size=".2 .1 .1"/></geometry></collision>'


def inertial(mass, ixx, iyy, izz, ixy=0):
    moments = f'ixx="{ixx}" iyy="{iyy}" izz="{izz}" ixy="{ixy}" ixz="0" iyz="0"'
    return f'<inertial><mass value="{mass}"/><inertia {moments}/></inertial>'


@pytest.mark.parametrize(
    ("boom", "mass", "warning"),
    [
        ("", 0.001, "given 1 g"),
        (inertial(0, 0, 0, 0), 0.001, "given 1 g"),
        (BOX, 2, "from the collision shapes"),
        (inertial(0, 1, 1, 1) + BOX, 2, "from the collision shapes"),
        (inertial(3, 0, 0, 0), 3, "impossible"),
        ('<inertial><mass value="3"/></inertial>', 3, "impossible"),
        (inertial(3, 0.1, 0.1, 0.5), 3, "impossible"),
        (inertial(3, 0.1, 0.1, -0.1), 3, "impossible"),
        (inertial(3, -0.1, -0.1, -0.1), 3, "impossible"),
        (inertial(3, 0.1, 0.1, 0.1, ixy=1), 3, "impossible"),
    ],
)
def test_a_missing_or_impossible_inertia_is_mended(tmp_path, boom, mass, warning):
    with pytest.warns(UserWarning, match=f"digger.urdf was mended.*{warning}.*: boom$") as caught:
        robot, scene = build(write_digger(tmp_path, URDF.replace(BOOM, boom)))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_close(robot.links_map["boom"].mass, mass)
    a, b, c = np.linalg.eigvalsh(robot.links_map["boom"].inertia[0].numpy())
    assert a > 0 and a + b >= c * (1 - 1e-6)
    robot.set_qvel([1, 1, 0, 0])
    scene.step(200)
    assert robot.qvel.abs().max() < 10


def test_a_visual_that_cannot_be_read_is_left_out_but_a_collision_mesh_is_an_error(tmp_path):
    path = write_digger(tmp_path)
    (path.parents[1] / "meshes" / "block.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    with pytest.warns(UserWarning, match="a visual was left out: cab.*block.obj.*four vertices"):
        assert model_of(path).nmesh == 2
    (path.parents[1] / "meshes" / "block.stl").write_text("")
    with pytest.raises(ValueError, match="digger.urdf.*block.stl is not a valid STL"):
        model_of(path)


def test_a_limit_with_one_bound_has_zero_for_the_other(tmp_path):
    robot, _ = build(write_digger(tmp_path, URDF.replace('lower="0.2" ', "")))
    assert_close(robot.joint_limits[1], [0, 1.2])


def test_a_solid_link_named_world_is_a_base_like_any_other(tmp_path):
    urdf = re.sub(r'<link name="world"/>|<joint name="anchor".*?</joint>', "", URDF, flags=re.S)
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("r", write_digger(tmp_path, urdf.replace('"base"', '"world"')))
    contact = builder.add_contact("contact", "r/cab")
    builder.build(1, device="cpu").step()
    assert robot.root_link.name == "r/world_" and not contact.touching


def test_a_flat_plate_needs_no_mending(tmp_path):
    robot, _ = build(write_digger(tmp_path, URDF.replace(BOOM, inertial(3, 0.1, 0.2, 0.3))))
    assert_close(robot.links_map["boom"].inertia, np.diag([0.1, 0.2, 0.3]), atol=1e-7)


def test_links_that_start_inside_each_other_do_not_collide(tmp_path):
    ball = '<collision><geometry><sphere radius="0.2"/></geometry></collision>'
    builder = ss.SceneBuilder()
    with pytest.warns(UserWarning, match="overlap at rest will not collide: base with boom$"):
        builder.add_articulation("digger", write_digger(tmp_path, URDF.replace(BOOM, BOOM + ball)))
    model = compiled(builder)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    assert data.ncon == 0

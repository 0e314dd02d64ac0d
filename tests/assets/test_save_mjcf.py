"""A saved env opens anywhere, looks and steps as `to_mujoco`'s, and costs no other file."""

import errno
import re
import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
import trimesh
from test_looks import TEXTURED, assert_quadrants, image, mesh, mjcf, urdf

import simstate as ss
from helpers import MODELS, assert_close, build_yard
from model_files import MESHES, obj, write_files
from plain_envs import SHIPPED, WEDGE, build_varied, motion_of, real_robot, reopen, shipped, stir
from simstate.engines.materials import colliding_geoms

pytestmark = pytest.mark.filterwarnings("error:in pictures")

ASSETS = """<mujoco><compiler meshdir="shapes" texturedir="art" alignfree="true" boundmass="3"
  inertiafromgeom="true" eulerseq="zyx"/>
<asset><mesh file="block.stl"/><hfield name="hill" file="hill.png" size="1 1 0.1 0.1"/>
  <texture name="sides" fileright="a.png" fileleft="b.png" fileup="a.png" filedown="b.png"
    filefront="b.png" fileback="a.png"/><material name="sides" texture="sides"/>
  <texture name="grid" file="a.png" gridsize="2 2" gridlayout="RL.U"/></asset>
<worldbody><geom type="hfield" hfield="hill"/>
  <body pos="0 0 0.2" euler="10 20 30"><freejoint/>
    <geom type="mesh" mesh="block" pos="0.1 0 0" euler="5 0 10" material="sides"/></body>
</worldbody></mujoco>"""


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def save_and_move(scene, tmp_path):
    """Save the last env, move its folder, and check that the file steps as `to_mujoco`'s model."""
    scene.save_mjcf(tmp_path / "new" / "Ordner é" / "環境.xml", -1)
    folder = (tmp_path / "new" / "Ordner é").rename(tmp_path / "moved ü")
    text = (folder / "環境.xml").read_text(encoding="utf-8")
    assert tmp_path.name not in text and "site-packages" not in text and str(MODELS) not in text
    files = re.findall(r' file\w*="([^"]*)"', text)
    assert set(files) == {f"assets/{x.name}" for x in folder.glob("assets/*")}
    saved, plain = reopen(folder / "環境.xml"), scene.to_mujoco(-1)
    for name in ("mesh_vert", "mesh_face", "hfield_data", "tex_data", "geom_rgba", "body_mass"):
        np.testing.assert_array_equal(getattr(saved[0], name), getattr(plain[0], name), name)
    assert saved[0].names == plain[0].names
    stir(scene, 30, saved, plain)
    assert_close(motion_of(saved[1]), motion_of(plain[1]), atol=1e-9)
    return saved[0]


def scene_of(*sources):
    builder = ss.SceneBuilder()
    for i, source in enumerate(sources):
        builder.add_articulation(f"röbot <{i}>", source, pose=ss.Pose([i, 0, 0.3]))
    builder.add_ground()
    return builder.build(2, device="cpu")


def two_shapes():
    builder = ss.SceneBuilder()
    shapes = [ss.shapes.Mesh(WEDGE), ss.shapes.Mesh(WEDGE, scale=2)]
    thing = builder.add_variants("thing", shapes)
    builder.add_terrain(ss.terrain.Terrain.from_heights(np.eye(4), cell=0.5))
    scene = builder.build(2, device="cpu")
    thing.set_variant([0, 1])
    return scene


@pytest.mark.parametrize("task", SHIPPED)
def test_a_shipped_task_reopens(task, tmp_path):
    save_and_move(shipped(task, device="cpu"), tmp_path)


def test_an_env_with_every_quantity_reopens(physics, tmp_path):
    save_and_move(build_varied(**physics).scene, tmp_path)


def test_a_real_robot_reopens_with_the_colours_of_its_dae_files(tmp_path):
    model = save_and_move(real_robot("go2"), tmp_path)
    shown = (model.geom_group < 3) & (model.geom_bodyid > 0)
    assert shown.sum() >= 17 and (model.geom_matid[shown] >= 0).all()


@pytest.mark.parametrize("file", ["everything", "workshop", "mixed", "kitchen_sink/scene"])
def test_a_files_features_reopen_in_their_order(file, tmp_path):
    save_and_move(scene_of(MODELS / f"{file}.xml"), tmp_path)


def test_files_of_every_kind_of_asset_are_taken_along(tmp_path):
    files = {"a.xml": ASSETS, "shapes/block.stl": MESHES["block.stl"], "shapes/hill.png": image()}
    files |= {"art/a.png": image(), "art/b.png": image(np.full((2, 2, 3), 9, np.uint8))}
    in_memory = mujoco.MjSpec.from_string(mjcf("deep/block.obj"))
    in_memory.assets = {"deep/block.obj": obj()}
    scene = scene_of(write_files(tmp_path / "source", files), in_memory)
    assert save_and_move(scene, tmp_path).ntex == 3
    shutil.rmtree(tmp_path / "source")
    assert reopen(tmp_path / "moved ü" / "環境.xml")[0].nmesh == 2


@pytest.mark.parametrize("kind", ["dae", "glb", "obj"])
def test_a_texture_lies_where_it_did(kind, tmp_path):
    path = write_files(tmp_path / "source", TEXTURED[kind])
    builder = ss.SceneBuilder()
    builder.add_mesh("actor", path)
    texts = {"a.urdf": urdf(mesh(path.name))}
    if kind != "obj":  # which MuJoCo itself reads for an MJCF file, and without its material
        texts["a.xml"] = mjcf(path.name, geom='euler="0 0 360"')
    for i, (name, text) in enumerate(texts.items(), 1):
        source = write_files(path.parent, {name: text})
        builder.add_articulation(name, source, pose=ss.Pose([i, 0, 0]))
    model = save_and_move(builder.build(1, device="cpu"), tmp_path)
    shown = np.flatnonzero(model.geom_group < 3)
    assert len(shown) == 1 + len(texts) and not colliding_geoms(model)[shown].any()
    for geom in shown:
        assert_quadrants(model, geom)


def test_meshes_of_one_name_stay_apart(tmp_path):
    blocks = obj(), obj().replace(b"0.25", b"0.5")
    sources = [
        write_files(tmp_path / str(i), {"a.xml": mjcf("block.obj"), "block.obj": block})
        for i, block in enumerate(blocks)
    ]
    model = save_and_move(scene_of(*sources), tmp_path)
    assert [abs(x).max() for x in np.split(model.mesh_vert, 2)] == [0.25, 0.5]


def test_a_decomposed_mesh_shows_whole_and_collides_in_parts(tmp_path, monkeypatch):
    parts = [trimesh.creation.box([0.01, 0.1, 0.1]).apply_translation([x, 0, 0]) for x in (-1, 1)]
    triangles = [ss.assets.meshes.weld(part.triangles) for part in parts]
    monkeypatch.setattr("simstate.assets.shapes.convex_parts", lambda *_: triangles)  # it is slow
    mug = trimesh.creation.annulus(0.03, 0.04, 0.1, sections=6)
    mug.export(tmp_path / "mug.stl")
    builder = ss.SceneBuilder()
    builder.add_mesh("mug", tmp_path / "mug.stl", decompose=True)
    model = save_and_move(builder.build(1, device="cpu"), tmp_path)
    assert model.geom_contype.tolist() == [1, 1, 0] and model.geom_group.tolist() == [3, 3, 0]
    assert model.mesh_facenum[model.geom_dataid].tolist() == [12, 12, len(mug.faces)]


def test_it_opens_with_the_bodies_in_place_and_its_keyframe_has_the_rest(tmp_path):
    x = build_varied(device="cpu")
    x.walker.set_pose(ss.Pose([3, 4, 0.01]))
    x.scene.save_mjcf(tmp_path / "env.xml", 1)
    model, plain = reopen(tmp_path / "env.xml")[0], x.scene.to_mujoco(1)[1]
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    for body in ("box", "thing", "crane/base"):
        assert_close(data.body(body).xpos, plain.body(body).xpos, atol=1e-12)
        assert_close(data.body(body).xmat, plain.body(body).xmat, atol=1e-12)
    assert_close(data.body("walker/trunk").xpos, [3, 4, 0.101], atol=1e-3)  # out of the ground
    assert (abs(data.xpos[1:] - model.stat.center) < model.stat.extent).all()
    mujoco.mj_resetDataKeyframe(model, data, model.key("state").id)
    for name in ("time", "qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat"):
        assert_close(getattr(data, name), getattr(plain, name), atol=1e-7)


def test_bodies_that_are_tied_together_keep_their_rest_pose(tmp_path):
    text = """<mujoco><worldbody><body name="a"><freejoint/><geom size="0.1"/></body>
    <body name="b" pos="1 0 0"><freejoint/><geom size="0.1"/></body></worldbody>
    <equality><weld body1="a" body2="b"/></equality></mujoco>"""
    builder = ss.SceneBuilder()
    builder.add_articulation("pair", mujoco.MjSpec.from_string(text))
    scene = builder.build(1, device="cpu")
    qpos, qvel = scene.get_mujoco_state()
    qpos[0, 7] = 1.5
    scene.set_mujoco_state(qpos, qvel)
    assert save_and_move(scene, tmp_path).body("pair/b").pos.tolist() == [1, 0, 0]


def test_a_ball_joint_whose_axes_differ_is_saved_with_a_warning(tmp_path):
    yard = build_yard(1, lambda builder, x: builder.enable("damping", x.crane), device="cpu")
    yard.crane.set_damping([1, 2, 3], joints="swivel")
    assert yard.scene.to_mujoco()[0].joint("crane/swivel").damping.tolist() == [1, 2, 3]
    with pytest.warns(UserWarning, match="the mean dof_damping of 'crane/swivel'"):
        yard.scene.save_mjcf(tmp_path / "env.xml")
    assert reopen(tmp_path / "env.xml")[0].joint("crane/swivel").damping.tolist() == [2, 2, 2]


def test_envs_share_a_folder_and_a_save_replaces_an_earlier_one(tmp_path):
    scene = two_shapes()
    scene.save_mjcf(tmp_path / "a.xml", 0)
    first = contents(tmp_path)
    scene.save_mjcf(tmp_path / "b.xml", 1)
    assert first.items() < contents(tmp_path).items() and len(list(tmp_path.glob("*/*"))) == 2
    sizes = [reopen(tmp_path / name)[0].mesh_vert.max() for name in ("a.xml", "b.xml")]
    assert sizes[1] == 2 * sizes[0]
    scene.save_mjcf(str(tmp_path / "a.xml"), 1)
    assert (tmp_path / "a.xml").read_bytes() == (tmp_path / "b.xml").read_bytes()


def test_no_file_of_the_users_is_replaced(tmp_path):
    files = {"a.xml": mjcf("assets/block.obj"), "assets/block.obj": obj()}
    scene = scene_of(write_files(tmp_path, files))
    scene.save_mjcf(tmp_path / "saved.xml")
    (copy,) = tmp_path.glob("assets/*-*.obj")
    copy.write_bytes(b"edited")
    saved = tmp_path / "saved.xml"
    saved.write_bytes(saved.read_bytes().replace(b'timestep="0.005"', b'timestep="0.001"'))
    (tmp_path / "folder.xml").mkdir()
    before = contents(tmp_path)
    for path, error, message in (
        (tmp_path / "a.xml", FileExistsError, "replaces only a file that it wrote"),
        (saved, FileExistsError, "not edited since"),
        (tmp_path / "assets" / "block.obj", ValueError, r"ends in \.xml"),
        (tmp_path / "folder.xml", IsADirectoryError, "it is a folder"),
        (tmp_path / "a.xml" / "env.xml", OSError, "cannot write"),
        (0, TypeError, "path must be"),
    ):
        with pytest.raises(error, match=message):
            scene.save_mjcf(path)
    assert contents(tmp_path) == before
    scene.save_mjcf(tmp_path / "other.xml")
    assert before.items() < contents(tmp_path).items()
    assert reopen(tmp_path / "other.xml")[0].nmeshvert == 8


@pytest.mark.parametrize("fails_at", [1, 2, 3])
def test_a_full_disk_leaves_the_folder_as_it_was(fails_at, tmp_path, monkeypatch):
    scene = two_shapes()
    build_yard(1, device="cpu").scene.save_mjcf(tmp_path / "env.xml")
    before = contents(tmp_path)
    write_bytes = Path.write_bytes
    for path in (tmp_path / "env.xml", tmp_path / "new" / "deep" / "env.xml"):
        counts = iter(range(1, 9))

        def write(file, content, counts=counts):
            if next(counts) == fails_at:
                write_bytes(file, content[:10])
                raise OSError(errno.ENOSPC, "No space left on device")
            return write_bytes(file, content)

        monkeypatch.setattr(Path, "write_bytes", write)
        with pytest.raises(OSError, match=r"cannot write .*No space left"):
            scene.save_mjcf(path)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("value", [torch.nan, 1e12])
def test_an_env_that_has_failed_is_refused(value, tmp_path):
    scene = build_yard(2, device="cpu").scene
    scene.qpos[1, 0] = value
    with pytest.raises(ValueError, match="env 1 is not finite or has diverged"):
        scene.save_mjcf(tmp_path / "env.xml", 1)
    assert not any(tmp_path.iterdir())

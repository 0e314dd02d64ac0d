"""`to_mujoco` gives an env that plain MuJoCo steps as the scene does."""

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODELS, Yard, assert_close, assert_same_bits, build_yard, make, state_of
from model_files import obj, write_files
from plain_envs import (
    SETTERS,
    SHIPPED,
    WEDGE,
    build_varied,
    motion,
    motion_of,
    real_robot,
    reopen,
    shipped,
    stir,
    value_of,
)
from simstate.engines.quantities import QUANTITIES


def assert_follows(scene, substeps=60):
    model, data = scene.to_mujoco(-1)
    contacts = 0
    for _ in range(3):
        stir(scene, substeps // 3, (model, data))
        contacts += data.ncon
    assert_same_bits(motion_of(data), motion(scene))
    assert contacts and not np.array_equal(motion(scene, 0), motion(scene))


@pytest.mark.parametrize("task", SHIPPED)
def test_plain_mujoco_follows_a_shipped_task_bit_for_bit(task):
    assert_follows(shipped(task, device="cpu"))


@pytest.mark.parametrize("name", ["panda", "go2"])
def test_plain_mujoco_follows_a_real_robot_bit_for_bit(name):
    assert_follows(real_robot(name))


def test_plain_mujoco_follows_an_env_with_every_quantity_bit_for_bit():
    x = build_varied(device="cpu")
    assert_follows(x.scene)
    built = x.scene.to_mujoco(1)[0].actuator_armature
    x.walker.set_kd([40, 40])  # which outgrows the rotors
    x.walker.set_joint_ranges([[0.1, 0.1], [-1, 1]])
    assert (x.scene.to_mujoco(1)[0].actuator_armature > built).any()
    assert_follows(x.scene)


def test_every_quantity_is_in_the_model_and_in_the_file(tmp_path):
    assert SETTERS.keys() == QUANTITIES.keys()
    scene = build_varied(device="cpu").scene
    scene.save_mjcf(tmp_path / "env.xml", 1)
    default, own, saved = scene.to_mujoco(0), scene.to_mujoco(1), reopen(tmp_path / "env.xml")
    batch = scene.simulation.engine.batch
    stepped = batch.get_model(1), batch.get_data(1)
    for name, quantity in QUANTITIES.items():
        value = value_of(quantity, *own)
        assert not np.array_equal(value, value_of(quantity, *default)), name
        np.testing.assert_allclose(value_of(quantity, *saved), value, rtol=1e-15, err_msg=name)
        if name != "variant":  # whose geoms the engine keeps among the other variants'
            np.testing.assert_array_equal(value, value_of(quantity, *stepped), err_msg=name)


def test_the_model_has_what_was_set_under_readable_names(physics):
    x = build_varied(**physics)
    x.box.set_pose(ss.Pose([1, 2, 3]), env_ids=1)  # which the engine has not seen yet
    model, data = x.scene.to_mujoco(1)
    assert_close(model.body("box").mass, x.box.mass[1], atol=0)
    assert_close(model.body("walker/trunk").mass, 3.1)
    assert_close(model.geom_size[model.body("box").geomadr[0]], [0.07, 0.04, 0.051])
    assert_close(model.actuator("walker/hip").gainprm[0], 31.1)
    assert_close(model.actuator_delay[:2], 0.015, atol=1e-7)
    assert_close(model.opt.gravity, [0.3, 0, -8.1])
    assert model.body("thing").geomnum == 2 and model.nsensor == 0
    assert_close(data.body("box").xfrc_applied, [3.3, 0, 0, 0, 0, 0.11])
    assert data.joint("box").qpos.tolist() == [1, 2, 3, 1, 0, 0, 0]
    assert_close(data.body("crane/tip").xpos, x.crane.links_map["tip"].pose.p[1])
    assert_close(data.time, 0.06)
    assert data.act.any() and data.history.any() and data.qacc_warmstart.any()
    assert model.geom("ground").type == mujoco.mjtGeom.mjGEOM_PLANE
    assert not any(name.startswith(b"/") for name in model.names.split(b"\0"))


def test_it_changes_nothing_and_shares_nothing(physics, tmp_path):
    scene, untouched = (build_varied(**physics).scene for _ in range(2))
    before = scene.snapshot().data.parts()
    with torch.inference_mode(), torch.device(scene.device):
        model, data = scene.to_mujoco(1)
        scene.save_mjcf(tmp_path / "env.xml", 1)
    model.body_mass[:] = data.qpos[:] = data.ctrl[:] = 7
    assert_same_bits(scene.snapshot().data.parts(), before)
    for each in (scene, untouched):
        stir(each, 5)
    assert_same_bits(state_of(scene), state_of(untouched))
    model, data = scene.to_mujoco(1)
    scene.close()
    mujoco.mj_step(model, data)
    assert_close(data.time, 0.09)
    with pytest.raises(RuntimeError, match="closed"):
        scene.to_mujoco(1)


def test_plain_mujoco_follows_either_engine_closely(physics):
    scene = build_varied(**physics).scene
    own, other = scene.to_mujoco(1), scene.to_mujoco(0)
    stir(scene, 20, own, other)
    assert_close(own[1].qpos, motion(scene)[: own[0].nq], atol=1e-4)
    assert abs(other[1].qpos - own[1].qpos).max() > 1e-2


@pytest.mark.cuda
@pytest.mark.parametrize("task", SHIPPED)
def test_plain_mujoco_follows_a_shipped_task_from_a_gpu(task):
    scene = shipped(task, device="cuda")
    model, data = scene.to_mujoco(-1)
    stir(scene, 10, (model, data))
    assert_close(data.qpos, motion(scene)[: model.nq], atol=0.05 if task == "PickClutter" else 1e-3)


@pytest.mark.parametrize("seconds", [0.1, 0.4, 20])
def test_controls_that_are_on_their_way_leave_mujoco_warp_in_order(device, seconds):
    x = build_varied(device=device, engine="mujoco_warp")
    x.scene.simulation.engine.carried["time"].add_(seconds)  # where float32 rounds otherwise
    stir(x.scene, 5)
    x.walker.set_force_limit([9, 9])
    model, data = x.scene.to_mujoco(1)
    for substeps in (1, 1, 2, 3):
        stir(x.scene, substeps, (model, data))
        assert_close(data.actuator_force[:2], x.walker.actuator_forces[1], atol=0.01)


def test_a_terrain_of_mujoco_warp_is_solid_where_it_was(device):
    builder = ss.SceneBuilder()
    tiles = [ss.terrain.Stairs(platform=1.0), ss.terrain.Rough()]
    terrain = builder.add_terrain(ss.terrain.Terrain(tiles, levels=1, tile_size=4.0))
    builder.add_sphere("ball", 0.05, pose=ss.Pose([0, 0, 9]))
    model, data = builder.build(1, device=device, engine="mujoco_warp").to_mujoco()
    places = (
        terrain.origins.reshape(-1, 1, 3)[..., :2].cpu() + torch.linspace(-1.73, 1.61, 9)[:, None]
    )
    down = np.array([0, 0, -1.0])
    for place in places.reshape(-1, 2):
        distance = mujoco.mj_ray(model, data, np.append(place, 5.0), down, None, 1, -1, None)
        assert_close(5 - distance, terrain.height(place.to(device)), atol=1e-4)


def test_each_variant_is_alone_and_steps_as_in_the_scene():
    builder = ss.SceneBuilder()
    builder.add_ground()
    mesh, box = ss.shapes.Mesh(WEDGE, scale=0.5), ss.shapes.Box(0.03, pose=ss.Pose([0.1, 0, 0]))
    shapes = [ss.shapes.Capsule(0.02, 0.03), [mesh, box], ss.shapes.Mesh(WEDGE), box]
    thing = builder.add_variants("thing", shapes, pose=ss.Pose([0, 0, 0.1], [0.9, 0.3, 0.1, 0]))
    scene = builder.build(4, device="cpu")
    thing.set_variant([0, 1, 2, 3])
    plain = [scene.to_mujoco(env) for env in range(4)]
    scene.step(100)
    for env, (model, data) in enumerate(plain):
        mujoco.mj_step(model, data, 100)
        assert data.ncon and model.nmesh == (0, 1, 1, 0)[env]
        assert np.count_nonzero(model.geom_contype[1:]) == (1, 2, 1, 1)[env]
        assert_same_bits(motion_of(data), motion(scene, env))


def test_colours_markers_lights_sites_and_cameras_are_the_envs_own():
    builder = ss.SceneBuilder()
    box = builder.add_box("box", 0.1, color=[0, 0, 1], pose=ss.Pose([0, 0, 1], [0.6, 0.8, 0, 0]))
    builder.enable("color", box)
    builder.add_marker(goal := builder.add_field("goal", 2))
    lamp = builder.add_light("lamp", position=[0, 0, 3])
    tip = builder.add_site("tip", box, pose=ss.Pose([0.1, 0.2, 0], [0, 0.6, 0.8, 0]))
    lens = [[30, 0, 9], [0, 34, 4], [0, 0, 1]]
    eye = builder.add_camera("eye", size=(16, 12), attach=tip, intrinsics=lens)
    scene = builder.build(2, device="cpu")
    box.set_color([1, 0.5, 0, 1], env_ids=1)
    goal.set([3, 4], env_ids=1)
    lamp.set_color([0.25, 0, 0], env_ids=1)
    eye.set_local_pose(ss.Pose([0, 0.1, 0], [0.8, 0, 0.6, 0]), env_ids=1)
    assert scene.to_mujoco(0)[0].geom_rgba.tolist() == [[0, 0, 1, 1]]
    model, data = scene.to_mujoco(1)
    assert model.geom_rgba.tolist() == [[1, 0.5, 0, 1]]
    assert data.site("goal").xpos.tolist() == [3, 4, 0]
    assert model.light_diffuse.tolist() == [[0.25, 0, 0]]
    assert_close(data.site("tip").xpos, tip.pose.p[1])
    point = (eye.pose * ss.Pose([0.1, -0.2, 2])).p[1].numpy()
    x, y, z = (point - data.camera("eye").xpos) @ data.camera("eye").xmat.reshape(3, 3)
    assert_close([x, -y, -z], [0.1, -0.2, 2])
    in_pixels = model.cam_intrinsic[0] * np.tile([16, 12] / model.cam_sensorsize[0], 2)
    assert_close(in_pixels, [30, 34, 7.5 - 9, 5.5 - 4])


def test_a_marker_does_not_renumber_a_tendons_sites():
    builder = ss.SceneBuilder()
    builder.add_articulation("rig", MODELS / "everything.xml")
    builder.add_marker(builder.add_field("goal", 3))
    scene = builder.build(2, device="cpu")
    scene.ctrl[1] += 0.1
    assert_follows(scene)


def test_an_env_that_has_failed_comes_with_its_nan():
    yard = build_yard(2, device="cpu")
    yard.scene.qpos[1, 0] = torch.nan
    model, data = yard.scene.to_mujoco(1)
    assert np.isnan(data.qpos[0]) and model.nkey == 0


def test_bad_ids_and_calls_are_refused(tmp_path):
    scene = build_yard(3, device="cpu").scene
    scene.qpos[2, 0] = 0.5
    for good in (2, -1, np.int32(2), torch.tensor(2)):
        assert scene.to_mujoco(good)[1].qpos[0] == 0.5
    for call in (scene.to_mujoco, lambda env: scene.save_mjcf(tmp_path / "env.xml", env)):
        for bad in (3, -4):
            with pytest.raises(IndexError, match=f"env_id is {bad}, out of range for 3 envs"):
                call(bad)
        for bad in (1.0, True, None, "1", [0, 1], torch.tensor([True, False, False])):
            with pytest.raises(TypeError, match="env_id must be an int"):
                call(bad)
    assert not any(tmp_path.iterdir())

    class Exporting(Yard):
        def reset(self):
            self.scene.to_mujoco(0)

    with pytest.raises(RuntimeError, match=r"reset\(\) called scene.to_mujoco"):
        make(Exporting, 1, device="cpu").reset()


def test_a_mesh_that_changed_after_the_build_is_refused(tmp_path):
    text = """<mujoco><asset><mesh file="block.obj"/></asset>
    <worldbody><body><freejoint/><geom type="mesh" mesh="block"/></body></worldbody></mujoco>"""
    builder = ss.SceneBuilder()
    builder.add_articulation("a", write_files(tmp_path, {"a.xml": text, "block.obj": obj()}))
    scene = builder.build(1, device="cpu")
    (tmp_path / "block.obj").write_bytes(obj().replace(b"0.25", b"0.35"))
    mujoco.mj_clearCache(mujoco.mj_getCache())  # which tells files apart by whole seconds
    with pytest.raises(ValueError, match="a mesh or a height field has changed since the build"):
        scene.to_mujoco(0)
    (tmp_path / "block.obj").unlink()
    with pytest.raises(ValueError, match=r"reads the model's files again.*block\.obj"):
        scene.to_mujoco(0)

"""What the viewer draws, against geometry, MuJoCo and the scene's own sensors."""

from contextlib import contextmanager

import mujoco
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import simstate as ss
from helpers import assert_close, assert_same_bits, build_yard, enable_all, to_numpy
from simstate.engines.optics import DEPTH, RGB, SEGMENTATION
from simstate.terrain import Rough, Slope, Stairs, Terrain
from simstate.viewer.frames import Wanted, read_frame
from simstate.viewer.overlays import in_colors
from simstate.viewer.server import Server
from simstate.viewer.stage import Stage
from viewer.page import CAMERA, HOST, drawn, node, tab, until

WAYS = trimesh.creation.icosphere(1).vertices
GEOM = mujoco.mjtGeom


@contextmanager
def staged(scene, envs=range(1), focus=0, **options):
    with Server(HOST, 0) as server:
        stage = Stage(server, scene.simulation)
        for name, value in options.items():
            stage.options[name].value = value
        stage.show(read_frame(scene.simulation, envs, stage.wanted, focus))
        yield server, stage


def reach_of(model, data, geom):
    """How far a geom of MuJoCo's reaches along each of `WAYS`."""
    ways = WAYS @ data.geom_xmat[geom].reshape(3, 3)
    radius, half, _ = size = model.geom_size[geom]
    kind = GEOM(model.geom_type[geom])
    if kind == GEOM.mjGEOM_MESH:
        mesh = model.mesh(model.geom_dataid[geom])
        own = (ways @ model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]].T).max(axis=1)
    else:
        own = {
            GEOM.mjGEOM_BOX: abs(ways) @ size,
            GEOM.mjGEOM_SPHERE: radius,
            GEOM.mjGEOM_CAPSULE: radius + half * abs(ways[:, 2]),
            GEOM.mjGEOM_CYLINDER: radius * np.hypot(*ways.T[:2]) + half * abs(ways[:, 2]),
        }[kind]
    return own + WAYS @ data.geom_xpos[geom]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Three envs of actors a metre apart, with sizes, variants and colours of their own."""
    ring = tmp_path_factory.mktemp("meshes") / "ring.stl"
    trimesh.creation.annulus(0.05, 0.1, 0.04).export(ring)
    builder = ss.SceneBuilder()
    builder.add_ground()
    box = builder.add_box("box", 0.1, color=(1, 0, 0))
    rod = builder.add_capsule("rod", 0.05, 0.1)
    can = builder.add_cylinder("can", 0.05, 0.1)
    pair = [ss.shapes.Box(0.03), ss.shapes.Capsule(0.02, 0.1, pose=[0.1, 0, 0, 1, 1, 0, 0])]
    thing = builder.add_variants("thing", [ss.shapes.Sphere(0.1), ss.shapes.Mesh(ring), pair])
    builder.enable("size", [box, rod])
    builder.enable("color", box)
    goal = builder.add_field("goal", shape=2)
    builder.add_marker(goal, radius=0.04)
    scene = builder.build(3, device="cpu")
    rng = ss.Random(0, 3, device="cpu")
    for x, actor in enumerate((box, rod, can, thing)):
        actor.set_pose(ss.Pose([x, 0, 1.0], rng.normal(actor.name, shape=4)))
    box.set_size(rng.uniform("box size", 0.05, 0.2, shape=3))
    rod.set_size(rng.uniform("rod size", 0.03, 0.15, shape=2))
    thing.set_variant([0, 1, 2])
    box.set_color([[1, 0, 0, 1], [0, 0.5, 1, 1], [0, 1, 0, 0.5]])
    goal.set([[-1, 0], [-1, 0.1], [-1, 0.2]])
    return scene


@pytest.mark.parametrize("shapes", ["visual", "collision"])
def test_each_env_is_drawn_with_its_own_sizes_and_variants(shelf, shapes):
    with staged(shelf, shapes=shapes) as (server, stage):
        for env in range(3):
            stage.show(read_frame(shelf.simulation, range(env, env + 1), Wanted()))
            parts = [x for x in drawn(server) if not x.is_ground]
            model, data = shelf.to_mujoco(env)
            mujoco.mj_kinematics(model, data)
            solid = np.flatnonzero(model.geom_contype)
            for body in range(1, 5):
                geoms = solid[model.geom_bodyid[solid] == body]
                points = np.vstack([x.points for x in parts if round(x.middle[0]) == body - 1])
                expected = np.max([reach_of(model, data, geom) for geom in geoms], axis=0)
                assert_close((WAYS @ points.T).max(axis=1), expected, atol=0.002)
            (marker,) = (x for x in parts if x.middle[0] < -0.5)
            assert_close(marker.middle, [-1, env / 10, 0])


def test_a_mesh_shows_its_hole_and_collides_as_its_hull(shelf):
    volumes = []
    with staged(shelf, range(1, 2)) as (server, stage):
        for shapes in ("visual", "collision"):
            stage.options["shapes"].value = shapes
            stage.show(stage.frame)
            (ring,) = (x for x in drawn(server) if round(x.middle[0]) == 3)
            volumes.append(trimesh.Trimesh(ring.points, ring.faces).volume)
    assert volumes == pytest.approx(np.pi * 0.04 * np.array([0.1**2 - 0.05**2, 0.1**2]), rel=0.02)


def test_a_grid_has_each_envs_colour_and_one_ground_and_leaves_out_what_is_not_finite(shelf):
    with staged(shelf, range(3), markers=False) as (server, stage):
        parts = drawn(server)
        boxes = [x for x in parts if len(x.faces) == 12 and np.ptp(x.points[:, 2]) > 0.11]
        assert_close(np.array([x.rgb for x in boxes]), [[1, 0, 0], [0, 0.5, 1], [0, 1, 0]], 0.01)
        assert sum(x.is_ground for x in parts) == 1 and min(x.middle[0] for x in parts) > -0.5
        gaps = [np.linalg.norm(a.middle - b.middle) for a in boxes for b in boxes if a is not b]
        assert min(gaps) > 3.2
        stage.frame.bodies[1, 0] = np.nan
        stage.frame.bodies[2, 0, 0] = 1e30
        stage.show(stage.frame)
        left = drawn(server)
        assert len(left) == len(parts) - 2 and all(np.isfinite(x.points).all() for x in left)


def test_the_view_follows_a_body_and_sends_only_what_has_changed():
    yard = build_yard(1, device="cpu")
    with staged(yard.scene, follow="box") as (server, stage):
        before = drawn(server)
        buffer = server.viser._websock_server._broadcast_buffer
        stage.show(stage.frame)
        sent = buffer.message_counter
        stage.show(read_frame(yard.scene.simulation, range(1), Wanted()))
        assert buffer.message_counter == sent
        yard.box.set_pose(ss.Pose([30, 0, 2.05]))
        stage.show(read_frame(yard.scene.simulation, range(1), Wanted()))
        moves = [b.middle - a.middle for a, b in zip(before, drawn(server), strict=True)]
    moves = sorted(np.round(moves, 3).tolist())
    assert moves == [[-30, 0, -2]] * (len(moves) - 1) + [[0, 0, 0]]


def test_a_texture_lies_as_in_a_cameras_picture_until_a_colour_replaces_it(tmp_path):
    quarters = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], np.uint8)
    Image.fromarray(quarters.repeat(16, 0).repeat(16, 1)).save(tmp_path / "quarters.png")
    corners = "v -1 -1 0\nv 1 -1 0\nv 1 1 0\nv -1 1 0\nv 0 0 -1\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
    faces = "f 1/1 2/2 3/3\nf 1/1 3/3 4/4\nf 2/1 1/1 5/1\nf 3/1 2/1 5/1\nf 4/1 3/1 5/1\n"
    (tmp_path / "top.obj").write_text(f"{corners}{faces}f 1/1 4/1 5/1\n")
    (tmp_path / "signs.xml").write_text("""<mujoco><asset><mesh file="top.obj"/>
        <texture name="t" type="2d" file="quarters.png"/><material name="m" texture="t"/></asset>
        <worldbody><body name="sign"><geom type="mesh" mesh="top" material="m"/>
        <geom type="box" size="1 1 0.1" pos="3 0 -0.1" material="m"/>
        <geom type="sphere" size="1" pos="6 0 -1" material="m"/></body></worldbody></mujoco>""")
    builder = ss.SceneBuilder()
    sign = builder.add_articulation("signs", tmp_path / "signs.xml").links_map["sign"]
    builder.enable("color", sign)
    camera = builder.add_camera("eye", (48, 16), position=(3, 0, 5), target=(3, 0, 0), fov=30)
    scene = builder.build(1, device="cpu")
    points, colors = camera.points()[camera.depth > 0], camera.rgb[camera.depth > 0]
    with staged(scene) as (server, stage):
        compared = 0
        for part in drawn(server):
            image = part.textured.visual.material.baseColorTexture
            triangles = part.points[part.faces]
            for triangle, uv in zip(triangles, part.textured.visual.uv[part.faces], strict=True):
                weights = trimesh.triangles.points_to_barycentric([triangle] * len(points), points)
                gaps = np.linalg.norm(weights @ triangle - points.numpy(), axis=1)
                places = weights @ uv
                is_clear = (abs(places % 0.5 - 0.25) < 0.2).all(axis=1)  # of the quarters' edges
                inside = (weights > 0).all(axis=1) & (gaps < 0.02) & is_clear
                if inside.any():
                    ours = trimesh.visual.uv_to_color(places[inside], image)[:, :3]
                    np.testing.assert_array_equal(ours > 128, colors[inside].numpy() > 60)
                    compared += inside.sum()
        assert compared > 150
        sign.set_color([0, 1, 1, 1])
        stage.show(read_frame(scene.simulation, range(1), Wanted()))
        assert [x.rgb.tolist() for x in drawn(server)] == [[0, 1, 1]] * 3


def test_a_terrain_is_drawn_at_its_heights_with_the_points_that_are_hit():
    builder = ss.SceneBuilder()
    tiles = [Stairs(), Slope(), Rough()]
    terrain = builder.add_terrain(Terrain(tiles=tiles, levels=1, tile_size=4.0, seed=0))
    ball = builder.add_sphere("ball", 0.1)
    scan = builder.add_height_scan("scan", ball, size=(0.2, 0.2))
    rays = builder.add_rays("rays", ball, [[0, 0, -1], [0, 0, 1]])
    scene = builder.build(2, device="cpu")
    ball.set_pose(ss.Pose(terrain.origins[0, :2] + torch.tensor([1.03, 0.5, 1])))
    with staged(scene, range(2), follow="nothing") as (server, _):
        parts = drawn(server)
        shown = node(server, "/points").points
    balls = np.array([x.middle for x in parts if not x.is_ground])
    assert_close(balls, ball.pose.p)  # they share the terrain, so they are not moved apart
    expected = torch.cat([scan.points, rays.points[:, :1]], dim=1).flatten(0, 1)
    assert_close(np.sort(shown[:, :2], axis=0), np.sort(expected[:, :2], axis=0))

    triangles = np.vstack([x.points[x.faces] for x in parts if x.is_ground])
    a, b, c = np.moveaxis(triangles, 1, 0)
    is_up = np.cross(b - a, c - a)[:, 2] > 1e-4
    inverses = np.linalg.inv(np.dstack([triangles[is_up, :, :2], np.ones((is_up.sum(), 3))]))
    places = (
        np.random.default_rng(0).uniform(-2.5, 2.5, (60, 3, 2)) + terrain.origins[0, :3, :2].numpy()
    )
    for xy in places.reshape(-1, 2):
        weights = np.append(xy, 1) @ inverses
        tops = (weights * triangles[is_up, :, 2]).sum(axis=1)[(weights > -1e-6).all(axis=1)]
        assert tops.max() == pytest.approx(
            float(terrain.height(torch.tensor(xy).float())), abs=2e-3
        )


def test_contacts_bear_a_resting_boxs_weight_at_its_corners(physics):
    yard = build_yard(3, **physics)
    yard.box.set_pose(ss.Pose([[5, 0, 9], [5, 1, 0.05], [5, 2, 0.05]]))
    yard.scene.step(60)
    with staged(yard.scene, range(3), contacts=True) as (server, stage):
        every = stage.frame.contacts
        arrows = node(server, "/forces").points
        assert len(node(server, "/contacts").points) == np.isfinite(every[..., 0]).sum()
    alone = read_frame(yard.scene.simulation, range(2, 3), Wanted(contacts=True)).contacts[0]
    assert not (every[0, :, 0] > 4).any()
    for contacts, y in ((every[1], 1), (alone, 2)):
        own = contacts[contacts[:, 0] > 4]
        assert_close(abs(own[:, :3] - [5, y, 0]), [[0.05, 0.05, 0]] * 4, atol=2e-3)
        assert_close(own[:, 3:].sum(axis=0), [0, 0, 0.5 * 9.81], atol=0.02)
    assert len(arrows) >= 8 and (arrows[-1, 1] != arrows[-1, 0]).any()


def test_mujoco_warps_contacts_are_those_that_the_last_substep_measured(device):
    yard = build_yard(2, enable_all, device=device, engine="mujoco_warp")
    yard.box.set_state([5, 0, 0.055, 1, 0.02, 0, 0, 1, 0.5, -2, 0, 0, 0])
    largest = 0
    for _ in range(4):  # of an impact, whose forces change at every substep
        yard.scene.step()
        rows = read_frame(yard.scene.simulation, range(1, 2), Wanted(contacts=True)).contacts[0]
        force = rows[rows[:, 0] > 4, 3:].sum(axis=0)
        assert_close(force, yard.contact.force[1, 0], atol=1e-3)
        largest = max(largest, force[2])
    assert largest > 20


def test_after_a_distance_sensor_is_read_mujoco_warp_has_points_but_no_forces(device):
    gauge = """<mujoco><worldbody><body><geom name="a" size=".1" pos="0 0 3"/>
      <body pos="0 0 1"><joint type="slide" axis="1 0 0"/><geom name="b" size=".1"/></body>
      </body></worldbody><sensor><distance name="gap" geom1="a" geom2="b" cutoff="9"/></sensor>
      </mujoco>"""
    builder = ss.SceneBuilder()
    builder.add_ground()
    builder.add_box("box", 0.1, pose=ss.Pose([0, 2, 0.099]))
    gap = builder.add_articulation("gauge", mujoco.MjSpec.from_string(gauge)).sensors_map["gap"]
    scene = builder.build(1, device=device, engine="mujoco_warp")
    for has_read in (False, True):
        scene.step()
        if has_read:
            assert_close(gap.value.ravel(), [1.8], atol=1e-3)
        rows = read_frame(scene.simulation, range(1), Wanted(contacts=True)).contacts[0]
        rows = rows[~np.isnan(rows[:, 0])]
        assert_close(abs(rows[:, :3] - [0, 2, 0]), [[0.1, 0.1, 0]] * 4, atol=2e-3)
        assert not rows[:, 3:].any() if has_read else (rows[:, 5] > 0).all()


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_lone_actor_of_any_size_is_followed_and_not_clipped(size):
    builder = ss.SceneBuilder()
    builder.add_sphere("ball", size, mass=1.0, pose=ss.Pose([9 * size, 0, 0]))
    with staged(builder.build(1, device="cpu")) as (server, stage), tab(server) as send:
        assert stage.options["follow"].value == "ball"
        (client,) = server.viser.get_clients().values()
        eye = server.viser.initial_camera.position.tolist()
        send("ViewerCameraMessage", **CAMERA | {"position": eye})
        until(lambda: client.camera.position.tolist() == eye)
        distances = np.linalg.norm(drawn(server)[0].points - eye, axis=1)
        until(lambda: client.camera.near < distances.min() < distances.max() < client.camera.far)


@pytest.mark.parametrize(
    ("channel", "name"), [(RGB, "rgb"), (DEPTH, "depth"), (SEGMENTATION, "segmentation")]
)
def test_a_cameras_panel_has_the_sensors_own_picture(device, channel, name):
    builder = ss.SceneBuilder()
    builder.add_ground()
    cube = builder.add_box("cube", 0.1)
    camera = builder.add_camera("eye", (16, 12), attach=cube, position=(0.5, 0, 0.3))
    scene = builder.build(3, device=device)
    cube.set_pose(ss.Pose([[0, 0, 0.1], [0.3, 0, 0.5], [0, 0.1, 2]]))
    with staged(scene, range(1, 3), focus=1, channel=name, follow="nothing") as (server, stage):
        pose, picture = stage.frame.pictures["eye"]
        panel = stage._overlays._cameras["eye"][1].image
        assert_close(node(server, "/cameras/0").position, to_numpy(camera.pose.p[2]))
    assert_same_bits((pose, picture), (camera.pose.raw_pose[2], getattr(camera, name)[2]))
    assert_same_bits(panel[::16, ::16], in_colors(picture))
    assert len(np.unique(panel.reshape(-1, 3), axis=0)) > 1
